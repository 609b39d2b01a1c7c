"""From an audit to a plan: what a user asks of it, whether any plan can give that, and the one that does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from strata.convert.plan import local_head_count
from strata.corpus import Window
from strata.defaults import DEFAULT_FRACTION, DEFAULT_MIN_RECALL, DEFAULT_POOL, DEFAULT_TIME_LIMIT
from strata.errors_strata import StrataError
from strata.plan_strata import Plan, Selection, SolverResult
from strata.selection.constraints import Constraints, with_graph_heads
from strata.selection.headquotient.audit import Audit
from strata.selection.headquotient.solve import (
    ROUNDING,
    Problem,
    Quotas,
    count_for_width,
    greedy_plan,
    no_costs,
    safest,
    solve,
)
from strata.selection.ranks import head_ranks
from strata.selection.shape import HeadIndex

# The default stays this far below the best there is, which localizes the costliest heads for their tiny parts.
_LEEWAY = 0.02
_LESS_LEEWAY = (0.0025, 0.005, 0.01)


def _width_to_save(share: float, shape: HeadIndex) -> int:
    """The least total width of local heads that frees `share` of the KV bytes."""
    width, most = max(math.ceil(share / shape.freed_by(1) - 1e-9), 1), int(shape.widths.sum())
    if width > most:
        raise StrataError(
            f"--kv-saved {share} is impossible: with every head local{'' if shape.rows is None else ' that can be'}, a "
            f"window of {shape.local_window} and {shape.sink_tokens} sinks free {shape.freed_by(most):.1%} at "
            f"{shape.context} tokens. Ask for less, or audit with a shorter --window."
        )
    return width


@dataclass(frozen=True, kw_only=True, eq=False)
class Budget(Constraints):
    """How many heads become local, and how much recall they may cost."""

    fraction: float | None = None
    kv_saved: float | None = None
    min_recall: float | None = None
    pool: int = DEFAULT_POOL
    time_limit: float = DEFAULT_TIME_LIMIT
    spare_kl: float = 0  # no flag: a plan may cost this much, if the default limit on recall then eases less

    def counts(self, shape: HeadIndex) -> range:
        """The numbers of local heads that the forced heads, the graph heads and the ranks leave possible."""
        shape.check_any()
        (kept, local), final = self.forced(shape), shape.final
        if kept.all():
            raise StrataError("--force-global names every head, so none can be local.")
        if self.ranks > 1:
            return self._balanced_counts(shape, kept, local)
        least = int((local & ~final).sum()) + max(int((local & final).sum()), self.graph_heads)
        return range(max(least, 1), int((~kept).sum()) + 1)

    def _balanced_counts(self, shape: HeadIndex, kept: np.ndarray, local: np.ndarray) -> range:
        """Every rank has as many local heads as the others: one more on some of them would free nothing."""
        ranks, final = head_ranks(shape, self.ranks), shape.final
        forced, possible = np.bincount(ranks, local), np.bincount(ranks, ~kept)
        earlier, readers = np.bincount(ranks, local & ~final), np.bincount(ranks, final & ~kept)
        quotas = range(max(int(forced.max()), 1), int(possible.min()) + 1)
        allowed = [quota for quota in quotas if np.minimum(quota - earlier, readers).sum() >= self.graph_heads]
        if not allowed:
            needs = "--graph-heads needs more" if quotas else f"each needs at least {quotas.start}"
            raise StrataError(
                f"--ranks {self.ranks} gives every rank as many local heads. --force-global leaves one of them "
                f"{quotas.stop - 1}, and {needs}. Force fewer heads, or leave out --ranks."
            )
        return range(allowed[0] * len(forced), allowed[-1] * len(forced) + 1, len(forced))

    def _fewest(self, shape: HeadIndex, width: int) -> int:
        """The required heads come first, then the widest, and last those that must stay global."""
        (kept, required), widths = self.forced(shape), shape.widths
        missing = max(self.graph_heads - int((required & shape.final).sum()), 0)
        required[np.flatnonzero(shape.final & ~kept & ~required)[:missing]] = True
        return int(np.searchsorted(widths[np.lexsort((-widths, ~required, kept))].cumsum(), width)) + 1

    def count(self, shape: HeadIndex) -> int:
        """The number of local heads that the budget stands for. Of heads that differ in width, the fewest.

        Over several ranks, a fraction is rounded to the nearest equal shares, and a saving up to the next.
        """
        shape.check_any()
        if self.kv_saved is None:
            fraction = DEFAULT_FRACTION if self.fraction is None else self.fraction
            budget, count = f"--fraction {fraction}", local_head_count(fraction, shape.heads)
        else:
            budget, count = f"--kv-saved {self.kv_saved}", self._fewest(shape, _width_to_save(self.kv_saved, shape))
        possible = self.counts(shape)
        shared = f" over --ranks {self.ranks}" if self.ranks > 1 else ""
        if (step := possible.step) > 1:
            nearest = math.floor(fraction * shape.heads / step + 0.5) if self.kv_saved is None else -(-count // step)
            count = step * max(nearest, 1)
        if self.graph_heads > count:
            raise StrataError(f"--graph-heads {self.graph_heads} is more than the {count} local heads of {budget}.")
        if count < possible[0]:
            asking = "--force-local and --graph-heads need" if self.graph_heads else "--force-local needs"
            raise StrataError(f"{asking} {possible[0]} local heads{shared}, but {budget} gives {count}.")
        if count > possible[-1]:
            raise StrataError(f"{budget} needs {count} local heads, but --force-global leaves {possible[-1]}{shared}.")
        return count

    def _without_recall(self, audit: Audit, count: int, costs: np.ndarray) -> Problem:
        shape = audit.shape
        (kept, local), parts = self.forced(shape), np.array(audit.recall.parts or np.zeros(shape.heads))
        problem = Problem(costs, count, local, ~kept & ~local, shape.final, self.graph_heads, parts)
        if self.ranks > 1:
            distinct = int((ranks := head_ranks(shape, self.ranks)).max()) + 1
            if count % distinct:
                raise StrataError(f"{count} local heads cannot be shared equally over --ranks {self.ranks}.")
            return replace(problem, balance=Quotas(ranks, np.full(distinct, count // distinct)))
        if self.kv_saved is None or not np.ptp(shape.widths):
            return problem
        return replace(problem, widths=shape.widths, least_width=_width_to_save(self.kv_saved, shape))

    def best_recall(self, audit: Audit, count: int) -> float | None:
        """The most that any plan of `count` local heads keeps, by the estimate. None if there is none to lose."""
        problem = self._without_recall(audit, count, no_costs(audit.shape.heads))
        return None if audit.recall.parts is None else 1 - float(problem.parts @ safest(problem))

    def problem(self, audit: Audit, count: int, exact: bool = True) -> Problem:
        """The default limit on recall eases where no plan keeps it. A `min_recall` never does."""
        problem = self._without_recall(audit, count, audit.costs(exact))
        if problem.widths is not None:  # more heads than the fewest may free the bytes for less
            count = count_for_width(problem)
            problem = replace(problem, count=count)
        best = self.best_recall(audit, count)
        if best is None and self.min_recall:
            raise StrataError("--min-recall cannot be kept: the dense model itself recalls too little. Leave it out.")
        if best is None or self.min_recall == 0:
            return problem
        if self.min_recall is not None and best < self.min_recall - ROUNDING:
            is_constrained = self.graph_heads or self.ranks > 1 or not problem.free.all()
            forced = " under the other constraints" if is_constrained else ""
            raise StrataError(
                f"--min-recall {self.min_recall} is impossible with {count} local heads{forced}: the best plan keeps "
                f"an estimated {max(best, 0):.3f}. Lower it, or the budget."
            )
        if self.min_recall:
            return replace(problem, allowance=1 - self.min_recall)
        *tighter, usual = (
            replace(problem, allowance=1 - min(DEFAULT_MIN_RECALL, best - leeway))
            for leeway in (*_LESS_LEEWAY, _LEEWAY)
        )
        tighter = [candidate for candidate in tighter if self.spare_kl and candidate.allowance < usual.allowance]
        return next(
            (candidate for candidate in tighter if candidate.cost(greedy_plan(candidate)[0]) <= self.spare_kl), usual
        )


def _kept(lost: float) -> float:
    return round(max(1 - float(lost), 0.0), 6)


def solved_plan(audit: Audit, constraints: Budget, problem: Problem, seed: int, method: str) -> Plan:
    shape, parts = audit.shape, audit.recall.parts
    solved = solve(problem, constraints.pool, constraints.time_limit, seed)
    balanced = f", balanced over {constraints.ranks} ranks" if constraints.ranks > 1 else ""
    selection = Selection(
        method=f"{method}, mixed-integer program{balanced}",
        fraction=problem.count / shape.heads,
        estimated_kl=problem.cost(solved.local),
        seed=seed,
        audit_context=audit.audit_context,
        weights_sha256=audit.weights_sha256,
        document_hashes=audit.document_hashes,
        backbone_sha256=audit.backbone_sha256,
        estimated_recall=None if parts is None else _kept(problem.parts @ solved.local),
        min_recall=None if parts is None else _kept(problem.allowance),
        solver=SolverResult(
            [shape.name(head) for head in solved.pool], solved.gap, solved.timed_out, problem.cost(solved.start)
        ),
    )
    head_modes = with_graph_heads(shape.head_modes(solved.local), constraints.graph_heads, shape.places[-1].layer)
    return replace(shape.plan(head_modes), selection=selection)


def select_plan(audit: Audit, constraints: Budget, count: int, seed: int, exact: bool = True) -> Plan:
    """The cheapest plan found with `count` local heads. Without `exact`, the audit's ablations are ignored."""
    return solved_plan(audit, constraints, constraints.problem(audit, count, exact), seed, audit.method(exact))


def also_chosen_on(plan: Plan, windows: Sequence[Window], questions: Sequence[str] = ()) -> Plan:
    """Record these documents and these hashes of questions beside the audit's, so that no confirmation takes them."""
    assert plan.selection is not None
    used = plan.selection.document_hashes + [digest for window in windows for digest in window.hashes]
    used += questions
    return replace(plan, selection=replace(plan.selection, document_hashes=list(dict.fromkeys(used))))
