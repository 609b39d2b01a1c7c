"""Spectral clustering of one Gram matrix (Ng, Jordan and Weiss, 2001), with scipy's solvers and scikit-learn."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import ArpackError, eigsh

from strata.errors_strata import StrataError
from strata.quotient.modules.grams import cosines, inverse_root

NORMALIZATIONS = ("cosine", "dice")
_LANCZOS_FROM = 512  # atoms. Below this a dense solver is as fast.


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
