"""A first step with bits in plain torch: its results are the general path's, from fewer and quicker operators."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from strata import attention_strata, backend_strata, sdpa_strata
from strata.sdpa_strata import attention_by_products, fused_attention

from helpers.joined import Counting, mixed_model
from helpers.tiny import assert_same, chunked_logits, left_pad, random_ids


def read(model, ids, mask):
    logits = chunked_logits(model, ids, [ids.shape[1]], mask, cache=(cache := model.new_cache()))
    stores = [store for layer in cache.layers for part in layer.parts for store in part.stores]
    return logits[mask.bool()], [state for store in stores for state in store.states]


@given(
    seed=st.integers(0, 999),
    head_dim=st.sampled_from([6, 8, 64]),
    lengths=st.sampled_from([(48,), (48, 48), (48, 3), (20, 39), (150,)]),
)
def test_the_logits_and_the_stored_bytes_are_the_general_paths(seed, head_dim, lengths):
    model = mixed_model(seed, head_dim=head_dim)
    ids, mask = left_pad([random_ids(length, seed=row) for row, length in enumerate(lengths)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention_strata, "PIECE", 16)
        logits, states = read(model, ids, mask)
        patch.setattr(backend_strata, "is_joined_prompt", lambda call: False)
        expected, stored = read(model, ids, mask)
    assert_same(logits, expected)
    assert [state.shape for state in states] == [state.shape for state in stored]
    for pair in zip(states, stored, strict=True) if len(set(lengths)) == 1 else ():
        torch.testing.assert_close(*pair)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_autocast_keeps_a_prompt_and_a_token_near_their_results_without_it(dtype):
    model, ids = mixed_model(0, head_dim=64, head_bits=[[[8, 8]] * 3] * 4).to(dtype), random_ids(1, 60)
    with model.using_plain_torch():
        expected = chunked_logits(model, ids, [56, 1, 1, 1, 1])
        with torch.autocast("cpu"):
            assert error(chunked_logits(model, ids, [56, 1, 1, 1, 1]), expected.double()) < 0.05


def test_a_prompt_takes_far_fewer_operators_than_the_general_path(monkeypatch):
    model, ids = mixed_model(1, head_dim=64, head_windows=[[100, 200, 300]] * 4), random_ids(1, 72)

    def launches():
        chunked_logits(model, ids, [72])
        with Counting() as counted:
            chunked_logits(model, ids, [72])
        return counted.launches

    joined = launches()
    monkeypatch.setattr(backend_strata, "is_joined_prompt", lambda call: False)
    assert joined < 0.7 * launches()


def error(found, expected):
    return float((found.double() - expected).norm() / expected.norm())


@pytest.mark.parametrize("most", [2**22, 2 * 2 * 40 * 90, 1])
def test_products_lose_about_as_little_as_sdpa_where_all_scores_are_large(most, monkeypatch):
    monkeypatch.setattr(sdpa_strata, "_MAX_SCORES", most)
    query, keys, values = (torch.randn(2, heads, count, 64).bfloat16() for heads, count in ((6, 40), (3, 90), (3, 90)))
    query[..., 0], keys[..., 0] = 24, 24
    mask = torch.full((2, 40, 90), -torch.inf, dtype=torch.bfloat16).triu(51)
    mask[1, :, 5:20] = -torch.inf
    exact = attention_strata.Part([keys, values], None, None, sinks=1)
    expected = fused_attention(query.double(), [keys.double(), values.double()], 0.0, mask.double())
    lost = error(fused_attention(query, [keys, values], 0.0, mask), expected)
    baseline = attention_strata._baseline(query, exact)
    assert error(attention_by_products(query, [keys, values], mask, baseline), expected) < 2.5 * lost
    assert error(attention_by_products(query, [keys, values], mask, 0 * baseline), expected) > 10 * lost


@pytest.mark.parametrize("sizes", [[300], [100, 200], [3, 297]])
@pytest.mark.parametrize("second", [300, 170])
def test_a_model_attends_alike_by_products_and_by_sdpa(sizes, second, monkeypatch):
    model = mixed_model(2, head_dim=64, head_windows=[[9, 140, 1000]] * 4).bfloat16()
    ids, mask = left_pad([random_ids(300), random_ids(second, seed=1)])
    calls, found = [], {}
    monkeypatch.setattr(
        attention_strata, "attention_by_products", lambda *given: calls.append(1) or attention_by_products(*given)
    )
    model.model.routers[0].register_forward_hook(lambda _, given, output: found[prefers].append(output))
    for prefers in (False, True):
        monkeypatch.setattr(sdpa_strata, "PREFERS_PRODUCTS", prefers)
        found[prefers] = []
        with model.using_plain_torch():
            chunked_logits(model, ids, sizes, mask)
        assert bool(calls) == (prefers and torch.backends.mkldnn.is_available())
    products, fused = (torch.cat(found[way], 2).transpose(1, 2)[mask.bool()] for way in (True, False))
    torch.testing.assert_close(products, fused, rtol=0, atol=2**-6 * float(fused.abs().max()))
