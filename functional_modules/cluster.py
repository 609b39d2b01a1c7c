"""From Gram matrices to modules. Arrays in, arrays out.

Each bootstrap of the documents is clustered spectrally (Ng, Jordan and Weiss, 2001). A module is a set of atoms that
are clustered together whichever documents are drawn.
"""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import linalg, sparse, stats
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import ArpackError, eigsh

from strata import defaults
from strata.defaults import MIN_DOCUMENTS
from strata.errors_strata import StrataError

_LANCZOS_FROM = 512  # atoms. Below this a dense solver is as fast.

REST = -1
_DEAD = 1e-12  # of the mean mass: the square of float32's rounding
_FEWEST_ATOMS = 3  # an eigengap after two clusters needs a third eigenvalue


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
        similarities = torch.from_numpy(cosines(gram))
        self._sums.add_(similarities)
        self._squares.addcmul_(similarities, similarities)
        self._added += 1

    def finish(self) -> Grams:
        assert self._added == len(self._weights)
        steadiness = (self._sums.numpy() * inverse_root(self._squares.numpy())) ** 2
        return Grams(self._means.numpy(), steadiness, self._added)


def scikit_learn() -> Any:
    try:
        import sklearn.cluster
        import sklearn.exceptions
        import sklearn.metrics
    except ImportError as error:
        raise StrataError(
            'Finding modules needs scikit-learn. Install it, or Strata with the extra: pip install ".[modules]"'
        ) from error
    return sklearn


def couplings(gram: np.ndarray, normalization: str | None) -> np.ndarray:
    """Each pair's product over its masses, with a zero diagonal. None leaves the masses in, as the baseline does."""
    masses = gram.diagonal()
    if normalization == "cosine":
        result = cosines(gram)
    else:
        divisor = (masses[:, None] + masses) / 2 if normalization == "dice" else masses.max()
        result = np.divide(gram, divisor, out=np.zeros_like(gram), where=divisor > 0)
    np.fill_diagonal(result, 0)
    return result


def normalized_affinity(gram: np.ndarray, normalization: str | None) -> np.ndarray:
    """`D^-½ A D^-½`, which is the identity less the normalized Laplacian."""
    affinity = couplings(gram, normalization)
    affinity *= affinity
    scale = inverse_root(affinity.sum(1))
    affinity *= scale[:, None]
    affinity *= scale
    return affinity


def count_clusters(affinity: np.ndarray, least: int, most: int) -> tuple[int, list[float]]:
    """The count before the widest gap among the Laplacian's smallest eigenvalues, and those eigenvalues."""
    atoms = len(affinity)
    most = min(most, atoms - 1)
    least = min(least, most)
    # Always dense: Lanczos may miss a repeated eigenvalue, and here it is their number that counts.
    values = 1 - linalg.eigvalsh(affinity, subset_by_index=(atoms - most - 1, atoms - 1))[::-1]
    return least + int(np.diff(values)[least - 1 :].argmax()), values.tolist()


