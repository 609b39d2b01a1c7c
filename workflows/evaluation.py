"""From a command's options to the checks of its verdict."""

from collections.abc import Collection

from strata.convert.source import Source
from strata.corpus import Data
from strata.defaults import MIN_DOCUMENTS
from strata.errors_strata import StrataError
from strata.eval.checks.answers import AnswersCheck
from strata.eval.checks.base import Check
from strata.eval.checks.perplexity import PerplexityCheck
from strata.eval.checks.recall import RecallCheck
from strata.eval.tasks.question_set import QuestionSet
from strata.eval.tasks.reading import TasksFile
from strata.plan_strata import Plan
from strata.workflows.loading import text_of, unaffected_tokens
from strata.workflows.options import TaskOptions


def read_questions(
    source: Source,
    plan: Plan,
    options: TaskOptions,
    has_local_heads: bool,
    selection_hashes: Collection[str],
    skips_selection: bool,
) -> QuestionSet:
    """Those of --tasks that reach beyond the window and the exact tokens."""
    if source.tokenizer is None:
        raise StrataError("The model has no tokenizer, so it cannot read --tasks. Save one beside it.")
    data, config = Data(options.tasks, template_kwargs=text_of(options).template_kwargs), source.config
    file = TasksFile(
        data,
        source.tokenizer,
        intact_tokens=unaffected_tokens(plan, True) if has_local_heads else plan.lag,
        positions=config.max_context,
        reply_tokens=options.reply_tokens,
        thinking_tokens=options.thinking_tokens,
    )
    contexts = file.read(selection_hashes, skips_selection)
    return QuestionSet(
        data.name.replace("texts given", "questions given"),
        contexts,
        hub_id=data.hub_id,
        tasks=file.tasks,
        notes=file.notes,
        private_notes=file.reading_notes,
    )


def answers_check(source: Source, options: TaskOptions, given: QuestionSet | None, **how: bool) -> AnswersCheck:
    return AnswersCheck(
        tokenizer=source.tokenizer,
        given=given and given.sampled(options.questions),
        count=options.questions,
        template_kwargs=text_of(options).template_kwargs or {},
        **how,
    )


def checks_for_new_plan(margin: float, answers: AnswersCheck) -> list[Check]:
    """Recall takes only as many documents as a verdict needs."""
    return [PerplexityCheck(margin), RecallCheck(MIN_DOCUMENTS), answers]
