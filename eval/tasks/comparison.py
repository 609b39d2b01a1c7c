"""Both models' replies to the same questions, compared in pairs, by task and by distance."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from strata.eval.checks.base import Comparison
from strata.eval.tasks.answering import Answerer, Context, Question, Reply, count_questions, keeping
from strata.eval.tasks.grading import MIN_RETAINED, MIN_RIGHT, MIN_SHARE, Retention, compare_answers
from strata.eval.tasks.question_set import QuestionSet
from strata.eval.tasks.result import Change, DistanceBand, TaskResult, TasksResult
from strata.runtime.runner import Runner
from strata.runtime.scoring import Scorer

DISTANCES = 4
MAX_CHANGES = 50  # of lost answers that a report shows, and of gained ones

_TRIAL = 3  # contexts on which the reference shows which tasks it can do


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
