"""Long bfloat16 steps in 16-bit integers, against float64 on the same numbers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from strata.kernels.cpu import frozen, integer_linear, interface, pairwise, readiness
from strata.runtime.passes import no_weight_grad
from strata.runtime.scoring import scorer_for
from strata.selection.headquotient.fisher import flip_gradients

from helpers.hosted import hosted_model
from helpers.kernels import (
    assert_follows_plain_torch,
    assert_pairs_are_close,
    busy_model,
    counting_attention,
    integer_products,
    on_any_processor,  # noqa: F401
    on_threads,
)
from helpers.quantization import with_calibration
from helpers.tiny import left_pad, random_ids

pytestmark = pytest.mark.skipif(not pairwise.HAS_PAIRS, reason="this processor multiplies floats as quickly")

TILED = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 64}


def test_linear_layers_and_attention_of_many_shapes_are_closer_than_bfloat16s_rounding():
    assert_pairs_are_close(examples=25)


@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
@pytest.mark.parametrize("filled", [1, 2, 1024])
def test_no_sum_overflows_where_a_vector_meets_itself(size, filled):
    vector = (size * (torch.arange(1024) < filled)).bfloat16()
    actual = integer_products(vector.float().repeat(40, 1), torch.stack([vector, -vector]).repeat(32, 1))
    expected = vector.double().square().sum() * torch.tensor([1, -1]).repeat(40, 32)
    torch.testing.assert_close(actual.double(), expected, rtol=1e-3, atol=0)


def test_zeros_give_zeros_and_a_broken_number_breaks_just_its_own_products():
    inputs, weight = torch.randn(40, 64), torch.randn(64, 64).bfloat16()
    inputs[0], weight[0], inputs[1, 5], inputs[2, 5], weight[3, 9] = 0, 0, torch.nan, torch.inf, torch.nan
    actual, expected = integer_products(inputs, weight), inputs @ weight.float().T
    assert torch.equal(actual.isfinite(), expected.isfinite())
    assert torch.equal(actual == 0, expected == 0)


def test_the_result_does_not_depend_on_the_threads():
    inputs, weight, results = torch.randn(100, 96), torch.randn(1664, 96).bfloat16(), []
    for threads in (1, 2, 3):
        with on_threads(threads):
            results.append(integer_products(inputs, weight))
    assert all(torch.equal(results[0], result) for result in results)


@settings(max_examples=6)
@given(seed=st.integers(0, 99), is_gated=st.booleans(), sizes=st.sampled_from([[150, 1], [33, 47, 70], [1, 150]]))
def test_whole_layers_follow_plain_torch_with_padding_and_a_wrapped_ring(seed, is_gated, sizes):
    biases = {"qkv_bias": True, "output_bias": True, "mlp_bias": True}
    model = busy_model(torch.bfloat16, seed=seed, gated_mlp=is_gated, local_window=41, **biases, **TILED)
    ids, mask = left_pad([random_ids(180, seed=seed), random_ids(77, seed=1)])
    with on_threads(2):
        assert_follows_plain_torch(model, ids, sizes, mask)


def test_quantized_tokens_and_sparse_v_are_read_alike():
    model = with_calibration(busy_model(local_window=141, **TILED).set_compression(8, 8, 9, 1e-3)).bfloat16()
    ids, mask = left_pad([random_ids(250), random_ids(77, seed=1)])
    assert_follows_plain_torch(model, ids, [170, 61], mask)


def test_attention_alone_follows_plain_torch():
    model = busy_model(torch.bfloat16, local_window=41, **TILED)
    model.model.layers[0].register_forward_hook(lambda *_: None)
    assert_follows_plain_torch(
        model, *left_pad([random_ids(180)])[:1], [101, 50], torch.ones(1, 180), counting_attention
    )


def test_their_kernels_are_compiled_before_a_long_step_begins_and_for_no_other(monkeypatch):
    asked = []
    monkeypatch.setattr(readiness, "is_ready", lambda dtype, needs: asked.append("pairs" in needs))
    for dtype, tokens in (torch.bfloat16, 33), (torch.bfloat16, 32), (torch.float32, 33):
        interface.why_not(dtype, tokens, frozenset({"layers"}))
    assert asked == [True, False, False]


def test_such_scores_are_stored_apart_from_those_of_floats(monkeypatch):
    model = busy_model(torch.bfloat16, **TILED)
    keys = {scorer_for(model).key}
    monkeypatch.setattr(integer_linear, "HAS_PAIRS", False)
    assert scorer_for(model).key not in keys


@pytest.mark.parametrize(("tokens", "outputs"), [(50, 64), (3, 64), (1, 2112), (50, 33), (3, 2051)])
def test_a_frozen_layer_passes_back_the_gradient_of_its_inputs_without_torchs_bfloat16_product(tokens, outputs):
    inputs, weight, bias, slopes = (
        torch.randn(*shape).bfloat16() for shape in [(2, tokens, 128), (outputs, 128), (outputs,), (2, tokens, outputs)]
    )
    with torch.enable_grad():
        output = interface.frozen_linear(inputs.requires_grad_(), weight, bias)
        with torch.profiler.profile(record_shapes=True) as profile:
            (gradient,) = torch.autograd.grad(output, inputs, slopes)
    kinds = {kind for event in profile.events() if event.name == "aten::mm" for kind in event.input_dtypes}
    assert kinds == ({"float"} if outputs % 32 else set())
    for actual, expected in (
        (output, F.linear(inputs.float(), weight.float(), bias.float())),
        (gradient, slopes.float() @ weight.float()),
    ):
        assert (actual - expected).norm() < 3e-3 * expected.norm()


@pytest.mark.parametrize("family", [None, "gemma2", "gpt_oss", "gemma4_text", "lfm2"])
def test_an_audit_in_bfloat16_takes_the_kernels_and_is_as_true_as_torchs(monkeypatch, family):
    monkeypatch.setattr(frozen, "HAS_BFLOAT16", False)
    native = busy_model(torch.bfloat16, local_window=16, **TILED)
    model, tokens, calls = native if family is None else hosted_model(family, torch.bfloat16), random_ids(60), []

    def gradients(model):
        return flip_gradients(
            model, model.config.plan.dense(), tokens, lambda rows, first: tokens[first : first + len(rows), None]
        ).double()

    monkeypatch.setattr(
        interface, "frozen_linear", lambda *args, original=interface.frozen_linear: calls.append(1) or original(*args)
    )
    actual = gradients(model)
    assert calls
    assert not any("forward" in vars(module) for module in model.modules())
    monkeypatch.setenv("STRATA_KERNELS", "0")
    plain, exact = gradients(model), gradients(model.float())
    assert (actual - exact).norm() <= 1.5 * (plain - exact).norm()


def test_a_weight_that_is_trained_beside_frozen_ones_keeps_its_gradient():
    model = busy_model(torch.bfloat16, **TILED)
    with no_weight_grad(model), torch.enable_grad():
        weight = model.model.layers[0].mlp.up_proj.weight.requires_grad_()
        assert torch.autograd.grad(model(random_ids(1, 50)).logits.sum(), weight)[0].any()
