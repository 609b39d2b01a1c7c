"""Running checks, and the verdict. That is taken over whatever results a report holds, so none can be dropped."""

from collections.abc import Sequence
from dataclasses import replace

from strata.defaults import MIN_DOCUMENTS
from strata.eval.checks.base import Check, Comparison, run_checks
from strata.eval.report import CHECKS, Report, Verdict
from strata.eval.retention import FAILED, PASSED, SKIPPED, UNDECIDED
from strata.runtime.forecast import Cost

# A verdict names those of these that it says nothing of.
_USUAL = ("perplexity", "retrieval", "tasks", "replies", "generation")
_SHRINK = "A larger cache: `strata shrink` without --times finds the smallest that passes on your --data."


def costs_of(checks: Sequence[Check], comparison: Comparison) -> list[Cost]:
    return [cost for check in checks for cost in check.costs(comparison)]


def evaluate(report: Report, checks: Sequence[Check], comparison: Comparison) -> Report:
    """`report` with the results of `checks`, and the verdict on all that it then holds."""
    found = run_checks(checks, comparison)
    provenance = report.provenance | {"data": report.provenance.get("data", {}) | found.texts}
    report = replace(report, provenance=provenance, **found.sections).noting(found.notes, found.private_notes)
    return conclude(report)


def conclude(report: Report) -> Report:
    """With its verdict, and with the cache's size at the length that the verdict reaches."""
    report = replace(report, provenance=report.provenance | {"context": report.context})
    if report.reach != report.kv.context:
        report = replace(report, kv=report.kv.at(report.reach))
    return replace(report, verdict=judge(report))


def _untested_windows(report: Report) -> tuple[list[str], list[str]]:
    """A reason and its advice, if a window drops tokens within the plan's context and no scored token outran it."""
    kv, reach = report.kv, report.reach
    windows = [window for window in kv.windows if reach - 1 <= window + kv.sink_tokens < report.context - 1]
    if not (windows and kv.local_heads + kv.graph_heads):
        return [], []
    which = f"{windows[0]} or more" if windows[1:] else windows[0]
    needed = f"At least {MIN_DOCUMENTS} texts of over {windows[-1] + kv.sink_tokens + 1} tokens"
    reason = f"The text reaches only {reach} tokens, so nothing tested the heads with a window of {which}."
    return [reason], [f"{needed}, or --context {reach} for a verdict up to that length."]


def judge(report: Report) -> Verdict | None:
    """None for a report with no check in it."""
    results, outcomes = report.results.values(), report.outcomes
    if not results:
        return None
    if failed := [result for result in results if result.outcome == FAILED]:
        outcome, reasons = FAILED, [reason for result in failed for reason in result.reasons]
        # The release's plan is known to be good, so there a failure points at the import.
        advice = (report.release or failed[0]).advice or ([] if report.kv.plan.is_dense else [_SHRINK])
    else:
        reasons, advice = _untested_windows(report)
        doubtful = (UNDECIDED,) if PASSED in outcomes.values() else (UNDECIDED, SKIPPED)
        for name, result in report.results.items():
            if result.outcome in doubtful:
                reasons = reasons + (result.reasons or [f"There is no verdict on {CHECKS[name]}."])
                advice = advice + result.advice
        outcome = UNDECIDED if reasons else PASSED
    expected = (*_USUAL, "semantic") if report.kv.graph_node_bytes else _USUAL
    not_run = [name for name in expected if outcomes.get(name, SKIPPED) == SKIPPED]
    return Verdict(outcome == PASSED, reasons, advice, outcome, report.reach, not_run)
