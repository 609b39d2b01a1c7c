"""`strata select`."""

from pathlib import Path
from typing import Annotated

import typer

import strata
from strata.cli import common, constraints
from strata.convert.verify import count_modes
from strata.defaults import DEFAULT_POOL, DEFAULT_TIME_LIMIT
from strata.model_card.summary import selection_rows
from strata.selection.audit import read_audit


def select(
    audit: Annotated[Path, typer.Argument(help="An audit file, or a folder of `strata localize`.", show_default=False)],
    out: Annotated[Path, typer.Option(help="The plan file to write.", show_default=False)],
    fraction: constraints.Fraction = None,
    kv_saved: constraints.KVSaved = None,
    graph_heads: constraints.GraphHeads = 0,
    force_global: constraints.ForceGlobal = None,
    force_local: constraints.ForceLocal = None,
    min_recall: constraints.MinRecall = None,
    pool: constraints.Pool = DEFAULT_POOL,
    time_limit: constraints.TimeLimit = DEFAULT_TIME_LIMIT,
    exact: Annotated[bool, typer.Option(help="Use the audit's ablations, if it has any.")] = True,
    seed: Annotated[int | None, typer.Option(help="Orders heads that tie.", show_default="the audit's")] = None,
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
) -> None:
    """Choose the local heads from an audit, and write a plan. It needs no model."""
    options = common.job_options(locals())
    shape, plan = read_audit(audit).shape, strata.select(**options)
    assert plan.selection is not None
    local = shape.heads - count_modes(plan.head_modes)["global_heads"]
    rows = [
        ("Heads", f"{local} of {shape.heads} local, window {plan.local_window}, {plan.sink_tokens} sinks"),
        ("KV saved", f"{shape.kv_saved(local):.1%} at {shape.context} tokens"),
        *selection_rows(plan.selection),
        *([("Undecided", " ".join(solver.pool))] if (solver := plan.selection.solver) and solver.pool else []),
        ("Note", "These are estimates. `strata confirm MODEL --plan` measures the plan."),
        ("Written to", str(out)),
    ]
    common.emit(plan.to_dict(), rows, as_json)
