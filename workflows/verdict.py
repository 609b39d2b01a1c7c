"""The verdict, taken over whatever results a report holds, and what a plan's earlier verdict means for a new one."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from strata.configuration_strata import StrataConfig
from strata.convert.plan import Plan
from strata.convert.source import Source
from strata.defaults import MIN_DOCUMENTS
from strata.errors_strata import StrataError
from strata.eval.checks.recall import MIN_REFERENCE
from strata.eval.kv_size import kv_size
from strata.eval.report import CHECKS, Report, Verdict, read_report
from strata.eval.statistics import FAILED, PASSED, SKIPPED, UNDECIDED
from strata.workflows.loading import stored_report
from strata.workflows.options import VerdictOptions

Chosen = TypeVar("Chosen", bound=VerdictOptions)

# Where the provenance describes the text of each check.
_TEXTS = {"perplexity": "confirmation", "retrieval": "confirmation", "tasks": "tasks", "semantic": "semantic"}


class _Finding(NamedTuple):
    reasons: list[str]
    advice: list[str]


def _smaller_plan(report: Report) -> list[str]:
    kv, ppl = report.kv, report.perplexity
    if ppl and not ppl.passed and ppl.ratio < ppl.margin:
        return [f"A narrower interval: --documents {4 * ppl.documents}."]
    if kv.has_head_bits:
        return ["A larger cache: `strata shrink` without --times finds the smallest that passes on your --data."]
    if kv.local_heads + kv.graph_heads:
        return ["Fewer local heads: `strata localize --max-ratio` searches for the most that pass."]
    return []


def _import_failures(report: Report) -> list[str]:
    ppl, release, reasons = report.perplexity, report.release, []
    if ppl is None or release is None:
        return []
    if ppl.reference >= release.ceiling:
        reasons.append(
            f"The dense checkpoint's perplexity is {ppl.reference:.4g}, not below {release.ceiling:.4g}, so "
            "its tensors or settings are probably misread, and the export's in the same way."
        )
    elif not release.plausible:
        reasons.append("The dense checkpoint is clearly worse than the export, so it is probably misread.")
    if release.matches_frozen is False:
        reasons.append(f"The ratio {ppl.ratio:.6f} lies outside the frozen interval.")
    return reasons


def _failures(report: Report) -> _Finding:
    ppl, recall, reasons = report.perplexity, report.retrieval, []
    if ppl and not ppl.passed:
        reasons.append(f"The perplexity interval ends at {ppl.interval[1]:.5f}, not below the margin {ppl.margin}.")
    if recall and recall.passed is False:
        reasons.append(f"Only {recall.retained:.3f} of recall is retained, below {recall.threshold}.")
    if report.tasks:
        reasons += report.tasks.failures
    advice = _smaller_plan(report) if reasons else []
    # The release's plan is known to be good, so there a failure points at the import.
    if ppl and report.release and not (report.release.passed and ppl.ratio < ppl.margin):
        reasons += _import_failures(report)
        advice = [
            "Check each place and assumption that `strata convert --dry-run` prints, and correct it with --key-map."
        ]
    if report.semantic and report.semantic.passed is False:
        reasons += report.semantic.failures
        training = (
            "An adapter for this plan and this kind of text: `strata graph train`, with more --training-examples."
        )
        advice = advice or [training]
    return _Finding(reasons, advice)


def _untested_windows(report: Report) -> list[int]:
    """Those that drop tokens within the plan's context, and that no scored token outran."""
    kv = report.kv
    if not (kv.local_heads + kv.graph_heads):
        return []
    return [window for window in kv.windows if report.reach - 1 <= window + kv.sink_tokens < report.context - 1]


def _doubts(report: Report, outcomes: list[str]) -> _Finding:
    reasons, advice, tasks = [], [], report.tasks
    if tasks and tasks.doubts:
        reasons += tasks.doubts
        if tasks.is_unfinished:
            advice.append("A higher --thinking-tokens, or --template-kwargs that switch the thinking off.")
        elif tasks.cut[0] and any(row.questions and row.retained is None for row in tasks.by_task):
            advice.append(f"A higher --reply-tokens, since the limit cut {tasks.cut[0]} of the reference's replies.")
        advice.append("More questions in each task, beyond the window, that the reference can answer.")
    if windows := _untested_windows(report):
        reasons.append(
            f"The text reaches only {report.reach} tokens, so nothing tested the heads with a window of {windows[0]}"
            f"{' or more' if windows[1:] else ''}."
        )
        advice.append(
            f"At least {MIN_DOCUMENTS} texts of over {windows[-1] + report.kv.sink_tokens + 1} tokens, or --context "
            f"{report.reach} for a verdict up to that length."
        )
    if set(outcomes) == {SKIPPED}:
        cause = f"recalls less than {MIN_REFERENCE}" if report.retrieval else "gets too few answers right"
        reasons.append(f"The reference itself {cause}, so there was nothing to lose.")
    return _Finding(reasons, advice)


def judge(report: Report) -> Verdict | None:
    """None for a report with no check in it. After a failure, `advise` finds a better way on, if it can."""
    outcomes = report.outcomes
    if not outcomes:
        return None
    expected = [name for name in CHECKS if name != "semantic" or report.kv.graph_node_bytes]
    not_run = [name for name in expected if outcomes.get(name, SKIPPED) == SKIPPED]
    failures, doubts = _failures(report), _doubts(report, list(outcomes.values()))
    outcome = FAILED if failures.reasons else UNDECIDED if doubts.reasons else PASSED
    return Verdict(
        passed=outcome == PASSED,
        reasons=failures.reasons or doubts.reasons,
        advice=failures.advice if failures.reasons else doubts.advice,
        outcome=outcome,
        reach=report.reach,
        not_run=not_run,
    )


def conclude(report: Report, config: StrataConfig) -> Report:
    """With its verdict, and with the cache's size at the length that the verdict reaches."""
    report = replace(report, provenance=report.provenance | {"context": report.context})
    if report.reach != report.kv.context:
        report = replace(report, kv=kv_size(config, report.reach, getattr(torch, report.kv.dtype)))
    return replace(report, verdict=judge(report))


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
    if name == "tasks" and report.tasks and earlier.tasks and report.tasks.built_in and not earlier.tasks.built_in:
        return outcome == FAILED
    return outcome != SKIPPED


def with_results_of(report: Report, earlier: Report, names: list[str]) -> Report:
    """`report` with these sections of `earlier`, and with what its provenance says of their text."""
    texts = earlier.provenance.get("data", {})
    described = {_TEXTS[name]: texts[_TEXTS[name]] for name in names if _TEXTS[name] in texts}
    if any(_TEXTS[name] == "confirmation" and name not in names for name in report.outcomes):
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
    return with_results_of(report, earlier, kept).noting(notes)
