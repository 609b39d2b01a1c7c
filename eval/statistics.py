"""Paired bootstrap intervals over documents. Arrays in, numbers out."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from strata.errors_strata import StrataError

MIN_DOCUMENTS = 8
RESAMPLES = 10_000
CONFIDENCE = 0.95
_EXPAND_BELOW = 30


def _tail(documents: int) -> float:
    """Probability in each tail. With few documents the percentile interval is too narrow, so it is expanded."""
    tail = (1 - CONFIDENCE) / 2
    if documents >= _EXPAND_BELOW:
        return tail
    return float(stats.norm.cdf(np.sqrt(documents / (documents - 1)) * stats.t.ppf(tail, documents - 1)))


def ratio_of_sums(numerators: ArrayLike, denominators: ArrayLike, seed: int = 0) -> tuple[float, tuple[float, float]]:
    """`sum(numerators) / sum(denominators)` and its 95% interval. A document's two values are resampled as a pair."""
    top, bottom = np.asarray(numerators, dtype=np.float64), np.asarray(denominators, dtype=np.float64)
    if top.ndim != 1 or top.shape != bottom.shape:
        raise StrataError(f"Paired values need one entry for each document; got shapes {top.shape} and {bottom.shape}.")
    if len(top) < MIN_DOCUMENTS:
        raise StrataError(f"An interval needs at least {MIN_DOCUMENTS} documents; got {len(top)}.")
    if not (np.isfinite(top).all() and np.isfinite(bottom).all()):
        raise StrataError("An interval needs finite values, but a document's is infinite or NaN.")
    draws = np.random.default_rng(seed).integers(len(top), size=(RESAMPLES, len(top)))
    tops, bottoms = top[draws].sum(1), bottom[draws].sum(1)
    tail = _tail(len(top))
    low, high = np.quantile(tops[bottoms > 0] / bottoms[bottoms > 0], [tail, 1 - tail])
    return float(top.sum() / bottom.sum()), (float(low), float(high))


def perplexity_ratio(
    reference: ArrayLike, candidate: ArrayLike, tokens: ArrayLike, seed: int = 0
) -> tuple[float, tuple[float, float]]:
    """Candidate over reference perplexity and its interval, from each document's summed losses and token count."""
    mean, (low, high) = ratio_of_sums(np.subtract(candidate, reference, dtype=np.float64), tokens, seed)
    return float(np.exp(mean)), (float(np.exp(low)), float(np.exp(high)))
