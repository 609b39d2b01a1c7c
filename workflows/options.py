"""The defaults that jobs share, and the checks of their options."""

import os
from pathlib import Path

from strata.convert.plan import Plan, read_plan
from strata.convert.release.importer import ImportResult
from strata.convert.source import Source
from strata.errors_strata import StrataError
from strata.eval.store import Store, default_store
from strata.eval.stored_report import read_report

# Pretrained heads park spare attention on the first tokens, and go wrong when those are taken away.
DEFAULT_SINKS = 4


def check_at_least(flag: str, value: int | None, least: int) -> None:
    if value is not None and (type(value) is not int or value < least):
        raise StrataError(f"{flag} must be a whole number of at least {least}; got {value!r}.")


def check_seed(seed: int) -> None:
    if type(seed) is not int or not 0 <= seed < 2**63:
        raise StrataError(f"--seed must be a whole number from 0 to 2**63 - 1; got {seed!r}.")


def open_store(store: str | os.PathLike[str] | bool) -> Store:
    """True stands for the default folder, and False keeps nothing."""
    return Store((default_store() if store else None) if isinstance(store, bool) else store)


def set_default_window(source: Source, context: int | None = None) -> None:
    """Put the default window and sinks in the source's config. A Strata source has its own, for its own context."""
    if not source.is_strata or context is not None:
        source.config.local_window = max(source.choose_context(context) // 8, 1)
    if not source.is_strata:
        source.config.sink_tokens = DEFAULT_SINKS


def choose_plan(source: Source, plan_file: str | Path | None) -> Plan:
    """The plan in `plan_file`, or else the source's own."""
    if plan_file is not None:
        return read_plan(Path(plan_file).expanduser(), source.config)
    if source.is_strata and (inherited := source.find_file("plan.json")):
        # The config rules, but the record of which documents chose these heads must not get lost.
        stored, plan = read_plan(inherited, source.config), Plan.of(source.config)
        return Plan.of(source.config, stored.selection) if stored.head_modes == plan.head_modes else plan
    return Plan.of(source.config)


def inherited_import(source: Source) -> ImportResult | None:
    """How a Strata source's weights were read from the release. What was assumed then holds for every copy."""
    path = source.find_file("report.json") if source.is_strata else None
    return read_report(path).imported if path else None
