"""From a command's options to the checks of its verdict."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from strata.convert.source import Source
from strata.corpus import Data, DocumentSource
from strata.defaults import MIN_DOCUMENTS
from strata.errors_strata import StrataError
from strata.eval.checks.answers import AnswersCheck
from strata.eval.checks.base import Check
from strata.eval.checks.fp8 import FP8Check
from strata.eval.checks.generation import GenerationCheck
from strata.eval.checks.recall import RecallCheck
from strata.eval.checks.replies import RepliesCheck
from strata.eval.checks.sequential import ContextCheck, SequentialChecks
from strata.eval.tasks.prompts import Context
from strata.eval.tasks.question_set import QuestionSet
from strata.eval.tasks.reading import TasksFile
from strata.eval.tasks.supply import Supply
from strata.plan_strata import Plan
from strata.workflows.loading import text_of, unaffected_tokens
from strata.workflows.options import TaskOptions

ALL_CHECKS = ("retrieval", "tasks", "replies", "generation", "fp8")


def read_questions(
    source: Source,
    plan: Plan,
    options: TaskOptions,
    tasks: DocumentSource,
    *,
    has_local_heads: bool,
    used: Collection[str] = (),
    skips_used: bool = True,
    flag: str = "--tasks",
) -> QuestionSet:
    """Those of `tasks` that reach beyond the window and the exact tokens. `used` are the hashes that chose the plan."""
    if source.tokenizer is None:
        raise StrataError("The model has no tokenizer, so it cannot read --tasks. Save one beside it.")
    data = Data(tasks, template_kwargs=text_of(options).template_kwargs)
    file = TasksFile(
        data,
        source.tokenizer,
        intact_tokens=unaffected_tokens(plan, True) if has_local_heads else plan.lag,
        positions=source.config.max_context,
        reply_tokens=options.reply_tokens,
        thinking_tokens=options.thinking_tokens,
        flag=flag,
    )
    contexts = file.read(used, skips_used)
    return QuestionSet(
        data.name.replace("texts given", "questions given"),
        contexts,
        hub_id=data.hub_id,
        tasks=sorted(file.tasks, key=lambda task: not file.tasks[task]),  # so that all checks number them alike
        unanswered_tasks={task for task, has_answers in file.tasks.items() if not has_answers},
        notes=file.notes,
        private_notes=file.reading_notes,
    )


def text_of_questions(name: str, contexts: Sequence[Context], beyond: int, least: int = MIN_DOCUMENTS) -> Data | None:
    """What the prompts share, as documents. None unless so many have a token `beyond` the first ones."""
    documents = [context.tokens.tolist() for context in contexts if context.shared - 1 > beyond]
    return Data(documents, label=name) if len(documents) >= least else None


def supply_of(source: Source, options: TaskOptions, given: QuestionSet | None) -> Supply:
    return Supply(
        tokenizer=source.tokenizer,
        template_kwargs=text_of(options).template_kwargs or {},
        given=given and given.sampled(options.questions),
        contexts=options.contexts,
        recall_contexts=getattr(options, "retrieval_documents", None),
        questions=options.questions,
    )


def context_checks(supply: Supply, options: TaskOptions, names: Collection[str] = ALL_CHECKS) -> list[Check]:
    """Those of `names` that apply, which then share their readings."""
    given, can_ask = supply.given, supply.tokenizer is not None
    has_replies = can_ask and options.replies and "replies" in names
    has_answers = can_ask and (bool(given.answered_tasks) if given else options.questions != 0)
    if given and given.unanswered_tasks and not has_replies and "tasks" in names:
        which = f" in the task {min(given.unanswered_tasks)!r}" if given.answered_tasks else ""
        raise StrataError(
            f"--tasks has no `answer`{which}, so only its replies can be checked, as `strata confirm` and "
            "`strata eval replies` do."
        )
    every: list[tuple[ContextCheck, bool]] = [
        (RecallCheck(), True),
        (AnswersCheck(given, has_replies), has_answers),
        (RepliesCheck(given), has_replies),
        (GenerationCheck(options.seed), can_ask and options.generation),
    ]
    checks = [check for check, applies in every if applies and check.section in names]
    for_scale = [replace(check, shows_changes=False) if isinstance(check, RepliesCheck) else check for check in checks]
    fp8 = FP8Check(supply, [check for check in for_scale if check.section != "generation"])
    return [*([SequentialChecks(supply, checks)] if checks else []), *([fp8] if options.fp8 and "fp8" in names else [])]
