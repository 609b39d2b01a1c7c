"""Atoms in stock layers, against plain gates on their writers, and what is refused there."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from strata import StrataError
from strata.functional_modules import invariance, measure
from strata.functional_modules.ablate import AtomAblator
from strata.functional_modules.atoms import Atoms
from strata.functional_modules.measure import Meter
from strata.runtime.passes import matrix_of
from strata.runtime.runner import Runner
from strata.runtime.store import ResultCache

from helpers.gates import SINKS, assert_close, dense_hosted, plain_gates
from helpers.plans import dense_scorer
from helpers.tiny import windows

TEXTS = windows(8, 20)
TOKENS = TEXTS[0].tokens


def meter_for(model, kind, gate="output", layer=None, metric="l2"):
    atoms = Atoms.of(model.config, model.config.plan, kind, gate, layer).located(model)
    return Meter(dense_scorer(model), atoms, metric, TEXTS, 12, 0)


def gram_of(meter):
    return meter.gram(TEXTS[0], ResultCache())


@pytest.mark.parametrize(
    ("family", "kind", "writers", "count"),
    [
        ("gpt_neox", "heads", {0: "attention.dense", 1: "attention.dense"}, 8),
        ("gpt_neox", "neurons", {1: "mlp.dense_4h_to_h"}, 24),
        ("gemma4_text", "heads", dict.fromkeys(range(4), "self_attn.o_proj"), 4),
        ("lfm2", "heads", dict.fromkeys((0, 2), "self_attn.out_proj"), 4),
        ("lfm2", "neurons", {2: "feed_forward.w2"}, 16),
    ],
)
def test_the_writers_are_found_whatever_their_names(family, kind, writers, count):
    atoms = meter_for(dense_hosted(family), kind).atoms
    assert (atoms.writers, len(atoms)) == (writers, count)


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "qwen3_5_text"])
def test_fisher_and_an_ablation_equal_plain_gates_in_every_layer_that_reads_a_heads_keys(family, monkeypatch):
    monkeypatch.setattr(measure, "sample_labels", lambda log_probs, _: log_probs.argmax(-1, keepdim=True))
    meter = meter_for(model := dense_hosted(family), "heads", metric="fisher")
    gram, loss = gram_of(meter), AtomAblator(meter.dense, meter.atoms, TOKENS).loss([1, 2])
    gates = torch.ones(len(meter.atoms), 20, dtype=torch.float64, requires_grad=True)

    def gated(router, _, output):
        layer_gates = gates.split([len(row) for row in model.config.localizable])[router.layer_idx]
        return output * layer_gates.repeat_interleave(output.shape[1] // len(layer_gates), 0)[..., None]

    for router in filter(None, model.strata_model.routers):
        router.register_forward_hook(gated)
    model(TOKENS[None], use_cache=False).logits.log_softmax(-1).max(-1).values.sum().backward()
    assert_close(gram, gates.grad[:, SINKS:] @ gates.grad[:, SINKS:].T / 18)
    gates.data[1:3, SINKS:] = 0
    logits = model(TOKENS[None], use_cache=False).logits[0, SINKS:-1]
    assert loss == pytest.approx(F.cross_entropy(logits, TOKENS[SINKS + 1 :], reduction="sum").item())


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text"])
def test_l2_is_of_what_leaves_the_writer_when_one_head_turns_local(family):
    """Qwen3.5 gates the attention's output on its way to the writer."""
    meter, written = meter_for(model := dense_hosted(family), "heads", "local"), {0: [], 2: []}
    gram = gram_of(meter)
    for layer, outputs in written.items():
        writer = model.strata_model.decoder_layers[layer].self_attn.o_proj
        writer.register_forward_hook(
            lambda _, __, output, outputs=outputs: outputs.append(output[0, meter.atoms.first :])
        )
    for gates in torch.eye(5, 4, dtype=torch.float64):
        with plain_gates(model, gates[:, None]):
            model(TOKENS[None], use_cache=False)
    parts = torch.stack([written[layer][4] - written[layer][head] for head, layer in enumerate([0, 0, 2, 2])])
    assert_close(gram, torch.einsum("ith,jth->ij", parts, parts) / parts.shape[1])


@pytest.mark.parametrize(
    ("family", "kind", "target"),
    [
        ("gemma2", "heads", "weights"),
        ("gemma4_text", "heads", "activations"),
        ("gpt_neox", "heads", "activations"),
        ("gemma2", "neurons", "weights"),
        ("phi3", "neurons", "activations"),
    ],
)
def test_rescaling_and_splitting_keep_the_logits_and_are_undone(family, kind, target):
    meter = meter_for(model := dense_hosted(family), kind)
    atoms, check, modules = meter.atoms, invariance.LogitCheck(model, TOKENS), list(model.modules())
    invariance.check_changeable(model, atoms)
    assert invariance.rescaling_target(model, atoms) == target
    scales, (grams, raw) = 2.0 ** (np.arange(len(atoms)) % 5 - 2), meter.measure_with_raw(False, "")
    with invariance.rescaled(model, atoms, scales):
        assert check.difference("Rescaling") < 1e-9
        scaled_grams, scaled_raw = meter.measure_with_raw(False, "")
    np.testing.assert_allclose(scaled_grams.means, grams.means, rtol=1e-5)
    np.testing.assert_allclose(scaled_raw.means, raw.means * np.outer(scales, scales), rtol=1e-5)
    if kind == "neurons":
        with invariance.split_neurons(model, atoms, parents := np.array([*range(24), 3, 17])):
            assert check.difference("Splitting") < 1e-5
            assert_close(meter.measure(Runner(), "").means, grams.halved(parents).means)
    assert list(model.modules()) == modules


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        ("mixtral", ("neurons",), r"Layer 1 \(MixtralDecoderLayer\) is a mixture of experts"),
        ("mistral", ("heads", "local"), "This model has no head that can be local"),
        ("gemma2", ("heads", "local", 1), "Layer 1 has no head that can be local"),
        ("lfm2", ("heads", "output", 1), "Layer 1 has no KV heads of its own"),
    ],
)
def test_atoms_that_a_layer_does_not_have_are_refused_by_name(family, arguments, message):
    with pytest.raises(StrataError, match=message):
        meter_for(dense_hosted(family), *arguments)


def test_quantized_weights_have_directions_but_cannot_be_changed():
    quantization = pytest.importorskip("torchao.quantization")
    meter = meter_for(model := dense_hosted("gpt_neox", torch.float32), "neurons")
    writer, before = meter.atoms.writer(model, 1), gram_of(meter)
    writer.bias.data.normal_()
    weight = writer.weight.detach().clone()
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    assert_close(matrix_of(writer, torch.float32), weight, 0.01)
    assert_close(gram_of(meter_for(model, "neurons")), before, 0.05)
    with pytest.raises(StrataError, match="layer 1 are quantized"):
        invariance.check_changeable(model, meter.atoms)
