"""After a verdict that blames the plan: the next command that is most likely to pass. Choosing it runs no model."""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from strata.defaults import DEFAULT_MIN_RECALL
from strata.errors_strata import StrataError
from strata.eval.report import Report
from strata.eval.retention import FAILED, MIN_RETAINED, UNDECIDED
from strata.selection.headquotient.audit import AUDIT_FILE, Audit, read_audit
from strata.selection.headquotient.select import Budget
from strata.selection.headquotient.solve import greedy_plan
from strata.selection.sensitivities import KL
from strata.workflows.loading import DEFAULT_SINKS
from strata.workflows.next_command import Flags, NextCommand
from strata.workflows.options import BudgetOptions, ConfirmOptions, LocalizeOptions, ShrinkOptions
from strata.workflows.select import budget_of

_USED = 0.8  # of what a check allows. The rest is for the error of the prediction.
_SIZES = 96  # that are predicted at most
_SHRINK = NextCommand("the smallest cache that passes", {}, "shrink")

Options = LocalizeOptions | ConfirmOptions


def _estimated_losses(audit: Audit, budget: Budget, heads: int) -> np.ndarray:
    """`[checks]`, as the search has them. An audit's parts stand for both recall and answers."""
    problem = budget.problem(audit, heads)
    local, _ = greedy_plan(problem)
    return np.maximum([problem.cost(local), problem.parts @ local, problem.parts @ local], 0)


def _measured_losses(report: Report) -> np.ndarray:
    """`[checks]`: the upper end of perplexity's interval, the worse recall, and the worst of answers and replies."""
    ppl, recall, tasks = report.perplexity, report.retrieval, report.tasks
    rows = [tasks, *(row for row in tasks.by_task if row.passed is False)] if tasks else []
    answers, recalled = (
        min((row.retained for row in results if row and row.retained is not None), default=1)
        for results in ([*rows, report.replies], [recall, recall and recall.prose])
    )
    return np.maximum([math.log(ppl.interval[1]) if ppl else 0, 1 - recalled, 1 - answers], 0)


def _blames_plan(report: Report) -> bool:
    """Whether a check failed, or is undecided with its estimate beyond the limit, so that more text should fail it."""
    outcomes, ppl = {outcome for name, outcome in report.outcomes.items() if name != "semantic"}, report.perplexity
    if FAILED in outcomes or UNDECIDED not in outcomes:
        return FAILED in outcomes
    return bool(ppl and ppl.ratio > ppl.margin) or bool(_measured_losses(report)[1:].max() > 1 - MIN_RETAINED)


def should_pass(report: Report, failed: np.ndarray, other: np.ndarray, eased: bool = False) -> bool:
    """Whether a plan with the estimates `other` should pass, given the report on one with `failed`.

    Each estimate is scaled to the measured loss, and a loss beyond its estimate falls with KL. With `eased`, the
    compression had a part in the figures, so the heads are blamed for at most twice their estimate.
    """
    measured = np.minimum(_measured_losses(report), 2 * failed if eased else np.inf)
    shares = np.divide(other, failed, out=np.ones(len(failed)), where=failed > 0)
    foreseen = np.minimum(measured, failed)
    predicted = foreseen * shares + (measured - foreseen) * shares[KL]
    margin = report.perplexity.margin if report.perplexity else math.inf
    return bool((predicted <= _USED * np.array([math.log(margin), 1 - MIN_RETAINED, 1 - MIN_RETAINED])).all())


def _fewer_heads(options: Options, report: Report, audit: Audit, folder: object, eased: bool) -> NextCommand | None:
    """The most local heads that should pass, from the audit in `folder`."""
    heads, flags = report.kv.local_heads + report.kv.graph_heads, dict.fromkeys(("context", "window", "sinks"))
    was = budget_of(options) if isinstance(options, BudgetOptions) else Budget()
    was = asked = replace(was, graph_heads=report.kv.graph_heads)
    if was.min_recall is not None and was.min_recall < DEFAULT_MIN_RECALL and report.retrieval:
        asked, flags["min_recall"] = replace(was, min_recall=None), None
    with suppress(StrataError):  # of a plan that was not chosen so
        failed, most = _estimated_losses(audit, was, heads), heads if eased or asked is not was else heads - 1
        sizes = [size for size in asked.counts(audit.shape) if size <= most]
        for size in sizes[:: -math.ceil(heads / _SIZES)]:
            if should_pass(report, failed, _estimated_losses(audit, asked, size), eased):
                shares = (round(size / audit.shape.heads, digits) for digits in count(2))  # in the fewest digits
                fraction = next(share for share in shares if math.floor(share * audit.shape.heads + 0.5) == size)
                words = f"{size} local heads, with the audit reused"
                return NextCommand(words, flags | {"audit": folder, "fraction": fraction})
    return None


