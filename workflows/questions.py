"""Questions in the commands: which go to the verdict, which to selection, and what is said of them."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from strata.convert.plan import Plan
from strata.convert.source import Source
from strata.corpus import Data, Window
from strata.corpus.readers import warn
from strata.defaults import DEFAULT_QUESTIONS, MIN_DOCUMENTS, MIN_QUESTIONS, MOST_QUESTIONS
from strata.errors_strata import StrataError
from strata.eval.checks.recall import RecallResult
from strata.eval.pair import Pair
from strata.eval.report import Report
from strata.eval.tasks.answering import Context, count_questions, first_questions
from strata.eval.tasks.comparison import Examination, TasksResult
from strata.eval.tasks.grading import MIN_RIGHT, MIN_SHARE
from strata.eval.tasks.planted import BUILT_IN, CALIBRATION, CONFIRMATION, NoRoomError, Planter
from strata.eval.tasks.reading import TasksFile
from strata.eval.tasks.sampling import count_by_task, sample_questions, split_contexts
from strata.runtime.runner import Runner
from strata.runtime.store import digest
from strata.selection.questions import Asking, Crowded
from strata.workflows.loading import text_of, unaffected_tokens
from strata.workflows.options import TaskOptions


@dataclass(frozen=True, eq=False)
class Questions:
    """Those of a confirmation, and those that were set aside for selection."""

    name: str
    confirmation: Sequence[Context]
    calibration: Sequence[Context] = ()
    built_in: bool = False
    hub_id: str | None = None
    tasks: Sequence[str] = ()  # all of the user's, even one that has no question left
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

    def set_aside(self) -> "Questions":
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

    def extended(self, more: "Questions") -> "Questions":
        """With the later contexts of `more`. Its own stay the same objects, so their replies are known."""
        return replace(self, confirmation=[*self.confirmation, *more.confirmation[len(self.confirmation) :]])

    def sampled(self, count: int | None) -> "Questions":
        """With at most so many to confirm on. It says now if that leaves a task too few for a verdict."""
        confirmation = self.confirmation if count is None else sample_questions(self.confirmation, count)
        sizes = count_by_task(confirmation)
        if small := [task for task in self.tasks if sizes[task] < MIN_RIGHT]:
            warn(
                f"{len(small)} tasks, such as {small[0]!r}, have fewer than {MIN_RIGHT} questions to ask, so the "
                "verdict can fail but not pass. Give them more, or join them under one `task`."
            )
        return replace(self, confirmation=confirmation)


def read_questions(
    source: Source,
    options: TaskOptions,
    has_local_heads: bool,
    selection_hashes: Collection[str],
    skips_selection: bool,
) -> Questions:
    """Those of --tasks that reach beyond the window and the exact tokens."""
    if source.tokenizer is None:
        raise StrataError("The model has no tokenizer, so it cannot read --tasks. Save one beside it.")
    data, config = Data(options.tasks, template_kwargs=text_of(options).template_kwargs), source.config
    file = TasksFile(
        data,
        source.tokenizer,
        intact_tokens=unaffected_tokens(config, True) if has_local_heads else config.layout.lag,
        positions=config.max_context,
        reply_tokens=options.reply_tokens,
        thinking_tokens=options.thinking_tokens,
    )
    contexts = file.read(selection_hashes, skips_selection)
    return Questions(
        data.name.replace("texts given", "questions given"),
        contexts,
        hub_id=data.hub_id,
        tasks=file.tasks,
        notes=file.notes,
        private_notes=file.reading_notes,
    )


def _notes(result: TasksResult) -> list[str]:
    notes, unable = [], sum(row.retained is None for row in result.by_task)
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
    return notes


@dataclass(frozen=True)
class Checked:
    """What a report gains."""

    result: TasksResult | None = None
    notes: list[str] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)  # for the provenance
    private_notes: list[str] = field(default_factory=list)

    def added_to(self, report: Report) -> Report:
        facts = report.provenance | {"data": report.provenance.get("data", {}) | self.data}
        return replace(report, tasks=self.result, provenance=facts).noting(self.notes, self.private_notes)


def _not_asked(cause: str) -> Checked:
    return Checked(notes=[f"No questions were asked, so the verdict says nothing of answers. {cause}"])


def _examination(source: Source, pair: Pair, questions: Questions, runner: Runner, seed: int) -> Examination:
    assert source.tokenizer is not None
    pair.check_differs()
    runner.processes.check_same("questions", questions.sha256)
    return Examination(pair, source.tokenizer, runner, seed)


def ask_all(source: Source, pair: Pair, questions: Questions, runner: Runner, seed: int) -> Checked:
    examination = _examination(source, pair, questions, runner, seed)
    intact_tokens = 0 if questions.built_in else pair.candidate.intact_tokens
    result = examination.compare(questions.confirmation, questions.built_in, questions.tasks, intact_tokens)
    return Checked(result, questions.notes + _notes(result), {"tasks": questions.description}, questions.private_notes)


@dataclass(frozen=True, eq=False)
class TasksCheck:
    """As part of a verdict: the user's questions, or else the built-in tasks that the reference can do."""

    source: Source
    context: int
    given: Questions | None
    count: int | None  # --questions
    until_settled: bool = False  # without a count: fewer questions if they settle the result, and more if not
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, source: Source, context: int, given: Questions | None, options: TaskOptions, until_settled: bool = False
    ) -> "TasksCheck":
        kwargs = dict(text_of(options).template_kwargs or {})
        return cls(
            source, context, given and given.sampled(options.questions), options.questions, until_settled, kwargs
        )

    @property
    def most(self) -> int:
        """Built-in questions that it may plant."""
        return self.count or (MOST_QUESTIONS if self.until_settled else DEFAULT_QUESTIONS)

    @property
    def planter(self) -> Planter:
        """For the plan that the source has now."""
        tokenizer, config = self.source.tokenizer, self.source.config
        if tokenizer is None:
            raise StrataError("The model has no tokenizer, so it cannot be asked questions. Save one beside it.")
        window = config.layout.local_windows[0]
        return Planter(tokenizer, self.context, window, config.sink_tokens, self.template_kwargs)

    def plant(self, windows: Sequence[Window], count: int | None, seed: int) -> Questions:
        contexts = self.planter.contexts(windows, count or DEFAULT_QUESTIONS, CONFIRMATION, seed)
        return Questions(BUILT_IN, contexts, built_in=True)

    def check_possible(self, windows: Sequence[Window], seed: int) -> None:
        """Before the long work: refuse a template that takes no built-in question, or --questions with no room."""
        if self.given is not None or self.count == 0:
            return
        if self.count:
            self.plant(windows, MIN_QUESTIONS, seed)
        elif self.source.tokenizer is not None:
            with suppress(NoRoomError):
                self.plant(windows, 1, seed)

    def run(
        self, pair: Pair, windows: Sequence[Window], recall: RecallResult | None, runner: Runner, seed: int
    ) -> Checked:
        if self.given is not None:
            return ask_all(self.source, pair, self.given, runner, seed)
        if self.count == 0:
            return _not_asked("--questions is 0.")
        if self.source.tokenizer is None:
            return _not_asked("The model has no tokenizer.")
        # A model that cannot even copy answers no question, and the recall check has shown that at no further cost.
        if self.count is None and (recall is None or recall.passed is None):
            return _not_asked("The reference was not seen to copy. --questions or --tasks asks it all the same.")
        try:
            questions = self.plant(windows, self.count, seed)
        except NoRoomError as error:
            return _not_asked(str(error))
        first = MIN_DOCUMENTS if self.until_settled and self.count is None else None
        examination, count = _examination(self.source, pair, questions, runner, seed), self.count or DEFAULT_QUESTIONS
        result = examination.compare_where_able(questions.confirmation, first)
        with suppress(NoRoomError):
            while count < self.most and result and result.passed is not None and not result.is_settled:
                count += DEFAULT_QUESTIONS
                questions = questions.extended(self.plant(windows, count, seed))
                result = examination.compare_where_able(questions.confirmation)
        if result is None:
            return Checked(notes=["The reference itself fails every built-in task, so they get no verdict."])
        return Checked(result, _notes(result), {"tasks": questions.description})

    def for_selection(self, windows: Sequence[Window], count: int, can_copy: bool, seed: int) -> Sequence[Context]:
        """The user's that were set aside, or else built-in ones in the wordings that no verdict asks."""
        if self.given is not None and self.given.calibration:
            return sample_questions(self.given.calibration, count)
        if count and can_copy and self.source.tokenizer is not None:
            with suppress(NoRoomError):
                return self.planter.contexts(windows, count, CALIBRATION, seed)
        return []

    def for_search(
        self, windows: Sequence[Window], count: int, can_copy: bool, seed: int, asking: Asking | None = None
    ) -> tuple[Sequence[Context], Sequence[Context]]:
        """Up to `count` questions to price heads on, and others to measure plans on, since a plan overfits the first.

        With `asking`, built-in ones are crowded for a model that gets few right.
        """
        if self.given is not None and self.given.calibration:
            pricing, held_out = split_contexts(self.given.calibration, least=1)
            return sample_questions(pricing, count), sample_questions(held_out, count)
        contexts = self.for_selection(windows, 2 * count, can_copy, seed)
        pricing = first_questions(contexts[: max(2 * len(contexts) // 3, 1)], count)
        both = [*pricing, *first_questions(contexts[len(pricing) :], count)]
        if asking and both and (crowded := self.crowding(windows, seed)):
            both = asking.where_able(both, crowded)
        return both[: len(pricing)], both[len(pricing) :]

    def crowding(self, windows: Sequence[Window], seed: int) -> Crowded | None:
        """For the contexts of `for_selection`. None if they are not built-in ones."""
        if (self.given is not None and self.given.calibration) or self.source.tokenizer is None:
            return None
        return partial(self.planter.crowded, windows, seed)


def check_for_choice(source: Source, context: int, options: TaskOptions, given: Plan | None = None) -> TasksCheck:
    """For a job that chooses a plan unless one is `given`. As with documents, questions that chose that are skipped."""
    questions = None
    if options.tasks is not None:
        used = given.selection.document_hashes if given and given.selection else []
        questions = read_questions(source, options, given is None or given.has_local_heads, used, skips_selection=True)
        questions = questions.set_aside() if given is None else questions
    return TasksCheck.of(source, context, questions, options, until_settled=True)
