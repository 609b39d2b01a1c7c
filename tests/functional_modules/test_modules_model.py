"""Gram matrices, transformations and ablations of real models, against plain gates and plain passes."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from strata import VerificationError
from strata.functional_modules import invariance, measure
from strata.functional_modules.ablate import AtomAblator, ablate_modules
from strata.functional_modules.atoms import Atoms
from strata.functional_modules.measure import Meter
from strata.runtime import passes
from strata.runtime.runner import Runner
from strata.runtime.store import ResultCache
from strata.selection.headquotient.fisher import estimate_fisher
from strata.selection.shape import HeadIndex

from helpers.plans import dense_scorer
from helpers.tiny import MIXED, assert_same, masked_attention, tiny_model, windows

FEED_FORWARDS = {
    "swiglu": ({"mlp_bias": True}, "weights"),
    "relu": ({"gated_mlp": False, "hidden_act": "relu", "mlp_bias": True}, "weights"),
    "gelu": ({"gated_mlp": False, "hidden_act": "gelu_new", "mlp_bias": True}, "activations"),
}
KINDS = [("neurons", "output", 1), ("heads", "output", None), ("heads", "output", 2), ("heads", "local", None)]
TEXTS = windows(8, 30)
TOKENS = TEXTS[0].tokens


def biased_model(**overrides):
    model = tiny_model(qkv_bias=True, **overrides)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.2)
    return model


def meter_for(model, kind, gate, layer, metric="l2"):
    atoms = Atoms.of(model.config, model.config.plan, kind, gate, layer).located(model)
    return Meter(dense_scorer(model), atoms, metric, TEXTS, 12, 0)


def gated_pass(model, atoms, gates):
    """Dense logits with `gates`, `[atoms, tokens]`, from open at 1 to closed at 0, and each atom's `z`."""
    model, outputs = copy.deepcopy(model).set_head_modes(None), []
    for layer, layer_gates in zip(atoms.layers, gates.split(atoms.per_layer), strict=True):
        block, kept = model.model.layers[layer], [0.0]
        writer = block.mlp.down_proj if atoms.kind == "neurons" else block.self_attn.o_proj

        def keep_local(_, args, output, kept=kept):
            kept[0] = masked_attention(args[0], *args[1], ["LOCAL"] * 3, 6, 2).transpose(1, 2).flatten(2)

        def gate(writer, args, layer_gates=layer_gates, kept=kept):
            part, width = args[0] - kept[0], writer.in_features // len(layer_gates)
            outputs.extend(c @ v.T for c, v in zip(part[0].split(width, 1), writer.weight.split(width, 1), strict=True))
            return kept[0] + part * layer_gates.T.repeat_interleave(width, 1)

        writer.register_forward_pre_hook(gate)
        if atoms.gate == "local":
            block.self_attn.router.register_forward_hook(keep_local)
    return model(TOKENS[None]).logits[0], torch.stack(outputs)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_l2_is_the_mean_product_of_what_the_atoms_write(kind, monkeypatch):
    monkeypatch.setattr(measure, "_POSITIONS_AT_ONCE", 7)
    meter = meter_for(model := biased_model(), *kind)
    written = gated_pass(model, meter.atoms, torch.ones(len(meter.atoms), 30))[1][:, 8 if kind[1] == "local" else 2 :]
    expected = torch.einsum("ith,jth->ij", written, written) / written.shape[1]
    assert_same(torch.tensor(meter.gram(TEXTS[0], ResultCache())), expected.detach())


@pytest.mark.parametrize("kind", KINDS[:3], ids=str)
def test_fisher_equals_autograd_through_real_gates(kind, monkeypatch):
    monkeypatch.setattr(measure, "sample_labels", lambda log_probs, _: log_probs.argmax(-1, keepdim=True))
    monkeypatch.setattr(passes, "LOGIT_BLOCK", 7)
    meter = meter_for(model := biased_model(), *kind, "fisher")
    gates = torch.ones(len(meter.atoms), 30, dtype=torch.float64, requires_grad=True)
    gated_pass(model, meter.atoms, gates)[0].log_softmax(-1).max(-1).values.sum().backward()
    assert_same(torch.tensor(meter.gram(TEXTS[0], ResultCache())), gates.grad[:, 2:] @ gates.grad[:, 2:].T / 28)
    assert model.config.head_modes == MIXED
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(("layer", "heads"), [(None, slice(12)), (2, slice(6, 9))])
def test_the_heads_fisher_is_the_audits_own_and_comes_from_its_store(layer, heads, store):
    meter, runner = meter_for(tiny_model(), "heads", "local", layer, "fisher"), Runner(ResultCache(store))
    audited = estimate_fisher(meter.dense, TEXTS, runner)
    np.testing.assert_allclose(meter.measure(runner, "").means[0], audited[heads, heads], rtol=1e-5, atol=1e-7)
    assert runner.store.reused == len(TEXTS)


def test_the_store_never_gives_one_gram_matrix_for_another(store):
    model, kinds = tiny_model(), [("output", 1, "l2"), ("output", 2, "l2"), ("output", 1, "fisher"), ("local", 1, "l2")]
    grams = [meter_for(model, "heads", *kind).gram(TEXTS[0], ResultCache(store)) for kind in kinds]
    assert len({gram.tobytes() for gram in grams}) == len(kinds)


