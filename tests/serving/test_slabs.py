"""Heads packed into slabs: each has a place of its own, and little room is lost."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata.serving.slabs import Kind, Sizing, Slabs, parts_of

from helpers.tiny import tiny_config

SIZING = Sizing(block_size=32, context=32768, in_flight=2048)


def config_of(layers, kv_heads, share, windows, seed=0):
    rng, count = random.Random(seed), layers * kv_heads
    local = {head: rng.choice(windows) for head in rng.sample(range(count), round(share * count))}
    rows = [[local.get(layer * kv_heads + head) for head in range(kv_heads)] for layer in range(layers)]
    modes = [["LOCAL" if window else "GLOBAL" for window in row] for row in rows]
    sizes = {"num_hidden_layers": layers, "num_attention_heads": kv_heads, "num_key_value_heads": kv_heads}
    return tiny_config(head_modes=modes, head_windows=rows, sink_tokens=32, **sizes)


@given(st.integers(1, 6), st.sampled_from([1, 2, 8]), st.floats(0, 1), st.sampled_from([1, 2, 4]), st.integers(0, 99))
def test_every_head_of_every_rank_has_a_place_of_its_own_in_a_slab_of_its_kind(layers, kv_heads, share, ranks, seed):
    config = config_of(layers, kv_heads, share, (64, 256, 1024), seed)
    slabs, own_heads = Slabs.of(config, ranks, SIZING), max(kv_heads // ranks, 1)
    for rank, places in enumerate(slabs.places):
        taken, kinds = set(), {}
        for part, (slab, offset) in places.items():
            assert slab < slabs.counts[part.kind]
            assert offset + len(part.heads) <= slabs.width
            taken |= {(part.kind, slab, offset + index) for index in range(len(part.heads))}
            kinds |= {(part.layer, head): part.kind for head in part.heads}
        assert len(taken) == len(kinds) == layers * own_heads
        for (layer, head), kind in kinds.items():
            window = config.head_windows[layer][rank * kv_heads // ranks + head]
            assert kind == (Kind(window, 32) if window else Kind(None, 0))


@pytest.mark.parametrize("share", [0.25, 0.4, 0.5, 0.75])
@pytest.mark.parametrize(("layers", "kv_heads", "windows"), [(30, 3, (1024,)), (32, 8, (256, 1024, 4096))])
def test_a_request_takes_at_most_a_tenth_more_than_its_heads_need(layers, kv_heads, windows, share):
    config = config_of(layers, kv_heads, share, windows)
    needed = sum(len(part.heads) * SIZING.blocks(part.kind) for part in parts_of(config, 0, 1, SIZING.context))
    assert needed <= Slabs.of(config, 1, SIZING).request_size(SIZING) <= 1.1 * needed


def test_a_window_that_drops_nothing_within_the_context_is_global():
    config = config_of(1, 2, 1, (96,))
    assert [part.kind for part in parts_of(config, 0, 1, 128)] == [Kind(None, 0)]
    assert [part.kind for part in parts_of(config, 0, 1, 129)] == [Kind(96, 32)]
