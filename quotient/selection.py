"""From an audit and constraints to a plan."""

import numpy as np

from strata.convert.plan import Plan, Selection, SolverResult
from strata.layout_strata import GLOBAL, LOCAL, LOCAL_GRAPH, HeadModes
from strata.quotient.audit import Audit
from strata.quotient.constraints import Constraints
from strata.quotient.solver import solve


def to_head_modes(local: np.ndarray, layers: int) -> HeadModes:
    return [[LOCAL if is_local else GLOBAL for is_local in row] for row in local.reshape(layers, -1)]


def with_graph_heads(head_modes: HeadModes, count: int) -> HeadModes:
    """Exactly `count` of the final layer's local heads as LOCAL_GRAPH. Those that are so already come first."""
    *lower, final = head_modes
    chosen = [head for wanted in (LOCAL_GRAPH, LOCAL) for head, mode in enumerate(final) if mode == wanted][:count]
    return [*lower, [LOCAL_GRAPH if i in chosen else mode.replace(LOCAL_GRAPH, LOCAL) for i, mode in enumerate(final)]]


def _kept(lost: float) -> float:
    return round(max(1 - float(lost), 0.0), 6)


def select_plan(audit: Audit, constraints: Constraints, count: int, seed: int, exact: bool = True) -> Plan:
    """The cheapest plan found with `count` local heads. Without `exact`, the audit's ablations are passed over."""
    shape, parts = audit.shape, audit.recall.parts
    problem = constraints.problem(audit, count, exact)
    solved = solve(problem, constraints.pool, constraints.time_limit, seed)
    selection = Selection(
        method=f"{'exact' if exact and audit.exact else 'gradient'} audit, mixed-integer program",
        fraction=count / shape.heads,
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
