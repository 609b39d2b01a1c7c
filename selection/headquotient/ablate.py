"""The exact audit, as in the release: every head, every pair of a pool and some triples, by real ablation."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
from scipy import stats

from strata.corpus import Window
from strata.defaults import RELEASE_POOL, RELEASE_TRIPLES
from strata.display.parts import Rows
from strata.errors_strata import StrataError
from strata.runtime.forecast import Cost, describe_lengths
from strata.runtime.passes import Rerun, no_weight_grad, rope_key
from strata.runtime.runner import Runner, naming
from strata.runtime.scoring import StrataScorer, log_probabilities
from strata.selection.headquotient.fisher import audit_key, audit_length, estimate_fisher, scored_key, token_weights
from strata.selection.shape import HeadIndex

SUFFICIENT = 0.1  # pairs suffice if they predict nine triples in ten within this share
_SETS_A_JOB = 8  # what a kill can lose
_FITS = {
    "singles": "the estimate on single heads",
    "pairs": "the estimate on pairs",
    "interactions": "the estimate on what a pair adds to its two heads",
    "triples": "the estimate on triples",
    "triples_from_singles": "exact single heads on triples",
    "triples_from_pairs": "exact pairs on triples",
}


class Ablator:
    """Each set starts from the lowest layer in which it differs from the set before, so give like sets in a row."""

    @torch.no_grad()
    def __init__(self, dense: StrataScorer, tokens: torch.Tensor, counted: torch.Tensor | None = None) -> None:
        self.plan, self.shape, self.rerun = (
            dense.plan,
            HeadIndex.of(dense.plan, len(tokens)),
            Rerun(dense.model, tokens),
        )
        self.heads, self.first = set[int](), dense.plan.local_slots
        self.counted = slice(None) if counted is None else counted[self.first : len(tokens)]
        self.head = dense.head
        self.dense = list(log_probabilities(self.head, self.rerun.states(self.plan)[self.first :][self.counted]))

    @torch.no_grad()
    def kl(self, heads: Collection[int]) -> float:
        """Mean KL(dense ‖ localized) over the positions beyond the window."""
        shape, changed, self.heads = self.shape, self.heads ^ set(heads), set(heads)
        lowest = shape.places[min(changed)].layer if changed else shape.layers
        plan = self.plan.with_modes(shape.head_modes(np.isin(np.arange(shape.heads), list(heads))))
        affected, total = self.rerun.states(plan, lowest)[self.first :][self.counted], 0.0
        for dense, localized in zip(self.dense, log_probabilities(self.head, affected), strict=True):
            # Equal to the usual sum, but rounding cancels in it. Many heads cost less than float32's last digit.
            change = localized.sub_(dense).clamp_(max=80)
            total += float(change.expm1().sub_(change).mul_(dense.exp()).sum())
        return total / max(len(affected), 1)


@dataclass(frozen=True)
class Protocol:
    """How much to ablate."""

    heads: int
    pool: int
    triples: int
    around: float = 0.0  # the pool's centre in the order of the heads' own costs, as a share

    @classmethod
    def of(cls, heads: int, pool: int | None, triples: int | None, around: float | None) -> "Protocol":
        """None stands for the release's number, or for as many as there are."""
        if heads < 2:
            raise StrataError("--exact ablates pairs, and only one head of this model can be local. Leave it out.")
        pool = min(RELEASE_POOL, heads) if pool is None else pool
        if not 2 <= pool <= heads:
            raise StrataError(f"--pool must lie between 2 and the model's {heads} KV heads; got {pool}.")
        most = math.comb(pool, 3)
        if triples is not None and triples > most:
            raise StrataError(f"--triples {triples} is more than the {most} that a pool of {pool} heads has.")
        return cls(heads, pool, min(RELEASE_TRIPLES, most) if triples is None else triples, around or 0.0)

    @property
    def pairs(self) -> int:
        return math.comb(self.pool, 2)

    def choose_pool(self, singles: np.ndarray) -> list[int]:
        first = min(max(round(self.around * self.heads - self.pool / 2), 0), self.heads - self.pool)
        return sorted(np.argsort(singles, kind="stable")[first : first + self.pool].tolist())

    def draw_triples(self, pool: list[int], seed: int) -> list[tuple[int, ...]]:
        rng, drawn = np.random.default_rng(seed), set[tuple[int, ...]]()
        while len(drawn) < self.triples:
            drawn.add(tuple(sorted(rng.choice(pool, 3, replace=False).tolist())))
        return sorted(drawn)


