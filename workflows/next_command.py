"""A command that a verdict advises, spelled once for its author and once for a report that gets published."""

import json
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from strata.corpus import Data
from strata.eval.report import Report
from strata.eval.retention import UNDECIDED
from strata.workflows.option_types import Declared, flag_of
from strata.workflows.options import ConfirmOptions, LocalizeOptions, ShrinkOptions

_OF_BUDGET = ("fraction", "kv_saved", "times", "max_ratio", "search_documents", "plan", "audit", "replications")
_OF_THE_HUB = ("model", "data", "calibration_data", "tasks")  # the only names that are published
_OF_THE_USER = ("text_column", "language_column", "split", "calibration_split", "template_kwargs")
_FIRST = ("model", "out", "audit", "plan", "fraction", "times", "data")

Flags = dict[str, Any]  # by the options' names. None leaves one out.


class NextCommand(NamedTuple):
    words: str
    changes: Flags  # to the flags that were given
    name: str = "localize"

    def added_to(self, report: Report, options: LocalizeOptions | ShrinkOptions | ConfirmOptions) -> Report:
        """`report` with this as its verdict's advice. An undecided one still says what would decide it."""
        assert report.verdict is not None
        flags = {option.name: _given(getattr(options, option.name), option) for option in options.declared()}
        flags |= dict.fromkeys([*_OF_BUDGET, "overwrite"]) | self.changes
        flags["out"] = _free_name(options, flags["fraction"])
        declared = (ShrinkOptions if self.name == "shrink" else LocalizeOptions).declared()
        chosen = [option for option in declared if option.option.flag and flags.get(option.name) is not None]
        chosen.sort(key=lambda option: [*_FIRST, option.name].index(option.name))

        def command(public: bool) -> str:
            words = [word for option in chosen for word in _spelled(option, flags[option.name], public)]
            return shlex.join(["strata", self.name, *words])

        advice = f"{self.words[0].upper()}{self.words[1:]}: `{command(public=True)}`"
        kept = report.verdict.advice if report.verdict.outcome == UNDECIDED else []
        return replace(report, verdict=replace(report.verdict, advice=[advice, *kept], command=command(public=False)))


def _given(value: Any, declared: Declared) -> Any:
    """None for the default."""
    return None if isinstance(value, int | float | str) and value == declared.default else value


def _spelled(declared: Declared, value: Any, public: bool) -> list[str]:
    """Reports get published, so in a `public` command all that is the user's own goes by the name of its kind."""
    flag, option = [] if declared.name == "model" else [flag_of(declared.name)], declared.option
    if isinstance(value, bool):
        return flag if value else [f"--no-{flag[0][2:]}"]
    if option.reads or option.value == "DIR":  # what was given in memory has no name
        is_on_hub = declared.name in _OF_THE_HUB and isinstance(value, str) and Data(value).hub_id is not None
        is_named = isinstance(value, str | os.PathLike) and (is_on_hub or not public)
        return [*flag, os.fspath(value) if is_named else option.reads or option.value]
    if public and declared.name in _OF_THE_USER:
        return [*flag, option.value]
    if isinstance(value, Mapping):
        value = json.dumps(value, default=str)
    if isinstance(value, list | tuple):
        value = ",".join(item if isinstance(item, str) else ".".join(map(str, item)) for item in value)
    return [*flag, str(value).removeprefix("torch.")]


def _free_name(options: LocalizeOptions | ShrinkOptions | ConfirmOptions, fraction: float | None) -> Path:
    """The new folder cannot replace the one whose audit it reads."""
    model = Path(options.model).name if isinstance(options.model, str | Path) else ""
    last = Path(model or "model" if isinstance(options, ConfirmOptions) else options.out)
    name = re.sub(r"(-q\d+)?(-try\d+)?$", "", last.name, count=1) + (f"-q{round(100 * fraction)}" if fraction else "")
    names = (last.with_name(name + (f"-try{number}" if number > 1 else "")) for number in count(1))
    return next(path for path in names if path != last and not path.expanduser().exists())
