"""After a failed verdict: the one next command that is most likely to pass.

The audit knows how the cost of plans grows with their size, and the confirmation has just measured what one of them
really costs. Together they say how large a plan can be, with no further pass of the model.
"""

import json
import math
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from strata.corpus import Data
from strata.defaults import DEFAULT_MIN_RECALL
from strata.errors_strata import StrataError
from strata.eval.checks.base import FAILED
from strata.eval.report import Report
from strata.selection.headquotient.audit import AUDIT_FILE, Audit, read_audit
from strata.selection.headquotient.select import Budget
from strata.selection.headquotient.solve import greedy_plan
from strata.serving.limits import SERVING_SINKS
from strata.workflows.loading import DEFAULT_SINKS
from strata.workflows.option_types import Declared, flag_of
from strata.workflows.options import BudgetOptions, ConfirmOptions, LocalizeOptions, ShrinkOptions
from strata.workflows.select import budget_of

_USED = 0.8  # of what a check allows. The rest is for the error of the prediction.
_SIZES = 96  # that are predicted at most
_OF_BUDGET = ("fraction", "kv_saved", "max_ratio", "search_documents", "plan", "audit", "replications", "overwrite")
_OF_THE_HUB = ("model", "data", "calibration_data", "tasks")  # the only names that are published
_OF_THE_USER = ("text_column", "language_column", "split", "calibration_split", "template_kwargs")

Flags = dict[str, Any]  # by the options' names. None leaves one out.


class Estimate(NamedTuple):
    """The audit's, for the plan of one size."""

    cost: float
    recall_lost: float

    @classmethod
    def of(cls, audit: Audit, asked: Budget, heads: int) -> "Estimate":
        problem = asked.problem(audit, heads)
        local, _ = greedy_plan(problem)
        return cls(max(problem.cost(local), 0.0), max(float(problem.parts @ local), 0.0))


def _still_lost(lost: float, allowed: float, share: float) -> float:
    """Of a plan with `share` of the cost. A large loss comes from heads that fail together, and falls faster."""
    return min(lost, allowed) * share + max(lost - allowed, 0) * share**2


def should_pass(report: Report, measured: Estimate, other: Estimate, blames_heads: bool = True) -> bool:
    """Whether the plan of `other` should, given the report on that of `measured`.

    Without `blames_heads`, the compression has a part in the figures, and the heads get at most twice their estimate.
    """
    share = other.cost / measured.cost if measured.cost else 1.0
    if ppl := report.perplexity:
        excess, width = max(math.log(ppl.ratio), 0), math.log(ppl.interval[1] / ppl.ratio)
        whole = 1 if blames_heads or not excess else min(2 * measured.cost / excess, 1)
        if excess * whole * share + width * math.sqrt(whole * share) > _USED * math.log(ppl.margin):
            return False
    if (recall := report.retrieval) and recall.retained is not None:
        lost, allowed = max(1 - recall.retained, 0), 1 - recall.threshold
        lost = lost if blames_heads else min(lost, 2 * measured.recall_lost)
        foreseen = other.recall_lost * (min(lost / measured.recall_lost, 1) if measured.recall_lost else 1)
        unforeseen = lost - max(measured.recall_lost - (1 - DEFAULT_MIN_RECALL), 0)
        if max(foreseen, _still_lost(unforeseen, allowed, share)) > _USED * allowed:
            return False
    if (tasks := report.tasks) and tasks.passed is not None and blames_heads:
        kept = [tasks.retained, *(row.retained for row in tasks.by_task if row.passed is False)]
        lost, allowed = max([0, *(1 - own for own in kept if own is not None)]), 1 - tasks.threshold
        return _still_lost(lost, allowed, share) <= _USED * allowed
    return True


def largest_likely(report: Report, audit: Audit, was: Budget, asked: Budget, eased: bool) -> int | None:
    """The most local heads that should pass under `asked`. The report is on a plan that was chosen under `was`."""
    heads = report.kv.local_heads + report.kv.graph_heads
    with suppress(StrataError):  # of a plan that was not chosen so
        measured = Estimate.of(audit, was, heads)
        most = heads - (asked is was and not eased)
        sizes = [size for size in asked.counts(audit.shape) if size <= most]
        for size in sizes[:: -math.ceil(heads / _SIZES)]:
            if should_pass(report, measured, Estimate.of(audit, asked, size), blames_heads=not eased):
                return size
    return None


def _fraction(heads: int, audit: Audit) -> float:
    """With no more digits than it takes."""
    shares = (round(heads / audit.shape.heads, digits) for digits in count(2))
    return next(share for share in shares if math.floor(share * audit.shape.heads + 0.5) == heads)