@dataclass(frozen=True)
class Fit:
    """How well some figures predict the exact ones. Errors are shares of the exact figure."""

    correlation: float | None  # of ranks. None where one side is constant.
    ratio: float  # the median of predicted over exact
    median_error: float
    error_90: float  # nine in ten lie within it


@dataclass(frozen=True)
class ExactAudit:
    """Each figure is a mean KL per token beyond the window."""

    documents: int
    singles: list[float]  # one for each head
    pool: list[int]
    pairs: list[float]  # in the order of `itertools.combinations(pool, 2)`
    triples: list[tuple[int, int, int]]
    triple_kl: list[float]
    fits: dict[str, Fit]
    pairs_suffice: bool | None  # None without triples

    def costs(self, fisher: np.ndarray) -> np.ndarray:
        return measured_costs(fisher, np.array(self.singles), self.pool, np.array(self.pairs))

    def rows(self) -> Rows:
        counts = f"{len(self.singles)} single heads, {len(self.pairs):,} pairs and {len(self.triples):,} triples"
        rows = [("Ablated", f"{counts}, with a pool of {len(self.pool)} heads, on {self.documents} documents")]
        for name, fit in self.fits.items():
            ranks = "" if fit.correlation is None else f"rank correlation {fit.correlation:.3f}, "
            rows.append(("Fit", f"{_FITS[name]}: {ranks}median error {fit.median_error:.1%}"))
        if self.pairs_suffice is not None:
            error = self.fits["triples_from_pairs"].error_90
            finding = "suffice" if self.pairs_suffice else "do NOT suffice"
            within = f"nine triples in ten within {error:.1%} (needs {SUFFICIENT:.0%})"
            rows.append(("Pairs", f"{finding}: they predict {within}"))
        return rows


def measured_costs(fisher: np.ndarray, singles: np.ndarray, pool: list[int], pairs: np.ndarray) -> np.ndarray:
    """Turn `fisher`, in place, into the `F` that gives every measured single and pair.

    Other pairs keep their correlation.
    """
    costs, diagonal = fisher, np.diag(fisher)
    scale = np.sqrt(np.divide(2 * singles, diagonal, out=np.zeros(len(diagonal)), where=diagonal > 0))
    for row, factor in zip(costs, scale, strict=True):
        row *= factor * scale
    np.fill_diagonal(costs, 2 * singles)
    first, second = np.array(list(combinations(pool, 2))).T
    costs[first, second] = costs[second, first] = pairs - singles[first] - singles[second]
    return costs


def _predict(costs: np.ndarray, sets: Sequence[tuple[int, ...]]) -> np.ndarray:
    return np.array([costs[np.ix_(heads, heads)].sum() / 2 for heads in sets])


def _fit(predicted: np.ndarray, exact: np.ndarray) -> Fit | None:
    if not (ratios := predicted[exact != 0] / exact[exact != 0]).size:
        return None
    varies = np.ptp(predicted) > 0 and np.ptp(exact) > 0
    correlation = float(stats.spearmanr(predicted, exact).statistic) if varies else None
    return Fit(correlation, float(np.median(ratios)), *np.quantile(np.abs(ratios - 1), [0.5, 0.9]).tolist())