def _eased(report: Report) -> tuple[list[str], Flags]:
    """The next milder compression, in words and in flags."""
    kv, words, flags = report.kv, [], Flags()
    if kv.key_bits and kv.value_bits:  # keys need more bits than values
        words = ["more bits"] if min(kv.key_bits, kv.value_bits) < 8 else []
        flags = {"key_bits": 8, "value_bits": max(kv.value_bits, 4) if kv.key_bits < 8 else 8}
    if kv.cache_dtype == "float8_e5m2":
        words, flags = ["the finer FP8"], {"cache_dtype": "fp8"}
    if kv.sparse_v_threshold:
        words.append("a lower threshold")
        flags["sparse_v_threshold"] = float(f"{kv.sparse_v_threshold / 100:.2g}")
    return words, flags


def _beside(options: Options, name: str) -> Path | None:
    """A file in the folder that the plan came from."""
    folder = Path(options.plan).parent if options.plan is not None else options.model
    return Path(folder, name) if isinstance(folder, str | Path) and Path(folder, name).expanduser().is_file() else None


def _stored_audit(options: Options, report: Report) -> tuple[Audit | None, Path | None]:
    """The audit that stands beside the plan, if it is of these weights and this shape."""
    with suppress(StrataError):
        if path := _beside(options, AUDIT_FILE):
            audit, kv = read_audit(path), report.kv
            audited = audit.weights_sha256, audit.shape.context, audit.shape.local_window, audit.shape.sink_tokens
            if audited == (report.provenance["weights_sha256"], report.context, kv.local_window, kv.sink_tokens):
                return audit, path.parent
    return None, None


def _other_heads(options: Options, report: Report, audit: Audit | None, eased: bool) -> NextCommand | None:
    """What `localize` should do about the heads. None if no plan with this window is likely to pass."""
    kv, heads = report.kv, report.kv.local_heads + report.kv.graph_heads
    if not heads:
        return NextCommand("", {"fraction": 0, "selection_rounds": None}) if eased else None
    if not kv.sink_tokens:
        share = report.selection.fraction if report.selection else heads / (heads + kv.global_heads)
        flags: Flags = {"fraction": round(share, 4), "window": kv.local_window, "sinks": DEFAULT_SINKS}
        return NextCommand("sinks, which need a new audit", flags)
    audit, folder = (audit, options.out) if audit else _stored_audit(options, report)
    if audit is not None:
        return _fewer_heads(options, report, audit, folder, eased)
    plan = options.plan or _beside(options, "plan.json")
    if eased and plan:
        fraction = options.fraction if options.plan else None  # of DuoAttention's scores
        return NextCommand("", {"plan": plan, "fraction": fraction, "graph_heads": None, "selection_rounds": None})
    flags = dict.fromkeys(("margin", "refine_documents", "selection_rounds"))
    flags |= {"max_ratio": options.verdict_margin, "window": kv.local_window, "sinks": kv.sink_tokens}
    return NextCommand("a search for the most local heads that pass", flags) if options.verdict_margin > 1 else None


def advise(report: Report, options: Options, audit: Audit | None = None) -> Report:
    """The report with the next command in its verdict, if it blames the plan. `audit` goes into `out`."""
    if not _blames_plan(report) or report.kv.has_head_bits or "reference" in report.provenance:
        return report  # against another model, the plan need not be the cause
    margin = options.verdict_margin if options.margin or getattr(options, "max_ratio", None) else None
    kept = {"margin": margin, "graph_heads": report.kv.graph_heads or None}
    words, milder = _eased(report)
    found = _other_heads(options, report, audit, eased=bool(words))
    if found is None:
        return _SHRINK._replace(changes=kept | {"force_local": None}).added_to(report, options)
    said = " and ".join(filter(None, [*words, found.words]))
    return NextCommand(said, kept | milder | found.changes).added_to(report, options)


def advise_larger(report: Report, options: ShrinkOptions) -> Report:
    """As `advise`, after `shrink`. The store has its calibration and its first round of sensitivities."""
    if not _blames_plan(report) or report.shrink is None:
        return report
    times = float(f"{_USED * report.shrink.times:.2g}")
    larger = NextCommand("a larger cache", {"times": times}, "shrink")
    return (larger if options.times is None else _SHRINK).added_to(report, options)
