"""The job behind `strata localize`: convert, audit, select, confirm, write."""

import os
from pathlib import Path

import torch

from strata.convert.checkpoint import weights_sha256
from strata.convert.folder import Destination
from strata.convert.plan import Plan, Selection
from strata.convert.source import load_converted, open_source
from strata.corpus import Data, DocumentSource, WindowMaker, split_corpus
from strata.errors_strata import StrataError
from strata.eval.kv import kv_size
from strata.eval.pair import Pair
from strata.eval.perplexity import confirm_perplexity
from strata.eval.placement import dtype_name, parse_device, parse_dtype, place
from strata.eval.planting import ProbeGrid
from strata.eval.report import Report
from strata.eval.retrieval import confirm_retrieval, ordinary_tokens
from strata.eval.runner import Runner
from strata.eval.statistics import DEFAULT_MARGIN, MIN_DOCUMENTS, check_margin
from strata.quotient.audit import audit_heads, audit_length
from strata.quotient.programs import check_graph_heads
from strata.quotient.selection import (
    METHOD,
    final_layer,
    local_head_count,
    select_heads,
    to_head_modes,
    with_graph_heads,
)
from strata.workflows.finishing import describe_source, gather_credit, provenance, write_folder
from strata.workflows.notes import adapter_notes, describe_documents, recall_notes, text_notes
from strata.workflows.options import (
    check_at_least,
    check_seed,
    inherited_sections,
    open_store,
    other_part,
    set_default_window,
)
from strata.workflows.verdict import judge


def localize(
    model: str | Path,
    out: str | Path,
    *,
    fraction: float = 0.25,
    graph_heads: int = 0,
    window: int | None = None,
    sinks: int | None = None,
    context: int | None = None,
    data: DocumentSource = None,
    documents: int = 32,
    calibration_data: DocumentSource = None,
    calibration_documents: int = 8,
    calibration_split: str | None = None,
    calibration_config: str | None = None,
    text_column: str | None = None,
    language_column: str | None = None,
    sample_by: str | None = None,
    split: str | None = None,
    data_config: str | None = None,
    data_revision: str | None = None,
    streaming: bool = False,
    margin: float = DEFAULT_MARGIN,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    seed: int = 0,
    revision: str | None = None,
    store: str | os.PathLike[str] | bool = True,
    overwrite: bool = False,
    progress: bool = False,
) -> Report:
    """Make `fraction` of the KV heads of `model` local, confirm the result on other documents, and write it to `out`.

    The arguments are the flags of `strata localize`; `data` and `calibration_data` may also be datasets or lists.
    A failed verdict is no error: the folder is written, and `report.verdict.passed` is False.

    Raises:
        StrataError: On bad input. Nothing is written then.
    """
    check_at_least("--graph-heads", graph_heads, 0)
    check_at_least("--window", window, 1)
    check_at_least("--sinks", sinks, 0)
    check_at_least("--context", context, 1)
    check_at_least("--documents", documents, MIN_DOCUMENTS)
    check_at_least("--calibration-documents", calibration_documents, 1)
    check_seed(seed)
    check_margin(margin)
    device, chosen_dtype = parse_device(device), parse_dtype(dtype)
    runner = Runner(open_store(store), progress=progress)
    destination = Destination(out, overwrite, inputs=[model, data, calibration_data, runner.store.folder])
    confirming = Data(data, text_column, language_column, sample_by, split, data_config, data_revision, streaming)
    calibrating = other_part(confirming, calibration_data, calibration_split, calibration_config)

    source = open_source(model, revision)
    config, tokenizer = source.config, source.tokenizer
    count = local_head_count(fraction, config.num_hidden_layers * config.kv_heads)
    check_graph_heads(graph_heads, config)
    if graph_heads > count:
        raise StrataError(f"--graph-heads {graph_heads} is more than the {count} local heads of --fraction {fraction}.")
    set_default_window(source, context)
    Plan.of(config).with_window(window, sinks).apply(config)
    context = source.choose_context(context)
    ProbeGrid(context, config.local_window, config.sink_tokens)  # refuses now what the recall check would at the end
    vocabulary = ordinary_tokens(tokenizer, config)
    maker = WindowMaker(tokenizer, context, config.vocab_size)
    confirmation, calibration = split_corpus(
        maker, confirming, calibrating, confirm=documents, calibrate=calibration_documents, at_least=MIN_DOCUMENTS
    )

    notices, earlier = gather_credit(source), inherited_sections(source)
    converted = load_converted(source, chosen_dtype)
    network, stored_dtype = converted.model, converted.model.dtype
    weights = weights_sha256(network)
    place(network, device, chosen_dtype)
    measured_dtype = network.dtype

    audit_context, layers = audit_length(config, context), config.num_hidden_layers
    audit = audit_heads(network, [w.tokens[:audit_context] for w in calibration], seed=seed, progress=progress)
    local = select_heads(audit.fisher, count, final_layer(len(audit.fisher), layers), graph_heads)
    network.set_head_modes(with_graph_heads(to_head_modes(local, layers), graph_heads))
    used = [digest for document in calibration for digest in document.hashes]
    plan = Plan.of(config, Selection(METHOD, fraction, audit.estimated_kl(local), seed, audit_context, weights, used))

    pair = Pair.of(network, weights=weights, selection_hashes=used)
    perplexity = confirm_perplexity(pair, confirmation, runner, margin=margin, seed=seed)
    retrieval = confirm_retrieval(pair, confirmation, vocabulary, runner, documents=MIN_DOCUMENTS, seed=seed)
    network.to("cpu", stored_dtype)

    kv = kv_size(config, context, stored_dtype)
    texts = {
        "confirmation": describe_documents(confirming, confirmation),
        "calibration": describe_documents(calibrating or confirming, calibration),
        "passed_over": dict(maker.passed_over),
    }
    counts = {"confirm": (len(confirmation), documents), "calibrate": (len(calibration), calibration_documents)}
    report = Report(
        kv=kv,
        provenance=provenance(describe_source(source), weights, plan, device)
        | {"seed": seed, "dtype": dtype_name(measured_dtype), "data": texts},
        perplexity=perplexity,
        retrieval=retrieval,
        verdict=judge(kv, perplexity, retrieval),
        notes=text_notes(confirming, maker, counts) + recall_notes(retrieval) + adapter_notes(config),
        **earlier,
    )
    return write_folder(destination, converted, plan, report, notices)
