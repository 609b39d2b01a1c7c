"""`strata confirm`, and the `strata eval` commands that run one of its checks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from strata.convert.output import Destination
from strata.convert.plan import Plan, check_plan_weights, tensors_of, weights_sha256
from strata.convert.release.layout import DENSE
from strata.convert.source import Pretrained, Source, load_converted
from strata.corpus import Data, WindowMaker, Windows
from strata.defaults import MIN_DOCUMENTS
from strata.errors_strata import StrataError
from strata.eval.checks.perplexity import confirm_perplexity
from strata.eval.checks.recall import ProbeGrid, confirm_recall, ordinary_tokens
from strata.eval.checks.release import Record, check_release, unigram_perplexity
from strata.eval.checks.semantic import CaseSet, SemanticResult
from strata.eval.kv_size import kv_size
from strata.eval.pair import Pair
from strata.eval.report import Report
from strata.runtime.device import dtype_name, place
from strata.runtime.progress import waiting
from strata.runtime.store import digest
from strata.workflows.advice import advise
from strata.workflows.forecast import forecast_checks
from strata.workflows.loading import Job, compressed, open_planned, stored_report, text_of, unaffected_tokens
from strata.workflows.option_types import takes
from strata.workflows.options import CompressionOptions, ConfirmOptions
from strata.workflows.questions import TasksCheck, read_questions
from strata.workflows.references import ReleaseReference, check_reference
from strata.workflows.reporting import (
    describe_documents,
    describe_source,
    provenance,
    recall_notes,
    text_notes,
    warn_if_uncalibrated,
    write_results,
)
from strata.workflows.semantic import add_semantic, cases_for_adapter, run_semantic
from strata.workflows.verdict import conclude, earlier_report, with_folder_settings, with_open_results


class Prepared(NamedTuple):
    pair: Pair
    windows: Windows
    vocabulary: np.ndarray  # the ids for recall probes
    report: Report
    record: Record | None  # with --release
    cases: CaseSet | None  # if they were asked for, and the model has an adapter
    tasks: TasksCheck
    options: ConfirmOptions  # with the folder's margin and context
    earlier: Report | None  # on this plan and these weights


class _Reference(NamedTuple):
    """Another model that has been checked, and whose weights have not been read."""

    name: str
    commit: str | None
    vocab_size: int
    load: Callable[[torch.dtype | None, torch.device], Any]


def _open_candidate(options: ConfirmOptions, sweeps: bool) -> tuple[Source, Plan]:
    source, plan = open_planned(options, options.plan, options)
    if sweeps:  # which brings its own thresholds
        (plan := compressed(plan, CompressionOptions(sparse_v_threshold=0.0))).apply(source.config)
    elif (options.reference, options.release) == (None, None) and not (
        plan.has_local_heads or plan.compression_settings
    ):
        raise StrataError(
            f"Every head of {source.location} is global, so it is its own reference and there is nothing to confirm. "
            "Give a --plan, a --reference, --key-bits or --cache-dtype, or run `strata localize`."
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


def _load_pair(
    source: Source, reference: _Reference | None, used: list[str], device: torch.device, dtype: torch.dtype | None
) -> tuple[Pair, torch.dtype]:
    """Also returns the candidate's dtype as loaded, which is that of its cache."""
    model, other, other_weights = load_converted(source, dtype, device).model, None, None
    weights, loaded_dtype = weights_sha256(model), model.dtype
    place(model, device, dtype)
    if reference is not None:
        other = reference.load(dtype, device)
        other_weights = weights_sha256(other)
        place(other, device, dtype)
    return Pair.of(model, other, weights=weights, reference_weights=other_weights, selection_hashes=used), loaded_dtype


def prepare(
    options: ConfirmOptions,
    job: Job,
    retrieval: bool,
    semantic: bool = False,
    sweeps: bool = False,
    reads_text: bool = True,
    asks: bool = False,
) -> Prepared:
    """The two models, the documents, and a report with no check in it yet."""
    processes, device, data, release = job.runner.processes, job.device, text_of(options), None
    # The weights come last, since most mistakes show without them.
    source, plan = _open_candidate(options, sweeps)
    earlier = earlier_report(source, plan, options.plan)
    if options.release is None:
        options = with_folder_settings(options, earlier or stored_report(source))
    config, context = source.config, source.choose_context(options.context)
    if options.release is not None:
        release = ReleaseReference.open(options.release, options.reference_revision, options.key_map, source)
        data, context = replace(data, source=release.bundle), options.context or min(context, release.width)
    reference = _open_reference(options, release, source, context)
    vocab_size = min(config.vocab_size, reference.vocab_size) if reference else config.vocab_size
    vocabulary = ordinary_tokens(source.tokenizer, config)
    if retrieval:
        ProbeGrid.of(config, context)  # refuses now what the check would at the end
    used = plan.selection.document_hashes if plan.selection else []
    # `localize` calibrates on the built-in text too, and a user cannot take those documents out of it.
    skipped = used if options.skip_selection_documents or data.source is None else ()
    maker = WindowMaker(source.tokenizer, context, vocab_size, skipped)
    if release is None and not (semantic and config.programs):  # frozen figures and semantic cases need whole windows
        maker.beyond = unaffected_tokens(config, plan.has_local_heads)
    given, windows = None, Windows([])
    if options.tasks is not None:
        given = read_questions(source, options, plan.has_local_heads, used, options.skip_selection_documents)
    tasks = TasksCheck.of(source, context, given, options)
    if reads_text:
        with waiting("Reading documents", options.progress and processes.is_main):
            windows = maker.take(data, options.documents, MIN_DOCUMENTS, f"a verdict needs {MIN_DOCUMENTS}")
    else:
        data = Data(options.tasks)
    if asks and reads_text:
        tasks.check_possible(windows, options.seed)
    record = release.record(config, len(windows), context) if release else None
    held_out = None
    if semantic and config.programs:
        held_out = cases_for_adapter(source, data, windows, context, options)
    warned = warn_if_uncalibrated(plan)
    pair, loaded_dtype = _load_pair(source, reference, used, device, job.dtype)
    check_plan_weights(options.plan, plan.selection, pair.candidate.weights, tensors_of(pair.candidate.model))

    facts: dict[str, Any] = provenance(
        describe_source(source), pair.candidate.weights, plan, device, processes.count
    ) | {
        "seed": options.seed,
        "dtype": dtype_name(pair.candidate.model.dtype),
        "data": {"confirmation": describe_documents(data, windows), "passed_over": dict(maker.passed_over)},
    }
    if reference is not None:
        facts["reference"] = {
            "name": reference.name,
            "commit": reference.commit,
            "weights_sha256": pair.reference.weights,
            "dtype": dtype_name(pair.reference.model.dtype),
        }
    notes = text_notes(data, maker, {"confirm": (len(windows), options.documents)}) if reads_text else []
    if pair.candidate.layout and plan.selection is None:
        notes.append("The plan does not record which documents chose it, so an overlap with these cannot be ruled out.")
    if held_out is not None:
        facts["data"]["semantic"], notes = held_out.description, notes + held_out.notes
    report = Report(kv=kv_size(config, context, loaded_dtype), provenance=facts)
    report = report.noting(warned + notes, maker.reading_notes)
    cases = held_out.cases if held_out else None
    return Prepared(pair, windows, vocabulary[vocabulary < vocab_size], report, record, cases, tasks, options, earlier)


