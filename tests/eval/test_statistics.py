import runpy
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from strata import StrataError
from strata.eval.statistics import compare_perplexity, ratio_of_sums

SIMULATION = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "coverage_of_intervals.py"))
simulate, coverage = SIMULATION["simulate"], SIMULATION["coverage"]


def scipy_interval(reference, candidate, tokens):
    def ratio(before, after, counts, axis):
        return np.exp((after - before).sum(axis) / counts.sum(axis))

    result = stats.bootstrap((reference, candidate, tokens), ratio, paired=True, method="percentile", rng=1)
    return np.array(result.confidence_interval)


def test_the_ratio_weighs_tokens_and_the_pairs_cancel_document_difficulty():
    rng = np.random.default_rng(0)
    tokens = rng.integers(100, 1000, 40)
    reference = tokens * rng.uniform(1, 6, 40)
    result = compare_perplexity(reference, reference + 0.01 * tokens, tokens)
    assert (result.ratio, *result.interval) == pytest.approx([np.exp(0.01)] * 3)
    assert compare_perplexity([0] * 8, [8] + [0] * 7, [793] + [1] * 7).ratio == pytest.approx(np.exp(0.01))


@pytest.mark.parametrize("documents", [30, 32, 470])
def test_the_interval_is_scipys_from_30_documents(documents):
    sample = simulate(documents, np.random.default_rng(0))
    expected = scipy_interval(*sample)
    assert compare_perplexity(*sample).interval == pytest.approx(expected, abs=0.03 * np.ptp(expected))


def test_the_interval_is_wider_than_scipys_below_30_documents():
    sample = simulate(8, np.random.default_rng(0))
    assert np.ptp(compare_perplexity(*sample).interval) > 1.15 * np.ptp(scipy_interval(*sample))


@pytest.mark.parametrize(("documents", "trials"), [(8, 600), (32, 600), (470, 60)])
def test_the_interval_covers_the_true_ratio_about_95_percent_of_the_time(documents, trials):
    assert coverage(documents, trials) == pytest.approx(0.95, abs=3 * (0.95 * 0.05 / trials) ** 0.5)


def test_the_bootstrap_of_many_documents_takes_little_memory():
    tracemalloc.start()
    ratio_of_sums(np.arange(5000), np.ones(5000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6  # all the draws at once are 400 MB


@pytest.mark.parametrize(
    ("candidate", "tokens", "message"),
    [
        ([np.inf], [1], "document 1 is infinite"),
        ([-1], [1], "negative"),
        ([1], [0], "one scored"),
        ([800], [1], "finite"),
    ],
)
def test_losses_that_give_no_perplexity_are_refused(candidate, tokens, message):
    with pytest.raises(StrataError, match=message):
        compare_perplexity([1], candidate, tokens)


@pytest.mark.parametrize(
    ("top", "bottom", "message"),
    [([1] * 7, [1] * 7, "at least 8"), ([1] * 7 + [np.nan], [1] * 8, "finite"), ([1] * 9, [1] * 8, "shapes")],
)
def test_values_that_give_no_interval_are_refused(top, bottom, message):
    with pytest.raises(StrataError, match=message):
        ratio_of_sums(top, bottom)