def _eased(report: Report) -> tuple[list[str], Flags]:
    """The next milder compression, in words and in flags."""
    kv, words, flags = report.kv, [], dict[str, Any]()
    if kv.key_bits and kv.value_bits:  # keys need more bits than values
        words = ["more bits"] if min(kv.key_bits, kv.value_bits) < 8 else []
        flags = {"key_bits": 8, "value_bits": max(kv.value_bits, 4) if kv.key_bits < 8 else 8}
    if kv.cache_dtype == "float8_e5m2":
        words, flags = ["the finer FP8"], {"cache_dtype": "fp8"}
    if kv.sparse_v_threshold:
        words.append("a lower threshold")
        flags["sparse_v_threshold"] = float(f"{kv.sparse_v_threshold / 100:.2g}")
    return words, flags


def _beside(options: LocalizeOptions | ConfirmOptions, name: str) -> Path | None:
    """A file in the folder that the plan came from."""
    folder = Path(options.plan).parent if options.plan is not None else options.model
    return Path(folder, name) if isinstance(folder, str | Path) and Path(folder, name).expanduser().is_file() else None


def _stored_audit(options: LocalizeOptions | ConfirmOptions, report: Report) -> tuple[Audit | None, Path | None]:
    """The audit that stands beside the plan, if it is of these weights and this shape."""
    with suppress(StrataError):
        if path := _beside(options, AUDIT_FILE):
            audit, kv = read_audit(path), report.kv
            own = audit.weights_sha256, audit.shape.context, audit.shape.local_window, audit.shape.sink_tokens
            if own == (report.provenance["weights_sha256"], report.context, kv.local_window, kv.sink_tokens):
                return audit, path.parent
    return None, None


