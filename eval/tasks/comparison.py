"""The verdict on questions: both models' replies in pairs, by task and by distance."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from strata.eval.pair import Pair
from strata.eval.statistics import FAILED, PASSED, SKIPPED, UNDECIDED
from strata.eval.tasks.answering import Answerer, Context, Question, Reply, count_questions, end_tokens, keeping
from strata.eval.tasks.grading import MIN_RETAINED, MIN_RIGHT, MIN_SHARE, Retention, compare_answers
from strata.runtime.runner import Runner

DISTANCES = 4
MAX_CHANGES = 50  # of lost answers that a report shows, and of gained ones
MOST_UNFINISHED = 0.1  # of the reference's replies. Those that think longest are the ones that a plan puts at risk.

_NAMED = 8  # tasks in one reason
_TRIAL = 3  # contexts on which the reference shows which tasks it can do
# Where no answer is lost, the interval is a point. A plan at the threshold keeps so many only one time in twenty.
_CONVINCING = math.ceil(math.log(0.05, MIN_RETAINED))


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
    def failures(self) -> list[str]:
        reasons = []
        if self.is_enough is False:
            reasons.append(f"Only {self.retained:.3f} of the right answers are retained, below {self.threshold}.")
        if len(self.by_task) > 1 and (failed := [f"{name} ({row.retained:.3f})" for name, row in self._named(False)]):
            reasons.append(f"Clearly too few answers are retained in {', '.join(failed)}.")
        if self.passed is False:
            return reasons or [f"Less than {self.threshold} is retained in the tasks that the reference can do."]
        return []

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
            which = f"The questions of {_some(names)}" if len(self.by_task) > 1 else "The questions"
            reasons.append(f"{which} got no verdict: {cause}.")
        return reasons

    def without_text(self) -> "TasksResult":
        """For a model's folder, which gets published: no question, reply or task's name of the user's."""
        if self.built_in:
            return replace(self, changes=[])
        rows = [replace(row, task=f"task {number}") for number, row in enumerate(self.by_task, 1)]
        return replace(self, by_task=rows, changes=[])


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


class Graded(NamedTuple):
    question: Question
    context: int
    reference: Reply
    candidate: Reply

    @property
    def right(self) -> tuple[bool, bool]:
        return self.reference.is_right, self.candidate.is_right


def _compare(rows: Sequence[Graded], seed: int) -> Retention:
    reference, candidate = np.reshape([row.right for row in rows], (-1, 2)).T
    tasks = [row.question.task for row in rows]
    return compare_answers(reference, candidate, [row.context for row in rows], seed, tasks)


def _by_distance(rows: Sequence[Graded]) -> list[DistanceBand]:
    """In bands of about equally many questions."""
    table = np.array([(row.question.distance, *row.right) for row in rows if row.question.distance is not None])
    if not len(table):
        return []
    bands = np.searchsorted(np.quantile(table[:, 0], np.arange(1, DISTANCES) / DISTANCES), table[:, 0])
    parts = [table[bands == band] for band in np.unique(bands)]
    return [
        DistanceBand(int(part[:, 0].min()), int(part[:, 0].max()), len(part), *part[:, 1:].mean(0).tolist())
        for part in parts
    ]


def _changes(rows: Sequence[Graded], is_lost: bool) -> list[Change]:
    changes = []
    for question, _, *replies in [row for row in rows if row.right == (is_lost, not is_lost)][:MAX_CHANGES]:
        shown = [reply.answer or ("(still thinking)" if reply.is_thinking else "") for reply in replies]
        changes.append(Change(is_lost, question.task, question.origin, question.text, list(question.answers), *shown))
    return changes


def _task_result(task: str, rows: Sequence[Graded], built_in: bool, seed: int) -> TaskResult:
    retention, passed = _compare(rows, seed), None
    if retention.interval is not None and retention.interval[1] < MIN_RETAINED:
        passed = False
    elif retention.interval is not None and (built_in or retention.is_enough):
        passed = True
    return TaskResult(**vars(retention), task=task, passed=passed)


def _reach(rows: Sequence[Graded]) -> int | None:
    """A question that the reference gets wrong can show no loss."""
    counted = [row for row in rows if row.reference.is_right] or rows
    lengths = sorted(len(row.question.tokens) + row.reference.tokens for row in counted)
    return min(lengths[-MIN_RIGHT:], default=None)


