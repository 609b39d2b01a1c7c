"""Heads packed into slabs: each has a place of its own, and little room is lost."""

import json
import random
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from strata.plan_strata import AttentionLayer, HeadSpec, Plan, PlanFields
from strata.serving.slabs import CHUNKS, Kind, Sizing, choose_chunk, find_layout, reserved_bytes, tenants_of

SIZING = Sizing(context=32768, itemsize=2)
BITS = ((2, 2), (3, 2), (4, 3), (6, 5))


def plan_of(layers, kv_heads, share, windows, bits=(None,), seed=0):
    rng = random.Random(seed)
    heads = [
        [HeadSpec(rng.choice(windows) if rng.random() < share else None, rng.choice(bits)) for _ in range(kv_heads)]
        for _ in range(layers)
    ]
    fields = PlanFields(sink_tokens=4, exact_window=32)
    return Plan((AttentionLayer(kv_heads, kv_heads, 64),) * layers, fields).with_heads(heads)


@given(st.integers(1, 6), st.sampled_from([1, 2, 8]), st.floats(0, 1), st.sampled_from([1, 2, 4]), st.integers(0, 99))
def test_every_head_of_every_rank_has_bytes_of_its_own_in_a_slab_that_keeps_its_tokens(
    layers, kv_heads, share, ranks, seed
):
    plan = plan_of(layers, kv_heads, share, (9, 256, 1024), (None, *BITS), seed)
    layout = find_layout(plan, ranks, SIZING)
    for rank, places in enumerate(layout.places):
        tenants, spans = tenants_of(plan, rank, ranks, SIZING), [[] for _ in layout.slabs]
        assert sum(not tenant.is_quantized for tenant in places) == layers * max(kv_heads // ranks, 1)
        for tenant, (slab, offset) in places.items():
            head, kept = plan.heads[tenant.layer][rank * kv_heads // ranks + tenant.head], layout.slabs[slab].kind
            window = head.window or SIZING.context
            if tenant.is_quantized:
                assert ((kept.window or SIZING.context) >= window, kept.is_exact) == (True, False)
            elif kept.window:
                assert (kept.window >= min(window, 32 if head.bits else window), kept.sinks) == (True, 4)
            spans[slab].append((offset, offset + tenants[tenant][1]))
        for slab, taken in zip(layout.slabs, spans, strict=True):
            ends = [*sorted(taken), (layout.page_bytes / slab.block_size, None)]
            assert all(before[1] <= after[0] for before, after in pairwise(ends))


@pytest.mark.parametrize(
    ("layers", "kv_heads", "share", "windows", "bits"),
    [
        (30, 3, 0.25, (1024,), (None,)),
        (32, 8, 0.75, (256, 1024, 4096), (None,)),
        (32, 8, 0.8, tuple(2**power for power in range(5, 15)), BITS),  # every window of `shrink`
    ],
)
def test_blocks_and_the_tokens_in_flight_add_little_to_the_plan(layers, kv_heads, share, windows, bits):
    plan = plan_of(layers, kv_heads, share, windows, bits)
    needed = plan.nbytes(SIZING.context, torch.bfloat16)
    assert needed <= find_layout(plan, 1, SIZING).request_bytes(SIZING) <= (1.15 if plan.quantizer else 1.1) * needed


@pytest.mark.parametrize("name", ["smollm2-shrunk", "smollm2-ten"])
def test_the_stored_plan_holds_eight_times_the_requests(name):
    content = json.loads((Path(__file__).parents[2] / "benchmarks/results" / name / "plan.json").read_text())
    fields = PlanFields(**{key: content[key] for key in PlanFields._fields if key in content})
    plan = Plan((AttentionLayer(3, 9, 64),) * 30, fields)
    assert plan.dense().nbytes(8192, torch.bfloat16) / reserved_bytes(plan, 1, Sizing(8192, 2)) >= 8


def test_chunks_are_as_long_as_keeps_most_of_the_saving():
    plans = [plan_of(4, 4, share, (256,)) for share in (0.5, 1)]
    assert [choose_chunk(plan, 1, SIZING) for plan in plans] == [CHUNKS[-1], CHUNKS[0]]


def test_a_window_that_drops_nothing_within_the_context_is_global():
    plan = plan_of(1, 1, 1, (124,))
    assert [slab.kind for slab in find_layout(plan, 1, Sizing(128, 2)).slabs] == [Kind(None)]
    assert [slab.kind for slab in find_layout(plan, 1, Sizing(129, 2)).slabs] == [Kind(124, 4, is_exact=True)]
