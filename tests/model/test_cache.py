"""The saving is physical, and the cache survives what callers do to it."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache

from strata import StrataError

from helpers.tiny import ALL_LOCAL, assert_same, chunked_logits, left_pad, oracle_logits, random_ids, tiny_model

SLOT = 2 * 8 * 8  # bytes for one token of one head: key and value, head_dim, float64
GLOBAL_HEADS = LOCAL_HEADS = 6


def storages(root):
    """Bytes of every storage that can be reached from `root`, found without asking the cache. Not the token ids."""
    found, seen, stack = {}, set(), [root]
    while stack:
        item = stack.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if torch.is_tensor(item) and item.dtype != torch.long:
            found[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        elif isinstance(item, list | tuple):
            stack.extend(item)
        elif hasattr(item, "__dict__"):
            stack.extend(vars(item).values())
    return found


def stored_bytes(cache):
    return sum(storages(cache).values())


def filled(model, ids, sizes=None, mask=None, **options):
    cache = model.new_cache(**options)
    chunked_logits(model, ids, sizes or [ids.shape[1]], mask, cache)
    return cache


@pytest.mark.parametrize(("sizes", "slots"), [([300], 300), ([64], 300), ([299, 1], 309)])
def test_local_heads_hold_a_window_and_global_heads_their_tokens(sizes, slots):
    cache = filled(tiny_model(), random_ids(1, 300), sizes)
    assert stored_bytes(cache) == cache.nbytes == (GLOBAL_HEADS * slots + LOCAL_HEADS * 8) * SLOT
    assert cache.get_seq_length() == 300


def test_no_head_holds_more_than_the_context():
    cache = filled(tiny_model(max_position_embeddings=40, local_window=100), random_ids(1, 40), [38, 1, 1])
    assert stored_bytes(cache) == (GLOBAL_HEADS + LOCAL_HEADS) * 40 * SLOT


def test_the_release_plan_holds_78_125_percent_of_the_dense_bytes():
    flat = ["LOCAL" if i % 4 == 0 and i < 4 * 81 else "GLOBAL" for i in range(369)] + ["LOCAL_GRAPH"] * 15
    assert [flat.count(mode) for mode in ("GLOBAL", "LOCAL", "LOCAL_GRAPH")] == [288, 81, 15]
    model = tiny_model(
        torch.float32,
        head_modes=[flat[i : i + 16] for i in range(0, 384, 16)],
        num_hidden_layers=24,
        num_attention_heads=16,
        num_key_value_heads=16,
        head_dim=2,
        max_position_embeddings=8192,
        local_window=1024,
        sink_tokens=0,
    )
    dense = 384 * 8192 * 2 * 2 * 4
    ids = random_ids(1, 8192)
    cache = filled(model, ids[:, :8160])
    chunked_logits(model, ids, [1], cache=cache)
    assert (cache.get_seq_length(), stored_bytes(cache) / dense) == (8192, 0.78125)


def test_decoding_writes_in_place_until_the_spare_slots_are_filled():
    model, ids = tiny_model(), random_ids(1, 330)
    cache = filled(model, ids[:, :321], [320, 1])
    before = storages(cache)
    chunked_logits(model, ids, [1], cache=cache)
    assert storages(cache) == before


def test_max_cache_len_preallocates_and_a_ring_stays_its_window():
    model, ids = tiny_model(), random_ids(1, 300)
    cache = filled(model, ids[:, :10], max_cache_len=700)
    assert stored_bytes(cache) == (GLOBAL_HEADS * 700 + LOCAL_HEADS * 8) * SLOT
    assert_same(chunked_logits(model, ids, [100], cache=cache), oracle_logits(model, ids)[:, 10:])


@given(
    st.integers(1, 7),
    st.integers(0, 3),
    st.booleans(),
    st.lists(st.tuples(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.floats(0, 1)), min_size=1, max_size=5),
)
def test_rollback_leaves_no_trace_of_the_drafts(window, sinks, padded, rounds):
    model = tiny_model(local_window=window, sink_tokens=sinks)
    cache = model.new_cache()
    cache.activate_past_recording()
    ids, mask = random_ids(2, 0), torch.ones(2, 0, dtype=torch.bool)
    for seed, (sizes, share) in enumerate(rounds):
        drafts = random_ids(2, sum(sizes), seed=seed)
        ids, mask = torch.cat([ids, drafts], 1), torch.cat([mask, (drafts % 3 > 0) | (not padded)], 1)
        chunked_logits(model, ids, sizes, mask, cache)
        kept = ids.shape[1] - round(share * sum(sizes))
        cache.crop(torch.tensor(kept - ids.shape[1]))
        ids, mask = ids[:, :kept], mask[:, :kept]
        assert cache.get_seq_length() == kept
        assert cache.nbytes <= 2 * (GLOBAL_HEADS * (kept + kept // 32) + LOCAL_HEADS * (window + sinks)) * SLOT
    ids, mask = torch.cat([ids, random_ids(2, 3)], 1), torch.cat([mask, torch.ones(2, 3, dtype=torch.bool)], 1)
    logits = chunked_logits(model, ids, [1], mask, cache)
    for row, real in enumerate(mask):
        assert_same(logits[row], oracle_logits(model, ids[row, real][None])[0, -3:])


@pytest.mark.parametrize(("logits_to_keep", "extra"), [(5, 5), (0, 32)])
def test_recording_never_keeps_the_whole_prompt(logits_to_keep, extra):
    model = tiny_model(head_modes=ALL_LOCAL)
    cache = model.new_cache()
    cache.activate_past_recording()
    with torch.no_grad():
        model(random_ids(1, 500), cache=cache, logits_to_keep=logits_to_keep)
    assert stored_bytes(cache) == 12 * (8 + extra) * SLOT
    cache.crop(0)
    assert stored_bytes(cache) == 12 * 8 * SLOT


def test_crop_needs_no_recording_while_nothing_was_evicted_and_frees_slots():
    model, ids = tiny_model(local_window=700), random_ids(1, 600)
    cache = filled(model, ids)
    cache.crop(-590)
    assert stored_bytes(cache) == (GLOBAL_HEADS + LOCAL_HEADS) * 10 * SLOT
    assert_same(chunked_logits(model, ids[:, :30], [1, 7], cache=cache), oracle_logits(model, ids[:, :30])[:, 10:])


@pytest.mark.parametrize(("amount", "message"), [(-3, "activate_past_recording"), (4, "minus"), (-21, "minus")])
def test_an_impossible_crop_is_refused_and_changes_nothing(amount, message):
    model, ids = tiny_model(), random_ids(1, 22)
    cache = filled(model, ids[:, :20])
    with pytest.raises(StrataError, match=message):
        cache.crop(amount)
    assert_same(chunked_logits(model, ids, [1], cache=cache), oracle_logits(model, ids)[:, 20:])


def test_rows_can_be_repeated_and_reordered():
    model = tiny_model()
    ids, mask = left_pad([random_ids(20), random_ids(9, seed=1)])
    expected = chunked_logits(model, ids, [20], mask)
    cache = filled(model, ids[:, :17], mask=mask)
    cache.batch_repeat_interleave(2)
    cache.reorder_cache(torch.tensor([3, 0, 2]))
    rows = [1, 0, 1]
    assert_same(chunked_logits(model, ids[rows], [1], mask[rows], cache), expected[rows, 17:])


def test_a_copy_is_independent_and_reset_frees_everything():
    model, ids = tiny_model(), random_ids(1, 20)
    cache = filled(model, ids[:, :15])
    twin = copy.deepcopy(cache)
    chunked_logits(model, random_ids(1, 30, seed=5), [1], cache=cache)
    cache.reset()
    assert (stored_bytes(cache), cache.get_seq_length()) == (0, 0)
    assert_same(chunked_logits(model, ids, [1], cache=twin), oracle_logits(model, ids)[:, 15:])
    assert_same(chunked_logits(model, ids, [4], cache=cache), oracle_logits(model, ids))


def test_a_cache_filled_in_inference_mode_works_outside_it():
    model, ids = tiny_model(), random_ids(1, 20)
    with torch.inference_mode():
        cache = filled(model, ids[:, :15])
    assert_same(chunked_logits(model, ids, [1], cache=cache), oracle_logits(model, ids)[:, 15:])


def test_a_cache_that_does_not_fit_the_call_is_refused():
    model, ids = tiny_model(), random_ids(1, 10)
    cache = filled(model, ids)
    with pytest.raises(StrataError, match="DynamicCache"):
        model(ids, cache=DynamicCache())
    with pytest.raises(StrataError, match="holds 1 rows"):
        model(random_ids(2, 1), cache=cache)
    with pytest.raises(StrataError, match="differs from the mask"):
        model(ids[:, :1], torch.arange(11)[None] > 0, cache=cache)
    with pytest.raises(StrataError, match="already holds 10"):
        model(ids, position_ids=torch.arange(10)[None], cache=cache)
    with pytest.raises(StrataError, match="other head modes"):
        model.set_head_modes(None)(ids, cache=cache)


def test_a_half_written_cache_is_refused():
    model, ids = tiny_model(), random_ids(1, 10)
    cache = filled(model, ids)

    def fail(*_):
        raise MemoryError

    with model.model.layers[2].register_forward_hook(fail), pytest.raises(MemoryError):
        model(ids, cache=cache)
    with pytest.raises(StrataError, match="stopped while"):
        model(ids, cache=cache)
