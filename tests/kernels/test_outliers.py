"""With outliers, the bfloat16 kernels are about as near to float64 as plain torch is."""

import pytest
import torch

from strata.kernels.cpu import interface, pairwise
from strata.selection.headquotient.fisher import flip_gradients

from helpers.kernels import (
    assert_follows_plain_torch,
    busy_model,
    counting_attention,
    counting_products,
    integer_products,
    on_any_processor,  # noqa: F401
    on_threads,
)
from helpers.outliers import (
    IN_ATTENTION,
    IN_PRODUCTS,
    LIMIT,
    SCALES,
    SOME,
    attention_ratio,
    decoding_ratio,
    error_ratio,
    product_ratios,
    trade,
)
from helpers.tiny import left_pad, random_ids

needs_pairs = pytest.mark.skipif(not pairwise.HAS_PAIRS, reason="this processor multiplies floats as quickly")

TILED = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 64, "vocab_size": 128, "num_hidden_layers": 2}
IDS, MASK = left_pad([random_ids(180), random_ids(77, seed=1)])


@pytest.mark.parametrize("kind", IN_PRODUCTS)
def test_a_linear_layer_and_its_gradient(kind):
    assert max(ratio for scale in SCALES for ratio in product_ratios(kind, scale)) < LIMIT


@pytest.mark.parametrize("kind", IN_ATTENTION)
def test_attention_of_a_long_step(kind):
    assert max(attention_ratio(kind, scale, window) for scale in SCALES for window in (None, 37)) < LIMIT


@pytest.mark.parametrize("kind", IN_ATTENTION)
def test_decoding_over_quantized_rows(kind):
    """Beyond these scales, float32 itself loses the small channels in the code's basis."""
    assert max(decoding_ratio(kind, scale) for scale in (2**7, 2**9, 2**12)) < LIMIT


@pytest.mark.parametrize("tokens", [1, 50])
def test_int8_weights(tokens):
    torch.manual_seed(0)
    inputs, scales = torch.randn(tokens, 64).bfloat16(), torch.rand(64)
    integers = torch.randint(-128, 128, (64, 64), dtype=torch.int8)
    inputs[:, 7], integers[::2, 7] = 2**20, 0
    actual = interface.linear(inputs, 64, integers.data_ptr(), 0, scales.data_ptr())
    exact = inputs.double() @ integers.double().T * scales
    torch.testing.assert_close(actual.double(), exact, rtol=2**-8, atol=0)


@needs_pairs
def test_a_massive_token_changes_only_its_tile_and_that_by_rounding():
    torch.manual_seed(0)
    inputs, weight = torch.randn(96, 256), torch.randn(64, 256).bfloat16()
    weight[:, 7] = 0
    before = integer_products(inputs, weight)
    inputs[50, 7] = 2.0**30
    after = integer_products(inputs, weight)
    assert (after != before).any(1).nonzero().flatten().tolist() == [*range(48, 54)]
    assert error_ratio(after, before.bfloat16(), inputs.double() @ weight.double().T) < 0.25


@needs_pairs
def test_the_tiles_that_take_floats_do_not_depend_on_the_threads():
    torch.manual_seed(0)
    inputs, weight, results = torch.randn(100, 96), torch.randn(1664, 96).bfloat16(), []
    inputs[::9, 7], weight[:800, 7], weight[::97, 9] = 1e4, 0, 1e4
    for threads in (1, 2, 3):
        with on_threads(threads):
            results.append(integer_products(inputs, weight))
    assert all(torch.equal(results[0], result) for result in results)


def _trade_in_norms(model, channels, scale):
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        layer.input_layernorm.weight[channels] *= scale
        layer.post_attention_layernorm.weight[channels] *= scale
        for linear in (attention.q_proj, attention.k_proj, attention.v_proj, mlp.gate_proj, mlp.up_proj):
            linear.weight[:, channels] /= scale


def _by_head(weight):
    """Its last axis is a head's channels."""
    return weight.unflatten(1, (-1, 64))


def _trade_in_values(model, channels, scale):
    for attention in (layer.self_attn for layer in model.model.layers):
        trade(_by_head(attention.v_proj.weight.T), _by_head(attention.o_proj.weight), channels, scale)


def _trade_in_keys(model, channels, scale):
    """In both channels of a rotary pair."""
    for attention in (layer.self_attn for layer in model.model.layers):
        halves = [linear.weight.T.unflatten(1, (-1, 32)) for linear in (attention.k_proj, attention.q_proj)]
        trade(*halves, channels, scale)


def _trade_in_mlp(model, channels, scale):
    for layer in model.model.layers:
        trade(layer.mlp.up_proj.weight.T, layer.mlp.down_proj.weight, channels, scale)


def _trade_in_head(model, channels, scale):
    trade(model.model.norm.weight, model.lm_head.weight, channels, scale)


def _grow_norms(model, channels, scale):
    """Nothing makes up for it, so the layer's outputs grow too."""
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight[channels] *= scale


def _grow_some_tokens(model, channels, scale):
    model.model.embed_tokens.weight[::9, channels] *= scale


TRADES = [_trade_in_norms, _trade_in_values, _trade_in_keys, _trade_in_mlp, _trade_in_head]


def model_with(changes, channels, scale):
    model = busy_model(torch.bfloat16, position_embedding="rotary", head_modes=None, initializer_range=0.1, **TILED)
    for change in changes:
        change(model, channels, scale)
    return model


@pytest.mark.parametrize("change", [*TRADES, _grow_norms, _grow_some_tokens])
@pytest.mark.parametrize(("some", "scale"), [("one", 2**12), ("half", 2**8), ("one", 2**-24)])
def test_whole_layers(change, some, scale):
    assert_follows_plain_torch(model_with([change], SOME[some], scale), IDS, [150, 1, 29], MASK)


def test_attention_and_products_in_layers_that_torch_runs():
    model = model_with(TRADES, SOME["one"], 2**16)
    model.model.layers[0].register_forward_hook(lambda *_: None)
    with counting_products() as products:
        assert_follows_plain_torch(model, IDS, [150, 1, 29], MASK, counting_attention)
    assert products


def test_an_audit(monkeypatch):
    model, tokens = model_with(TRADES, SOME["one"], 2**16), random_ids(60)

    def gradients(model):
        return flip_gradients(
            model, model.config.plan.dense(), tokens, lambda rows, first: tokens[first : first + len(rows), None]
        ).double()

    model.config.local_window = 16
    actual = gradients(model)
    monkeypatch.setenv("STRATA_KERNELS", "0")
    plain, exact = gradients(model), gradients(model.float())
    assert not torch.equal(actual, plain)
    assert (actual - exact).norm() <= 1.5 * (plain - exact).norm()
