"""A Gram matrix over all documents and over each bootstrap of them. Arrays in, arrays out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats

from strata.errors_strata import StrataError
from strata.eval.statistics import MIN_DOCUMENTS


def inverse_root(values: np.ndarray) -> np.ndarray:
    """`values ** -0.5`, and 0 where there is nothing to divide by."""
    return np.divide(1, np.sqrt(values.clip(0)), out=np.zeros_like(values), where=values > 0)


def cosines(gram: np.ndarray) -> np.ndarray:
    scale = inverse_root(gram.diagonal())
    return gram * scale[:, None] * scale


@dataclass(frozen=True, eq=False)
class Grams:
    means: np.ndarray  # [1 + bootstraps, atoms, atoms], the first over all documents
    steadiness: np.ndarray  # (Σ r)² / Σ r² of a pair's cosines r in each document: `documents` if they never vary
    documents: int

    @classmethod
    def of(cls, grams: Sequence[np.ndarray], bootstraps: int, seed: int) -> "Grams":
        """From one Gram matrix for each document."""
        resampler = Resampler(len(grams), bootstraps, seed)
        for gram in grams:
            resampler.add(gram)
        return resampler.finish()

    def beyond_noise(self, level: float) -> np.ndarray:
        """The pairs whose mean cosine differs from 0, in a t-test over the documents at this two-sided level."""
        squared = stats.t.isf(level / 2, self.documents - 1) ** 2
        return self.steadiness > self.documents * squared / (self.documents - 1 + squared)

    def halved(self, parents: np.ndarray) -> "Grams":
        """The atoms `parents`, of which those named twice are each half of the original."""
        share = (1 / np.bincount(parents)[parents]).astype(self.means.dtype)
        means = self.means[:, parents][:, :, parents] * np.outer(share, share)
        return Grams(means, self.steadiness[np.ix_(parents, parents)], self.documents)


class Resampler:
    """Draws the bootstraps first and then takes one document at a time, so memory does not grow with the text."""

    def __init__(self, documents: int, bootstraps: int, seed: int) -> None:
        if documents < MIN_DOCUMENTS:
            raise StrataError(f"Resampling needs at least {MIN_DOCUMENTS} documents; got {documents}.")
        draws = np.random.default_rng(seed).multinomial(documents, np.full(documents, 1 / documents), bootstraps)
        self._weights = np.vstack([np.ones(documents), draws]).T / documents  # [documents, 1 + bootstraps]
        self._added = 0

    def add(self, gram: np.ndarray) -> None:
        gram = np.ascontiguousarray(gram, dtype=np.float32)
        if not np.isfinite(gram).all():
            raise StrataError("The atoms' Gram matrix is not finite. Try --dtype float32, or check the weights.")
        weights = self._weights[self._added]
        if not self._added:
            self._means = torch.zeros(len(weights), *gram.shape, dtype=torch.float32)
            self._sums, self._squares = torch.zeros(2, *gram.shape, dtype=torch.float32)
        for index in np.flatnonzero(weights):  # in torch, which scales and adds with no copy
            self._means[index].add_(torch.from_numpy(gram), alpha=weights[index])
        own = torch.from_numpy(cosines(gram))
        self._sums.add_(own)
        self._squares.addcmul_(own, own)
        self._added += 1

    def finish(self) -> Grams:
        assert self._added == len(self._weights)
        steadiness = (self._sums.numpy() * inverse_root(self._squares.numpy())) ** 2
        return Grams(self._means.numpy(), steadiness, self._added)
