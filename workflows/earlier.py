"""What a plan's earlier verdict means for a new one: its margin, its context, and the checks that it did not pass."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from strata.convert.source import Source
from strata.errors_strata import StrataError
from strata.eval.evaluate import conclude
from strata.eval.report import CHECK_TEXTS, CHECKS, Report, read_report
from strata.eval.retention import FAILED, PASSED, SKIPPED, UNDECIDED
from strata.plan_strata import Plan
from strata.workflows.loading import stored_report
from strata.workflows.options import VerdictOptions

Chosen = TypeVar("Chosen", bound=VerdictOptions)


def earlier_report(source: Source, plan: Plan, plan_file: str | Path | None = None) -> Report | None:
    """The report on this very plan that lies beside its file, or else in the source's folder."""
    reports = []
    if plan_file is not None:
        with suppress(StrataError, OSError):  # there need be none, and a file of that name may be anything
            reports.append(read_report(Path(plan_file).expanduser().with_name("report.json")))
    reports += filter(None, [stored_report(source)])
    return next((report for report in reports if report.provenance.get("plan_sha256") == plan.sha256), None)


def with_folder_settings(options: Chosen, earlier: Report | None) -> Chosen:
    """A folder is judged by the margin and at the context that it was made for, unless a flag names others."""
    if earlier is None:
        return options
    margin = earlier.perplexity.margin if earlier.perplexity else None
    return replace(options, margin=options.margin or margin, context=options.context or earlier.context)


def _is_repeated(name: str, report: Report, earlier: Report) -> bool:
    """Built-in questions do not stand in for the user's, unless they fail too."""
    outcome = report.outcomes.get(name, SKIPPED)
    if getattr(getattr(report, name), "built_in", False) and not getattr(earlier, name).built_in:
        return outcome == FAILED
    return outcome != SKIPPED


def with_results_of(report: Report, earlier: Report, names: list[str]) -> Report:
    """`report` with these sections of `earlier`, and with what its provenance says of their text."""
    texts = earlier.provenance.get("data", {})
    described = {CHECK_TEXTS[name]: texts[CHECK_TEXTS[name]] for name in names if CHECK_TEXTS[name] in texts}
    if any(CHECK_TEXTS[name] == "confirmation" and name not in names for name in report.outcomes):
        described.pop("confirmation", None)
    facts = report.provenance | {"data": report.provenance.get("data", {}) | described}
    return replace(report, provenance=facts, **{name: getattr(earlier, name) for name in names})


def unpassed_checks(report: Report) -> list[str]:
    return [name for name, outcome in report.outcomes.items() if outcome in (FAILED, UNDECIDED)]


def with_open_results(report: Report, earlier: Report | None) -> Report:
    """A check that this plan did not pass stays in its verdict until it is run again."""
    if earlier is None or earlier.verdict is None:
        return report
    unpassed = unpassed_checks(earlier)
    kept = [name for name in unpassed if not _is_repeated(name, report, earlier)]
    notes = [
        f"The figures on {CHECKS[name]} are from this plan's earlier verdict. That check did not pass then, and was "
        "not run again."
        for name in kept
    ]
    notes += [
        f"An earlier run of this plan did not pass on {CHECKS[name]}."
        for name in unpassed
        if name not in kept and report.outcomes[name] == PASSED
    ]
    return conclude(with_results_of(report, earlier, kept).noting(notes))
