"""The consensus finds what was planted, and nothing else."""

import numpy as np
import pytest
from scipy import stats
from scipy.sparse.csgraph import laplacian

from strata import StrataError
from strata.functional_modules import cluster
from strata.functional_modules.cluster import REST, Grams, Settings, compare_partitions, cosines, find_partition

from helpers.planted import grams_of, planted_atoms, with_near_duplicates

SIZES = (14, 10, 8)


def partition(values, seed=0, **settings):
    return find_partition(grams_of(values, seed=seed), Settings(**settings), seed)


def as_sets(labels):
    return {frozenset(np.flatnonzero(labels == label)) for label in set(labels) - {REST}}


@pytest.mark.parametrize("normalization", ["cosine", "dice"])
@pytest.mark.parametrize(("loose", "duplicates"), [(0, 0), (20, 0), (0, 6), (20, 6)])
def test_planted_modules_are_recovered(normalization, loose, duplicates):
    values, truth = with_near_duplicates(*planted_atoms(SIZES, loose), duplicates)
    found = partition(values, normalization=normalization)
    assert as_sets(found.labels) == as_sets(truth)
    assert [len(module) for module in found.modules] == sorted(np.bincount(truth[truth != REST]), reverse=True)
    assert found.units.max() + 1 == len(truth)  # the near-duplicates were not merged


def test_the_iterative_solver_recovers_modules_among_many_atoms(monkeypatch):
    values, truth = planted_atoms((200, 150, 100, 70), documents=8, tokens=512)
    monkeypatch.setattr(cluster.linalg, "eigh", None)
    assert as_sets(partition(values, significance=1).labels) == as_sets(truth)


def test_a_solver_that_does_not_converge_gives_way_to_the_dense_one(monkeypatch):
    def fail(*args, **kwargs):
        raise cluster.ArpackError(1)

    monkeypatch.setattr(cluster, "_LANCZOS_FROM", 0)
    monkeypatch.setattr(cluster, "eigsh", fail)
    values, truth = planted_atoms(SIZES)
    assert as_sets(partition(values).labels) == as_sets(truth)


@pytest.mark.parametrize("atoms", [12, 40, 144])
def test_pure_noise_gives_no_module(atoms):
    assert [partition(planted_atoms((), atoms, seed=seed)[0], seed).modules for seed in range(3)] == [[]] * 3


def test_bootstraps_alone_agree_on_noise_and_the_result_says_what_the_test_took_out():
    fooled = 0
    for seed in range(4):
        values, _ = planted_atoms((), 24, seed=seed)
        untested = partition(values, seed, significance=1)
        fooled += bool(untested.modules)
        assert np.array_equal(partition(values, seed).noise, untested.labels != REST)
    assert fooled


def test_the_test_against_noise_is_a_t_test_of_each_documents_cosine():
    values, _ = planted_atoms((4, 4), 4, strength=0.25)
    rows, columns = np.triu_indices(12, 1)
    by_document = [cosines(document.T @ document)[rows, columns] for document in values]
    expected = stats.ttest_1samp(by_document, 0).pvalue < 0.05
    assert 0 < expected.sum() < len(expected)
    assert np.array_equal(grams_of(values).beyond_noise(0.05)[rows, columns], expected)


def test_bootstraps_draw_whole_documents_with_replacement():
    grams = Grams.of([np.diag(row) for row in np.eye(8)], 12, seed=0)
    counts = 8 * np.diagonal(grams.means, axis1=1, axis2=2)
    assert counts[0].tolist() == [1] * 8
    assert np.array_equal(counts, counts.round())
    assert counts.sum(1).tolist() == [8] * 13
    assert len(np.unique(counts, axis=0)) == 13


def test_couplings_and_eigenvalues_are_those_of_the_definition():
    gram = np.array([[4.0, -1, 0.5], [-1, 1, 0.2], [0.5, 0.2, 9]])
    assert cluster.couplings(gram, "cosine")[0].tolist() == pytest.approx([0, -1 / 2, 0.5 / 6])
    assert cluster.couplings(gram, "dice")[0].tolist() == pytest.approx([0, -2 / 5, 1 / 13])
    grams = grams_of(planted_atoms(SIZES)[0])
    expected = np.linalg.eigvalsh(laplacian(cluster.couplings(grams.means[0], "cosine") ** 2, normed=True))
    found = find_partition(grams, Settings(max_clusters=8), 0)
    assert found.eigenvalues == pytest.approx(expected[:9], abs=1e-5)
    assert found.clusters == 3


def test_the_cluster_count_keeps_to_its_bounds_or_is_held():
    grams = grams_of(planted_atoms(SIZES)[0])
    assert find_partition(grams, Settings(max_clusters=2), 0).clusters == 2
    assert find_partition(grams, Settings(min_clusters=5), 0).clusters >= 5
    assert find_partition(grams, Settings(), 0, clusters=7).clusters == 7


