"""One token's step with bits in plain torch: its results are the general path's, from far fewer operators."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from strata import attention_strata, backend_strata
from strata.attention_strata import Scoring

from helpers.joined import Counting, mixed_model
from helpers.tiny import assert_same, chunked_logits, left_pad, random_ids


@given(
    seed=st.integers(0, 999),
    head_dim=st.sampled_from([6, 8, 64]),
    second=st.sampled_from([24, 39, 48]),
    scored=st.booleans(),
)
def test_single_tokens_equal_one_whole_pass(seed, head_dim, second, scored):
    model, (ids, mask) = mixed_model(seed, head_dim=head_dim), left_pad([random_ids(48), random_ids(second, seed=1)])
    scoring = Scoring(2.0, torch.randn(6, dtype=torch.float64)) if scored else None
    for router in model.model.routers:
        router.register_forward_pre_hook(lambda _, given: (*given[:4], scoring))
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(attention_strata, "PIECE", 16)
        found = chunked_logits(model, ids, [26, *[1] * 9, 2, *[1] * 11], mask)
        assert_same(found[mask.bool()], model(ids, mask, use_cache=False).logits[mask.bool()])


def test_a_token_takes_under_a_third_of_the_general_paths_operators(monkeypatch):
    model, ids = mixed_model(0, head_dim=64, exact_window=16, head_windows=None, local_window=99), random_ids(1, 72)

    def launches():
        chunked_logits(model, ids[:, :40], [40], cache=(cache := model.new_cache(72)))
        with Counting() as counted:
            chunked_logits(model, ids, [1], cache=cache)
        return counted.launches

    joined = launches()
    monkeypatch.setattr(backend_strata, "is_joined_token", lambda call: False)
    assert joined < launches() / 3


@pytest.mark.parametrize("sizes", [[700], [2, 698], [150, 400, 150], [100, 50, 550]])
def test_blocks_that_share_a_mask_equal_those_that_make_their_own(sizes, monkeypatch):
    model, ids = mixed_model(3, head_windows=[[4, 200, 1000]] * 4), random_ids(1, 700)
    shared = chunked_logits(model, ids, sizes)
    monkeypatch.setattr(attention_strata._BlockMasks, "_lender", lambda *_: None)
    assert_same(shared, chunked_logits(model, ids, sizes))
