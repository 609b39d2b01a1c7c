"""The check of answers: a user's questions, or else the built-in tasks that the reference can do."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from strata.corpus import Window
from strata.defaults import DEFAULT_QUESTIONS, MIN_DOCUMENTS, MIN_QUESTIONS, MOST_QUESTIONS
from strata.errors_strata import StrataError
from strata.eval.checks.base import Comparison, Findings
from strata.eval.tasks.answering import Context, answering_cost, count_questions, keeping
from strata.eval.tasks.comparison import compare_replies, tasks_failed_by
from strata.eval.tasks.grading import MIN_RIGHT, MIN_SHARE
from strata.eval.tasks.planted import BUILT_IN, CONFIRMATION, NoRoomError, Planter
from strata.eval.tasks.question_set import QuestionSet
from strata.eval.tasks.result import TasksResult
from strata.plan_strata import Plan
from strata.runtime.forecast import Cost


def _findings(result: TasksResult, questions: QuestionSet) -> Findings:
    notes, unable = list(questions.notes), sum(row.retained is None for row in result.by_task)
    needs = f"A verdict needs {MIN_RIGHT} right answers of the reference, and {MIN_SHARE:.0%} of the questions."
    if result.within_window:
        notes.append(f"{result.within_window} questions are not counted: the plan sees them whole with their replies.")
    if result.retained is None:
        hint = "" if result.built_in else " A `prompt` is read as it is, and gets no chat template."
        notes.append(f"The reference itself gets too few right, so the tasks get no verdict. {needs}{hint}")
    elif unable:
        notes.append(f"{unable} of the {len(result.by_task)} tasks get no verdict of their own. {needs}")
    if result.not_asked:
        notes.append(f"Tasks left out, since the reference fails them too: {', '.join(result.not_asked)}.")
    if result.interval and result.contexts < MIN_DOCUMENTS:
        notes.append(
            f"The questions have only {result.contexts} contexts, so their interval treats them as independent, and "
            "speaks for those contexts alone."
        )
    return Findings({"tasks": result}, notes, questions.private_notes, {"tasks": questions.description})


def _not_asked(cause: str) -> Findings:
    return Findings(notes=[f"No questions were asked, so the verdict says nothing of answers. {cause}"])


@dataclass(frozen=True, kw_only=True, eq=False)
class AnswersCheck:
    tokenizer: PreTrainedTokenizerBase | None
    given: QuestionSet | None = None  # the user's
    count: int | None = None  # of built-in ones
    until_settled: bool = False  # without a count: fewer of those if they settle the result, and more if not
    asks_every_task: bool = False  # even one that the reference fails, and even of a model that cannot copy
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def most(self) -> int:
        """Built-in questions that it may plant."""
        return self.count or (MOST_QUESTIONS if self.until_settled else DEFAULT_QUESTIONS)

    def planter(self, context: int, window: int, sinks: int) -> Planter:
        if self.tokenizer is None:
            raise StrataError("The model has no tokenizer, so it cannot be asked questions. Save one beside it.")
        return Planter(self.tokenizer, context, window, sinks, self.template_kwargs)

    def check_possible(self, windows: Sequence[Window], context: int, plan: Plan) -> None:
        """Before the long work: refuse a template that takes no built-in question, or --questions with no room."""
        if self.given is not None or self.count == 0:
            return
        window, sinks = plan.local_windows[0], plan.sinks
        if self.count or self.asks_every_task:
            self.planter(context, window, sinks).contexts(windows, MIN_QUESTIONS, CONFIRMATION, seed=0)
        elif self.tokenizer is not None:
            with suppress(NoRoomError):
                self.planter(context, window, sinks).contexts(windows, 1, CONFIRMATION, seed=0)

    def _plant(self, comparison: Comparison, count: int) -> list[Context]:
        """More of them extend fewer."""
        plan = comparison.pair.candidate.plan
        planter = self.planter(comparison.context, plan.local_windows[0], plan.sinks)
        return planter.contexts(comparison.windows, count, CONFIRMATION, comparison.seed)

    def _compare(self, comparison: Comparison, questions: QuestionSet) -> TasksResult:
        assert self.tokenizer is not None
        comparison.pair.check_differs()
        comparison.runner.processes.check_same("questions", questions.sha256)
        return compare_replies(comparison, self.tokenizer, questions)

    def _ask_built_in(self, comparison: Comparison) -> Findings:
        assert self.tokenizer is not None
        count, failed = self.count or DEFAULT_QUESTIONS, list[str]()
        contexts = self._plant(comparison, count)
        if not self.asks_every_task:
            failed = tasks_failed_by(comparison.pair.reference, self.tokenizer, contexts, comparison.runner)

        def ask(planted: Sequence[Context], first: int | None = None) -> tuple[TasksResult, QuestionSet]:
            able = keeping(planted, lambda question: question.task not in failed)
            questions = QuestionSet(BUILT_IN, able[:first], built_in=True)
            return self._compare(comparison, questions), questions

        if {question.task for context in contexts for question in context.questions} <= set(failed):
            return Findings(notes=["The reference itself fails every built-in task, so they get no verdict."])
        may_stop_early = self.until_settled and self.count is None
        result, questions = ask(contexts, MIN_DOCUMENTS if may_stop_early else None)
        if may_stop_early and not result.is_settled:
            result, questions = ask(contexts)
        with suppress(NoRoomError):
            while count < self.most and result.passed is not None and not result.is_settled:
                count += DEFAULT_QUESTIONS
                result, questions = ask(self._plant(comparison, count))
        return _findings(replace(result, not_asked=failed), questions)

    def run(self, comparison: Comparison, earlier: Mapping[str, Any]) -> Findings:
        if self.given is not None:
            return _findings(self._compare(comparison, self.given), self.given)
        if self.count == 0:
            return _not_asked("--questions is 0.")
        if self.tokenizer is None:
            return _not_asked("The model has no tokenizer.")
        # A model that cannot even copy answers no question, and the recall check has shown that at no further cost.
        can_copy = "retrieval" in earlier and earlier["retrieval"].passed is not None
        if not (can_copy or self.count or self.asks_every_task):
            return _not_asked("The reference was not seen to copy. --questions or --tasks asks it all the same.")
        try:
            return self._ask_built_in(comparison)
        except NoRoomError as error:
            return _not_asked(str(error))

    def cost(self, comparison: Comparison) -> Cost | None:
        if self.given is not None:
            contexts = self.given.confirmation
            return answering_cost(f"ask both models {count_questions(contexts)} questions", contexts, under_plan=True)
        if self.count == 0 or self.tokenizer is None:
            return None
        try:
            sample = self._plant(comparison, 2 * MIN_QUESTIONS)
        except NoRoomError:
            return None
        contexts = sample * -(-self.most // count_questions(sample))
        if self.asks_every_task:
            return answering_cost(f"ask both models {self.most} questions", contexts, under_plan=True)
        words = f"ask both models up to {self.most} questions, of the kinds that the reference can do"
        return replace(answering_cost(words, contexts, under_plan=True), is_optional=True)
