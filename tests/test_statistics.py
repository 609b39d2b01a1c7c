import numpy as np
import pytest
from scipy import stats

from strata import StrataError
from strata.eval.statistics import perplexity_ratio, ratio_of_sums


def scipy_interval(top, bottom):
    result = stats.bootstrap(
        (top, bottom), lambda a, b, axis: a.sum(axis) / b.sum(axis), paired=True, method="percentile", rng=1
    )
    return np.array(result.confidence_interval)


def test_the_ratio_weighs_tokens_and_the_pairs_cancel_document_difficulty():
    rng = np.random.default_rng(0)
    tokens = rng.integers(100, 1000, 40)
    reference = tokens * rng.uniform(1, 6, 40)
    ratio, interval = perplexity_ratio(reference, reference + 0.01 * tokens, tokens)
    assert (ratio, *interval) == pytest.approx([np.exp(0.01)] * 3)
    assert perplexity_ratio([0] * 8, [8] + [0] * 7, [793] + [1] * 7)[0] == pytest.approx(np.exp(0.01))


def test_the_interval_is_scipys_from_30_documents_and_wider_below():
    rng = np.random.default_rng(0)
    top, bottom = rng.normal(3, 1, 30), rng.uniform(1, 2, 30)
    assert ratio_of_sums(top, bottom)[1] == pytest.approx(scipy_interval(top, bottom), rel=0.01)
    assert np.ptp(ratio_of_sums(top[:8], bottom[:8])[1]) > 1.15 * np.ptp(scipy_interval(top[:8], bottom[:8]))


def test_eight_documents_cover_the_truth_about_95_percent_of_the_time():
    samples = np.random.default_rng(0).normal(0.5, 1, (400, 8))
    intervals = np.array([ratio_of_sums(sample, np.ones(8))[1] for sample in samples])
    assert 0.92 < np.mean((intervals[:, 0] < 0.5) & (intervals[:, 1] > 0.5)) < 0.98


@pytest.mark.parametrize(
    ("top", "bottom", "message"),
    [([1] * 7, [1] * 7, "at least 8"), ([1] * 7 + [np.nan], [1] * 8, "finite"), ([1] * 9, [1] * 8, "shapes")],
)
def test_values_that_give_no_interval_are_refused(top, bottom, message):
    with pytest.raises(StrataError, match=message):
        ratio_of_sums(top, bottom)
