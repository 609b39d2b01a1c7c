"""The confirmations measure what they say, and can fail."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import MIXED, oracle_logits, random_ids, tiny_model

from strata import StrataError
from strata.corpus import Window
from strata.eval.kv import kv_size
from strata.eval.perplexity import confirm_perplexity
from strata.eval.planting import ProbeGrid
from strata.eval.retrieval import confirm_retrieval, summarize_hits

VOCABULARY = np.arange(1, 97)


def windows(count=8, length=64):
    return [Window(tokens, f"text{i}", f"tokens{i}") for i, tokens in enumerate(random_ids(count, length))]


def test_perplexity_equals_a_direct_computation_without_a_window_of_logits():
    model, documents = tiny_model(), windows(length=300)
    ids = torch.stack([window.tokens for window in documents])
    reference, candidate = (
        torch.nn.functional.cross_entropy(oracle_logits(m, ids)[:, :-1].mT, ids[:, 1:], reduction="none")
        for m in (tiny_model(head_modes=None), model)
    )
    rows = []
    model.lm_head.register_forward_hook(lambda _, args, logits: rows.append(len(logits)))
    result = confirm_perplexity(model, documents)
    assert (result.documents, result.tokens, max(rows), model.config.head_modes) == (8, 8 * 299, 256, MIXED)
    assert result.reference == pytest.approx(reference.mean().exp().item())
    assert result.candidate == pytest.approx(candidate.mean().exp().item())
    assert result.ratio == pytest.approx(result.candidate / result.reference)
    assert result.second_half_ratio == pytest.approx((candidate - reference)[:, 149:].mean().exp().item())
    assert result.interval[0] < result.ratio < result.interval[1]


def test_the_upper_end_decides_not_the_ratio():
    model = tiny_model()
    result = confirm_perplexity(model, windows())
    assert not confirm_perplexity(model, windows(), margin=(result.ratio + result.interval[1]) / 2).passed
    assert confirm_perplexity(model, windows(), margin=result.interval[1] + 1e-6).passed


@pytest.mark.parametrize("confirm", [confirm_perplexity, lambda *a, **k: confirm_retrieval(*a, VOCABULARY, **k)])
@pytest.mark.parametrize(
    ("overrides", "count", "used", "message"),
    [
        ({"local_window": 61}, 8, [], "No scored position"),
        ({"head_modes": None}, 8, [], "Every head is global"),
        ({}, 7, [], "at least 8 documents"),
        ({}, 8, ["text2"], "document 3 was used to select"),
        ({}, 8, ["tokens0"], "document 1 was used to select"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(confirm, overrides, count, used, message):
    with pytest.raises(StrataError, match=message):
        confirm(tiny_model(**overrides), windows(count), selection_hashes=used)


def test_a_loss_that_is_not_finite_is_an_error():
    model = tiny_model()
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(StrataError, match="not finite"):
        confirm_perplexity(model, windows())


@given(st.integers(48, 3000), st.floats(0.01, 0.5), st.integers(0, 6))
def test_every_scored_token_has_one_earlier_copy_that_a_local_head_cannot_see(context, share, sinks):
    window = max(int(context * share), 1)
    grid = ProbeGrid(context, window, sinks)
    probe = grid.plant(torch.zeros(context, dtype=torch.long), np.arange(1, 50000), np.random.default_rng(0))
    copies = probe.scored - probe.distances
    assert len(probe.scored) > 0
    for back in range(grid.cue + 1):  # the token, and the cue before it
        assert torch.equal(probe.tokens[probe.scored - back], probe.tokens[copies - back])
    assert (probe.tokens[probe.scored] > 0).all()
    assert (probe.distances - 1 >= window).all()
    assert (copies - grid.cue >= sinks).all()


def test_a_model_that_cannot_recall_gets_no_verdict():
    result = confirm_retrieval(tiny_model(), windows(length=256), VOCABULARY)
    assert (result.passed, result.retained, result.interval) == (None, None, None)
    assert result.tokens >= 1000
    assert result.reference < 0.1


@pytest.mark.parametrize(("lost", "passed"), [(40, True), (41, False)])
def test_recall_passes_from_95_percent_and_names_the_worst_distance(lost, passed):
    index = np.arange(1000)
    reference, distances = index < 800, np.where(index % 2, 200, 500)
    candidate = reference.copy()
    candidate[: 2 * lost : 2] = False
    result = summarize_hits(reference, candidate, index % 9, distances)
    assert (result.retained, result.passed, result.worst_distance) == ((800 - lost) / 800, passed, 500)
    assert result.interval[0] < result.retained < result.interval[1]


def test_reported_bytes_are_those_of_a_real_cache():
    model = tiny_model()
    kv, cache = kv_size(model.config, 300, model.dtype), model.new_cache()
    model(random_ids(1, 300), cache=cache)
    assert kv.allocated_bytes == cache.nbytes
    assert (kv.global_heads, kv.local_heads, kv.graph_heads) == (6, 5, 1)
    assert kv.ratio == kv.needed_bytes / kv.dense_bytes == (6 * 300 + 6 * 8) / (12 * 300)
