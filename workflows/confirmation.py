"""The jobs behind `strata confirm` and `strata eval`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from strata.convert.folder import Destination
from strata.errors_strata import StrataError
from strata.eval.device import parse_device
from strata.eval.perplexity import confirm_perplexity
from strata.eval.recall import confirm_retrieval
from strata.eval.release import check_release, unigram_perplexity
from strata.eval.report import Report
from strata.eval.runner import Processes, Runner, digest
from strata.eval.semantic.confirmation import SemanticResult
from strata.workflows.confirmation_options import Options
from strata.workflows.finishing import write_results
from strata.workflows.notes import recall_notes
from strata.workflows.options import open_store
from strata.workflows.preparation import prepare
from strata.workflows.semantic import add_semantic, run_semantic
from strata.workflows.verdict import judge, judge_import


def confirm(model: str | Path, **options: Any) -> Report:
    """Run every confirmation that applies to `model`, a folder or a Hub id. The keywords are the fields of `Options`.

    A failed verdict is no error: `report.verdict.passed` is False. Under `torchrun`, every process must make the
    same call. Each gets the report, and the first one writes `out`.

    Raises:
        StrataError: On bad input, or a loss that is not finite. `out` is not written then.
    """
    chosen = Options(**options)
    # The release promises nothing about recall, so there a loss of it would not mean a wrong import.
    retrieval = chosen.release is None or chosen.retrieval_documents is not None
    return _run(model, chosen, perplexity=True, retrieval=retrieval, semantic=True)


def evaluate_perplexity(model: str | Path, **options: Any) -> Report:
    """As `confirm`, with the perplexity check alone."""
    return _run(model, Options(**options), perplexity=True, retrieval=False)


def evaluate_retrieval(model: str | Path, **options: Any) -> Report:
    """As `confirm`, with the recall check alone. `report.verdict` is None if the reference itself cannot recall."""
    return _run(model, Options(**options), perplexity=False, retrieval=True)


def evaluate_semantic(model: str | Path, **options: Any) -> Report:
    """As `confirm`, with the semantic cases alone. `data` may also be a CoNLL-U file, and no reference is needed."""
    chosen = Options(**options)
    if (chosen.reference, chosen.release) != (None, None):
        raise StrataError("Semantic cases have no reference. Leave out --reference and --release.")
    runner, device, destination = start(model, chosen)
    report = run_semantic(model, chosen, runner, device)
    if destination is not None:
        write_results(destination, report)
    return report


def start(model: str | Path, options: Options) -> tuple[Runner, torch.device, Destination | None]:
    processes, device = Processes.join(parse_device(options.device))
    runner = Runner(open_store(options.store), processes, options.progress)
    if options.out is None or not processes.is_main:
        return runner, device, None
    inputs = [model, options.reference, options.plan, options.data, options.release, options.key_map]
    return runner, device, Destination(options.out, options.overwrite, [*inputs, runner.store.folder])


def _run(model: str | Path, options: Options, perplexity: bool, retrieval: bool, semantic: bool = False) -> Report:
    runner, device, destination = start(model, options)
    processes = runner.processes
    pair, windows, vocabulary, report, record, cases = prepare(model, options, processes, device, retrieval, semantic)
    seed, probed = options.seed, options.retrieval_documents
    processes.check_same("documents", digest([window.tokens_sha256 for window in windows]))
    processes.check_same("weights, plan or dtype", (pair.reference.key, pair.candidate.key))
    processes.check_same("options", (perplexity, retrieval, seed, probed, options.kl_documents, options.cases))
    pair.check_can_fail(windows)
    runner.say_how_to_resume()

    ppl = recall = None
    if perplexity:
        ppl = confirm_perplexity(
            pair, windows, runner, margin=options.margin, kl_documents=options.kl_documents, seed=seed
        )
    if retrieval:
        recall = confirm_retrieval(pair, windows, vocabulary, runner, documents=probed, seed=seed)
    verdict, notes = judge(report.kv, ppl, recall), report.notes + recall_notes(recall)
    if record and ppl and verdict:
        checked = check_release(ppl, unigram_perplexity(windows), record, options.max_perplexity)
        report, verdict = replace(report, release=checked), judge_import(verdict, ppl, checked)
    report = replace(report, perplexity=ppl, retrieval=recall, verdict=verdict, notes=notes)
    if cases is not None:
        report, _ = add_semantic(report, pair.candidate.model, cases, runner, seed)
    elif semantic and (options.release, options.semantic_examples) != (None, None):
        skipped = SemanticResult(requested=options.cases, not_run="the model has no graph adapter")
        report = replace(report, semantic=skipped)
    if destination is not None:
        write_results(destination, report)
    return report
