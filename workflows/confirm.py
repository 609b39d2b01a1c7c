"""`strata confirm`, and the `strata eval` commands that run one of its checks."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from strata.convert.output import Destination
from strata.convert.plan import check_plan_weights, tensors_of, weights_sha256
from strata.convert.release.layout import DENSE
from strata.convert.source import Pretrained, Source, load_converted
from strata.corpus import Data, WindowMaker, Windows
from strata.defaults import MIN_DOCUMENTS
from strata.errors_strata import StrataError
from strata.eval.checks.base import Check, Comparison
from strata.eval.checks.perplexity import PerplexityCheck
from strata.eval.checks.release import ReleaseCheck
from strata.eval.checks.semantic import SemanticCheck, SemanticResult
from strata.eval.evaluate import costs_of, evaluate
from strata.eval.kv_size import kv_size
from strata.eval.pair import Pair
from strata.eval.report import Report
from strata.eval.tasks.planted import check_room, has_room, ordinary_tokens
from strata.eval.tasks.question_set import QuestionSet
from strata.plan_strata import Plan
from strata.runtime.device import dtype_name, place
from strata.runtime.forecast import say_forecast
from strata.runtime.progress import waiting
from strata.runtime.store import digest
from strata.selection.calibration import CALIBRATION_DOCUMENTS
from strata.workflows.advice import advise
from strata.workflows.calibrating import calibrated, needs_calibration
from strata.workflows.earlier import earlier_report, with_folder_settings, with_open_results
from strata.workflows.evaluation import ALL_CHECKS, context_checks, read_questions, supply_of, text_of_questions
from strata.workflows.loading import Job, compressed, open_planned, stored_report, text_of, unaffected_tokens
from strata.workflows.option_types import takes
from strata.workflows.options import CompressionOptions, ConfirmOptions, EvalTasksOptions
from strata.workflows.references import ReleaseReference, check_reference
from strata.workflows.reporting import (
    describe_documents,
    describe_source,
    provenance,
    text_notes,
    write_results,
)
from strata.workflows.semantic import cases_for_adapter, run_semantic

_ASKING = {"tasks", "replies", "generation"}  # the checks that need prompts


class Prepared(NamedTuple):
    """A confirmation whose inputs have been checked, and whose report has no result yet."""

    comparison: Comparison
    report: Report
    options: ConfirmOptions  # with the folder's margin and context
    earlier: Report | None  # on this plan and these weights
    context_checks: list[Check]
    release: ReleaseCheck | None  # these two if they apply
    semantic: SemanticCheck | None


class _Reference(NamedTuple):
    """Another model that has been checked, and whose weights have not been read."""

    name: str
    commit: str | None
    vocab_size: int
    load: Callable[[torch.dtype | None, torch.device], Any]


def _open_candidate(options: ConfirmOptions, sweeps: bool) -> tuple[Source, Plan]:
    source, plan = open_planned(options, options.plan, options)
    if sweeps:  # which brings its own thresholds
        plan = compressed(plan, CompressionOptions(sparse_v_threshold=0.0))
    elif (options.reference, options.release) == (None, None) and plan.is_dense:
        raise StrataError(
            f"Every head of {source.location} is global, so it is its own reference and there is nothing to confirm. "
            "Give a --plan, a --reference, --key-bits or --cache-dtype, or run `strata shrink`."
        )
    return source, plan


def _open_reference(
    options: ConfirmOptions, release: ReleaseReference | None, source: Source, context: int
) -> _Reference | None:
    if release is not None:
        dense, files = release.open_dense(source.config, context), release.files
        return _Reference(
            f"{DENSE} of {files.name}", files.commit, dense.config.vocab_size, lambda dtype, _: dense.build_model(dtype)
        )
    if options.reference is None:
        return None
    found = Pretrained.find(options.reference, options.reference_revision, options.trust_remote_code)
    size = check_reference(found, source, context)
    return _Reference(found.name, found.commit, size, partial(found.read_model, allow_unused=True))


def _load_pair(source: Source, plan: Plan, reference: _Reference | None, job: Job) -> tuple[Pair, torch.dtype]:
    """Also returns the candidate's dtype as loaded, which is that of its cache."""
    device, dtype = job.device, job.dtype
    model, other, other_weights = load_converted(source, dtype, device).model, None, None
    weights, loaded_dtype = weights_sha256(model), model.dtype
    place(model, device, dtype, keeps_bfloat16=reference is None, may_spread=job.may_spread)
    if reference is not None:
        other = reference.load(dtype, device)
        other_weights = weights_sha256(other)
        place(other, device, dtype, may_spread=job.may_spread)
    used = plan.used_documents
    pair = Pair.of(model, other, plan=plan, weights=weights, reference_weights=other_weights, selection_hashes=used)
    return pair, loaded_dtype


