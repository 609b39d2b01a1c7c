"""From an audit and constraints to a plan."""

from collections.abc import Sequence
from dataclasses import replace

from strata.configuration_strata import LOCAL, LOCAL_GRAPH, HeadModes
from strata.convert.plan import Plan, Selection, SolverResult
from strata.corpus import Window
from strata.quotient.audit import Audit
from strata.quotient.constraints import Constraints
from strata.quotient.problem import Problem, to_head_modes
from strata.quotient.solver import solve


def with_graph_heads(head_modes: HeadModes, count: int) -> HeadModes:
    """Exactly `count` of the final layer's local heads as LOCAL_GRAPH. Those that are so already come first."""
    *lower, final = head_modes
    chosen = [head for wanted in (LOCAL_GRAPH, LOCAL) for head, mode in enumerate(final) if mode == wanted][:count]
    return [*lower, [LOCAL_GRAPH if i in chosen else mode.replace(LOCAL_GRAPH, LOCAL) for i, mode in enumerate(final)]]


def _kept(lost: float) -> float:
    return round(max(1 - float(lost), 0.0), 6)


def solved_plan(audit: Audit, constraints: Constraints, problem: Problem, seed: int, method: str) -> Plan:
    shape, parts = audit.shape, audit.recall.parts
    solved = solve(problem, constraints.pool, constraints.time_limit, seed)
    selection = Selection(
        method=f"{method}, mixed-integer program",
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
    head_modes = with_graph_heads(to_head_modes(solved.local, shape.layers), constraints.graph_heads)
    return Plan(head_modes, shape.local_window, shape.sink_tokens, selection)


def select_plan(audit: Audit, constraints: Constraints, count: int, seed: int, exact: bool = True) -> Plan:
    """The cheapest plan found with `count` local heads. Without `exact`, the audit's ablations are passed over."""
    return solved_plan(audit, constraints, constraints.problem(audit, count, exact), seed, audit.method(exact))


def also_chosen_on(plan: Plan, windows: Sequence[Window]) -> Plan:
    """Record these documents beside the audit's, so that no confirmation takes them."""
    assert plan.selection is not None
    used = plan.selection.document_hashes + [digest for window in windows for digest in window.hashes]
    return replace(plan, selection=replace(plan.selection, document_hashes=list(dict.fromkeys(used))))
