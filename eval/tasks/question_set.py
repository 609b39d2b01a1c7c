"""The questions of a job: those that its verdict asks, and those that are set aside to choose a plan on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from strata.corpus.readers import warn
from strata.defaults import MIN_QUESTIONS
from strata.errors_strata import StrataError
from strata.eval.tasks.grading import MIN_RIGHT
from strata.eval.tasks.prompts import Context, count_questions, keeping
from strata.eval.tasks.reading import group
from strata.eval.tasks.sampling import count_by_task, sample_questions, split_contexts
from strata.runtime.store import digest


@dataclass(frozen=True, eq=False)
class QuestionSet:
    name: str
    confirmation: Sequence[Context]
    calibration: Sequence[Context] = ()
    built_in: bool = False
    hub_id: str | None = None
    tasks: Sequence[str] = ()  # all of the user's, even one that has no question left
    unanswered_tasks: Collection[str] = ()
    notes: list[str] = field(default_factory=list)
    private_notes: list[str] = field(default_factory=list)

    @property
    def sha256(self) -> str:
        questions = (question for context in self.confirmation for question in context.questions)
        return digest(
            [(question.sha256, question.answers, question.match, question.most_tokens) for question in questions]
        )

    @property
    def description(self) -> dict[str, Any]:
        return {"name": self.name, "hub_id": self.hub_id, "sha256": self.sha256}

    @property
    def answered_tasks(self) -> list[str]:
        """Those that the file gives any answer in."""
        return [task for task in self.tasks if task not in self.unanswered_tasks]

    def set_aside(self) -> "QuestionSet":
        """A third of each task for selection, if both sides then have enough."""
        confirmation, calibration = split_contexts(self.confirmation)
        if (count := count_questions(calibration)) < MIN_QUESTIONS:
            note = (
                f"All questions of --tasks confirm the plan. With {3 * MIN_QUESTIONS} or more, in large tasks "
                "on several contexts, a third of them would help to choose it."
            )
            return replace(self, notes=[*self.notes, note])
        note = f"{count} questions of --tasks were set aside for selection, and the verdict does not ask them."
        return replace(self, confirmation=confirmation, calibration=calibration, notes=[*self.notes, note])

    def calibrated_on(self, others: "QuestionSet") -> "QuestionSet":
        """With `others` for selection, but for those that share a context with a question of the verdict."""
        asked = [question for context in self.confirmation for question in context.questions]
        offered = [question for context in others.confirmation for question in context.questions]
        confirming = set(asked)
        joint = (context.questions for context in group(asked + offered))
        shared = {question for members in joint if not confirming.isdisjoint(members) for question in members}
        if not (calibration := keeping(others.confirmation, lambda question: question not in shared)):
            raise StrataError(
                "Every prompt of --calibration-tasks shares over half of its text with one of --tasks, and no text "
                "that chose a plan may confirm it. Give prompts on other text, or leave out --calibration-tasks."
            )
        notes = list(self.notes)
        if count := len(offered) - count_questions(calibration):
            notes.append(f"{count} prompts of --calibration-tasks were left out, since --tasks has their contexts.")
        private_notes = self.private_notes + others.private_notes
        return replace(self, calibration=calibration, notes=notes, private_notes=private_notes)

    def sampled(self, count: int | None) -> "QuestionSet":
        """With at most so many to confirm on. It says now if that leaves a task too few for a verdict."""
        confirmation = self.confirmation if count is None else sample_questions(self.confirmation, count)
        sizes = count_by_task(confirmation)
        if small := [task for task in self.tasks if sizes[task] < MIN_RIGHT]:
            warn(
                f"{len(small)} tasks, such as {small[0]!r}, have fewer than {MIN_RIGHT} questions to ask, so the "
                "verdict can fail but not pass. Give them more, or join them under one `task`."
            )
        return replace(self, confirmation=confirmation)