def _next(options: LocalizeOptions | ConfirmOptions, report: Report, audit: Audit | None) -> tuple[str, Flags] | None:
    """What to change, in words and as the flags of `localize`."""
    kv, (words, flags), margin = report.kv, _eased(report), options.verdict_margin
    heads, reach = kv.local_heads + kv.graph_heads, report.perplexity.reach if report.perplexity else None
    flags |= {"margin": margin if options.margin or getattr(options, "max_ratio", None) else None}
    if not heads:
        if not words and kv.key_bits and not kv.keys_centered:
            words = ["a calibration"]
        elif not words and kv.exact_window and 4 * kv.exact_window <= kv.context:
            words, flags["exact_window"] = ["more exact tokens"], 2 * kv.exact_window
        return (" and ".join(words), flags | {"fraction": 0, "selection_rounds": None}) if words else None

    flags["graph_heads"] = kv.graph_heads or None
    shape = {"window": kv.local_window, "sinks": kv.sink_tokens}
    share = report.selection.fraction if report.selection else heads / (heads + kv.global_heads)
    if not kv.sink_tokens:
        sinks = SERVING_SINKS if getattr(options, "engine", None) == "vllm" else DEFAULT_SINKS
        return "sinks, which need a new audit", flags | shape | {"fraction": round(share, 4), "sinks": sinks}
    audit, folder = (audit, options.out) if audit else _stored_audit(options, report)
    if audit is not None:
        was = budget_of(options) if isinstance(options, BudgetOptions) else Budget()
        was = asked = replace(was, graph_heads=kv.graph_heads)
        if was.min_recall is not None and was.min_recall < DEFAULT_MIN_RECALL and report.retrieval:
            asked, flags["min_recall"] = replace(was, min_recall=None), None
        if size := largest_likely(report, audit, was, asked, eased=bool(words)):
            flags |= {"audit": folder, "fraction": _fraction(size, audit), "context": None, "window": None}
            return f"{' and '.join([*words, f'{size} local heads'])}, with the audit reused", flags | {"sinks": None}
    elif words and (plan := options.plan or _beside(options, "plan.json")):
        fraction = options.fraction if options.plan else None  # of DuoAttention's scores
        return " and ".join(words), flags | {
            "plan": plan,
            "fraction": fraction,
            "graph_heads": None,
            "selection_rounds": None,
        }
    elif margin > 1:
        flags |= shape | {"max_ratio": margin, "margin": None, "refine_documents": None, "selection_rounds": None}
        return " and ".join([*words, "a search for the most local heads that pass"]), flags
    if 4 * kv.local_window > (reach or kv.context):  # documents must outlast it
        return None
    flags |= shape | {"window": 2 * kv.local_window, "fraction": round(share * ((heads + 1) // 2) / heads, 4)}
    return "no plan is likely to pass with this window, so a longer one", flags | {"force_local": None}


def _is_hub_id(value: Any) -> bool:
    return isinstance(value, str) and Data(value).hub_id is not None


def _spelled(own: Declared, value: Any, public: bool) -> list[str]:
    """Reports get published, so in a `public` command all that is the user's own goes by the name of its kind."""
    flag, option = [] if own.name == "model" else [flag_of(own.name)], own.option
    if isinstance(value, bool):
        return flag if value else [f"--no-{flag[0][2:]}"]
    if option.reads or option.value == "DIR":  # what was given in memory has no name
        is_named = isinstance(value, str | os.PathLike) and (
            not public or (own.name in _OF_THE_HUB and _is_hub_id(value))
        )
        return [*flag, os.fspath(value) if is_named else option.reads or option.value]
    if public and own.name in _OF_THE_USER:
        return [*flag, option.value]
    if isinstance(value, Mapping):
        value = json.dumps(value, default=str)
    if isinstance(value, list | tuple):
        value = ",".join(item if isinstance(item, str) else ".".join(map(str, item)) for item in value)
    return [*flag, str(value).removeprefix("torch.")]


def _command(options: LocalizeOptions | ShrinkOptions | ConfirmOptions, changes: Flags, public: bool) -> str:
    """`strata localize`, or `shrink` again, with the flags that were given, but for `changes`."""
    name, takes = ("shrink", ShrinkOptions) if isinstance(options, ShrinkOptions) else ("localize", LocalizeOptions)
    flags = {own.name: value for own in options.declared() if not _is_default(value := getattr(options, own.name), own)}
    flags |= dict.fromkeys(_OF_BUDGET) | changes
    first = ["model", "out", "audit", "plan", "fraction", "times", "data"]
    declared = sorted(takes.declared(), key=lambda own: [*first, own.name].index(own.name))
    chosen = [own for own in declared if own.option.flag and flags.get(own.name) is not None]
    return shlex.join(["strata", name, *(word for own in chosen for word in _spelled(own, flags[own.name], public))])


def _is_default(value: Any, own: Declared) -> bool:
    return isinstance(value, int | float | str) and value == own.default


def _free_name(options: LocalizeOptions | ShrinkOptions | ConfirmOptions, fraction: float | None) -> Path:
    """The new folder cannot replace the one whose audit it reads."""
    model = Path(options.model).name if isinstance(options.model, str | Path) else ""
    last = Path(model or "model" if isinstance(options, ConfirmOptions) else options.out)
    name = re.sub(r"(-q\d+)?(-try\d+)?$", "", last.name, count=1) + (f"-q{round(100 * fraction)}" if fraction else "")
    names = (last.with_name(name + (f"-try{number}" if number > 1 else "")) for number in count(1))
    return next(path for path in names if path != last and not path.expanduser().exists())


def _blames_plan(report: Report) -> bool:
    """And not the graph adapter alone."""
    return any(outcome == FAILED for name, outcome in report.outcomes.items() if name != "semantic")


def advise(report: Report, options: LocalizeOptions | ConfirmOptions, audit: Audit | None = None) -> Report:
    """The report with the next command in its verdict, if that failed. `audit` is the one that goes into `out`."""
    if report.verdict is None or report.verdict.outcome != FAILED or "reference" in report.provenance:
        return report  # against another model, the plan need not be the cause
    if report.kv.has_head_bits or not _blames_plan(report) or not (found := _next(options, report, audit)):
        return report
    return _advised(report, options, *found)


def advise_larger(report: Report, options: ShrinkOptions) -> Report:
    """As `advise`, after `shrink`. The store has its calibration and its first round of prices."""
    if report.verdict is None or report.verdict.outcome != FAILED or report.shrink is None:
        return report
    if options.times is not None:
        return _advised(report, options, "the smallest cache that passes", {"times": None, "overwrite": None})
    times = float(f"{_USED * report.shrink.times:.2g}")
    return _advised(report, options, "a larger cache", {"times": times, "overwrite": None})


def _advised(
    report: Report, options: LocalizeOptions | ShrinkOptions | ConfirmOptions, words: str, changes: Flags
) -> Report:
    assert report.verdict is not None
    changes["out"] = _free_name(options, changes.get("fraction"))
    advice = f"{words[0].upper()}{words[1:]}: `{_command(options, changes, public=True)}`"
    verdict = replace(report.verdict, advice=[advice], command=_command(options, changes, public=False))
    return replace(report, verdict=verdict)