def _questions(source: Source, plan: Plan, options: ConfirmOptions) -> QuestionSet | None:
    if options.tasks is None:
        return None
    used, skips = plan.used_documents, options.skip_selection_documents
    return read_questions(
        source, plan, options, options.tasks, has_local_heads=plan.has_local_heads, used=used, skips_used=skips
    )


def _describe(source: Source, plan: Plan, pair: Pair, reference: _Reference | None, job: Job) -> dict[str, Any]:
    facts = provenance(describe_source(source), pair.candidate.weights, plan, job.device, job.runner.processes.count)
    facts |= {"seed": job.options.seed, "dtype": dtype_name(pair.candidate.model.dtype)}
    if reference is not None:
        facts["reference"] = {
            "name": reference.name,
            "commit": reference.commit,
            "weights_sha256": pair.reference.weights,
            "dtype": dtype_name(pair.reference.model.dtype),
        }
    return facts


def _text_of_prompts(given: QuestionSet, plan: Plan) -> tuple[Data, int] | None:
    """The questions' prompts as documents, and the length that a verdict on them reaches. None if too few are long."""
    beyond = 2 * unaffected_tokens(plan, plan.has_local_heads)
    prompts = text_of_questions(given.name, given.confirmation, beyond)
    if not prompts:
        return None
    return prompts, sorted(context.shared for context in given.confirmation)[-MIN_DOCUMENTS]


def _check_can_ask(source: Source, plan: Plan, names: Collection[str], given: QuestionSet | None, context: int) -> None:
    """Refuse now what a check would at the end. A whole confirmation leaves out the questions that it cannot ask."""
    asks_alone = "semantic" not in names and not _ASKING.isdisjoint(names)
    if "retrieval" in names or (asks_alone and given is None):
        check_room(context, plan.local_windows[0], plan.sinks)
    if asks_alone and source.tokenizer is None:
        raise StrataError("The model has no tokenizer, so it cannot be asked questions. Save one beside it.")


def _read_documents(
    maker: WindowMaker, data: Data, options: ConfirmOptions, job: Job, calibrates: bool
) -> tuple[Windows, Windows]:
    """To confirm on, and to calibrate on. The second follow the first, so every plan is confirmed on the same ones."""
    wanted = options.documents + (CALIBRATION_DOCUMENTS if calibrates else 0)
    with waiting("Reading documents", options.progress and job.runner.processes.is_main):
        windows = maker.take(data, wanted, MIN_DOCUMENTS, f"a verdict needs {MIN_DOCUMENTS}")
    return (windows[: options.documents], windows[options.documents :]) if calibrates else (windows, Windows())


