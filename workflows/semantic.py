"""The semantic part of a job: held-out cases for a model's adapter, and their place in the report."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from strata.convert.plan import weights_sha256
from strata.convert.source import Source, load_converted
from strata.corpus import Data, Sentence, Window, WindowMaker, Windows, read_conllu
from strata.corpus.treebank import is_treebank
from strata.errors_strata import StrataError
from strata.eval.checks.base import Comparison
from strata.eval.checks.semantic import CaseSet, SemanticCheck, check_adapter
from strata.eval.evaluate import evaluate
from strata.eval.kv_size import kv_size
from strata.eval.pair import Pair
from strata.eval.report import Report
from strata.eval.tasks.planted import ordinary_tokens
from strata.graph.cases import CaseSource
from strata.graph.generated import GeneratedCases
from strata.graph.real import TreebankCases
from strata.graph.wording import Program
from strata.plan_strata import Plan
from strata.runtime.device import dtype_name, place
from strata.runtime.progress import waiting
from strata.runtime.runner import Runner
from strata.runtime.scoring import StrataScorer
from strata.runtime.store import digest
from strata.workflows.calibrating import calibrated, needs_calibration
from strata.workflows.earlier import earlier_report, with_folder_settings
from strata.workflows.loading import Job, open_planned, text_of, training_hashes
from strata.workflows.options import ConfirmOptions
from strata.workflows.reporting import (
    describe_documents,
    describe_source,
    provenance,
    text_notes,
)

# What cases are made of: documents for generated events, or the sentences of a treebank.
CaseText = Windows | list[Sentence]


class HeldOut(NamedTuple):
    cases: CaseSet
    description: dict[str, Any]
    notes: list[str]


def needs_tokenizer(source: Source) -> PreTrainedTokenizerBase:
    if source.tokenizer is None:
        raise StrataError(f"{source.location} has no tokenizer, and semantic cases are text. Save one beside it.")
    return source.tokenizer


def hashes_of(item: Window | Sentence) -> tuple[str, ...]:
    return (item.digest,) if isinstance(item, Sentence) else item.hashes


def case_source(
    source: Source, programs: Sequence[Program], case_text: CaseText, name: str, held_out: bool
) -> CaseSource:
    tokenizer = needs_tokenizer(source)
    if isinstance(case_text, Windows):
        return GeneratedCases(tokenizer, programs, case_text, ordinary_tokens(tokenizer, source.config), held_out)
    return TreebankCases(tokenizer, programs, case_text, name)


def held_out_cases(
    source: Source,
    plan: Plan,
    programs: Sequence[Program],
    data: Data,
    case_text: CaseText,
    trained_on: Sequence[str] | None,
    context: int,
    count: int,
    seed: int,
) -> HeldOut:
    """Cases from the part of `case_text` that did not train the adapter. `trained_on` is None if that is unknown."""
    used, total, notes = frozenset(trained_on or ()), len(case_text), []
    if isinstance(case_text, Windows):
        unit, case_text = "documents", Windows(window for window in case_text if used.isdisjoint(window.hashes))
        description = describe_documents(data, case_text)
    else:
        unit, case_text = "sentences", [sentence for sentence in case_text if sentence.digest not in used]
        digests = digest([sentence.digest for sentence in case_text])
        description = {"name": data.name, "hub_id": None, "sentences": len(case_text), "sentences_sha256": digests}
    if not case_text:
        raise StrataError(f"All {total} {unit} of {data.name} trained this adapter, so they cannot confirm it.")
    if trained_on is None:
        notes.append("The folder does not record what trained the adapter, so an overlap cannot be ruled out.")
    elif len(case_text) < total:
        notes.append(f"The semantic cases pass over {total - len(case_text)} {unit} that trained the adapter.")
    cases = case_source(source, programs, case_text, data.name, held_out=True)
    return HeldOut(CaseSet.make(cases, plan, context, count, seed), description, notes)


def cases_for_adapter(
    source: Source, plan: Plan, data: Data, case_text: CaseText, context: int, options: ConfirmOptions
) -> HeldOut:
    """`held_out_cases` for the adapter that the source has."""
    programs, trained_on = source.config.programs, training_hashes(source)
    return held_out_cases(source, plan, programs, data, case_text, trained_on, context, options.cases, options.seed)


def evaluate_cases(report: Report, scorer: StrataScorer, check: SemanticCheck, runner: Runner, seed: int) -> Report:
    """Semantic cases need no documents and no reference."""
    pair = Pair(scorer.under(scorer.plan.dense()), scorer)
    comparison = Comparison(
        pair=pair, windows=(), context=report.context, vocabulary=np.arange(0), runner=runner, seed=seed
    )
    return evaluate(report, [check], comparison)


def run_semantic(options: ConfirmOptions, job: Job) -> tuple[Report, Plan]:
    runner, processes, device, dtype = job.runner, job.runner.processes, job.device, job.dtype
    data = text_of(options)
    source, plan = open_planned(options, options.plan, options)
    check_adapter(source.config, source.location)
    options = with_folder_settings(options, earlier_report(source, plan, options.plan))
    context = source.choose_context(options.context)
    maker = WindowMaker(needs_tokenizer(source), context, source.config.vocab_size)
    with waiting("Making cases", options.progress and processes.is_main):
        case_text: CaseText = (
            read_conllu(str(data.source))
            if is_treebank(data.source)
            else maker.take(data, options.documents, 1, "semantic cases need one")
        )
        cases, description, notes = cases_for_adapter(source, plan, data, case_text, context, options)
    network = load_converted(source, dtype, device).model
    weights, stored_dtype = weights_sha256(network), network.dtype
    place(network, device, dtype)
    processes.check_same("documents", digest(description))
    processes.check_same("weights, plan or dtype", (weights, plan.sha256, str(network.dtype)))
    processes.check_same("options", (options.seed, options.cases))
    texts = {"confirmation": description, "semantic": description, "passed_over": dict(maker.passed_over)}
    if needs_calibration(plan, source.config.plan, options.plan):
        plan, texts["code"] = calibrated(StrataScorer(network, plan, weights), context, runner, options.seed)

    kv = kv_size(source.config, plan, context, stored_dtype)
    facts = provenance(describe_source(source), weights, plan, device, processes.count) | {
        "seed": options.seed,
        "dtype": dtype_name(network.dtype),
        "data": texts,
    }
    report = Report(kv=kv, provenance=facts).noting(text_notes(data, maker, {}) + notes, maker.reading_notes)
    scorer = StrataScorer(network, plan, weights)
    return evaluate_cases(report, scorer, SemanticCheck(cases, kv.graph_node_bytes), runner, options.seed), plan