class _Ablations:
    """Sets of heads, ablated on each window. A window's dense pass waits until the store lacks something."""

    def __init__(self, dense: StrataScorer, windows: Sequence[Window], runner: Runner) -> None:
        self.dense, self.windows, self.runner = dense, windows, runner
        self.context = max(len(window.tokens) for window in windows)
        self.length = audit_length(dense.plan, self.context)
        self.weights = token_weights(windows, dense.plan.local_slots, self.length)
        self.current: dict[int, Ablator] = {}

    def _ablate(self, document: int, sets: Sequence[tuple[int, ...]]) -> np.ndarray:
        if document not in self.current:
            self.current.clear()
            window = self.windows[document]
            self.current[document] = Ablator(self.dense, window.tokens[: self.length], window.predicting)
        return np.array([self.current[document].kl(heads) for heads in sets])

    def measure(self, sets: Sequence[tuple[int, ...]], description: str) -> np.ndarray:
        if not (starts := range(0, len(sets), _SETS_A_JOB)):
            return np.zeros(0)
        model = self.dense.model
        rope = rope_key(model.config, self.context)

        def job(index: int) -> np.ndarray:
            document, number = divmod(index, len(starts))
            window, job_sets = self.windows[document], sets[starts[number] : starts[number] + _SETS_A_JOB]
            key = audit_key("ablations", self.dense, window.tokens[: self.length], job_sets, *scored_key(window), *rope)
            with naming(window.origin), no_weight_grad(model), model.using_rope_context(self.context):
                return self.runner.store.remember(key, lambda: self._ablate(document, job_sets))

        results = self.runner.map(job, len(self.windows) * len(starts), description)
        return (self.weights[:, None] * np.concatenate(results).reshape(len(self.windows), -1)).mean(0)


def audit_exactly(
    dense: StrataScorer, windows: Sequence[Window], protocol: Protocol, runner: Runner, seed: int = 0
) -> ExactAudit:
    """Ablate, and hold the gradient estimate of the same windows against the result."""
    fisher, ablations = estimate_fisher(dense, windows, runner, seed), _Ablations(dense, windows, runner)
    singles = ablations.measure([(head,) for head in range(protocol.heads)], "Ablating single heads")
    pool = protocol.choose_pool(singles)
    couples, triples = list(combinations(pool, 2)), protocol.draw_triples(pool, seed)
    pairs, triple_kl = ablations.measure(couples, "Ablating pairs"), ablations.measure(triples, "Ablating triples")
    measured, within = measured_costs(fisher.copy(), singles, pool, pairs), tuple(np.array(couples).T)
    found = {
        "singles": _fit(np.diag(fisher) / 2, singles),
        "pairs": _fit(_predict(fisher, couples), pairs),
        "interactions": _fit(fisher[within], measured[within]),
        "triples": _fit(_predict(fisher, triples), triple_kl),
        "triples_from_singles": _fit(_predict(np.diag(2 * singles), triples), triple_kl),
        "triples_from_pairs": _fit(_predict(measured, triples), triple_kl),
    }
    from_pairs = found["triples_from_pairs"]
    return ExactAudit(
        documents=len(windows),
        singles=singles.tolist(),
        pool=pool,
        pairs=pairs.tolist(),
        triples=[(first, second, third) for first, second, third in triples],
        triple_kl=triple_kl.tolist(),
        fits={name: fit for name, fit in found.items() if fit},
        pairs_suffice=None if from_pairs is None else from_pairs.error_90 <= SUFFICIENT,
    )


def ablation_cost(dense: StrataScorer, windows: Sequence[Window], protocol: Protocol) -> Cost:
    """One repeats only the layers from its lowest head on, which are half of them."""
    config, lengths = dense.model.config, [len(window.tokens) for window in windows]
    lengths = [min(length, audit_length(dense.plan, max(lengths))) for length in lengths]
    sets = protocol.heads + protocol.pairs + protocol.triples
    counts = f"{protocol.heads} single heads, {protocol.pairs:,} pairs and {protocol.triples:,} triples"
    return Cost(
        words=f"ablate {counts} on {describe_lengths(lengths)}",
        dense=lengths * (sets // 2),
        logits=sets * sum(lengths),
        token_bytes=4 * (dense.vocab_size + config.num_hidden_layers * config.hidden_size),
    )