def prepare(options: ConfirmOptions, job: Job, names: Collection[str], sweeps: bool = False) -> Prepared:
    """For the checks of these `names`. The weights come last, since most mistakes show without them."""
    chosen_context, processes = options.context, job.runner.processes
    source, plan = _open_candidate(options, sweeps)
    config, earlier = source.config, earlier_report(source, plan, options.plan)
    is_whole = "semantic" in names
    has_cases = is_whole and bool(config.programs)

    release = None
    if options.release is None:
        options = with_folder_settings(options, earlier or stored_report(source))
    data, context = text_of(options), source.choose_context(options.context)
    if options.release is not None:
        release = ReleaseReference.open(options.release, options.reference_revision, options.key_map, source)
        data, context = replace(data, source=release.bundle), options.context or min(context, release.width)
    reference = _open_reference(options, release, source, context)
    vocab_size = min(config.vocab_size, reference.vocab_size) if reference else config.vocab_size
    vocabulary = ordinary_tokens(source.tokenizer, config)
    vocabulary = vocabulary[vocabulary < vocab_size]

    needs_whole_windows = release is not None or has_cases  # for the release's figures, or for semantic cases
    given = None if _ASKING.isdisjoint(names) else _questions(source, plan, options)
    may_take_prompts = options.data is None and is_whole and not needs_whole_windows
    if given and may_take_prompts and (prompts := _text_of_prompts(given, plan)):
        data, reach = prompts
        context = chosen_context or min(context, reach)
    _check_can_ask(source, plan, names, given, context)
    supply = supply_of(source, options, given)
    can_plant = given is not None or has_room(context, plan.local_windows[0], plan.sinks)
    checks = context_checks(supply, options, names if can_plant else ())

    # `localize` calibrates on the built-in text too, and a user cannot take those documents out of it.
    skipped = plan.used_documents if options.skip_selection_documents or data.source is None else ()
    maker = WindowMaker(source.tokenizer, context, vocab_size, skipped)
    if not needs_whole_windows:
        maker.beyond = unaffected_tokens(plan, plan.has_local_heads)
    calibrates = needs_calibration(plan, config.plan, options.plan)
    if given is not None and not is_whole:
        data, windows, spare, notes = Data(options.tasks), Windows(), Windows(), list[str]()
    else:
        windows, spare = _read_documents(maker, data, options, job, calibrates)
        notes = text_notes(data, maker, {"confirm": (len(windows), options.documents)})
    if plan.has_local_heads and plan.selection is None:
        notes.append("The plan does not record which documents chose it, so an overlap with these cannot be ruled out.")
    texts = {"confirmation": describe_documents(data, windows), "passed_over": dict(maker.passed_over)}
    record = release.record(plan, len(windows), context) if release else None
    held_out = cases_for_adapter(source, plan, data, windows, context, options) if has_cases else None

    pair, loaded_dtype = _load_pair(source, plan, reference, job)
    check_plan_weights(options.plan, plan.selection, pair.candidate.weights, tensors_of(pair.candidate.model))
    processes.check_same("documents", digest([window.tokens_sha256 for window in windows]))
    processes.check_same("weights, plan or dtype", (pair.reference.key, pair.candidate.key))
    if calibrates:
        if windows and not sweeps:
            pair.check_can_fail(windows)  # before the long work
        plan, texts["code"] = calibrated(pair.candidate, context, job.runner, options.seed, data, spare)
        pair = replace(pair, candidate=pair.candidate.under(plan))
    if held_out is not None:
        texts["semantic"], notes = held_out.description, notes + held_out.notes

    kv = kv_size(config, plan, context, loaded_dtype)
    facts = _describe(source, plan, pair, reference, job) | {"data": texts}
    comparison = Comparison(
        pair=pair, windows=windows, context=context, vocabulary=vocabulary, runner=job.runner, seed=options.seed
    )
    if "tasks" in names:
        supply.check_has_questions(comparison)
    return Prepared(
        comparison=comparison,
        report=Report(kv=kv, provenance=facts).noting(notes, maker.reading_notes),
        options=options,
        earlier=earlier,
        context_checks=checks,
        release=ReleaseCheck(record, options.max_perplexity) if record else None,
        semantic=held_out and SemanticCheck(held_out.cases, kv.graph_node_bytes),
    )


