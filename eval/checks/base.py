"""What a check is, and what it gives back. A new one is a file beside this, and its section of `Report`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from strata.corpus import Window
from strata.display.parts import Metric, Plot, Rows, Table
from strata.eval.pair import Pair
from strata.eval.retention import ERROR
from strata.runtime.forecast import Cost
from strata.runtime.runner import Runner


@dataclass(frozen=True, kw_only=True, eq=False)
class Comparison:
    """What every check reads."""

    pair: Pair
    windows: Sequence[Window]
    context: int
    vocabulary: np.ndarray  # the ids that may be planted
    runner: Runner = field(default_factory=Runner)
    seed: int = 0
    error: float = ERROR  # the chance that a check passes a plan at its margin


class Result(Protocol):
    @property
    def outcome(self) -> str | None:
        """None where nothing was run."""

    @property
    def reasons(self) -> list[str]:
        """Why it failed, or is undecided or skipped. They get published, so they name nothing of the user's."""

    @property
    def advice(self) -> list[str]:
        """What to try, if that is not a larger cache."""

    @property
    def brief(self) -> str:
        """One line for the terminal, after the check's name and outcome: its figure, interval and limit."""

    def rows(self) -> Rows:
        """For the card, summary.md and a notebook."""

    def tables(self) -> list[Table]:
        """For summary.md, as are the plots."""

    def plots(self) -> list[Plot]: ...

    def metrics(self) -> list[Metric]:
        """Only what was measured here."""


@dataclass(frozen=True)
class Findings:
    """What a report gains."""

    sections: dict[str, Any] = field(default_factory=dict)  # results, by their fields in `Report`
    notes: list[str] = field(default_factory=list)
    private_notes: list[str] = field(default_factory=list)
    texts: dict[str, Any] = field(default_factory=dict)  # for the provenance, of any that it read by itself

    def __or__(self, other: "Findings") -> "Findings":
        notes, private_notes = self.notes + other.notes, self.private_notes + other.private_notes
        return Findings(self.sections | other.sections, notes, private_notes, self.texts | other.texts)


class Check(Protocol):
    def run(self, comparison: Comparison, earlier: Mapping[str, Any]) -> Findings:
        """`earlier` has the sections of the checks before it."""

    def costs(self, comparison: Comparison) -> list[Cost]:
        """It runs no model, and the plan may have no local head yet."""


def run_checks(checks: Sequence[Check], comparison: Comparison) -> Findings:
    found = Findings()
    for check in checks:
        found |= check.run(comparison, found.sections)
    return found
