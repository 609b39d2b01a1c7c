"""Each kind of result as the terminal shows it. What needs torch is imported once there is a result."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import typer

from strata.terminal import printable

if TYPE_CHECKING:
    from strata.convert.push import Upload
    from strata.convert.verify import Verification
    from strata.eval.report import Report
    from strata.eval.speed.report import Profile
    from strata.functional_modules.report import Modules
    from strata.plan_strata import Plan
    from strata.selection.headquotient.audit import Audit
    from strata.workflows.convert import Preview
    from strata.workflows.export import Export
    from strata.workflows.serve import Launch

_OUTCOMES = {True: "ok", False: "FAILED", None: "not checked"}
_ESTIMATES = ("Note", "These are estimates. `strata confirm MODEL --plan` measures the plan.")


class Output(NamedTuple):
    result: Any  # --json prints its `to_dict()`
    rows: Sequence[tuple[str, str]]  # labels and text
    table: Sequence[str] = ()  # lines above those
    passed: bool = True
    refusal: str | None = None  # bad input, although there was something to show
    wrote: bool = True  # to --out, if that was given


def show(output: Output, out: object, as_json: bool) -> None:
    if as_json:
        return typer.echo(json.dumps(output.result.to_dict(), indent=2))
    for line in output.table:
        typer.echo(printable(line))
    for label, text in [*output.rows, *([("Written to", str(out))] if out is not None and output.wrote else [])]:
        # A row with no label is a command, which must stay on one line to be copied.
        lines = textwrap.wrap(text, 88, break_on_hyphens=False, break_long_words=False) if label else [text]
        typer.echo(printable(f"{label:<12}" + f"\n{'':<12}".join(lines)))
    return None


def of_report(report: Report) -> Output:
    from strata.model_card.summary import summarize

    rows = summarize(report)
    if (verdict := report.verdict) and verdict.command:
        place = rows.index(("Try", verdict.advice[0]))
        rows[place : place + 1] = [("Try", f"{verdict.advice[0].partition(': ')[0]}:"), ("", verdict.command)]
    return Output(report, rows, passed=report.verdict is None or report.verdict.passed)


def of_audit(audit: Audit) -> Output:
    from strata.model_card.summary import audit_rows

    return Output(audit, audit_rows(audit))


def of_plan(audit: Audit, plan: Plan) -> Output:
    from strata.convert.ranks import imbalance_notes
    from strata.model_card.summary import selection_rows

    assert plan.selection is not None
    shape = audit.shape
    local = shape.local(plan.head_modes)
    rows = [
        ("Heads", f"{local.sum()} of {shape.heads} local, window {plan.local_window}, {plan.sinks} sinks"),
        ("KV saved", f"{shape.kv_saved(local):.1%} at {shape.context} tokens"),
        *(("Ranks", note) for note in imbalance_notes(plan, shape.context)),
        *selection_rows(plan.selection),
        *([("Undecided", " ".join(solver.pool))] if (solver := plan.selection.solver) and solver.pool else []),
        _ESTIMATES,
    ]
    return Output(plan, rows)


def of_priced_plan(plan: Plan, times: float) -> Output:
    from strata.model_card.summary import selection_rows

    assert plan.selection is not None
    size = ("KV cache", f"{times:.2f} times smaller than in 16 bits, at {plan.selection.audit_context} tokens")
    return Output(plan, [size, *selection_rows(plan.selection), _ESTIMATES])


def of_preview(preview: Preview) -> Output:
    from strata.convert.plan import describe_counts

    table = [f"{row.status:<12}{row.name} {row.shape}{f' -> {row.to}' if row.to else ''}" for row in preview.tensors]
    rows = [("Setting", f"{name} = {setting.value} ({setting.origin})") for name, setting in preview.settings.items()]
    if preview.heads:
        rows.append(("Heads", "; ".join([describe_counts(preview.heads), *preview.plan_from])))
    rows += [("Assumed", assumption) for assumption in preview.assumptions]
    rows += [("Unused", f"the key map's row {row!r} fits no tensor") for row in preview.unused_rows]
    rows += [("Problem", problem) for problem in preview.problems]
    refusal = f"{preview.checkpoint} cannot be imported as it is. --key-map places tensors by hand."
    return Output(preview, rows, table, refusal=refusal if preview.problems else None, wrote=False)


def of_export(export: Export) -> Output:
    difference = export.conversion.max_logit_difference
    rows = [("Model", export.architecture), ("Logits", f"within {difference:.1e} of the Strata model's, all global")]
    return Output(export, [*rows, *(("Note", note) for note in export.notes)])


def of_launch(launch: Launch) -> Output:
    rows = [("Engine", launch.engine), ("Address", launch.url), ("Model", launch.model)]
    return Output(launch, [*rows, *(("Note", note) for note in launch.notes)])


def of_verification(result: Verification) -> Output:
    rows = [(check.name.capitalize(), f"{_OUTCOMES[check.passed]}: {check.detail}") for check in result.checks]
    rows += [("Failure", f"{failure.file}: {failure.problem}") for failure in result.failures]
    rows += [("Note", note) for note in result.notes]
    return Output(result, [*rows, ("Verdict", "PASSED" if result.passed else "FAILED")], passed=result.passed)


def of_upload(upload: Upload) -> Output:
    visibility = "private" if upload.private else "public"
    rows = [("Pushed", f"{len(upload.files)} files to {upload.repo} ({visibility}), branch {upload.revision}")]
    lists = {"Removed": upload.removed, "Kept": upload.kept, "Left out": upload.left_out}
    rows += [(label, ", ".join(names)) for label, names in lists.items() if names]
    return Output(upload, [*rows, ("Commit", upload.url)])


def of_profile(profile: Profile) -> Output:
    from strata.model_card.summary import profile_rows, profile_tables

    return Output(profile, profile_rows(profile), list(profile_tables(profile)))


def of_modules(modules: Modules) -> Output:
    from strata.model_card.summary import module_rows

    return Output(modules, list(module_rows(modules)))
