"""The verdict on questions: both models' replies in pairs, by task and by distance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from strata.eval.checks.base import FAILED, PASSED, SKIPPED, UNDECIDED, Comparison
from strata.eval.tasks.answering import Answerer, Context, Question, Reply, count_questions, keeping
from strata.eval.tasks.grading import MIN_RETAINED, MIN_RIGHT, MIN_SHARE, Retention, compare_answers
from strata.eval.tasks.question_set import QuestionSet
from strata.runtime.runner import Runner
from strata.runtime.scoring import Scorer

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


def tasks_failed_by(
    reference: Scorer, tokenizer: PreTrainedTokenizerBase, contexts: Sequence[Context], runner: Runner
) -> list[str]:
    """The built-in tasks of which it gets too few right in a trial."""
    answerer, right = Answerer.of(reference, tokenizer), dict[str, list[bool]]()
    for question, reply in answerer.replies(trial_of(contexts), runner, "Asking the reference").items():
        right.setdefault(question.task, []).append(answerer.grade(question, reply).is_right)
    return [task for task, marks in right.items() if np.mean(marks) < MIN_SHARE]


def compare_replies(comparison: Comparison, tokenizer: PreTrainedTokenizerBase, questions: QuestionSet) -> TasksResult:
    """A user's question that the plan sees whole with the reference's reply cannot fail, and is not counted."""
    pair, runner = comparison.pair, comparison.runner
    intact = 0 if questions.built_in else pair.candidate.intact_tokens
    candidate = Answerer.of(pair.candidate, tokenizer)
    reference = replace(Answerer.of(pair.reference, tokenizer), ends=candidate.ends)
    possible = keeping(questions.confirmation, lambda question: question.outgrows(intact, question.most_tokens))
    before = reference.replies(possible, runner, "Asking the reference")
    counted = keeping(possible, lambda question: question.outgrows(intact, len(before[question])))
    after = candidate.replies(counted, runner, "Asking the candidate", others=before)
    rows = [
        Graded(
            question, number, reference.grade(question, before[question]), candidate.grade(question, after[question])
        )
        for number, context in enumerate(counted)
        for question in context.questions
    ]
    result = summarize_replies(rows, questions.built_in, comparison.seed, questions.tasks)
    return replace(result, within_window=count_questions(questions.confirmation) - len(rows))
