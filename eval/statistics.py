"""Paired bootstrap intervals over documents, and exact ones for counts. Arrays in, numbers out."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from strata.defaults import MIN_DOCUMENTS
from strata.errors_strata import StrataError
from strata.eval.retention import FAILED, PASSED, UNDECIDED, USUAL_TAIL

RESAMPLES = 10_000
CONFIDENCE = 0.95
_EXPAND_BELOW = 30
_DRAWS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Perplexities:
    """Two models' perplexities on the same tokens. Below MIN_DOCUMENTS their ratio has no interval."""

    documents: int
    tokens: int
    reference: float
    candidate: float
    ratio: float
    interval: tuple[float, float] | None

    def is_below(self, margin: float) -> bool:
        """Whether the candidate is shown to be non-inferior."""
        return self.interval is not None and self.interval[1] < margin


def ratio_outcome(interval: tuple[float, float], margin: float) -> str:
    """The rule, for a ratio that must stay below `margin`."""
    if interval[1] < margin:
        return PASSED
    return FAILED if interval[0] >= margin else UNDECIDED


def check_margin(margin: float) -> None:
    if not 1 <= margin < math.inf:
        raise StrataError(f"--margin must be a ratio of at least 1, as in 1.03 for 3%; got {margin}.")


def _expanded(tail: float, documents: int) -> float:
    """Probability in each tail. With few documents the percentile interval is too narrow, so it is expanded."""
    if documents >= _EXPAND_BELOW:
        return tail
    return float(stats.norm.cdf(np.sqrt(documents / (documents - 1)) * stats.t.ppf(tail, documents - 1)))


def _per_document(*columns: ArrayLike) -> list[np.ndarray]:
    arrays = [np.asarray(column, dtype=np.float64) for column in columns]
    if any(array.ndim != 1 or array.shape != arrays[0].shape for array in arrays):
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise StrataError(f"Paired values need one entry for each document; got shapes {shapes}.")
    if not (finite := np.isfinite(arrays).all(0)).all():
        raise StrataError(f"Values must be finite, but one of document {finite.argmin() + 1} is infinite or NaN.")
    return arrays


def bootstrap(
    statistic: Callable[..., np.ndarray], *columns: np.ndarray, seed: int = 0, tail: float = USUAL_TAIL
) -> tuple[float, tuple[float, float]]:
    """`statistic` of the columns' sums, and its 95% interval. Each has a row for every document, and they are resampled
    together. Resamples for which it is not finite are left out.
    """
    if (documents := len(columns[0])) < MIN_DOCUMENTS:
        raise StrataError(f"An interval needs at least {MIN_DOCUMENTS} documents; got {documents}.")
    rng, step, values = np.random.default_rng(seed), max(_DRAWS_AT_ONCE // columns[0].size, 1), []
    for start in range(0, RESAMPLES, step):
        draws = rng.integers(documents, size=(min(step, RESAMPLES - start), documents))
        with np.errstate(divide="ignore", invalid="ignore"):
            values.append(statistic(*(column[draws].sum(1) for column in columns)))
    resampled, tail = np.concatenate(values), _expanded(tail, documents)
    low, high = np.quantile(resampled[np.isfinite(resampled)], [tail, 1 - tail])
    return float(statistic(*(column.sum(0) for column in columns))), (float(low), float(high))


def ratio_of_sums(
    numerators: ArrayLike, denominators: ArrayLike, seed: int = 0, tail: float = USUAL_TAIL
) -> tuple[float, tuple[float, float]]:
    """`sum(numerators) / sum(denominators)` and its 95% interval. A document's two values are resampled as a pair."""
    return bootstrap(np.divide, *_per_document(numerators, denominators), seed=seed, tail=tail)


def share_interval(count: int, total: int) -> tuple[float, float]:
    """The exact (Clopper-Pearson) 95% interval. A bootstrap has no width when all cases are right."""
    low, high = stats.binomtest(count, total).proportion_ci(CONFIDENCE)
    return float(low), float(high)


def _exp(loss: float) -> float:
    try:
        return math.exp(loss)
    except OverflowError:
        raise StrataError(f"A mean loss of {loss:.4g} nats a token has no finite perplexity.") from None


def perplexity(losses: ArrayLike, tokens: ArrayLike) -> float:
    """Token-weighted perplexity, from each document's summed loss and token count."""
    sums, counts = _per_document(losses, tokens)
    if not len(counts) or (counts < 1).any():
        raise StrataError("A perplexity needs at least one document, and at least one scored token in each.")
    if (sums < 0).any():
        raise StrataError("A loss is negative. Give negative log-likelihoods, not log-likelihoods.")
    return _exp(sums.sum() / counts.sum())


def compare_perplexity(
    reference: ArrayLike, candidate: ArrayLike, tokens: ArrayLike, seed: int = 0, tail: float = USUAL_TAIL
) -> Perplexities:
    """Candidate over reference perplexity, from each document's summed losses and token count."""
    before, after, counts = _per_document(reference, candidate, tokens)
    perplexities, interval = (perplexity(before, counts), perplexity(after, counts)), None
    if len(counts) >= MIN_DOCUMENTS:
        _, (low, high) = ratio_of_sums(after - before, counts, seed, tail)
        interval = (_exp(low), _exp(high))
    ratio = _exp((after - before).sum() / counts.sum())
    return Perplexities(len(counts), int(counts.sum()), *perplexities, ratio, interval)
