"""The result of the check of answers: its figures and its words."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from strata.display.parts import Metric, Plot, Rows, Table, first_few, interval_text, retained_text, sides_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NAMED, _LISTED = 8, 12  # tasks in the brief, and in the row of tasks
_OUTCOMES = {None: "no verdict", True: "ok", False: "FAILED"}
_SHARES = ["Questions", "Reference", "Candidate"]


def with_names(brief: str, is_open: dict[str, bool]) -> str:
    """`brief` with the names of those of a user's tasks that the reasons may give by number."""
    numbered = {f"task {number}": task for number, task in enumerate(is_open, 1) if is_open[task]}
    named = [f"{number} is {task}" for number, task in numbered.items() if task != number]
    return f"{brief}; {first_few(named, _NAMED)}" if named and len(is_open) > 1 else brief


@dataclass(frozen=True, kw_only=True)
class Answers:
    """`reference` and `candidate` are shares of right answers, and `lost` and `gained` counts.

    `retained` is the candidate's probability of the reference's right answers, over the reference's. `right_retained`
    is the ratio of their counts. Both are None where the reference gets too few right.
    """

    questions: int
    reference: float
    candidate: float
    retained: float | None
    interval: tuple[float, float] | None
    lost: int
    gained: int
    right_retained: float | None = None
    right_interval: tuple[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class TaskResult(Answers):
    """`passed` is None where the task alone is not decided."""

    task: str
    passed: bool | None


@dataclass(frozen=True)
class DistanceBand:
    """The questions whose answer stands from `start` to `end` tokens before the end of the prompt."""

    start: int
    end: int
    questions: int
    reference: float
    candidate: float


@dataclass(frozen=True)
class Change:
    """An answer that was lost or gained, with each model's reply."""

    is_lost: bool
    task: str
    origin: str
    question: str
    answers: list[str]
    reference: str
    candidate: str


@dataclass(frozen=True, kw_only=True)
class TasksResult(Answers):
    """`passed` is None unless the outcome is passed or failed."""

    passed: bool | None
    threshold: float
    contexts: int
    changed: int  # replies that differ at all
    built_in: bool
    by_task: list[TaskResult]
    by_distance: list[DistanceBand]
    outcome: str
    not_asked: list[str] = field(default_factory=list)  # built-in tasks that the reference fails
    changes: list[Change] = field(default_factory=list)
    reach: int | None = None  # the tokens that MIN_RIGHT of the reference's right answers have, with their prompts
    cut: tuple[int, int] = (0, 0)  # the reference's replies that a limit ended, and the candidate's
    unfinished: tuple[int, int] = (0, 0)  # those that ended inside their thinking
    reasons: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)

    def without_text(self) -> "TasksResult":
        """For a model's folder, which gets published: no question, reply or task's name of the user's."""
        if self.built_in:
            return replace(self, changes=[])
        rows = [replace(row, task=f"task {number}") for number, row in enumerate(self.by_task, 1)]
        return replace(self, by_task=rows, changes=[])

    @property
    def _retained_text(self) -> str:
        if self.retained is None or self.interval is None:
            return "the reference gets too few right"
        return retained_text(self.retained, self.interval, self.threshold)

    @property
    def brief(self) -> str:
        text = f"{self._retained_text}, on {self.questions:,} questions"
        return text if self.built_in else with_names(text, {row.task: not row.passed for row in self.by_task})

    def rows(self) -> Rows:
        right = f"right {sides_text(self.reference, self.candidate)}"
        flips = f"{self.lost} answers lost and {self.gained} gained"
        if self.right_interval is not None:
            flips += f", so {self.right_retained:.3f} as many are right ({interval_text(self.right_interval, '.3f')})"
        rows = [
            ("Answers", f"{self._retained_text}; {right}, on {self.questions:,} questions"),
            ("Changed", f"{flips}; {self.changed} replies changed at all"),
        ]
        if not self.built_in and self.reach is not None:
            rows.append(("Questions", f"they reach to {self.reach} tokens, with their replies"))
        if any(self.cut) and not self.built_in:
            cut = "{} of the reference's replies met their limit, and {} of the candidate's".format(*self.cut)
            unfinished = "; {} and {} were still thinking".format(*self.unfinished) if any(self.unfinished) else ""
            rows.append(("Cut short", cut + unfinished))
        if len(self.by_task) > 1:
            tasks = [
                f"{row.task} {round(row.reference * row.questions)} to {round(row.candidate * row.questions)} of "
                f"{row.questions} ({_OUTCOMES[row.passed]})"
                for row in self.by_task
            ]
            rows.append(("By task", f"right answers: {first_few(tasks, _LISTED)}"))
        return rows

    def tables(self) -> list[Table]:
        tasks = []
        for row in self.by_task:
            retained = f"{row.retained:.3f} ({interval_text(row.interval, '.3f')})" if row.interval else "none"
            tasks.append([row.task, *_shares(row), retained, str(row.lost), str(row.gained), _OUTCOMES[row.passed]])
        bands = [[f"{row.start} to {row.end}", *_shares(row)] for row in self.by_distance]
        return [
            Table("Answers by task", ["Task", *_SHARES, "Retained", "Lost", "Gained", "Verdict"], tasks),
            Table("Answers by distance", ["Tokens back to the answer", *_SHARES], bands),
            _changes_table("Lost answers", self.lost, [change for change in self.changes if change.is_lost]),
            _changes_table("Gained answers", self.gained, [change for change in self.changes if not change.is_lost]),
        ]

    def plots(self) -> list[Plot]:
        if not self.by_distance:
            return []
        return [Plot("answers_by_distance.png", "Answers by distance", self._draw_by_distance)]

    def metrics(self) -> list[Metric]:
        if self.retained is None:
            return []
        return [Metric("answers_retained", "Probability of the right answers, over the reference's", self.retained)]

    def _draw_by_distance(self, axes: "Axes") -> None:
        rows = [((row.start + row.end) / 2, row.reference, row.candidate) for row in self.by_distance]
        middles, reference, candidate = np.array(rows).T
        axes.plot(middles, reference, "o-", color="black", fillstyle="none", markersize=9, label="Reference")
        axes.plot(middles, candidate, "o-", label="Candidate")
        axes.set(xlabel="Tokens back to the answer", ylabel="Share of right answers", ylim=(-0.05, 1.05))


def _shares(row: TaskResult | DistanceBand) -> list[str]:
    return [str(row.questions), f"{row.reference:.3f}", f"{row.candidate:.3f}"]


def _changes_table(title: str, count: int, changes: list[Change]) -> Table:
    if len(changes) < count:
        title += f": the first {len(changes)} of {count}"
    rows = [
        [change.task, change.origin, change.question, " or ".join(change.answers), change.reference, change.candidate]
        for change in changes
    ]
    return Table(title, ["Task", "Where", "Question", "Answer", "Reference", "Candidate"], rows)
