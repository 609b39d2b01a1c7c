"""Continuations that read one cache in place, against each on a copy of its own."""

import copy

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from strata.kernels.cpu_forks import forked_states
from strata.runtime.scoring import Scorer, scorer_for

from helpers.kernels import busy_model, on_any_processor, on_threads  # noqa: F401
from helpers.quantization import with_calibration
from helpers.tiny import assert_same, random_ids

SHAPE = {"head_modes": [["LOCAL", "GLOBAL", "LOCAL"]], "num_hidden_layers": 1, "head_dim": 32}


def context_of(model, tokens):
    scorer = scorer_for(model)
    return scorer, scorer.continued(random_ids(1, tokens, seed=1), None)[1]


@settings(max_examples=25)
@given(
    seen=st.sampled_from([1, 3, 20, 131, 300]),
    rows=st.sampled_from([1, 2, 7, 32]),
    width=st.sampled_from([1, 5, 23, 60, 200]),
    window=st.sampled_from([2, 45, 150]),
    exact=st.sampled_from([None, 4, 40]),
    tau=st.sampled_from([0, 0, 0.2]),
    positions=st.sampled_from(["rotary", "learned"]),
)
@example(seen=300, rows=32, width=23, window=150, exact=4, tau=0, positions="rotary")
@example(seen=3, rows=7, width=23, window=2, exact=None, tau=0, positions="learned")
def test_forks_equal_copies_and_leave_the_cache(seen, rows, width, window, exact, tau, positions):
    model = busy_model(local_window=window, position_embedding=positions, max_position_embeddings=512, **SHAPE)
    model = with_calibration(model.set_compression(4, 3, exact, tau)) if exact else model
    (scorer, cache), ids = context_of(model, seen), random_ids(rows, width)
    expected = Scorer.forked(scorer, ids, copy.deepcopy(cache), seen)
    for threads in (1, 2):
        with on_threads(threads):
            assert_same(forked_states(model.model, scorer.plan, ids, cache), expected, 2e-4)
    assert cache.get_seq_length() == seen
    assert_same(scorer.continued(ids[:1], cache)[0], expected[:1], 2e-4)


def test_in_bfloat16_they_are_as_close_to_float64_as_copies():
    model, ids = busy_model(torch.bfloat16, local_window=150, position_embedding="rotary", **SHAPE), random_ids(9, 23)
    (scorer, cache), (wide, wide_cache) = context_of(model, 300), context_of(copy.deepcopy(model).double(), 300)
    exact, copied = wide.forked(ids, wide_cache, 300), Scorer.forked(scorer, ids, cache, 300)
    assert (forked_states(model.model, scorer.plan, ids, cache) - exact).norm() < 1.2 * (copied - exact).norm()


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_scorer_copies_the_cache_only_where_the_kernels_step_aside(is_hooked, monkeypatch):
    model, ids, copies = busy_model(), random_ids(3, 5), []
    scorer, cache = context_of(model, 40)
    expected = Scorer.forked(scorer, ids, cache, 40)
    if is_hooked:
        model.model.layers[0].mlp.register_forward_hook(lambda *call: None)
    monkeypatch.setattr(copy, "deepcopy", lambda *args, real=copy.deepcopy: copies.append(1) or real(*args))
    assert_same(scorer.forked(ids, cache, 40), expected, 2e-4)
    assert bool(copies) == is_hooked
