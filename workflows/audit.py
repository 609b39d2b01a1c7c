"""`strata audit`: measure what each KV head is needed for."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from strata.convert.output import FileDestination
from strata.convert.source import open_source
from strata.corpus import Data, Window, WindowMaker
from strata.eval.device import dtype_name, parse_device, parse_dtype
from strata.eval.report import environment
from strata.eval.runner import Processes, Runner, digest
from strata.selection.ablate import Protocol, audit_exactly, describe_cost
from strata.selection.audit import Audit, lower_triangle
from strata.selection.estimate import audit_length, audit_recall, estimate_fisher
from strata.workflows.loading import Subject, open_store, set_shape
from strata.workflows.reporting import describe_documents, describe_source
from strata.workflows.selection_options import EXACT_DOCUMENTS, AuditOptions


def take_audit(
    subject: Subject, data: Data, windows: Sequence[Window], runner: Runner, probes: int, seed: int
) -> Audit:
    """The gradient estimate, and each head's part in recall."""
    dense, model = subject.dense, subject.converted.model
    return Audit(
        shape=subject.shape,
        audit_context=audit_length(model.config, subject.shape.context),
        documents=len(windows),
        seed=seed,
        weights_sha256=subject.weights,
        backbone_sha256=subject.backbone,
        document_hashes=[value for window in windows for value in window.hashes],
        provenance={
            "source": describe_source(subject.source),
            "data": describe_documents(data, windows),
            "dtype": dtype_name(model.dtype),
            **environment(model.device, runner.processes.count),
        },
        fisher=lower_triangle(estimate_fisher(dense, windows, runner, seed)),
        recall=audit_recall(dense, windows, subject.vocabulary, runner, probes, seed),
    )


def audit(model: str | Path, out: str | Path | None = None, **options: Any) -> Audit:
    """Find out what each KV head of `model` is needed for. The keywords are the fields of `AuditOptions`.

    Under `torchrun`, every process must make the same call. Each gets the audit, and the first one writes `out`.

    Raises:
        StrataError: On bad input. `out` is not written then.
    """
    chosen = AuditOptions(**options)
    dtype, (processes, device) = parse_dtype(chosen.dtype), Processes.join(parse_device(chosen.device))
    runner, seed = Runner(open_store(chosen.store), processes, chosen.progress), chosen.seed
    destination = None
    if out is not None and processes.is_main:
        destination = FileDestination(out, chosen.overwrite, [model, chosen.data])

    source = open_source(model, chosen.revision)
    shape = set_shape(source, chosen.context, chosen.window, chosen.sinks)
    protocol = Protocol.of(shape.heads, chosen.pool, chosen.triples, chosen.pool_around) if chosen.exact else None
    maker = WindowMaker(source.tokenizer, shape.context, source.config.vocab_size)
    needed = chosen.exact_documents or 1
    windows = maker.take(chosen.text, chosen.documents, needed, f"the audit needs {needed}")
    ablated = windows[: chosen.exact_documents or EXACT_DOCUMENTS]
    subject = Subject.load(source, shape, device, dtype)
    processes.check_same("documents", digest([window.tokens_sha256 for window in windows]))
    processes.check_same("weights or dtype", subject.dense.key)
    processes.check_same("options", (shape, protocol, len(ablated), chosen.recall_probes, seed))

    if len(windows) < chosen.documents:
        runner.say(f"The text gave {len(windows)} of the {chosen.documents} documents asked for.")
    if protocol and chosen.progress and processes.is_main:
        runner.say(describe_cost(subject.dense, ablated, protocol, processes.count))
    runner.say_how_to_resume()
    result = take_audit(subject, chosen.text, windows, runner, chosen.recall_probes, seed)
    if protocol:
        result = replace(result, exact=audit_exactly(subject.dense, ablated, protocol, runner, seed))
    if destination is not None:
        destination.write(result.to_dict(), indent=None)
    return result
