"""The result of the check of answers: its verdict, its reasons and its words."""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from strata.display.parts import Metric, Plot, Rows, Table, first_few, interval_text, retained_text, sides_text
from strata.eval.checks.base import FAILED, PASSED, SKIPPED, UNDECIDED
from strata.eval.tasks.grading import MIN_RETAINED, MIN_RIGHT, MIN_SHARE, Retention

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_UNFINISHED = 0.1  # of the reference's replies. Those that think longest are the ones that a plan puts at risk.

_NAMED, _LISTED = 8, 12  # tasks in one reason, and in the row of tasks
# Where no answer is lost, the interval is a point. A plan at the threshold keeps so many only one time in twenty.
_CONVINCING = math.ceil(math.log(0.05, MIN_RETAINED))
_OUTCOMES = {None: "no verdict", True: "ok", False: "FAILED"}
_SHARES = ["Questions", "Reference", "Candidate"]


@dataclass(frozen=True)
class TaskResult(Retention):
    """One task has few questions, so it fails only if its whole interval lies below the threshold.

    `passed` is None where the reference gets too few right, or where a task of the user's may yet be below it.
    """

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


@dataclass(frozen=True)
class TasksResult(Retention):
    """`passed` is None where the reference gets too few right, or a task of the user's has no verdict."""

    passed: bool | None
    threshold: float
    contexts: int
    changed: int  # replies that differ at all
    built_in: bool
    by_task: list[TaskResult]
    by_distance: list[DistanceBand]
    not_asked: list[str] = field(default_factory=list)  # built-in tasks that the reference failed in a trial
    changes: list[Change] = field(default_factory=list)
    reach: int | None = None  # the tokens that MIN_RIGHT of the reference's right answers have, with their prompts
    cut: tuple[int, int] = (0, 0)  # the reference's replies that a limit ended, and the candidate's
    unfinished: tuple[int, int] = (0, 0)  # those that ended inside their thinking
    within_window: int = 0  # questions that are not counted, since the plan sees them whole with their reply

    @property
    def outcome(self) -> str:
        if self.passed is False:
            return FAILED
        if self.built_in:
            return PASSED if self.passed else SKIPPED
        return UNDECIDED if self.doubts else PASSED

    @property
    def is_settled(self) -> bool:
        """Whether more questions are unlikely to change the verdict."""
        if self.interval is None:
            return False
        if not self.passed:
            return self.interval[1] < self.threshold
        if any(row.retained is not None and row.retained < self.threshold for row in self.by_task):
            return False
        return self.interval[0] >= self.threshold and round(self.reference * self.questions) >= _CONVINCING

    def _named(self, passed: bool | None) -> list[tuple[str, TaskResult]]:
        """Reasons reach the card, so a user's task goes by its number."""
        rows = enumerate(self.by_task, 1)
        return [(row.task if self.built_in else f"task {number}", row) for number, row in rows if row.passed is passed]

    @property
    def reasons(self) -> list[str]:
        if self.passed is False:
            return self._failures
        return self.doubts or ["The reference itself gets too few answers right, so there was nothing to lose."]

    @property
    def advice(self) -> list[str]:
        if self.outcome != UNDECIDED:
            return []
        more = "More questions in each task, beyond the window, that the reference can answer."
        if self.is_unfinished:
            return ["A higher --thinking-tokens, or --template-kwargs that switch the thinking off."]
        if self.cut[0] and any(row.questions and row.retained is None for row in self.by_task):
            return [f"A higher --reply-tokens, since the limit cut {self.cut[0]} of the reference's replies.", more]
        return [more]

    @property
    def _failures(self) -> list[str]:
        reasons = []
        if self.is_enough is False:
            reasons.append(f"Only {self.retained:.3f} of the right answers are retained, below {self.threshold}.")
        if len(self.by_task) > 1 and (failed := [f"{name} ({row.retained:.3f})" for name, row in self._named(False)]):
            reasons.append(f"Clearly too few answers are retained in {', '.join(failed)}.")
        return reasons or [f"Less than {self.threshold} is retained in the tasks that the reference can do."]

    @property
    def is_unfinished(self) -> bool:
        return self.unfinished[0] > MOST_UNFINISHED * self.questions

    @property
    def doubts(self) -> list[str]:
        """Why a user's questions got no verdict."""
        if self.built_in:
            return []
        reasons = []
        if self.is_unfinished:
            reasons.append(
                f"The reference did not finish thinking in {self.unfinished[0]} of {self.questions} replies."
            )
        causes = dict[str, list[str]]()
        for name, row in self._named(None):
            if not row.questions:
                cause = "none of them could be asked beyond the window"
            elif row.retained is None:
                cause = f"the reference gets fewer than {MIN_RIGHT} right, or under {MIN_SHARE:.0%}"
            else:
                cause = f"less than {self.threshold} is retained, on too few questions to tell"
            causes.setdefault(cause, []).append(name)
        for cause, names in causes.items():
            which = f"The questions of {first_few(names, _NAMED)}" if len(self.by_task) > 1 else "The questions"
            reasons.append(f"{which} got no verdict: {cause}.")
        return reasons

    def without_text(self) -> "TasksResult":
        """For a model's folder, which gets published: no question, reply or task's name of the user's."""
        if self.built_in:
            return replace(self, changes=[])
        rows = [replace(row, task=f"task {number}") for number, row in enumerate(self.by_task, 1)]
        return replace(self, by_task=rows, changes=[])

    @property
    def _retained_text(self) -> str:
        if self.retained is None or self.interval is None:
            return "no verdict" if self.passed is None else "judged on the tasks that the reference can do"
        return retained_text(self.retained, self.interval, self.threshold)

    @property
    def brief(self) -> str:
        """It names those of a user's tasks that the reasons give by number."""
        text = f"{self._retained_text}, on {self.questions:,} questions"
        numbered = {f"task {number}": row.task for number, row in enumerate(self.by_task, 1) if not row.passed}
        named = [f"{number} is {name}" for number, name in numbered.items() if name != number]
        if self.built_in or len(self.by_task) == 1 or not named:
            return text
        return f"{text}; {first_few(named, _NAMED)}"

    def rows(self) -> Rows:
        right = f"right {sides_text(self.reference, self.candidate)}"
        rows = [
            ("Answers", f"{self._retained_text}; {right}, on {self.questions:,} questions"),
            ("Changed", f"{self.lost} answers lost and {self.gained} gained; {self.changed} replies changed at all"),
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
        return [Metric("answers_retained", "Right answers, over the reference's", self.retained)]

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