def _run(options: ConfirmOptions, *names: str) -> Report:
    """Those of the checks with these `names` that apply."""
    job = Job.start(options, distributed=True)
    destination = job.claim_if_asked(Destination, options.out)
    prepared = prepare(options, job, names)
    comparison, options, runner = prepared.comparison, prepared.options, job.runner
    perplexity = PerplexityCheck(options.verdict_margin, options.kl_documents) if "perplexity" in names else None
    every = perplexity, perplexity and prepared.release, *prepared.context_checks, prepared.semantic
    checks, candidate = list(filter(None, every)), comparison.pair.candidate
    counts = options.retrieval_documents, options.kl_documents, options.cases, options.questions, options.contexts
    runner.processes.check_same("options", (len(checks), options.replies, options.generation, options.seed, counts))
    if comparison.windows:
        comparison.pair.check_can_fail(comparison.windows)
    if runner.progress:
        dense = candidate.under(candidate.plan.dense())
        say_forecast(
            costs_of(checks, comparison), dense, comparison.context, runner, kept=prepared.report.kv.kept_tokens
        )
    runner.say_how_to_resume()

    report = evaluate(prepared.report, checks, comparison)
    if report.verdict is None:
        raise StrataError("The context leaves no room to ask anything. Give longer text, or --tasks.")
    if "semantic" in names and "reference" not in report.provenance:
        report = with_open_results(report, prepared.earlier)
    if "semantic" in names and not report.semantic and (options.release, options.semantic_examples) != (None, None):
        report = replace(
            report, semantic=SemanticResult(requested=options.cases, not_run="the model has no graph adapter")
        )
    report = advise(report, options)
    if destination is not None:
        write_results(destination, report, candidate.plan)
    return report


@takes(ConfirmOptions)
def confirm(options: ConfirmOptions) -> Report:
    """Run every confirmation that applies to `model`, a folder or a Hub id.

    A verdict that did not pass is no error: `report.verdict.passed` is False. Under `torchrun`, every process must
    make the same call. Each gets the report, and the first one writes `out`.

    Raises:
        StrataError: On bad input, or a loss that is not finite. `out` is not written then.
    """
    if options.release is None:
        return _run(options, "perplexity", *ALL_CHECKS, "semantic")
    # The release promises nothing about the far context, so there a loss of it would not mean a wrong import.
    asked = ["retrieval"] if options.retrieval_documents else []
    asked += ["tasks", "replies"] if options.tasks is not None or options.questions else []
    return _run(options, "perplexity", *asked, "semantic")


@takes(ConfirmOptions)
def evaluate_perplexity(options: ConfirmOptions) -> Report:
    """As `confirm`, with the perplexity check alone."""
    return _run(options, "perplexity")


@takes(ConfirmOptions)
def evaluate_retrieval(options: ConfirmOptions) -> Report:
    """As `confirm`, with the recall check alone. It is undecided if the reference itself cannot recall."""
    return _run(options, "retrieval")


@takes(EvalTasksOptions)
def evaluate_tasks(options: EvalTasksOptions) -> Report:
    """As `confirm`, with the questions alone. It is undecided if the reference gets too few right.

    They are those of `tasks`, which may also be a dataset or a list of records, or else every built-in task, planted
    in `data`.
    """
    return _run(options, "tasks")


@takes(EvalTasksOptions)
def evaluate_replies(options: EvalTasksOptions) -> Report:
    """As `confirm`, with the reference's replies and free generation alone. `tasks` need have no answers."""
    return _run(options, "replies", "generation")


@takes(ConfirmOptions)
def evaluate_semantic(options: ConfirmOptions) -> Report:
    """As `confirm`, with the semantic cases alone. `data` may also be a CoNLL-U file, and no reference is needed."""
    if (options.reference, options.release) != (None, None):
        raise StrataError("Semantic cases have no reference. Leave out --reference and --release.")
    job = Job.start(options, distributed=True)
    destination = job.claim_if_asked(Destination, options.out)
    report, plan = run_semantic(options, job)
    if destination is not None:
        write_results(destination, report, plan)
    return report
