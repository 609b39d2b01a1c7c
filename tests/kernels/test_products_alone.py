"""The CPU kernels' linear layers inside layers that torch runs."""

import threading

import pytest
import torch
from torch.nn import functional as F
from torch.overrides import _get_current_function_mode_stack

from strata.kernels import cpu_backend
from strata.kernels.cpu import frozen
from strata.kernels.cpu_backend import patch_linear

from helpers.hosted import hosted_model
from helpers.kernels import busy_model, counting_attention, counting_products, on_any_processor  # noqa: F401
from helpers.tiny import assert_same, chunked_logits, left_pad, random_ids

IDS, MASK = left_pad([random_ids(70), random_ids(31, seed=1)])


def logits_of(model):
    return chunked_logits(model, IDS, [60, 1, 1, 4], MASK)[MASK.bool()]


def with_hook(model, hook):
    model.model.layers[0].mlp.up_proj.register_forward_hook(hook)
    return model


@pytest.mark.parametrize("family", ["gpt_neox", "gemma2", "mixtral", "qwen3_5_text", None])
def test_hosted_and_hooked_layers_equal_plain_torch(family):
    model = hosted_model(family) if family else with_hook(busy_model(), lambda module, args, output: 2 * output)
    with counting_products() as products, counting_attention() as attention:
        actual = logits_of(model)
        assert attention
        assert len(set(products)) > 1
        assert model.config.vocab_size in products
        products.clear()
        with model.using_plain_torch():
            assert_same(actual, logits_of(model), 2e-4)
    assert not products


@pytest.mark.parametrize(("has_bfloat16", "taken"), [(False, [0, 0, 1, 1, 1]), (True, [0, 1, 1, 0, 1])])
def test_a_step_takes_the_kernels_only_at_the_sizes_where_they_gain(has_bfloat16, taken, monkeypatch):
    for module in (cpu_backend, frozen):
        monkeypatch.setattr(module, "HAS_BFLOAT16", has_bfloat16)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)

    def is_taken(tokens, size):
        with patch_linear(torch.empty(1, tokens, 1), torch.bfloat16, size):
            return bool(_get_current_function_mode_stack())

    assert [is_taken(*step) for step in ((1, 256), (1, 576), (32, 576), (33, 576), (1, 2048))] == taken


def test_whatever_is_not_a_plain_product_stays_with_torch():
    inputs, weight, bias = torch.randn(3, 8), torch.randn(5, 8), torch.randn(10)
    others = [
        (inputs, weight.T.contiguous().T),
        (inputs, weight, bias[::2]),
        (inputs, weight, bias[:1]),
        (inputs, weight[0]),
        (inputs[:0], weight),
        (inputs.double(), weight.double()),
    ]
    expected = [F.linear(*arguments) for arguments in others]
    with counting_products() as products, patch_linear(inputs, torch.float32, 8):
        assert all(
            torch.equal(F.linear(*arguments), product) for arguments, product in zip(others, expected, strict=True)
        )
        with torch.enable_grad():
            assert F.linear(inputs, weight.clone().requires_grad_()).requires_grad
        with torch.autocast("cpu"):
            assert F.linear(inputs, weight).dtype == torch.bfloat16
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            F.linear(inputs[:, :4], weight)
        (thread := threading.Thread(target=torch.no_grad()(F.linear), args=(inputs, weight))).start()
        thread.join()
        assert not products
        assert_same(F.linear(inputs.T.contiguous().T, weight, bias[:5]), inputs @ weight.T + bias[:5], 1e-5)
    assert products == [5]


def test_an_error_in_a_layer_leaves_no_mode_behind():
    with counting_products(), pytest.raises(ZeroDivisionError):
        with_hook(busy_model(), lambda *args: 1 / 0)(IDS)
    assert not _get_current_function_mode_stack()
