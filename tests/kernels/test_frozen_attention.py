"""The audit's attention, both ways, against float64 on the same numbers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from strata.kernels.cpu import frozen, interface
from strata.selection.headquotient.fisher import flip_gradients

from helpers.kernels import busy_model, on_any_processor, on_threads  # noqa: F401
from helpers.tiny import assert_same, random_ids


def plain(query, keys, values, visible):
    keys, values = (state.repeat_interleave(query.shape[1] // state.shape[1], 1) for state in (keys, values))
    return (query @ keys.mT / query.shape[-1] ** 0.5).masked_fill(~visible, -torch.inf).softmax(-1) @ values


def states_of(heads, tokens, head_dim, dtype, is_transposed):
    if is_transposed:
        return torch.randn(1, tokens, heads, head_dim, dtype=dtype).transpose(1, 2)
    return torch.randn(1, heads, tokens + 3, head_dim, dtype=dtype)[:, :, :tokens]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    context=st.sampled_from([None, 0, 1, 128, 300]),
    tokens=st.sampled_from([1, 23, 49, 129, 800]),
    heads=st.tuples(st.integers(1, 2), st.sampled_from([1, 3])),
    head_dim=st.sampled_from([8, 24, 64]),
    share=st.sampled_from([0.0005, 0.5, 1]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    layouts=st.lists(st.booleans(), min_size=5, max_size=5),
    threads=st.integers(1, 2),
)
def test_the_output_and_its_gradients_equal_plain_torchs(
    context, tokens, heads, head_dim, share, dtype, layouts, threads
):
    torch.manual_seed(tokens)
    sizes = [(heads[0] * heads[1], tokens), *[(heads[0], context or 0)] * 2, *[(heads[0], tokens)] * 2]
    query, *states = (states_of(*size, head_dim, dtype, layout) for size, layout in zip(sizes, layouts, strict=True))
    visible, mask = torch.ones(tokens, tokens, dtype=torch.bool).tril(), None
    if context is not None:
        visible = torch.rand(tokens, context + tokens) < share
        visible.diagonal(context).fill_(True)
        mask = interface.tile_mask(visible, context)
    slopes = torch.randn_like(query)
    slopes[:, 1:2] = 0
    inputs = [tensor.requires_grad_() for tensor in (query, *states[2:])]
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    with torch.enable_grad(), on_threads(threads):
        found = interface.frozen_attention(query, states[:2], states[2:], mask)
        joined = (torch.cat([old, new], 2) for old, new in zip(states[:2], wide[1:], strict=True))
        expected = plain(wide[0], *joined, visible)
        gradients = torch.autograd.grad(found, inputs, slopes), torch.autograd.grad(expected, wide, slopes.double())
    for ours, true in [(found, expected), *zip(*gradients, strict=True)]:
        assert ours.dtype == dtype
        torch.testing.assert_close(ours.double(), true, atol=2e-5, rtol=2e-5 if dtype == torch.float32 else 2**-8)


@pytest.mark.parametrize("tokens", [60, 1030])
def test_a_float32_audit_takes_the_kernels_and_equals_torchs(monkeypatch, tokens):
    model, ids, calls = (
        busy_model(local_window=16, head_dim=16, max_position_embeddings=tokens),
        random_ids(tokens),
        set(),
    )
    monkeypatch.setattr(frozen, "IS_AMD", True)
    monkeypatch.setattr(frozen, "_WORTH_A_CALL", 0)
    for name in ("frozen_linear", "frozen_attention"):
        original = getattr(interface, name)
        monkeypatch.setattr(
            interface, name, lambda *args, name=name, original=original: calls.add(name) or original(*args)
        )

    def gradients():
        return flip_gradients(
            model, model.config.plan.dense(), ids, lambda log_probs, start: ids[start : start + len(log_probs), None]
        )

    found = gradients()
    assert calls == {"frozen_linear", "frozen_attention"}
    monkeypatch.setenv("STRATA_KERNELS", "0")
    expected = gradients()
    assert_same(found / expected.abs().max(), expected / expected.abs().max(), 1e-4)