@pytest.mark.parametrize("metric", ["l2", "fisher"])
@pytest.mark.parametrize("name", [*FEED_FORWARDS, "heads"])
def test_rescaling_moves_the_coefficients_but_neither_logits_nor_gram_matrices(name, metric):
    overrides, target = FEED_FORWARDS.get(name, ({}, "weights"))
    model = biased_model(**overrides)
    meter, weights = meter_for(model, *KINDS[3 if name == "heads" else 0], metric), copy.deepcopy(model.state_dict())
    scales, logits = 2.0 ** np.random.default_rng(0).integers(-3, 4, len(meter.atoms)), model(TOKENS[None]).logits
    grams, raw = meter.measure_with_raw(False, "")
    with invariance.rescaled(model, meter.atoms, scales):
        assert_same(model(TOKENS[None]).logits, logits)
        scaled_grams, scaled_raw = meter.measure_with_raw(False, "")
        changed = {key.split(".")[-2] for key, now in model.state_dict().items() if not torch.equal(now, weights[key])}
    assert invariance.rescaling_target(model, meter.atoms) == target
    assert changed == {"heads": {"v_proj", "o_proj"}, "gelu": {"down_proj"}}.get(name, {"up_proj", "down_proj"})
    np.testing.assert_allclose(scaled_grams.means, grams.means, rtol=1e-6)
    np.testing.assert_allclose(scaled_raw.means, raw.means * np.outer(scales, scales), rtol=1e-6)
    assert_same(model.state_dict(), weights, 0)
    assert_same(model(TOKENS[None]).logits, logits, 0)


@pytest.mark.parametrize("metric", ["l2", "fisher"])
@pytest.mark.parametrize("name", FEED_FORWARDS)
def test_splitting_widens_the_real_layer_and_keeps_the_logits(name, metric):
    model = biased_model(**FEED_FORWARDS[name][0])
    meter, parents = meter_for(model, *KINDS[0], metric), np.array([*range(32), 3, 17])
    logits, grams = model(TOKENS[None]).logits, meter.measure(Runner(), "")
    with invariance.split_neurons(model, meter.atoms, parents):
        assert model.model.layers[1].mlp.down_proj.weight.shape == (24, 34)
        assert_same(model(TOKENS[None]).logits, logits)
        np.testing.assert_allclose(meter.measure(Runner(), "").means, grams.halved(parents).means, rtol=1e-5, atol=1e-9)
    assert model.model.layers[1].mlp.down_proj.weight.shape == (24, 32)


def test_a_change_that_moves_the_logits_is_caught_and_undone(monkeypatch):
    model = biased_model(**FEED_FORWARDS["gelu"][0])
    check, atoms = invariance.LogitCheck(model, TOKENS), meter_for(model, *KINDS[0]).atoms
    monkeypatch.setattr(invariance, "rescaling_target", lambda *_: "weights")
    with pytest.raises(VerificationError, match="moved the logit"), invariance.rescaled(model, atoms, np.full(32, 2.0)):
        check.difference("Rescaling")
    assert check.difference("Nothing") == 0


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("chosen", [[], [1, -1], [-2]], ids=str)
def test_an_ablation_equals_a_plain_pass_with_those_gates_closed(kind, chosen):
    meter = meter_for(model := biased_model(), *kind)
    atoms, gates = meter.atoms, torch.ones(len(meter.atoms), 30)
    chosen = [atom % len(atoms) for atom in chosen]
    gates[chosen, atoms.first :] = 0
    logits = gated_pass(model, atoms, gates)[0]
    if kind[1] == "local":
        with model.using_head_modes(HeadIndex.of(model.config.plan, 30).head_modes(np.isin(np.arange(12), chosen))):
            assert_same(model(TOKENS[None]).logits[0], logits)
    expected = F.cross_entropy(logits[atoms.first : -1], TOKENS[atoms.first + 1 :], reduction="sum").item()
    assert AtomAblator(meter.dense, atoms, TOKENS).loss(chosen) == pytest.approx(expected, abs=1e-9)


def test_each_module_is_held_against_fresh_random_sets_of_its_size(monkeypatch, store):
    meter, asked = meter_for(tiny_model(), *KINDS[0]), []

    def loss(ablation, chosen):
        """Each of the first four atoms costs one nat a token."""
        asked.append(tuple(chosen))
        return np.array(27.0 * (5 + sum(atom < 4 for atom in chosen)))

    monkeypatch.setattr(AtomAblator, "loss", loss)
    arguments = (
        meter.dense,
        meter.atoms,
        [np.arange(4), np.arange(10, 16)],
        np.arange(20),
        TEXTS,
        Runner(ResultCache(store)),
    )
    result = ablate_modules(*arguments, random_sets=3)
    needed, idle = result.effects
    assert (result.documents, result.tokens, result.reference_loss) == (8, 8 * 27, 5)
    assert (needed.size, needed.loss, needed.interval, idle.size, idle.loss) == (4, 4, (4, 4), 6, 0)
    assert needed.random_interval[0] < 4 * 4 / 20 < needed.random_interval[1]
    assert needed.excess == pytest.approx(4 - needed.random_loss)
    assert idle.excess_interval[1] < 0 < needed.excess_interval[0]
    assert np.bincount([len(chosen) for chosen in set(asked)]).tolist() == [1, 0, 0, 0, 25, 0, 25]
    assert max(max(chosen, default=0) for chosen in asked) == 19
    asked.clear()
    assert (ablate_modules(*arguments, random_sets=3), asked) == (result, [])
