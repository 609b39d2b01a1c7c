"""The verdict on questions: both models' replies in pairs, by task and by distance."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from strata.eval.runner import Runner
from strata.eval.scoring import Pair
from strata.eval.tasks.answering import Answerer, Context, Question, end_tokens
from strata.eval.tasks.grading import MIN_RETAINED, MIN_SHARE, Retention, compare_answers, find_answer

DISTANCES = 4
MAX_CHANGES = 50  # of lost answers that a report shows, and of gained ones

_TRIAL = 3  # contexts on which the reference shows which tasks it can do
# Where no answer is lost, the interval is a point. A plan at the threshold keeps so many only one time in twenty.
_CONVINCING = math.ceil(math.log(0.05, MIN_RETAINED))


@dataclass(frozen=True)
class TaskResult(Retention):
    """One task has few questions, so it fails only if its whole interval lies below the threshold."""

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
    """`passed` is None where the reference gets too few right."""

    passed: bool | None
    threshold: float
    contexts: int
    changed: int  # replies that differ at all
    built_in: bool
    by_task: list[TaskResult]
    by_distance: list[DistanceBand]
    not_asked: list[str] = field(default_factory=list)  # built-in tasks that the reference failed in a trial
    changes: list[Change] = field(default_factory=list)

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

    @property
    def failures(self) -> list[str]:
        """They reach the card, so a user's task goes by its number."""
        if self.passed is not False:
            return []
        failed = [
            f"{row.task if self.built_in else f'task {number}'} ({row.retained:.3f})"
            for number, row in enumerate(self.by_task, 1)
            if row.passed is False and len(self.by_task) > 1
        ]
        reasons = [f"Clearly too few answers are retained in {', '.join(failed)}."] if failed else []
        if self.is_enough is False:
            return [f"Only {self.retained:.3f} of the right answers are retained, below {self.threshold}.", *reasons]
        return reasons or [f"Less than {self.threshold} is retained in the tasks that the reference can do."]

    def without_text(self) -> "TasksResult":
        """For a model's folder, which gets published: no question, reply or task's name of the user's."""
        if self.built_in:
            return replace(self, changes=[])
        rows = [replace(row, task=f"task {number}") for number, row in enumerate(self.by_task, 1)]
        return replace(self, by_task=rows, changes=[])


class Graded(NamedTuple):
    question: Question
    context: int
    replies: tuple[str, str]  # the reference's, and the candidate's

    @property
    def right(self) -> tuple[bool, bool]:
        return find_answer(self.replies[0], self.question.answers), find_answer(self.replies[1], self.question.answers)


def _compare(rows: Sequence[Graded], seed: int) -> Retention:
    reference, candidate = np.array([row.right for row in rows]).T
    return compare_answers(reference, candidate, [row.context for row in rows], seed)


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
    changed = [(row.question, row.replies) for row in rows if row.right == (is_lost, not is_lost)][:MAX_CHANGES]
    return [Change(is_lost, own.task, own.origin, own.text, list(own.answers), *replies) for own, replies in changed]


def summarize_replies(rows: Sequence[Graded], built_in: bool, seed: int = 0) -> TasksResult:
    """It passes if all questions together retain enough, and no task fails."""
    by_task = []
    for task in dict.fromkeys(row.question.task for row in rows):
        own = _compare([row for row in rows if row.question.task == task], seed)
        by_task.append(TaskResult(**vars(own), task=task, passed=own.interval and own.interval[1] >= MIN_RETAINED))
    whole = _compare(rows, seed)
    if (passed := whole.is_enough) is None and (able := {row.task for row in by_task if row.passed is not None}):
        passed = _compare([row for row in rows if row.question.task in able], seed).is_enough
    return TasksResult(
        **vars(whole),
        passed=passed and not any(row.passed is False for row in by_task),
        threshold=MIN_RETAINED,
        contexts=len({row.context for row in rows}),
        changed=sum(row.replies[0] != row.replies[1] for row in rows),
        built_in=built_in,
        by_task=by_task,
        by_distance=_by_distance(rows),
        changes=_changes(rows, is_lost=True) + _changes(rows, is_lost=False),
    )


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

    def _ask(self, side: str, contexts: Sequence[Context]) -> Mapping[Question, str]:
        answerer, known = self._answerers[side], self._replies[side]
        left = [context.only([own for own in context.questions if own not in known]) for context in contexts]
        if left := [context for context in left if context.questions]:
            known |= answerer.replies(left, self.runner, f"Asking the {side}", self._replies["reference"])
        return {question: answerer.text(reply) for question, reply in known.items()}

    def compare(self, contexts: Sequence[Context], built_in: bool) -> TasksResult:
        reference, candidate = self._ask("reference", contexts), self._ask("candidate", contexts)
        rows = [
            Graded(question, number, (reference[question], candidate[question]))
            for number, context in enumerate(contexts)
            for question in context.questions
        ]
        return summarize_replies(rows, built_in, self.seed)

    def compare_where_able(self, contexts: Sequence[Context], first: int | None = None) -> TasksResult | None:
        """The built-in tasks that the reference can do. None if there is none.

        With `first`, the contexts after so many are asked only if the result is not settled by then.
        """
        replies = self._ask("reference", trial := trial_of(contexts))
        failed = failed_tasks(trial, lambda question: find_answer(replies[question], question.answers))
        kept = [context.only([own for own in context.questions if own.task not in failed]) for context in contexts]
        if not (kept := [context for context in kept if context.questions]):
            return None
        if not (result := self.compare(kept[:first], built_in=True)).is_settled:
            result = self.compare(kept, built_in=True)
        return replace(result, not_asked=failed)
