"""Modules by bootstrap consensus: the atoms that are clustered together whichever documents are drawn."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from strata.quotient.modules.grams import Grams, cosines
from strata.quotient.modules.spectral import cluster, count_clusters, normalized_affinity

REST = -1
_DEAD = 1e-12  # of the mean mass: the square of float32's rounding
_FEWEST_ATOMS = 3  # an eigengap after two clusters needs a third eigenvalue


@dataclass(frozen=True, kw_only=True)
class Settings:
    normalization: str | None = "cosine"
    collinear: float | None = 0.9999  # atoms with at least this absolute cosine are one. None merges nothing.
    min_clusters: int = 2
    max_clusters: int = 32
    starts: int = 5
    bootstraps: int = 12
    together: float = 0.8  # the share of bootstraps that links two atoms
    min_size: int = 2
    max_share: float = 0.5  # of the atoms that were clustered
    significance: float = 0.05  # the chance that noise alone gives any module. 1 leaves the test out.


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
    before, labels = (np.where(units == REST, REST, own[units]) for own in (agreed, kept))
    return Partition(_ranked(labels), units, linked, clusters, eigenvalues, before != labels)
