"""Audit and selection on stock layers: softcaps, learned sinks, experts, and layers that slide, share or recur."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import strata
from strata import StrataError
from strata.convert.weights import keep_unpacked
from strata.runtime.passes import matrix_of, no_weight_grad
from strata.runtime.runner import Runner
from strata.runtime.scoring import scorer_for
from strata.selection.headquotient import fisher as estimate
from strata.selection.headquotient.ablate import Ablator
from strata.selection.headquotient.audit import Audit, lower_triangle, read_audit
from strata.selection.headquotient.fisher import RecallAudit
from strata.selection.headquotient.refine import loss_slopes
from strata.selection.prefix_cache import PrefilledContext
from strata.selection.search_space import SearchSpace
from strata.selection.sensitivity_probe import Rows, SensitivityProbe
from strata.selection.shape import HeadIndex, LayerSpec

from helpers.gates import SINKS, WINDOW, assert_close, dense_hosted, plain_gates
from helpers.hosted import eager_logits, with_random_plan
from helpers.plans import dense_scorer
from helpers.tiny import random_ids, random_windows, tiny_model, windows

FAMILIES = ["gpt_neox", "gemma2", "gemma4_text", "gpt_oss", "qwen3_5_text", "lfm2"]
FIRST = WINDOW + SINKS


def heads_of(model):
    return sum(map(sum, model.config.localizable))


def check_gate_gradients(model, monkeypatch):
    monkeypatch.setattr(estimate, "sample_labels", lambda log_probs, _: log_probs.argmax(-1, keepdim=True))
    gates, tokens = torch.zeros(heads_of(model), 40, dtype=model.dtype, requires_grad=True), random_ids(40)
    with plain_gates(model, gates):
        logits = model(tokens[None], use_cache=False).logits
    (expected,) = torch.autograd.grad(logits.log_softmax(-1).max(-1).values.sum(), gates)
    plan = with_random_plan(model).config.plan  # which the audit must leave out, windows and all
    assert_close(estimate.gate_gradients(dense_scorer(model), tokens, torch.Generator()), expected)
    assert model.config.plan == plan


@pytest.mark.parametrize("family", FAMILIES)
def test_gate_gradients_equal_autograd_through_plain_gates(family, monkeypatch):
    check_gate_gradients(dense_hosted(family), monkeypatch)


def test_gradients_pass_through_quantized_weights(monkeypatch):
    quantization = pytest.importorskip("torchao.quantization")
    model = dense_hosted("qwen2", torch.float32)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    check_gate_gradients(model, monkeypatch)


def test_quantized_layers_that_round_their_inputs_and_so_lose_the_gradient_are_refused():
    quantization = pytest.importorskip("torchao.quantization")
    model = dense_hosted("qwen2", torch.float32)
    quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig())
    with pytest.raises(StrataError, match="No true gradient passes"):
        estimate.gate_gradients(dense_scorer(model), random_ids(20), torch.Generator())


@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes_layers_give_the_gradients_of_the_weights_that_they_stand_for(bits, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(estimate, "sample_labels", lambda log_probs, _: torch.ones(len(log_probs), 1, dtype=torch.long))
    plain = dense_hosted("qwen2", torch.float32, hidden_size=64, intermediate_size=64, initializer_range=0.05)
    plain.save_pretrained(tmp_path)
    settings = BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu", quantization_config=settings)
    keep_unpacked(model)
    for name, linear in model.named_modules():
        if isinstance(linear, torch.nn.Linear):
            plain.get_submodule(name).weight.data = matrix_of(linear, model.dtype)
    assert_close(
        *(
            estimate.gate_gradients(dense_scorer(network), random_ids(30), torch.Generator())
            for network in (model, plain)
        ),
        0.05,
    )


@pytest.mark.parametrize("family", [*FAMILIES, "learned", "rotary"])
def test_a_probe_and_its_gradient_equal_a_whole_pass_in_which_only_the_repeat_is_gated(family):
    shape = {"head_modes": None, "local_window": WINDOW, "sink_tokens": SINKS}
    model = dense_hosted(family) if family in FAMILIES else tiny_model(position_embedding=family, **shape)
    space, tokens, run = SearchSpace.of_one_window(model.config.plan, 64), random_ids(64), torch.arange(56, 64)
    gates, labels = torch.rand(heads_of(model), dtype=torch.float64, requires_grad=True), tokens[58:]
    with plain_gates(model, gates[:, None] * torch.isin(torch.arange(64), run)):
        logits = model(tokens[None], use_cache=False).logits[0, 57:-1]
    right, (best, second) = logits.gather(1, labels[:, None])[:, 0], logits.topk(2).values.T
    expected = (right - torch.where(right == best, second, best)).sigmoid().mean()
    (slopes,) = torch.autograd.grad(expected, gates)

    local = np.zeros(space.heads)
    local[space.can_be_local] = gates.detach()
    mixture = np.column_stack([local, 1 - local])
    context = PrefilledContext(model, model.config.plan.dense(), tokens[:56])
    found = SensitivityProbe(context, Rows(56, [tokens[56:-1]], [labels], np.full(6, 1 / 6), is_copy=True), space, None)
    with no_weight_grad(model):
        assert found.of_predictions(mixture, torch.Generator()).score == pytest.approx(expected.item(), rel=1e-4)
        assert_close(found.of_score(mixture).changes.sum(2)[space.can_be_local, 0], slopes)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_ablation_equals_the_stock_models_own_attention_whatever_came_before(family):
    model, ids = dense_hosted(family), random_ids(1, 30)
    shape, ablator = HeadIndex.of(model.config.plan, 30), Ablator(dense_scorer(model), ids[0])
    dense, last = eager_logits(model, ids).log_softmax(-1), shape.heads - 1
    for heads in [(last,), (0, last), (0, last - 1), (0, last - 1), (1,)]:
        with model.using_head_modes(shape.head_modes(np.isin(np.arange(shape.heads), heads))):
            planned = eager_logits(model, ids).log_softmax(-1)
        expected = (dense.exp() * (dense - planned))[:, FIRST:].sum(-1).mean().item()
        assert ablator.kl(heads) == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("family", ["gemma2", "gemma4_text"])
def test_the_slopes_of_a_refinement_equal_autograd_at_the_plan(family):
    model, texts = dense_hosted(family), windows(1, 30)
    local, tokens = np.arange(heads_of(model)) % 3 == 0, texts[0].tokens
    gates = torch.tensor(local * 1.0, requires_grad=True)
    with plain_gates(model, gates[:, None].expand(-1, 29)):
        logits = model(tokens[None, :-1], use_cache=False).logits[0]
    (expected,) = torch.autograd.grad(torch.nn.functional.cross_entropy(logits[FIRST:], tokens[FIRST + 1 :]), gates)
    assert_close(loss_slopes(dense_scorer(model), texts, local, Runner())[0], expected)


def test_a_scorer_keeps_its_windows_and_every_plan_has_one_dense_reference():
    model, tokens = tiny_model(), random_ids(40)
    before, dense = scorer_for(model), dense_scorer(model).key
    losses, key = before.losses(tokens), before.key
    after = scorer_for(model.set_head_windows(random_windows(model.config.head_modes, 0)))
    assert (after.key != key, dense_scorer(model).key) == (True, dense)
    assert before.losses(tokens).tolist() == losses.tolist() != after.losses(tokens).tolist()


# Two narrow heads, a layer that slides, two wide heads, and a recurrent layer. In all: 16 + 2 + 64 channels a token.
UNEVEN = HeadIndex(4, 2, 6, 4, 100, (LayerSpec(2, 8), LayerSpec(2, 10, 10), LayerSpec(2, 32), LayerSpec(0, 0)))


def audit_of(shape, costs):
    recall = RecallAudit(1, 10, 0.0, None)
    return Audit(shape, 100, 1, 0, "", [], [], {}, recall, lower_triangle(np.diag(2.0 * np.array(costs))))


def test_only_heads_that_can_be_local_are_counted_and_savings_are_of_the_sources_own_cache():
    plan = strata.select(audit_of(UNEVEN, [4, 1, 3, 2]), fraction=0.5, graph_heads=1, force_global="1.*")
    assert plan.head_modes == [["GLOBAL", "LOCAL"], ["GLOBAL", "GLOBAL"], ["GLOBAL", "LOCAL_GRAPH"], []]
    assert UNEVEN.kv_saved(UNEVEN.local(plan.head_modes)) == pytest.approx(40 / 82 * 0.9)


@pytest.mark.parametrize(
    ("costs", "saved", "names"),
    [
        ([1, 1, 3, 9], 0.3, ["2.0"]),  # the two cheapest heads free too little
        ([1, 1, 3, 9], 0.17, ["0.0", "0.1"]),  # one wide head would do, and cost more
        ([2, 2, 3, 9], 0.17, ["2.0"]),
        ([2, 1, 3, 9], 0.4, ["0.1", "2.0"]),
    ],
)
def test_a_budget_in_bytes_prices_each_head_by_its_width(costs, saved, names):
    local = UNEVEN.local(strata.select(audit_of(UNEVEN, costs), kv_saved=saved).head_modes)
    assert list(map(UNEVEN.name, np.flatnonzero(local))) == names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"force_local": "1.0"}, "layer 1 already slides in the source"),
        ({"force_global": "3.*"}, "layer 3 has no KV heads of its own"),
        ({"kv_saved": 0.89}, "with every head local that can be.* free 87.8%"),
        ({"kv_saved": 0.6, "force_global": "2.0"}, "needs 4 local heads, but --force-global leaves 3"),
    ],
)
def test_a_constraint_that_such_a_model_cannot_meet_is_refused(options, message):
    with pytest.raises(StrataError, match=message):
        strata.select(audit_of(UNEVEN, [1, 1, 1, 1]), **options)


def test_an_audit_of_unequal_layers_keeps_its_rows(tmp_path):
    stored = audit_of(UNEVEN, [4, 1, 3, 2]).to_dict()
    (path := tmp_path / "audit.json").write_text(json.dumps(stored))
    assert read_audit(path).shape == UNEVEN
    path.write_text(json.dumps(audit_of(replace(UNEVEN, layers=5), [4, 1, 3, 2]).to_dict()))
    with pytest.raises(StrataError, match=r"shape\.rows cannot be"):
        read_audit(path)


def test_a_model_that_mostly_slides_is_told_that_little_can_be_saved():
    mostly = HeadIndex(6, 1, 10, 0, 100, (*[LayerSpec(1, 8, 60)] * 5, LayerSpec(1, 8)))
    assert mostly.savings_notes()[0].startswith("Little can be saved: 5 of 6 layers already slide in the source.")
    assert "free 22.5% of the source's KV cache at 100 tokens" in mostly.savings_notes()[0]
    assert "Little" not in replace(mostly, context=1000).savings_notes()[0]
    assert replace(mostly, rows=None).savings_notes() == []
