"""The job behind `strata localize`: convert, audit, select, confirm, write."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from strata.convert.checkpoint import weights_sha256
from strata.convert.folder import Destination
from strata.convert.plan import Plan, Selection
from strata.convert.source import Source, load_converted, open_source
from strata.corpus import Corpus, DocumentSource, Window, describe_source, read_documents, split_corpus
from strata.errors_strata import StrataError
from strata.eval.kv import dtype_name, kv_size
from strata.eval.perplexity import DEFAULT_MARGIN, confirm_perplexity
from strata.eval.planting import ProbeGrid
from strata.eval.report import Report
from strata.eval.retrieval import MIN_REFERENCE, RetrievalResult, confirm_retrieval, ordinary_tokens
from strata.eval.statistics import MIN_DOCUMENTS
from strata.quotient.audit import audit_heads
from strata.quotient.selection import METHOD, local_head_count, select_heads, to_head_modes
from strata.workflows.finishing import provenance, write_folder
from strata.workflows.options import check_at_least, choose_context, parse_device, parse_dtype, set_default_window
from strata.workflows.verdict import judge

# The audit's cost grows with the square of its length, and a few windows' worth already shows who reads far back.
_AUDIT_CONTEXT = 4096
_AUDIT_WINDOWS = 4


def localize(
    model: str | Path,
    out: str | Path,
    *,
    fraction: float = 0.25,
    window: int | None = None,
    sinks: int | None = None,
    context: int | None = None,
    data: DocumentSource = None,
    documents: int = 32,
    calibration_data: DocumentSource = None,
    calibration_documents: int = 8,
    text_column: str = "text",
    margin: float = DEFAULT_MARGIN,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    seed: int = 0,
    revision: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Report:
    """Make `fraction` of the KV heads of `model` local, confirm the result on other documents, and write it to `out`.

    The arguments are the flags of `strata localize`; `data` and `calibration_data` may also be lists of texts.
    A failed verdict is no error: the folder is written, and `report.verdict.passed` is False.

    Raises:
        StrataError: On bad input. Nothing is written then.
    """
    check_at_least("--window", window, 1)
    check_at_least("--sinks", sinks, 0)
    check_at_least("--context", context, 1)
    check_at_least("--documents", documents, MIN_DOCUMENTS)
    check_at_least("--calibration-documents", calibration_documents, 1)
    if type(seed) is not int or not 0 <= seed < 2**63:
        raise StrataError(f"--seed must be a whole number from 0 to 2**63 - 1; got {seed!r}.")
    if not 1 <= margin < math.inf:
        raise StrataError(f"--margin must be a ratio of at least 1, as in 1.03 for 3%; got {margin}.")
    device, chosen_dtype = parse_device(device), parse_dtype(dtype)
    destination = Destination(out, overwrite, inputs=[model, data, calibration_data])

    source = open_source(model, revision)
    config, tokenizer = source.config, source.tokenizer
    count = local_head_count(fraction, config.num_hidden_layers * config.kv_heads)
    set_default_window(source, context)
    Plan.of(config).with_window(window, sinks).apply(config)
    context = choose_context(source, context)
    ProbeGrid(context, config.local_window, config.sink_tokens)  # refuses now what the recall check would at the end
    if tokenizer is None:
        raise StrataError(f"{model} has no tokenizer, so it cannot read text. Save one there with `save_pretrained`.")
    corpus = split_corpus(
        tokenizer,
        context,
        read_documents(data, text_column),
        None if calibration_data is None else read_documents(calibration_data, text_column),
        confirm=documents,
        calibrate=calibration_documents,
        at_least=MIN_DOCUMENTS,
    )
    vocabulary = ordinary_tokens(tokenizer)
    _check_ids(source, corpus, vocabulary)

    converted = load_converted(source, chosen_dtype)
    network, stored_dtype = converted.model, converted.model.dtype
    weights = weights_sha256(network)
    # Most CPUs are many times slower in half precision, and widening the weights loses nothing.
    widen = chosen_dtype is None and device.type == "cpu"
    measured_dtype = torch.promote_types(stored_dtype, torch.float32) if widen else stored_dtype
    network.to(device, measured_dtype)

    audit_context = min(context, max(_AUDIT_CONTEXT, _AUDIT_WINDOWS * config.local_window + config.sink_tokens))
    audit = audit_heads(network, [w.tokens[:audit_context] for w in corpus.calibration], seed=seed, progress=progress)
    local = select_heads(audit.fisher, count)
    network.set_head_modes(to_head_modes(local, config.num_hidden_layers))
    used = [digest for calibration in corpus.calibration for digest in calibration.hashes]
    plan = Plan.of(config, Selection(METHOD, fraction, audit.estimated_kl(local), seed, audit_context, weights, used))

    shared: dict[str, Any] = {"selection_hashes": used, "seed": seed, "progress": progress}
    perplexity = confirm_perplexity(network, corpus.confirmation, margin=margin, **shared)
    retrieval = confirm_retrieval(network, corpus.confirmation, vocabulary, **shared)
    network.to("cpu", stored_dtype)

    kv = kv_size(config, context, stored_dtype)
    texts = {
        "confirmation": _describe(data, corpus.confirmation),
        "calibration": _describe(data if calibration_data is None else calibration_data, corpus.calibration),
        "passed_over": corpus.passed_over,
    }
    report = Report(
        kv=kv,
        provenance=provenance(source, weights, plan, device)
        | {"seed": seed, "dtype": dtype_name(measured_dtype), "data": texts},
        perplexity=perplexity,
        retrieval=retrieval,
        verdict=judge(kv, perplexity, retrieval),
        notes=_notes(corpus, data is None, documents, calibration_documents, retrieval),
    )
    return write_folder(destination, converted, plan, report)


def _check_ids(source: Source, corpus: Corpus, vocabulary: np.ndarray) -> None:
    largest = max(int(vocabulary.max()), *(int(w.tokens.max()) for w in corpus.confirmation + corpus.calibration))
    if largest >= source.config.vocab_size:
        raise StrataError(
            f"The tokenizer of {source.location} gives the id {largest}, but the model has only "
            f"{source.config.vocab_size} embeddings. Is it another model's tokenizer?"
        )


def _describe(source: DocumentSource, windows: list[Window]) -> dict[str, Any]:
    return {
        "name": describe_source(source),
        "documents": len(windows),
        "text_sha256": [window.text_sha256 for window in windows],
        "tokens_sha256": [window.tokens_sha256 for window in windows],
    }


def _notes(corpus: Corpus, is_builtin: bool, confirm: int, calibrate: int, retrieval: RetrievalResult) -> list[str]:
    notes = []
    if is_builtin:
        notes.append(f"The verdict speaks only for {describe_source(None)}. Confirm on your own text with --data.")
    if (len(corpus.confirmation), len(corpus.calibration)) != (confirm, calibrate):
        notes.append(
            f"The text gave {len(corpus.confirmation)} of the {confirm} documents asked for to confirm, and "
            f"{len(corpus.calibration)} of the {calibrate} to calibrate."
        )
    if skipped := [f"{count} {reason}" for reason, count in corpus.passed_over.items() if count]:
        notes.append(f"Documents passed over: {', '.join(skipped)}.")
    if retrieval.passed is None:
        notes.append(
            f"The dense model itself recalls less than {MIN_REFERENCE} of the repeated tokens, so the verdict rests "
            "on perplexity alone."
        )
    return notes
