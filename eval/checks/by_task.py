"""The outcome of a check whose items belong to several tasks, none of which may hide behind the others."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from strata.display.parts import first_few, interval_text
from strata.eval.checks.sequential import Item, Look
from strata.eval.retention import (
    FAILED,
    MIN_RETAINED,
    PASSED,
    SKIPPED,
    UNDECIDED,
    Retained,
    fewest_items,
    more_needed,
    retention,
)

MIN_ITEMS = 8  # for a figure at all
TASK_FLOOR = 0.9  # a built-in task has few items, so it need not pass by itself. Below this it withholds the pass.
_FLOOR_ITEMS = 16
_AMPLE = 1.3  # times the fewest items that can pass
_NO_LOSS = 0.99
_NAMED = 8  # tasks in one reason


def retention_of(items: Sequence[Item], tail: float) -> Retained | None:
    if sum(item.reference > 0 for item in items) < MIN_ITEMS:
        return None
    tasks, units, reference, candidate = zip(*items, strict=True)
    return retention(candidate, reference, units, tasks, tail)


def described(figure: Any) -> str:
    return f"{figure.retained:.3f} ({interval_text(figure.interval, '.3f')})"


def public_names(tasks: Sequence[str], are_private: bool) -> dict[str, str]:
    """Reasons reach the card, so a user's task goes by its number."""
    return {task: f"task {number}" if are_private else task for number, task in enumerate(tasks, 1)}


@dataclass(frozen=True)
class Decision:
    outcome: str
    whole: Retained | None
    parts: dict[str, Retained | None]
    part_outcomes: dict[str, str]
    reasons: list[str]
    growth: float | None = None  # times as many items would decide it

    def advice(self, count: int, noun: str) -> list[str]:
        return [more_needed(count, self.growth, noun)] if self.growth else []


def clear_losses(items: Sequence[Item], names: dict[str, str], tail: float, what: str) -> dict[str | None, str]:
    """A reason for the whole, under None, and for each task, where the interval lies below the margin.

    Any one of the tasks can fail the check, so they share the chance of a false alarm.
    """
    losses = dict[str | None, str]()
    if (whole := retention_of(items, tail)) and whole.outcome == FAILED:
        losses[None] = f"Only {described(whole)} of {what} is retained, below {MIN_RETAINED}."
    for task, name in names.items() if len(names) > 1 else ():
        part = retention_of([item for item in items if item.task == task], tail / len(names))
        if part and part.outcome == FAILED:
            losses[task] = f"In {name}, only {described(part)} of {what} is retained."
    return losses


def _task_outcome(part: Retained | None, is_required: bool) -> str:
    """Of a task that has no clear loss."""
    if part is not None and part.outcome == PASSED:
        return PASSED
    is_low = part is not None and part.items >= _FLOOR_ITEMS and part.retained < TASK_FLOOR
    return UNDECIDED if is_required or is_low else SKIPPED


def decide(items: Sequence[Item], names: dict[str, str], required: Collection[str], look: Look, what: str) -> Decision:
    """All items together must pass, and so must each `required` task by itself. Any task can fail.

    Where no task is required, a reference that gives too few items for any pass leaves the check skipped, but only if
    those items show no loss.
    """
    whole, losses = retention_of(items, look.tail), clear_losses(items, names, look.tail, what)
    parts = {task: retention_of([item for item in items if item.task == task], look.tail) for task in names}
    failed = set(names) if None in losses and len(names) == 1 else losses.keys()
    outcomes = {task: FAILED if task in failed else _task_outcome(parts[task], task in required) for task in names}
    if losses:
        return Decision(FAILED, whole, parts, outcomes, list(losses.values())[:_NAMED])

    open_parts = {names[task]: parts[task] for task, outcome in outcomes.items() if outcome == UNDECIDED}
    reasons, growths = [], [part.growth or 2 for part in open_parts.values() if part is not None]
    if whole is not None and whole.outcome == UNDECIDED:
        reasons.append(f"{described(whole)} of {what} is retained, which may be above or below {MIN_RETAINED}.")
        growths.append(whole.growth or 2)
    if unable := [name for name, part in open_parts.items() if part is None]:
        which = f" in {first_few(unable, _NAMED)}" if len(names) > 1 else ""
        reasons.append(f"The reference gave too little to judge {what} by{which}.")
    if len(names) > 1 and (near := [f"{name} {described(part)}" for name, part in open_parts.items() if part]):
        reasons.append(f"Less than {MIN_RETAINED} of {what} may be retained in {first_few(near, _NAMED)}.")
    outcome = UNDECIDED if reasons else PASSED
    is_scarce = whole is None or (
        look.is_last and whole.items < _AMPLE * fewest_items(look.tail) and whole.retained >= _NO_LOSS
    )
    if not required and not open_parts and is_scarce and (whole is None or reasons):
        return Decision(SKIPPED, whole, parts, outcomes, [f"The reference gave too little to judge {what} by."])
    return Decision(outcome, whole, parts, outcomes, reasons, max(growths, default=None))
