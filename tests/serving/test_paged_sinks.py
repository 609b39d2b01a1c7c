"""Both ways to attend over sinks in pages, against the visibility rule. Freed and unwritten slots hold NaN."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from strata.serving import gathering
from strata.serving.sink_blocks import chunks_of, move_sinks

from helpers.tiny import assert_same, masked_attention

BLOCK, COLUMNS = 4, 24
REQUESTS = st.lists(st.tuples(st.integers(0, 50), st.sampled_from([0, 1, 1, 7, 40])), min_size=1, max_size=5)


def chunks_for(requests):
    """Each has its cached tokens and its queries."""
    return chunks_of([0, *accumulate(new for _, new in requests)], [cached + new for cached, new in requests])


def is_held(position, cached, window, sinks):
    return window is None or position < sinks or position > cached - window


@given(REQUESTS, st.integers(BLOCK, 30), st.sampled_from([BLOCK, 3 * BLOCK]))
def test_a_sliding_window_over_the_moved_blocks_sees_the_window_and_the_sinks(requests, window, sinks):
    table = torch.arange(len(requests) * COLUMNS).view(-1, COLUMNS)
    batch, seen = move_sinks(chunks_for(requests), table, window, sinks, BLOCK), []
    for count, end, blocks in zip(batch.query_starts.diff(), batch.lengths, batch.block_table, strict=True):
        slots = (blocks[:, None] * BLOCK + torch.arange(BLOCK)).flatten().tolist()
        seen += [sorted(slots[max(i + 1 - window - sinks, 0) : i + 1]) for i in range(end - count, end)]
    assert seen == [
        [request * COLUMNS * BLOCK + j for j in range(i + 1) if i - j < window or j < sinks]
        for request, (cached, new) in enumerate(requests)
        for i in range(cached, cached + new)
    ]


@given(REQUESTS, st.none() | st.integers(1, 30), st.integers(0, 9))
def test_gathered_attention_is_the_masked_one_and_reads_only_held_slots(requests, window, sinks):
    table = 1 + torch.randperm(len(requests) * COLUMNS).view(-1, COLUMNS)
    pages = torch.full((table.numel() + 1, 3, BLOCK, 10), torch.nan, dtype=torch.float64)[:, 1:]  # a slab's slice
    queries, expected = [], []
    for blocks, (cached, new) in zip(table, requests, strict=True):
        query, keys, values = (torch.randn(cached + new, heads, 5, dtype=torch.float64) for heads in (4, 2, 2))
        held = [j for j in range(cached + new) if is_held(j, cached, window, sinks)]
        slots = torch.tensor([blocks[j // BLOCK] * BLOCK + j % BLOCK for j in held], dtype=torch.int64)
        gathering.write(pages, keys[held], values[held], slots, None)
        whole = [states.transpose(0, 1)[None] for states in (query, keys, values)]
        modes = ["LOCAL" if window else "GLOBAL"] * 2
        expected.append(masked_attention(*whole, modes, window or 1, sinks)[0].transpose(0, 1)[cached:])
        queries.append(query[cached:])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gathering, "_QUERIES", 16)
        patch.setattr(gathering, "_KEYS", 64)
        gathers = list(gathering.plan_gathers(chunks_for(requests), table, window, sinks, BLOCK))
    output = torch.full_like(query := torch.cat(queries), torch.nan)
    gathering.attend(query, pages, gathers, gathering.Scoring(5**-0.5), None, output)
    assert_same(output, torch.cat(expected))


def test_padding_leaves_only_zeros_and_fp8_saturates():
    pages, states = torch.ones(2, 1, 2, 2, dtype=torch.uint8), torch.tensor([torch.nan, -1e6]).view(2, 1, 1)
    gathering.write(pages, states, states, torch.tensor([-1, 3]), torch.float8_e4m3fn)
    assert pages[0, 0].tolist() == [[0, 0], [1, 1]]
    assert pages[1, 0, 1].view(torch.float8_e4m3fn).tolist() == [-448, -448]
