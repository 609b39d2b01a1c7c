"""The check of answers: a user's questions, or else the built-in tasks that the reference can do.

Right or wrong is a noisy measure. So the verdict goes by how much of its probability each right answer of the reference
keeps. The answers that flip stand beside that, and a clear loss in them fails the plan too.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from strata.eval.checks.base import Findings
from strata.eval.checks.by_task import clear_losses, decide, public_names, retention_of
from strata.eval.checks.sequential import Item, Look
from strata.eval.reading import Reading
from strata.eval.retention import FAILED, MIN_RETAINED, PASSED, SKIPPED, UNDECIDED, USUAL_TAIL
from strata.eval.tasks.answering import Reply
from strata.eval.tasks.grading import MIN_RIGHT, MIN_SHARE
from strata.eval.tasks.prompts import COPIES, Context
from strata.eval.tasks.question_set import QuestionSet
from strata.eval.tasks.result import Change, DistanceBand, TaskResult, TasksResult
from strata.eval.tasks.supply import Supply

DISTANCES = 4
MAX_CHANGES = 50  # of lost answers that a report shows, and of gained ones
MOST_UNFINISHED = 0.1  # of the reference's replies. Those that think longest are the ones that a plan puts at risk.


class Graded(NamedTuple):
    task: str
    unit: str
    origin: str
    question: str
    answers: tuple[str, ...]
    distance: int | None
    length: int  # of the prompt
    reference: Reply
    candidate: Reply
    probabilities: tuple[float, float]  # of the reference's right answer, or 0

    @property
    def right(self) -> tuple[bool, bool]:
        return self.reference.is_right, self.candidate.is_right


def _is_able(right: Sequence[bool]) -> bool:
    """Otherwise the reference's right answers are too few to retain, or may be guesses."""
    return sum(right) >= max(MIN_RIGHT, MIN_SHARE * len(right))


def failed_tasks(rows: Sequence[Graded]) -> list[str]:
    """The built-in ones that the reference seldom gets right. The choice does not look at the plan."""
    asked, right = Counter(row.task for row in rows), Counter(row.task for row in rows if row.reference.is_right)
    return [task for task, count in asked.items() if right[task] < MIN_SHARE * count]


def _by_distance(rows: Sequence[Graded]) -> list[DistanceBand]:
    """In bands of about equally many questions."""
    table = np.array([(row.distance, *row.right) for row in rows if row.distance is not None])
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
    for row in [row for row in rows if row.right == (is_lost, not is_lost)][:MAX_CHANGES]:
        replies = row.reference, row.candidate
        shown = [reply.answer or ("(still thinking)" if reply.is_thinking else "") for reply in replies]
        changes.append(Change(is_lost, row.task, row.origin, row.question, list(row.answers), *shown))
    return changes


def _reach(rows: Sequence[Graded]) -> int | None:
    """A question that the reference gets wrong can show no loss."""
    counted = [row for row in rows if row.reference.is_right] or rows
    return min(sorted(row.length + row.reference.tokens for row in counted)[-MIN_RIGHT:], default=None)


def _flips(rows: Sequence[Graded]) -> list[Item]:
    return [Item(row.task, row.unit, *map(float, row.right)) for row in rows]


def _counts(flips: Sequence[Item], is_able: bool, tail: float) -> dict[str, Any]:
    right, figure = np.reshape([item[2:] for item in flips], (-1, 2)).astype(bool), retention_of(flips, tail)
    reference, candidate = (right.sum(0) / max(len(flips), 1)).tolist()
    return {
        "questions": len(flips),
        "reference": reference,
        "candidate": candidate,
        "lost": int((right[:, 0] & ~right[:, 1]).sum()),
        "gained": int((right[:, 1] & ~right[:, 0]).sum()),
        "right_retained": figure.retained if figure and is_able else None,
        "right_interval": figure.interval if figure and is_able else None,
    }


