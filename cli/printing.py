"""Each kind of result as the terminal shows it. What needs torch is imported once there is a result."""

from __future__ import annotations

import json
import shlex
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import typer

from strata.terminal import printable

if TYPE_CHECKING:
    from strata.convert.push import Upload
    from strata.convert.verify import Verification
    from strata.display.parts import Rows
    from strata.eval.report import Report, Verdict
    from strata.eval.speed.report import Profile
    from strata.functional_modules.report import Modules
    from strata.plan_strata import Plan
    from strata.selection.headquotient.audit import Audit
    from strata.workflows.convert import Preview
    from strata.workflows.export import Export
    from strata.workflows.serve import Launch

_LABEL_WIDTH, _TEXT_WIDTH = 12, 88
_OUTCOMES = {True: "ok", False: "FAILED", None: "not checked"}
_ESTIMATES = ("Note", "These are estimates. `strata confirm MODEL --plan` measures the plan.")


class Output(NamedTuple):
    result: Any  # --json prints its `to_dict()`
    rows: Sequence[tuple[str, str]]  # labels and text
    table: Sequence[str] = ()  # lines above those
    passed: bool = True
    refusal: str | None = None  # bad input, although there was something to show
    names_out: bool = True  # whether a last row says that --out was written


def show(output: Output, out: object, as_json: bool) -> None:
    if as_json:
        return typer.echo(json.dumps(output.result.to_dict(), indent=2))
    for line in output.table:
        typer.echo(printable(line))
    rows = [*output.rows, ("Written to", str(out))] if out is not None and output.names_out else output.rows
    width = max(_LABEL_WIDTH, *(len(label) + 1 for label, _ in rows))
    for label, text in rows:
        lines = textwrap.wrap(text, _TEXT_WIDTH, break_on_hyphens=False, break_long_words=False)
        if text.startswith("strata "):  # a command must stay on one line to be copied
            lines = [text]
        typer.echo(printable(label.ljust(width) + ("\n" + " " * width).join(lines)))
    return None


def _findings(report: Report, verdict: Verdict) -> Rows:
    """The size, a line for each check, and the verdict."""
    from strata.eval.report import CHECKS

    rows, sections = [("KV cache", report.size_text)], report.check_sections
    if reference := report.provenance.get("reference"):
        rows.append(("Reference", reference["name"]))
    for name, result in sections.items():
        outcome = f"{result.outcome}: " if result.outcome else ""
        rows.append((CHECKS[name].removeprefix("free ").capitalize(), outcome + result.brief))
    if report.fp8:
        rows.append(("FP8", f"for scale: {report.fp8.brief}"))
    if report.attribution:
        rows.append(("Attribution", report.attribution.accuracy.text("in accuracy")))
    if report.replication:
        rows.append(("Replications", report.replication.brief))
    if unchecked := [CHECKS.get(name, name) for name in verdict.not_run if name not in sections]:
        rows.append(("Not checked", ", ".join(unchecked)))
    return [*rows, ("Reach", report.reach_text), ("Verdict", str(verdict))]


def _next_step(verdict: Verdict, out: Path | None) -> Rows:
    if verdict.command:
        first, *others = verdict.advice
        return [("Try", f"{first.partition(': ')[0]}:"), ("", verdict.command), *(("Or", other) for other in others)]
    if verdict.passed and out is not None and (out / "config.json").is_file():
        can_serve = (out / "tokenizer_config.json").is_file()
        return [("Next", shlex.join(["strata", "serve" if can_serve else "profile", str(out)]))]
    return [("Try", advice) for advice in verdict.advice]


def _notes_and_rest(report: Report, out: Path | None) -> Rows:
    """Notes are only counted where a page holds them. No model's card has those on how the user's files were read."""
    shown = report.notes if out is None else report.private_notes
    rows = [("Note", note) for note in shown]
    if out is None:
        return [*rows, ("More", "--out DIR writes a page with tables and plots, and --json prints every figure")]
    page, unshown = "summary.md" if (out / "summary.md").is_file() else "README.md", len(report.notes) - len(shown)
    notes = f", and {unshown} {'note' if unshown == 1 else 'notes'} on this verdict" if unshown else ""
    return [*rows, ("Written to", f"{out}: {page} has the rest{notes}")]


def of_report(report: Report, out: str | Path | None) -> Output:
    """A verdict at a glance. A report without one is short, and is shown whole."""
    if (verdict := report.verdict) is None:
        return Output(report, report.rows(), report.sweep_lines())
    folder = None if out is None else Path(out).expanduser()
    rows = _findings(report, verdict) + _next_step(verdict, folder) + _notes_and_rest(report, folder)
    return Output(report, rows, passed=verdict.passed, names_out=False)


def of_audit(audit: Audit) -> Output:
    return Output(audit, audit.rows())


def of_plan(audit: Audit, plan: Plan) -> Output:
    from strata.convert.ranks import imbalance_notes
    from strata.eval.plan_words import plan_rows

    shape, solver = audit.shape, plan.selection.solver if plan.selection else None
    rows = [("KV saved", f"{shape.kv_saved(shape.local(plan.head_modes)):.1%} at {shape.context} tokens")]
    rows += plan_rows(plan) + [("Ranks", note) for note in imbalance_notes(plan, shape.context)]
    if solver and solver.pool:
        rows.append(("Undecided", " ".join(solver.pool)))
    return Output(plan, [*rows, _ESTIMATES])


def of_estimated_plan(plan: Plan, times: float) -> Output:
    from strata.eval.plan_words import plan_rows

    assert plan.selection is not None
    size = f"{times:.2f} times smaller than the source's in 16 bits, at {plan.selection.audit_context} tokens"
    return Output(plan, [("KV cache", size), *plan_rows(plan), _ESTIMATES])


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
    return Output(preview, rows, table, refusal=refusal if preview.problems else None, names_out=False)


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
    return Output(profile, profile.rows(), profile.table_lines())


def of_modules(modules: Modules) -> Output:
    from strata.functional_modules.words import module_rows

    return Output(modules, list(module_rows(modules)))