def _leading_vectors(affinity: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    atoms = len(affinity)
    if atoms >= _LANCZOS_FROM and 8 * count <= atoms:
        with suppress(ArpackError):
            return eigsh(affinity, count, which="LA", v0=rng.random(atoms, np.float32), maxiter=100)[1]
    return linalg.eigh(affinity, subset_by_index=(atoms - count, atoms - 1))[1]


def cluster(affinity: np.ndarray, count: int, starts: int, rng: np.random.Generator) -> np.ndarray:
    """One label for each atom: the best of `starts` runs of k-means on the leading eigenvectors' unit rows."""
    sklearn = scikit_learn()
    means = sklearn.cluster.KMeans(count, n_init=starts, random_state=int(rng.integers(2**31)))
    vectors = _leading_vectors(affinity, count, rng).astype(np.float64)
    with warnings.catch_warnings():
        # Fewer distinct points than clusters is an answer too.
        warnings.simplefilter("ignore", sklearn.exceptions.ConvergenceWarning)
        return means.fit_predict(vectors * inverse_root((vectors**2).sum(1))[:, None])


@dataclass(frozen=True, kw_only=True)
class Settings:
    normalization: str | None = defaults.NORMALIZATION
    collinear: float | None = defaults.COLLINEAR  # atoms with at least this absolute cosine are one. None merges none.
    min_clusters: int = defaults.MIN_CLUSTERS
    max_clusters: int = defaults.MAX_CLUSTERS
    starts: int = defaults.STARTS
    bootstraps: int = defaults.BOOTSTRAPS
    together: float = defaults.TOGETHER  # the share of bootstraps that links two atoms
    min_size: int = defaults.MIN_SIZE
    max_share: float = defaults.MAX_SHARE  # of the atoms that were clustered
    significance: float = defaults.SIGNIFICANCE  # the chance that noise alone gives any module. 1 leaves the test out.


@dataclass(frozen=True, eq=False)
class Partition:
    labels: np.ndarray  # each atom's module, the largest first, or REST
    units: np.ndarray  # each atom's number among those clustered. Merged atoms share one, and a dead one has REST.
    linked: np.ndarray  # [units, units]
    clusters: int  # 0 if too few atoms were alive to cluster
    eigenvalues: list[float]
    noise: np.ndarray  # whether the test against noise took the atom out of a module

    @property
    def modules(self) -> list[np.ndarray]:
        return members(self.labels)

    @property
    def alive(self) -> np.ndarray:
        return np.flatnonzero(self.units != REST)

    def kept_together(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """For pairs of atoms, whether they were merged or linked."""
        alive = (self.units[first] != REST) & (self.units[second] != REST)
        together = np.zeros(len(first), bool)
        together[alive] = self.linked[self.units[first[alive]], self.units[second[alive]]]
        return together


def members(labels: np.ndarray) -> list[np.ndarray]:
    return [np.flatnonzero(labels == label) for label in range(labels.max(initial=REST) + 1)]


def _components(links: np.ndarray) -> np.ndarray:
    """Numbered in the order of their first members."""
    return connected_components(sparse.csr_array(links), directed=False)[1]


def _summed(gram: np.ndarray, units: np.ndarray) -> np.ndarray:
    """The Gram matrix of each unit's atoms added up."""
    if np.array_equal(units, np.arange(len(units))):
        return gram
    atoms = np.flatnonzero(units != REST)
    adding = sparse.csr_array((np.ones(len(atoms), gram.dtype), (units[atoms], atoms)), (units.max() + 1, len(units)))
    return adding @ (adding @ gram).T


def _find_units(gram: np.ndarray, collinear: float | None) -> np.ndarray:
    """Merge first: atoms that cancel each other are dead together."""
    groups = np.arange(len(gram)) if collinear is None else _components(np.abs(cosines(gram)) >= collinear)
    alive = _summed(gram, groups).diagonal() > _DEAD * gram.diagonal().mean()
    return np.where(alive, alive.cumsum() - 1, REST)[groups]


def _ranked(labels: np.ndarray) -> np.ndarray:
    """The same modules, numbered by falling size and then by first member."""
    found = sorted((atoms for atoms in members(labels) if len(atoms)), key=lambda atoms: (-len(atoms), atoms[0]))
    ranked = np.full(len(labels), REST)
    for label, atoms in enumerate(found):
        ranked[atoms] = label
    return ranked


def _sized(labels: np.ndarray, settings: Settings) -> np.ndarray:
    sizes = np.bincount(labels - REST)[labels - REST]
    return np.where((sizes >= settings.min_size) & (sizes <= settings.max_share * len(labels)), labels, REST)


def _supported(labels: np.ndarray, grams: Grams, atoms: np.ndarray, significance: float) -> np.ndarray:
    """Keep the units that have a partner in their module beyond noise. `atoms` has one atom of each unit.

    Bootstraps share their documents' noise, so they agree on some of it. The pairs were chosen for looking strong,
    so the level is divided among all that could have been (Bonferroni).
    """
    if significance >= 1:
        return labels
    pairs = grams.beyond_noise(significance / (len(atoms) * (len(atoms) - 1) / 2))[np.ix_(atoms, atoms)]
    np.fill_diagonal(pairs, False)
    return np.where((pairs & (labels[:, None] == labels)).any(1), labels, REST)


def find_partition(grams: Grams, settings: Settings, seed: int, clusters: int | None = None) -> Partition:
    """`clusters` holds the count, which is otherwise chosen once, on all the documents."""
    units = _find_units(grams.means[0], settings.collinear)
    alive, count, eigenvalues = np.flatnonzero(units != REST), units.max() + 1, list[float]()
    if count < _FEWEST_ATOMS:
        return Partition(np.full(len(units), REST), units, np.eye(count, dtype=bool), 0, [], np.zeros(len(units), bool))

    def affinity(index: int) -> np.ndarray:
        return normalized_affinity(_summed(grams.means[index], units), settings.normalization)

    if not clusters:
        clusters, eigenvalues = count_clusters(affinity(0), settings.min_clusters, settings.max_clusters)
    clusters, bootstraps = min(clusters, int(count) - 1), len(grams.means) - 1
    together = np.zeros((count, count), np.int32)
    for index in range(1, bootstraps + 1):
        found = cluster(affinity(index), clusters, settings.starts, np.random.default_rng([seed, index]))
        together += found[:, None] == found
    linked = together / bootstraps >= settings.together

    agreed = _sized(_components(linked), settings)
    firsts = alive[np.unique(units[alive], return_index=True)[1]]
    kept = _sized(_supported(agreed, grams, firsts, settings.significance), settings)
    before, labels = (np.where(units == REST, REST, by_unit[units]) for by_unit in (agreed, kept))
    return Partition(_ranked(labels), units, linked, clusters, eigenvalues, before != labels)


@dataclass(frozen=True)
class Similarity:
    """Two partitions with no module would agree perfectly and show nothing, so they get no score."""

    adjusted_rand: float | None  # with the rest as one more label
    both_empty: bool
    exact_recovery: bool | None
    best_jaccard: list[float]  # for each module before, with any module after
    modules_before: int
    modules_after: int
    coverage_before: float  # the share of atoms in any module
    coverage: float


def jaccard(first: np.ndarray, second: np.ndarray) -> float:
    return len(np.intersect1d(first, second)) / len(np.union1d(first, second))


def compare_partitions(before: np.ndarray, after: np.ndarray) -> Similarity:
    """Each holds one label for each atom."""
    old, new = members(before), members(after)
    is_empty = not old and not new
    best = [max((jaccard(module, other) for other in new), default=0.0) for module in old]
    return Similarity(
        adjusted_rand=None if is_empty else float(scikit_learn().metrics.adjusted_rand_score(before, after)),
        both_empty=is_empty,
        exact_recovery=None if is_empty else len(old) == len(new) and min(best) == 1,
        best_jaccard=best,
        modules_before=len(old),
        modules_after=len(new),
        coverage_before=float((before != REST).mean()),
        coverage=float((after != REST).mean()),
    )