def judge_right_answers(
    right: Sequence[Sequence[bool]], contexts: Sequence[Any], tasks: Sequence[Any]
) -> dict[str, Any]:
    """Where only the replies' text is known: from whether each model got each question right, in one look."""
    flips = [Item(str(task), str(unit), *marks) for task, unit, *marks in zip(tasks, contexts, *right, strict=True)]
    names, is_able = {item.task: item.task for item in flips}, _is_able([item.reference > 0 for item in flips])
    decision = decide(flips if is_able else [], names, names, Look(USUAL_TAIL, True, {}), "the count of right answers")
    counts = _counts(flips, is_able, USUAL_TAIL)
    return counts | {
        "retained": counts.pop("right_retained"),
        "interval": counts.pop("right_interval"),
        "threshold": MIN_RETAINED,
        "outcome": decision.outcome,
        "reasons": decision.reasons,
        "advice": decision.advice(len(flips), "questions"),
        "passed": {PASSED: True, FAILED: False}.get(decision.outcome),
    }


@dataclass(frozen=True, eq=False)
class AnswersCheck:
    given: QuestionSet | None = None  # the user's
    has_replies: bool = False  # that check then judges the user's tasks whose answers the reference seldom gives
    counts_flips: bool = True  # of a user's questions, for which the candidate must reply too
    section = "tasks"

    def looks(self, supply: Supply) -> int:
        return supply.question_looks

    def _measure_planted(self, reading: Reading, context: Context, earlier: Sequence[Graded]) -> list[Graded]:
        """A reply is begun for the model, so it is right if the answer's tokens are the likeliest."""
        left_out, rows = {*COPIES, *failed_tasks(earlier)}, []
        clozes = [cloze for cloze in context.clozes if cloze.task not in left_out]
        for cloze, scores in zip(
            clozes, reading.compare(context.tokens, [c.continuation for c in clozes]), strict=True
        ):
            replies = []
            for likeliest, hits in zip(scores.likeliest, scores.hits, strict=True):
                said = likeliest if hits.all() else likeliest[: hits.argmin() + 1]
                replies.append(Reply(reading.grader.text(said).strip(), len(said), bool(hits.all()), False, False))
            answer, length = reading.grader.text(scores.labels).strip(), context.length - len(scores.labels)
            before, after = (scores.probabilities.prod(1) * replies[0].is_right).tolist()
            facts = cloze.task, context.unit, context.origin, cloze.text, (answer,), cloze.distance, length
            rows.append(Graded(*facts, replies[0], replies[1], (before, after)))
        return rows

    def _measure_given(self, reading: Reading, context: Context) -> list[Graded]:
        """A question that the plan sees whole with the reference's reply cannot fail, and is not counted."""
        if context.for_long_replies or not any(question.answers for question in context.questions):
            return []
        grader, replies = reading.grader, reading.reference.replies(context, reading.grader)
        forced = reading.compare(context.tokens, list(map(context.continued, context.questions, replies)))
        counted = {
            question: (reply, scores)
            for question, reply, scores in zip(context.questions, replies, forced, strict=True)
            if question.answers and question.outgrows(reading.intact_tokens, len(reply))
        }
        changed = [
            question for question, (_, scores) in counted.items() if self.counts_flips and not scores.hits[1].all()
        ]
        others, rows = dict(zip(changed, reading.candidate.replies(context.only(changed), grader), strict=True)), []
        for question, (reply, scores) in counted.items():
            before, after = grader.grade(question, reply), grader.grade(question, others.get(question, reply))
            span = grader.answer_span(question, reply) if before.is_right else slice(0)
            kept = (scores.probabilities[:, span].prod(1) * before.is_right).tolist()
            facts = question.origin, question.text, question.answers, question.distance, len(question.tokens)
            rows.append(Graded(question.task, context.unit, *facts, before, after, (kept[0], kept[1])))
        return rows

    def measure(self, reading: Reading, context: Context, earlier: Sequence[Graded]) -> list[Graded]:
        if self.given is None:
            return self._measure_planted(reading, context, earlier)
        return self._measure_given(reading, context)

    def items(self, rows: Sequence[Graded]) -> dict[str, list[Item]]:
        return {"answers": [Item(row.task, row.unit, *row.probabilities) for row in rows if row.reference.is_right]}

    def _notes(self, result: TasksResult, unable: int) -> list[str]:
        needs = f"A verdict needs {MIN_RIGHT} right answers of the reference, and {MIN_SHARE:.0%} of the questions."
        needs += " Their replies judge them." if self.given and self.has_replies else ""
        notes = []
        if result.retained is None:
            hint = "" if result.built_in else " A `prompt` is read as it is, and gets no chat template."
            notes.append(f"The reference itself gets too few right, so the answers get no verdict. {needs}{hint}")
        elif result.outcome == SKIPPED:
            notes += result.reasons
        elif unable and not result.built_in:
            notes.append(f"{unable} of the {len(result.by_task)} tasks get no verdict on their answers. {needs}")
        if result.not_asked and result.retained is not None:
            notes.append(f"Tasks left out, since the reference fails them too: {', '.join(result.not_asked)}.")
        return notes

    def judge(self, rows: Sequence[Graded], look: Look) -> Findings:
        if self.given is None and not rows:
            return Findings(notes=["The context leaves no room for the built-in tasks, so no question was asked."])
        not_asked = [] if self.given else failed_tasks(rows)
        rows = [row for row in rows if row.task not in not_asked] or rows
        tasks = self.given.answered_tasks if self.given else list(dict.fromkeys(row.task for row in rows))
        of_task = {task: [row for row in rows if row.task == task] for task in tasks}
        able = [task for task, members in of_task.items() if _is_able([row.reference.is_right for row in members])]
        judged = rows if able or _is_able([row.reference.is_right for row in rows]) else []
        names = public_names(self.given.tasks, True) if self.given else public_names(tasks, False)
        names = {task: names[task] for task in tasks}
        required = [] if self.given is None else able if self.has_replies else tasks
        decision = decide(self.items(judged)["answers"], names, required, look, "the right answers' probability")

        outcome, reasons = decision.outcome, decision.reasons
        advice = decision.advice(len(rows), "questions" if self.given else "--questions")
        flipped = clear_losses(_flips(judged), names, look.tail, "the count of right answers")
        cut = sum(row.reference.is_cut for row in rows), sum(row.candidate.is_cut for row in rows)
        unfinished = sum(row.reference.is_thinking for row in rows), sum(row.candidate.is_thinking for row in rows)
        if flipped and outcome != FAILED:
            outcome, reasons = FAILED, list(flipped.values())
        elif outcome != FAILED and unfinished[0] > MOST_UNFINISHED * len(rows):
            outcome = UNDECIDED
            reasons = [f"The reference did not finish thinking in {unfinished[0]} of {len(rows)} replies."]
            advice = ["A higher --thinking-tokens, or --template-kwargs that switch the thinking off."]
        elif outcome != FAILED and set(required) - set(able):
            outcome, reasons = UNDECIDED, reasons or ["The reference gets too few right in some of the tasks."]
            advice = ["More questions in each task, beyond the window, that the reference can answer."]
            if cut[0]:
                advice.insert(0, f"A higher --reply-tokens, since the limit cut {cut[0]} of the reference's replies.")

        def task_result(task: str) -> TaskResult:
            part = decision.parts[task] if task in able else None
            part_outcome = FAILED if task in flipped else decision.part_outcomes[task]
            return TaskResult(
                **_counts(_flips(of_task[task]), task in able, look.tail),
                retained=part.retained if part else None,
                interval=part.interval if part else None,
                task=task,
                passed={PASSED: True if part else None, FAILED: False}.get(part_outcome),
            )

        result = TasksResult(
            **_counts(_flips(rows), bool(judged), look.tail),
            retained=decision.whole.retained if decision.whole else None,
            interval=decision.whole.interval if decision.whole else None,
            passed={PASSED: True, FAILED: False}.get(outcome),
            threshold=MIN_RETAINED,
            contexts=len({row.unit for row in rows}),
            changed=sum(row.reference.answer != row.candidate.answer for row in rows),
            built_in=self.given is None,
            by_task=list(map(task_result, tasks)),
            by_distance=_by_distance(rows),
            outcome=outcome,
            not_asked=not_asked,
            changes=_changes(rows, is_lost=True) + _changes(rows, is_lost=False),
            reach=_reach(rows),
            cut=cut,
            unfinished=unfinished,
            reasons=reasons,
            advice=advice if outcome == UNDECIDED else [],
        )
        return Findings({self.section: result}, self._notes(result, len(tasks) - len(able)))