@pytest.mark.parametrize(
    ("sizes", "settings", "kept"),
    [
        ((10, 10), {}, [10, 10]),
        ((11, 9), {}, [9]),
        ((11, 9), {"max_share": 1}, [11, 9]),
        (SIZES, {"min_size": 10}, [14, 10]),
    ],
)
def test_a_component_of_the_wrong_size_goes_to_the_rest(sizes, settings, kept):
    assert [len(module) for module in partition(planted_atoms(sizes)[0], **settings).modules] == kept


@pytest.mark.parametrize(("agreeing", "stays"), [(9, False), (10, True)])
def test_an_atom_is_linked_from_four_fifths_of_the_bootstraps_on(agreeing, stays):
    values, truth = planted_atoms(SIZES)
    grams, (one, other) = grams_of(values), (np.flatnonzero(truth == label)[0] for label in (1, 2))
    swapped = np.arange(len(truth))
    swapped[[one, other]] = other, one
    grams.means[1 + agreeing :] = grams.means[1 + agreeing :, swapped][:, :, swapped]
    assert (find_partition(grams, Settings(), 0).labels[one] != REST) == stays


def test_collinear_atoms_are_merged_and_dead_ones_go_to_the_rest():
    values, truth = planted_atoms(SIZES, 1)
    inside, loose, zero = np.argmax(truth != REST), np.argmax(truth == REST), np.zeros_like(values[..., 0])
    cancelling = np.random.default_rng(1).normal(size=zero.shape)
    extra = [-3 * values[..., inside], values[..., loose], zero, cancelling, -cancelling]
    found = partition(np.concatenate([values, np.stack(extra, -1)], -1))
    assert found.units[-5:].tolist() == [inside, loose, REST, REST, REST]
    assert as_sets(found.labels) == as_sets(np.array([*truth, truth[inside], REST, REST, REST, REST]))


@pytest.mark.parametrize("alive", [0, 1, 2])
def test_too_few_live_atoms_give_no_module(alive):
    values, _ = planted_atoms((6,))
    values[..., alive:] = 0
    found = partition(values)
    assert (found.modules, found.clusters, len(found.alive)) == ([], 0, alive)


def test_an_atom_that_is_silent_in_some_bootstraps_does_no_harm():
    values, truth = planted_atoms(SIZES, 1)
    values[1:, :, truth == REST] = 0
    assert as_sets(partition(values).labels) == as_sets(truth)


def test_halving_in_the_gram_matrix_equals_halving_the_atoms():
    values, _ = planted_atoms((3, 3))
    parents = np.array([0, 1, 2, 3, 4, 5, 1, 4])
    expected, halved = (
        grams_of(values[..., parents] * [1, 0.5, 1, 1, 0.5, 1, 0.5, 0.5]),
        grams_of(values).halved(parents),
    )
    np.testing.assert_allclose(halved.means, expected.means, rtol=1e-5)
    np.testing.assert_allclose(halved.steadiness, expected.steadiness, rtol=1e-4)


def test_raw_coactivation_follows_the_scales_and_the_cosine_does_not():
    values, truth = planted_atoms(SIZES)
    values += 0.8 * np.random.default_rng(1).normal(size=(*values.shape[:2], 1))  # a signal that all atoms share
    scaled = grams_of(values * 2.0 ** np.random.default_rng(0).integers(-6, 7, len(truth)))
    for settings, survives in ((Settings(), True), (Settings(normalization=None, collinear=None), False)):
        before, after = (find_partition(grams, settings, 0).labels for grams in (grams_of(values), scaled))
        assert compare_partitions(before, after).exact_recovery is survives


def test_two_empty_partitions_are_flagged_and_not_scored():
    agreement = compare_partitions(np.full(6, REST), np.full(6, REST))
    assert (agreement.both_empty, agreement.adjusted_rand, agreement.exact_recovery) == (True, None, None)
    lost = compare_partitions(np.array([0, 0, REST, REST]), np.full(4, REST))
    assert (lost.both_empty, lost.adjusted_rand, lost.exact_recovery, lost.best_jaccard) == (False, 0, False, [0])


def test_agreement_ignores_the_numbering_and_counts_the_rest_as_a_label():
    before = np.array([0, 0, 0, 1, 1, REST, REST, REST])
    same = compare_partitions(before, np.array([1, 1, 1, 0, 0, REST, REST, REST]))
    assert (same.adjusted_rand, same.exact_recovery, same.best_jaccard) == (1, True, [1, 1])
    more = compare_partitions(before, np.array([0, 0, 0, 1, 1, 2, 2, 2]))
    assert (more.adjusted_rand, more.exact_recovery, more.coverage_before, more.coverage) == (1, False, 5 / 8, 1)
    moved = compare_partitions(before, np.array([0, 0, REST, 1, 1, REST, REST, REST]))
    assert moved.best_jaccard == [2 / 3, 1]
    assert moved.adjusted_rand == pytest.approx((5 - 7 * 8 / 28) / (7.5 - 7 * 8 / 28))


def test_too_few_documents_or_a_matrix_that_is_not_finite_are_refused():
    with pytest.raises(StrataError, match="at least 8 documents; got 7"):
        grams_of(planted_atoms(SIZES, documents=7)[0])
    with pytest.raises(StrataError, match="not finite"):
        Grams.of([np.full((3, 3), np.nan)] * 8, 12, 0)
