"""Getting a confirmation ready: the two models, the documents, and a report with no check in it yet."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from strata.convert.hashes import check_plan_weights, tensors_of, weights_sha256
from strata.convert.plan import Plan
from strata.convert.release.layout import DENSE
from strata.convert.source import Pretrained, Source, load_converted
from strata.corpus import WindowMaker, Windows
from strata.errors_strata import StrataError
from strata.eval.device import dtype_name, parse_dtype, place
from strata.eval.kv_size import kv_size
from strata.eval.progress import waiting
from strata.eval.recall import ProbeGrid, ordinary_tokens
from strata.eval.release import Record
from strata.eval.report import Report
from strata.eval.runner import Processes
from strata.eval.scoring import Pair
from strata.eval.semantic.confirmation import CaseSet
from strata.eval.statistics import MIN_DOCUMENTS
from strata.workflows.compression_options import CompressionFlags
from strata.workflows.confirmation_options import Options
from strata.workflows.finishing import describe_source, provenance
from strata.workflows.notes import describe_documents, text_notes
from strata.workflows.options import open_planned
from strata.workflows.reference import check_reference
from strata.workflows.release_reference import ReleaseReference
from strata.workflows.semantic import cases_for_adapter


class Prepared(NamedTuple):
    pair: Pair
    windows: Windows
    vocabulary: np.ndarray  # the ids for recall probes
    report: Report
    record: Record | None  # with --release
    cases: CaseSet | None  # if they were asked for, and the model has an adapter


class _Reference(NamedTuple):
    """Another model that has been checked, and whose weights have not been read."""

    name: str
    commit: str | None
    vocab_size: int
    load: Callable[[torch.dtype | None], Any]


def _open_candidate(model: str | Path, options: Options, sweeps: bool) -> tuple[Source, Plan]:
    source, plan = open_planned(model, options.revision, options.context, options.plan, options)
    if sweeps:  # which brings its own thresholds
        (plan := CompressionFlags(sparse_v_threshold=0.0).compressed(plan)).apply(source.config)
    elif (options.reference, options.release) == (None, None) and not (plan.has_local_heads or plan.lossy_settings):
        raise StrataError(
            f"Every head of {source.location} is global, so it is its own reference and there is nothing to confirm. "
            "Give a --plan, a --reference or --key-bits, or run `strata localize`."
        )
    return source, plan


def _open_reference(
    options: Options, release: ReleaseReference | None, source: Source, context: int
) -> _Reference | None:
    if release is not None:
        dense, files = release.open_dense(source.config, context), release.files
        return _Reference(f"{DENSE} of {files.name}", files.commit, dense.config.vocab_size, dense.build_model)
    if options.reference is None:
        return None
    found = Pretrained.find(options.reference, options.reference_revision, options.trust_remote_code)
    size = check_reference(found, source, context)
    return _Reference(found.name, found.commit, size, lambda dtype: found.read_model(dtype, allow_unused=True))


def _load_pair(
    source: Source, reference: _Reference | None, used: list[str], device: torch.device, dtype: torch.dtype | None
) -> tuple[Pair, torch.dtype]:
    """Also returns the candidate's dtype as loaded, which is that of its cache."""
    model, other, other_weights = load_converted(source, dtype).model, None, None
    weights, loaded_dtype = weights_sha256(model), model.dtype
    place(model, device, dtype)
    if reference is not None:
        other = reference.load(dtype)
        other_weights = weights_sha256(other)
        place(other, device, dtype)
    return Pair.of(model, other, weights=weights, reference_weights=other_weights, selection_hashes=used), loaded_dtype


def prepare(
    model: str | Path,
    options: Options,
    processes: Processes,
    device: torch.device,
    retrieval: bool,
    semantic: bool = False,
    sweeps: bool = False,
) -> Prepared:
    dtype, data, release = parse_dtype(options.dtype), options.text, None
    # The weights come last, since most mistakes show without them.
    source, plan = _open_candidate(model, options, sweeps)
    config, context = source.config, source.choose_context(options.context)
    if options.release is not None:
        release = ReleaseReference.open(options.release, options.reference_revision, options.key_map, source)
        data, context = replace(data, source=release.bundle), options.context or min(context, release.width)
    reference = _open_reference(options, release, source, context)
    vocab_size = min(config.vocab_size, reference.vocab_size) if reference else config.vocab_size
    vocabulary = ordinary_tokens(source.tokenizer, config)
    if retrieval:
        ProbeGrid(context, config.local_window, config.sink_tokens)  # refuses now what the check would at the end
    used = plan.selection.document_hashes if plan.selection else []
    # `localize` calibrates on the built-in text too, and a user cannot take those documents out of it.
    skipped = used if options.skip_selection_documents or data.source is None else ()
    maker = WindowMaker(source.tokenizer, context, vocab_size, skipped)
    with waiting("Reading documents", options.progress and processes.is_main):
        windows = maker.take(data, options.documents, MIN_DOCUMENTS, f"a verdict needs {MIN_DOCUMENTS}")
    record = release.record(config, len(windows), context) if release else None
    held_out = None
    if semantic and config.programs:
        held_out = cases_for_adapter(source, data, windows, context, options)
    pair, loaded_dtype = _load_pair(source, reference, used, device, dtype)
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
    notes = text_notes(data, maker, {"confirm": (len(windows), options.documents)})
    if pair.candidate.layout and plan.selection is None:
        notes.append("The plan does not record which documents chose it, so an overlap with these cannot be ruled out.")
    if held_out is not None:
        facts["data"]["semantic"], notes = held_out.description, notes + held_out.notes
    report = Report(kv=kv_size(config, context, loaded_dtype), provenance=facts, notes=notes)
    cases = held_out.cases if held_out else None
    return Prepared(pair, windows, vocabulary[vocabulary < vocab_size], report, record, cases)
