"""`strata audit`: measure what each KV head is needed for."""

from collections.abc import Sequence
from dataclasses import replace

from strata.convert.output import FileDestination
from strata.corpus import Data, Window, WindowMaker
from strata.eval.report import environment
from strata.runtime.device import dtype_name
from strata.runtime.forecast import say_forecast
from strata.runtime.runner import Runner
from strata.runtime.store import digest
from strata.selection.headquotient.ablate import Protocol, ablation_cost, audit_exactly
from strata.selection.headquotient.audit import Audit, lower_triangle
from strata.selection.headquotient.fisher import audit_costs, audit_length, audit_recall, estimate_fisher
from strata.workflows.loading import Job, LoadedModel, choose_shape, cover_system_prompt, open_model, text_of
from strata.workflows.option_types import takes
from strata.workflows.options import AuditOptions
from strata.workflows.reporting import describe_documents, describe_source


def take_audit(
    loaded: LoadedModel, data: Data, windows: Sequence[Window], runner: Runner, probes: int, seed: int
) -> Audit:
    """The gradient estimate, and each head's part in recall."""
    dense, model = loaded.dense, loaded.converted.model
    return Audit(
        shape=loaded.shape,
        audit_context=audit_length(dense.plan, loaded.shape.context),
        documents=len(windows),
        seed=seed,
        weights_sha256=loaded.weights,
        backbone_sha256=loaded.backbone,
        document_hashes=[value for window in windows for value in window.hashes],
        provenance={
            "source": describe_source(loaded.source),
            "data": describe_documents(data, windows),
            "dtype": dtype_name(model.dtype),
            **environment(model.device, runner.processes.count),
        },
        fisher=lower_triangle(estimate_fisher(dense, windows, runner, seed)),
        recall=audit_recall(dense, windows, loaded.vocabulary, runner, probes, seed),
    )


@takes(AuditOptions)
def audit(options: AuditOptions) -> Audit:
    """Find out what each KV head of `model` is needed for.

    Under `torchrun`, every process must make the same call. Each gets the audit, and the first one writes `out`.

    Raises:
        StrataError: On bad input. `out` is not written then.
    """
    job = Job.start(options, distributed=True)
    destination = job.claim_if_asked(FileDestination, options.out)
    runner, processes, seed, text = job.runner, job.runner.processes, options.seed, text_of(options)

    source = open_model(options)
    shape = choose_shape(source, options.context, options.window, options.sinks)
    shape.check_any()
    for note in shape.savings_notes():
        runner.say(note)
    protocol = Protocol.of(shape.heads, options.pool, options.triples, options.pool_around) if options.exact else None
    maker = WindowMaker(source.tokenizer, shape.context, source.config.vocab_size)
    shape = cover_system_prompt(source, shape, maker, text, is_given=options.sinks is not None)
    maker.beyond = shape.local_window + shape.sink_tokens
    needed = options.exact_documents or 1
    windows = maker.take(text, options.documents, needed, f"the audit needs {needed}")
    ablated = windows[: options.ablated]
    loaded = LoadedModel.load(
        source, shape, job.device, job.dtype, keeps_bfloat16=not options.exact, may_spread=job.may_spread
    )
    processes.check_same("documents", digest([window.tokens_sha256 for window in windows]))
    processes.check_same("weights or dtype", loaded.dense.key)
    processes.check_same("options", (shape, protocol, len(ablated), options.recall_probes, seed))

    if len(windows) < options.documents:
        runner.say(f"The text gave {len(windows)} of the {options.documents} documents asked for.")
    costs = audit_costs(loaded.dense.plan, windows, options.recall_probes)
    costs += [ablation_cost(loaded.dense, ablated, protocol)] if protocol else []
    say_forecast(costs, loaded.dense, shape.context, runner)
    runner.say_how_to_resume()
    result = take_audit(loaded, text, windows, runner, options.recall_probes, seed)
    if protocol:
        result = replace(result, exact=audit_exactly(loaded.dense, ablated, protocol, runner, seed))
    if destination is not None:
        destination.write(result.to_stored(), indent=None)
    return result