@takes(ConfirmOptions)
def confirm(options: ConfirmOptions) -> Report:
    """Run every confirmation that applies to `model`, a folder or a Hub id.

    A verdict that did not pass is no error: `report.verdict.passed` is False. Under `torchrun`, every process must
    make the same call. Each gets the report, and the first one writes `out`.

    Raises:
        StrataError: On bad input, or a loss that is not finite. `out` is not written then.
    """
    # The release promises nothing about recall, so there a loss of it would not mean a wrong import.
    retrieval = options.release is None or options.retrieval_documents is not None
    return _run(options, perplexity=True, retrieval=retrieval, semantic=True, tasks=True)


@takes(ConfirmOptions)
def evaluate_perplexity(options: ConfirmOptions) -> Report:
    """As `confirm`, with the perplexity check alone."""
    return _run(options, perplexity=True, retrieval=False)


@takes(ConfirmOptions)
def evaluate_retrieval(options: ConfirmOptions) -> Report:
    """As `confirm`, with the recall check alone. It is undecided if the reference itself cannot recall."""
    return _run(options, perplexity=False, retrieval=True)


@takes(ConfirmOptions)
def evaluate_semantic(options: ConfirmOptions) -> Report:
    """As `confirm`, with the semantic cases alone. `data` may also be a CoNLL-U file, and no reference is needed."""
    if (options.reference, options.release) != (None, None):
        raise StrataError("Semantic cases have no reference. Leave out --reference and --release.")
    job = Job.start(options, distributed=True)
    destination = job.claim_if_asked(Destination, options.out)
    report = run_semantic(options, job)
    if destination is not None:
        write_results(destination, report)
    return report


def _run(
    options: ConfirmOptions, perplexity: bool, retrieval: bool, semantic: bool = False, tasks: bool = False
) -> Report:
    job = Job.start(options, distributed=True)
    destination = job.claim_if_asked(Destination, options.out)
    runner, processes = job.runner, job.runner.processes
    prepared = prepare(options, job, retrieval, semantic, asks=tasks)
    pair, windows, vocabulary, report, record, cases, check, options, earlier = prepared
    seed, probed = options.seed, options.retrieval_documents
    processes.check_same("documents", digest([window.tokens_sha256 for window in windows]))
    processes.check_same("weights, plan or dtype", (pair.reference.key, pair.candidate.key))
    processes.check_same(
        "options", (perplexity, retrieval, seed, probed, options.kl_documents, options.cases, check.count)
    )
    pair.check_can_fail(windows)
    recalled, asked = (probed or len(windows)) * retrieval, check if tasks else None
    forecast_checks(
        pair, windows, report.kv.context, runner, perplexity=perplexity, recall_documents=recalled, check=asked
    )
    runner.say_how_to_resume()

    ppl = recall = None
    if perplexity:
        ppl = confirm_perplexity(
            pair, windows, runner, margin=options.verdict_margin, kl_documents=options.kl_documents, seed=seed
        )
    if retrieval:
        recall = confirm_recall(pair, windows, vocabulary, runner, documents=probed, seed=seed)
    if tasks:
        report = check.run(pair, windows, recall, runner, seed).added_to(report)
    report = replace(report, perplexity=ppl, retrieval=recall).noting(recall_notes(recall))
    if record and ppl:
        report = replace(
            report, release=check_release(ppl, unigram_perplexity(windows), record, options.max_perplexity)
        )
    if cases is not None:
        report, _ = add_semantic(report, pair.candidate.model, cases, runner, seed)
    elif semantic and (options.release, options.semantic_examples) != (None, None):
        skipped = SemanticResult(requested=options.cases, not_run="the model has no graph adapter")
        report = replace(report, semantic=skipped)
    if tasks and "reference" not in report.provenance:  # the whole verdict, and not one check of it
        report = with_open_results(report, earlier)
    report = advise(conclude(report, check.source.config), options)
    if destination is not None:
        write_results(destination, report)
    return report
