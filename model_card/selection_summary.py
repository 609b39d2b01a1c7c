"""A selection, a search and replications in words."""

from itertools import combinations

from strata.convert.plan import Selection
from strata.eval.recall import MIN_RETAINED
from strata.eval.report import FrontierResult, ReplicationResult

Rows = list[tuple[str, str]]


def ratio_text(ratio: float, interval: tuple[float, float] | None) -> str:
    return f"ratio {ratio:.5f}" + (f", 95% interval {interval[0]:.5f} to {interval[1]:.5f}" if interval else "")


def selection_rows(selection: Selection) -> Rows:
    if selection.estimated_kl is None:
        return [("Selection", selection.method)]
    estimate, recall = f"KL {selection.estimated_kl:.2e} nats a token beyond the window", selection.estimated_recall
    if recall is not None:
        short = ", too little for a verdict" if recall < MIN_RETAINED else ""
        estimate += f"; recall {recall:.3f} retained (limit {selection.min_recall or 0:.3g}){short}"
    rows = [("Selection", selection.method), ("Estimate", estimate)]
    if (solver := selection.solver) and solver.pool:
        gap = "no bound on the gap" if solver.gap is None else f"optimality gap {solver.gap:.2%}"
        stopped = ". The time limit stopped it, so another run may differ" if solver.timed_out else ""
        rows.append(("Solver", f"{len(solver.pool)} undecided heads, {gap}; greedy KL {solver.greedy_kl:.2e}{stopped}"))
    return rows


def frontier_rows(frontier: FrontierResult) -> Rows:
    tried = [
        f"{point.local_heads} at {point.ratio:.4f}"
        + ("" if point.retained is None else f" with recall {point.retained:.3f}")
        + ("" if point.passed else " (ruled out)")
        for point in sorted(frontier.points, key=lambda point: point.local_heads)
    ]
    goal = f"for a ratio below {frontier.max_ratio}, on {frontier.documents} calibration documents"
    return [("Search", f"{goal}; local heads tried: {', '.join(tried)}")]


def replication_rows(result: ReplicationResult, heads: int) -> Rows:
    campaigns, rows = result.campaigns, []
    for campaign in campaigns[1:]:
        recall = "" if campaign.retained is None else f"; recall {campaign.retained:.3f}"
        figures = f"{campaign.local_heads} local heads, {ratio_text(campaign.ratio, campaign.interval)}{recall}"
        rows.append(("Replication", f"seed {campaign.seed}: {'PASSED' if campaign.passed else 'FAILED'}; {figures}"))
    shared = [
        f"seeds {one.seed} and {other.seed} share {result.shared[i][j]} "
        f"({one.local_heads * other.local_heads / heads:.0f} by chance)"
        for (i, one), (j, other) in combinations(enumerate(campaigns), 2)
    ]
    return [*rows, ("Overlap", f"{result.shared_by_all} heads are local in every plan; {', '.join(shared)}")]
