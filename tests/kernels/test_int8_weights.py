"""The CPU kernels on torchao's int8 weights, against torchao's own arithmetic."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from strata.kernels.cpu import interface

from helpers.hosted import hosted_model
from helpers.kernels import (
    DTYPES,
    busy_model,
    counting_passes,
    counting_products,
    on_any_processor,  # noqa: F401
    on_threads,
)
from helpers.tiny import assert_same, chunked_logits, left_pad, random_ids

IDS, MASK = left_pad([random_ids(40), random_ids(17, seed=1)])


@pytest.fixture(scope="module")
def torchao():
    return pytest.importorskip("torchao.quantization")


def quantized(torchao, model, config=None, only=""):
    config = config or torchao.Int8WeightOnlyConfig(set_inductor_config=False)
    torchao.quantize_(model, config, lambda module, name: isinstance(module, nn.Linear) and only in name)
    return model


def both_paths(model):
    with counting_passes() as passes:
        actual = chunked_logits(model, IDS, [30, 1, 1, 3], MASK)[MASK.bool()]
    with model.using_plain_torch():
        return actual, chunked_logits(model, IDS, [30, 1, 1, 3], MASK)[MASK.bool()], bool(passes)


@given(
    dtype=st.sampled_from(DTYPES),
    tokens=st.sampled_from([1, 2, 3, 4, 5, 6, 7, 8, 9, 50, 301]),
    inputs=st.sampled_from([1, 7, 64, 100, 1031]),
    outputs=st.sampled_from([1, 3, 33, 2100]),
    bias=st.booleans(),
    threads=st.integers(1, 3),
)
def test_a_linear_layer_equals_its_integers_times_their_scales(dtype, tokens, inputs, outputs, bias, threads):
    torch.manual_seed(tokens)
    integers, scales = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8), torch.rand(outputs) / 100 / inputs
    states, offsets = torch.randn(tokens, inputs).to(dtype), torch.randn(outputs).to(dtype)
    with on_threads(threads):
        actual = interface.linear(states, outputs, integers.data_ptr(), offsets.data_ptr() * bias, scales.data_ptr())
    torch.testing.assert_close(actual, (states.double() @ integers.double().T * scales + offsets * bias).to(dtype))


@pytest.mark.parametrize("only", ["", "layers.1.mlp"])
def test_layers_with_all_or_some_weights_in_int8_equal_torchaos(torchao, only):
    model = quantized(torchao, busy_model(qkv_bias=True, mlp_bias=True, hidden_size=41), only=only)
    actual, expected, is_whole = both_paths(model)
    assert is_whole
    assert_same(actual, expected, 2e-4)


def test_a_hosted_model_reads_them_in_place_too(torchao):
    model = quantized(torchao, hosted_model("gemma2"), only="layers")
    with counting_products() as calls:
        actual, expected, _ = both_paths(model)
    assert calls.count(model.stock.config.intermediate_size) >= 2 * model.config.num_hidden_layers
    assert_same(actual, expected, 2e-4)


def test_bfloat16_does_as_well_as_torchaos(torchao):
    model = busy_model(torch.bfloat16)
    actual, plain, is_whole = both_paths(quantized(torchao, model))
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.weight = nn.Parameter(module.weight.dequantize(torch.float32))
    exact = both_paths(model.double())[1]
    assert is_whole
    assert (actual - exact).norm() <= 1.5 * (plain - exact).norm()


def test_new_integers_and_scales_are_seen_at_once(torchao):
    model = quantized(torchao, busy_model())
    before, weight = both_paths(model)[0], model.model.layers[1].mlp.up_proj.weight
    for change in (
        lambda: setattr(weight, "scale", 2 * weight.scale),
        lambda: setattr(weight.qdata, "data", -weight.qdata),
    ):
        change()
        actual, expected, is_whole = both_paths(model)
        assert is_whole
        assert not torch.allclose(actual, before, atol=1e-3)
        assert_same(before := actual, expected, 2e-4)


@pytest.mark.parametrize("kind", ["groups", "activations", "scaled inputs"])
def test_other_kinds_of_int8_are_left_to_torchao(torchao, kind):
    config = {
        "groups": torchao.Int8WeightOnlyConfig(granularity=torchao.PerGroup(4), set_inductor_config=False),
        "activations": torchao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False),
    }.get(kind)
    model = quantized(torchao, busy_model(), config, "layers.1.mlp.up")
    if config is None:
        model(IDS)
        model.model.layers[1].mlp.up_proj.weight.act_pre_scale = torch.tensor(2.0)
    assert not both_paths(model)[2]
