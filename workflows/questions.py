"""Questions in the commands: which go to the verdict, which to selection, and what is said of them."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from strata.convert.plan import Plan
from strata.convert.source import Source
from strata.corpus import Data, Window
from strata.defaults import DEFAULT_QUESTIONS, MIN_DOCUMENTS, MIN_QUESTIONS, MOST_QUESTIONS
from strata.errors_strata import StrataError
from strata.eval.recall import RecallResult
from strata.eval.report import Report
from strata.eval.runner import Runner, digest
from strata.eval.scoring import Pair
from strata.eval.tasks.answering import Context, count_questions, first_questions
from strata.eval.tasks.confirmation import Examination, TasksResult
from strata.eval.tasks.grading import MIN_RIGHT, MIN_SHARE
from strata.eval.tasks.planted import CALIBRATION, CONFIRMATION, NoRoomError, Planter
from strata.eval.tasks.reading import TasksFile
from strata.selection.questions import Crowded
from strata.workflows.options import TaskOptions

BUILT_IN = "the built-in tasks"


@dataclass(frozen=True, eq=False)
class Questions:
    """Those of a confirmation, and those that were set aside for selection."""

    name: str
    confirmation: Sequence[Context]
    calibration: Sequence[Context] = ()
    built_in: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def sha256(self) -> str:
        rows = [(own.sha256, own.answers, own.max_new_tokens) for c in self.confirmation for own in c.questions]
        return digest(rows)

    @property
    def description(self) -> dict[str, Any]:
        return {"name": self.name, "sha256": self.sha256}

    def set_aside(self) -> "Questions":
        """Every third context for selection, if both sides then have enough."""
        calibration = self.confirmation[2::3]
        confirmation = [context for number, context in enumerate(self.confirmation) if number % 3 != 2]
        if min(count := count_questions(calibration), count_questions(confirmation)) < MIN_QUESTIONS:
            note = f"All of {self.name} confirms the plan. With {3 * MIN_QUESTIONS} questions or more, on several "
            return replace(self, notes=[*self.notes, note + "contexts, a third of them would help to choose it."])
        note = f"{count} questions of {self.name} were set aside for selection, and the verdict does not ask them."
        return replace(self, confirmation=confirmation, calibration=calibration, notes=[*self.notes, note])

    def extended(self, more: "Questions") -> "Questions":
        """With the later contexts of `more`. Its own stay the same objects, so their replies are known."""
        return replace(self, confirmation=[*self.confirmation, *more.confirmation[len(self.confirmation) :]])

    def first(self, count: int | None) -> "Questions":
        """With at most so many to confirm on."""
        return self if count is None else replace(self, confirmation=first_questions(self.confirmation, count))


def read_questions(
    source: Source,
    options: TaskOptions,
    has_local_heads: bool,
    selection_hashes: Collection[str],
    skips_selection: bool,
) -> Questions:
    """Those of --tasks whose prompts reach beyond the window, or without local heads beyond the exact tokens."""
    data, layout = Data(options.tasks), source.config.layout
    reach = layout.local_slots if has_local_heads else layout.lag
    file = TasksFile(data, source.tokenizer, reach, source.config.max_context, options.reply_tokens)
    contexts = file.read(selection_hashes, skips_selection)
    return Questions(data.name.replace("texts given", "questions given"), contexts, notes=file.notes)


def planter_for(source: Source, context: int) -> Planter:
    if source.tokenizer is None:
        raise StrataError("The model has no tokenizer, so it cannot be asked questions. Save one beside it.")
    config = source.config
    return Planter(source.tokenizer, context, config.layout.local_windows[0], config.sink_tokens)


def plant_questions(source: Source, context: int, windows: Sequence[Window], count: int | None, seed: int) -> Questions:
    contexts = planter_for(source, context).contexts(windows, count or DEFAULT_QUESTIONS, CONFIRMATION, seed)
    return Questions(BUILT_IN, contexts, built_in=True)


def _notes(result: TasksResult) -> list[str]:
    notes, unable = [], sum(row.passed is None for row in result.by_task)
    needs = f"A verdict needs {MIN_RIGHT} right answers of the reference, and {MIN_SHARE:.0%} of the questions."
    if result.passed is None:
        hint = "" if result.built_in else " A `prompt` is read as it is, and only `messages` get the chat template."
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

    def added_to(self, report: Report) -> Report:
        facts = report.provenance | {"data": report.provenance["data"] | self.data}
        return replace(report, tasks=self.result, notes=report.notes + self.notes, provenance=facts)


def _examination(source: Source, pair: Pair, questions: Questions, runner: Runner, seed: int) -> Examination:
    assert source.tokenizer is not None
    pair.check_differs()
    runner.processes.check_same("questions", questions.sha256)
    return Examination(pair, source.tokenizer, runner, seed)


def ask_all(source: Source, pair: Pair, questions: Questions, runner: Runner, seed: int) -> Checked:
    result = _examination(source, pair, questions, runner, seed).compare(questions.confirmation, questions.built_in)
    return Checked(result, questions.notes + _notes(result), {"tasks": questions.description})


@dataclass(frozen=True, eq=False)
class TasksCheck:
    """As part of a verdict: the user's questions, or else the built-in tasks that the reference can do."""

    source: Source
    context: int
    given: Questions | None
    count: int | None  # --questions
    until_settled: bool = False  # without a count: fewer questions if they settle the result, and more if not

    @property
    def most(self) -> int:
        """Built-in questions that it may plant."""
        return self.count or (MOST_QUESTIONS if self.until_settled else DEFAULT_QUESTIONS)

    def run(
        self, pair: Pair, windows: Sequence[Window], recall: RecallResult | None, runner: Runner, seed: int
    ) -> Checked:
        if self.given is not None:
            return ask_all(self.source, pair, self.given, runner, seed)
        # A model that cannot even copy answers no question, and the recall check has shown that at no further cost.
        can_copy = recall is not None and recall.passed is not None and self.source.tokenizer is not None
        if self.count == 0 or (self.count is None and not can_copy):
            return Checked()
        try:
            questions = plant_questions(self.source, self.context, windows, self.count, seed)
        except NoRoomError as error:
            if self.count is not None:
                raise
            return Checked(notes=[f"No questions were asked. {error}"])
        first = MIN_DOCUMENTS if self.until_settled and self.count is None else None
        examination, count = _examination(self.source, pair, questions, runner, seed), self.count or DEFAULT_QUESTIONS
        result = examination.compare_where_able(questions.confirmation, first)
        with suppress(NoRoomError):
            while count < self.most and result and result.passed is not None and not result.is_settled:
                count += DEFAULT_QUESTIONS
                questions = questions.extended(plant_questions(self.source, self.context, windows, count, seed))
                result = examination.compare_where_able(questions.confirmation)
        if result is None:
            return Checked(notes=["The reference itself fails every built-in task, so they get no verdict."])
        return Checked(result, _notes(result), {"tasks": questions.description})

    def for_selection(self, windows: Sequence[Window], count: int, can_copy: bool, seed: int) -> Sequence[Context]:
        """The user's that were set aside, or else built-in ones in the wordings that no verdict asks."""
        if self.given is not None and self.given.calibration:
            return first_questions(self.given.calibration, count)
        if count and can_copy and self.source.tokenizer is not None:
            with suppress(NoRoomError):
                return planter_for(self.source, self.context).contexts(windows, count, CALIBRATION, seed)
        return []

    def crowding(self, windows: Sequence[Window], seed: int) -> Crowded | None:
        """For the contexts of `for_selection`. None if they are not built-in ones."""
        if (self.given is not None and self.given.calibration) or self.source.tokenizer is None:
            return None
        return partial(planter_for(self.source, self.context).crowded, windows, seed)


def check_for_choice(source: Source, context: int, options: TaskOptions, given: Plan | None = None) -> TasksCheck:
    """For a job that chooses a plan unless one is `given`. As with documents, questions that chose that are skipped."""
    questions = None
    if options.tasks is not None:
        used = given.selection.document_hashes if given and given.selection else []
        questions = read_questions(source, options, given is None or given.has_local_heads, used, skips_selection=True)
        questions = (questions.set_aside() if given is None else questions).first(options.questions)
    return TasksCheck(source, context, questions, options.questions, until_settled=True)