def summarize_replies(rows: Sequence[Graded], built_in: bool, seed: int = 0, tasks: Sequence[str] = ()) -> TasksResult:
    """It passes if all questions together retain enough, and no task fails. Each of a user's `tasks` must pass."""
    of_task: dict[str, list[Graded]] = {task: [] for task in tasks}
    for row in rows:
        of_task.setdefault(row.question.task, []).append(row)
    by_task = [_task_result(task, members, built_in, seed) for task, members in of_task.items()]
    whole = _compare(rows, seed)
    if len(by_task) == 1:
        by_task = [replace(by_task[0], passed=whole.is_enough)]
    result = TasksResult(
        **vars(whole),
        passed=whole.is_enough and not any(row.passed is False for row in by_task),
        threshold=MIN_RETAINED,
        contexts=len({row.context for row in rows}),
        changed=sum(row.reference.answer != row.candidate.answer for row in rows),
        built_in=built_in,
        by_task=by_task,
        by_distance=_by_distance(rows),
        changes=_changes(rows, is_lost=True) + _changes(rows, is_lost=False),
        reach=_reach(rows),
        cut=(sum(row.reference.is_cut for row in rows), sum(row.candidate.is_cut for row in rows)),
        unfinished=(sum(row.reference.is_thinking for row in rows), sum(row.candidate.is_thinking for row in rows)),
    )
    return replace(result, passed=None) if result.passed and result.doubts else result


def trial_of(contexts: Sequence[Context]) -> Sequence[Context]:
    """The first of them, on which the reference shows which tasks it can do. So the choice cannot favour a plan."""
    tasks, trial = {own.task for context in contexts for own in context.questions}, list[Context]()
    for context in contexts:
        if all(sum(any(q.task == task for q in own.questions) for own in trial) >= _TRIAL for task in tasks):
            break
        trial.append(context)
    return trial


def failed_tasks(trial: Sequence[Context], is_right: Callable[[Question], bool]) -> list[str]:
    right = dict[str, list[bool]]()
    for question in (question for context in trial for question in context.questions):
        right.setdefault(question.task, []).append(is_right(question))
    return [task for task, own in right.items() if np.mean(own) < MIN_SHARE]


class Examination:
    """Questions to a pair of models. None is asked twice, with or without a store."""

    def __init__(self, pair: Pair, tokenizer: PreTrainedTokenizerBase, runner: Runner, seed: int = 0) -> None:
        ends = end_tokens(pair.candidate.model, tokenizer)
        self.runner, self.seed = runner, seed
        scorers = {"reference": pair.reference, "candidate": pair.candidate}
        self._answerers = {side: Answerer(scorer, tokenizer, ends) for side, scorer in scorers.items()}
        self._replies: dict[str, dict[Question, np.ndarray]] = {side: {} for side in scorers}

    def _ask(self, side: str, contexts: Sequence[Context]) -> Mapping[Question, Reply]:
        answerer, known = self._answerers[side], self._replies[side]
        if left := keeping(contexts, lambda question: question not in known):
            known |= answerer.replies(left, self.runner, f"Asking the {side}", self._replies["reference"])
        asked = (question for context in contexts for question in context.questions)
        return {question: answerer.grade(question, known[question]) for question in asked}

    def compare(
        self, contexts: Sequence[Context], built_in: bool, tasks: Sequence[str] = (), intact_tokens: int = 0
    ) -> TasksResult:
        """Questions that fit in `intact_tokens` with the reference's reply cannot fail, and are not counted."""
        possible = keeping(contexts, lambda question: question.outgrows(intact_tokens, question.most_tokens))
        reference = self._ask("reference", possible)
        counted = keeping(possible, lambda question: question.outgrows(intact_tokens, reference[question].tokens))
        candidate = self._ask("candidate", counted)
        rows = [
            Graded(question, number, reference[question], candidate[question])
            for number, context in enumerate(counted)
            for question in context.questions
        ]
        result = summarize_replies(rows, built_in, self.seed, tasks)
        return replace(result, within_window=count_questions(contexts) - len(rows))

    def compare_where_able(self, contexts: Sequence[Context], first: int | None = None) -> TasksResult | None:
        """The built-in tasks that the reference can do. None if there is none.

        With `first`, the contexts after so many are asked only if the result is not settled by then.
        """
        replies = self._ask("reference", trial := trial_of(contexts))
        failed = failed_tasks(trial, lambda question: replies[question].is_right)
        if not (kept := keeping(contexts, lambda question: question.task not in failed)):
            return None
        if not (result := self.compare(kept[:first], built_in=True)).is_settled:
            result = self.compare(kept, built_in=True)
        return replace(result, not_asked=failed)
