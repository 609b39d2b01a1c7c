"""Synthetic atoms with known modules."""

import numpy as np

from strata.functional_modules.cluster import REST, Grams


def planted_atoms(sizes, loose=0, strength=1.0, documents=16, tokens=128, seed=0):
    """`[documents, tokens, atoms]` and the true labels. A module shares a signal. Atoms differ in sign and size."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat([*range(len(sizes)), REST], [*sizes, loose]))
    signals = np.concatenate([rng.normal(size=(documents, tokens, len(sizes))), np.zeros((documents, tokens, 1))], -1)
    values = strength * signals[..., labels] + rng.normal(size=(documents, tokens, len(labels)))
    return values * rng.choice([-1, 1], len(labels)) * rng.uniform(0.7, 1.4, len(labels)), labels


def with_near_duplicates(values, labels, count, noise=0.1, seed=0):
    """Copies of atoms in modules, with too much noise of their own to be merged."""
    rng = np.random.default_rng(seed)
    copied = rng.choice(np.flatnonzero(labels != REST), count, replace=False)
    copies = values[..., copied] + noise * rng.normal(size=(*values.shape[:2], count))
    return np.concatenate([values, copies], -1), np.concatenate([labels, labels[copied]])


def grams_of(values, bootstraps=12, seed=0):
    return Grams.of([document.T @ document / len(document) for document in values], bootstraps, seed)
