"""The job behind `strata graph train`: choose the graph heads, train the adapter, confirm, write."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from strata.convert.folder import Destination
from strata.convert.hashes import weights_sha256
from strata.convert.plan import Plan
from strata.convert.source import load_converted
from strata.eval.device import dtype_name, parse_device, parse_dtype, place
from strata.eval.kv_size import kv_size
from strata.eval.progress import waiting
from strata.eval.recall import ordinary_tokens
from strata.eval.report import AdapterRecord, Report
from strata.eval.runner import Runner
from strata.eval.semantic.confirmation import attribute, score_packs
from strata.graph_training.programs import by_query_head, parse_programs
from strata.graph_training.train import GATE_STEPS, JOINT_STEPS, train_adapter
from strata.selection.select import with_graph_heads
from strata.workflows.finishing import describe_source, gather_credit, provenance, write_folder
from strata.workflows.graph_heads import carry_over, confirm_again, localize_more
from strata.workflows.graph_inputs import read_inputs
from strata.workflows.graph_options import GraphOptions
from strata.workflows.options import open_planned, open_store, stored_report
from strata.workflows.semantic import add_semantic, needs_tokenizer


def train_graph(model: str | Path, out: str | Path, **options: Any) -> Report:
    """Give `model` graph heads and a trained adapter, confirm them on other text, and write the result to `out`.

    The keywords are the fields of `GraphOptions`. An adapter that `model` has is replaced. A failed verdict is no
    error: the folder is written, and `report.verdict.passed` is False.

    Raises:
        StrataError: On bad input. Nothing is written then.
    """
    chosen = GraphOptions(**options)
    given = None if chosen.programs is None else parse_programs(chosen.programs)
    device, dtype, seed = parse_device(chosen.device), parse_dtype(chosen.dtype), chosen.seed
    runner = Runner(open_store(chosen.store), progress=chosen.progress)
    destination = Destination(
        out, chosen.overwrite, [model, chosen.data, chosen.confirmation_data, runner.store.folder]
    )

    # Everything that can be refused comes before the weights.
    source, source_plan = open_planned(model, chosen.revision, chosen.context)
    config, context = source.config, source.choose_context(chosen.context)
    vocabulary = ordinary_tokens(needs_tokenizer(source), config)
    with waiting("Making cases", chosen.progress):
        inputs = read_inputs(source, source_plan, context, given, chosen)
    texts, held_out, missing = inputs.texts, inputs.held_out, inputs.missing
    notices, earlier = gather_credit(source), stored_report(source)

    converted = load_converted(source, dtype)
    network, stored_dtype = converted.model, converted.model.dtype
    backbone = source_weights = weights_sha256(network)
    if config.programs:
        network.model.graph_adapter = config.graph_programs = None
        backbone = weights_sha256(network)
    place(network, device, dtype)
    report, selection = Report(kv=kv_size(config, context, stored_dtype), provenance={}), source_plan.selection
    if missing and texts is not None:
        selection = localize_more(network, missing, selection, texts, backbone, runner, seed)
        report = confirm_again(report, network, missing, texts, vocabulary, backbone, runner, chosen)
    else:
        report = carry_over(report, earlier, source_weights, source_plan)
    network.set_head_modes(with_graph_heads(config.resolve_modes(config.head_modes), inputs.heads))
    config.graph_programs, plan = by_query_head(config, inputs.programs), Plan.of(config, selection)

    def give_adapter() -> int:
        """Train one, and round it as it will be stored: the cases must confirm what users load. Returns its size."""
        adapter = train_adapter(network, inputs.packs, vocabulary, inputs.role_tokens, seed, chosen.progress)
        network.model.graph_adapter = adapter.to(stored_dtype).to(network.dtype)
        return sum(parameter.numel() for parameter in adapter.parameters())

    dense_scores = None
    if chosen.attribution:
        runner.say("Training H0, which has the same programs and every head global.")
        with network.using_head_modes(None), network.using_compression():
            give_adapter()
            dense_scores = score_packs(network, held_out.cases.main, runner, seed, "Semantic cases of H0")
    parameters = give_adapter()

    facts = provenance(describe_source(source), weights_sha256(network, stored_dtype), plan, device)
    read = {"confirmation": held_out.description} | report.provenance.get("data", {})
    facts |= {"seed": seed, "dtype": dtype_name(network.dtype), "data": read | {"semantic": held_out.description}}
    record = AdapterRecord(
        programs=[list(program) for program in inputs.programs],
        parameters=parameters,
        cases=sum(len(pack.cases) for pack in inputs.packs),
        steps=GATE_STEPS + JOINT_STEPS,
        seed=seed,
        data=inputs.name,
        coverage=inputs.coverage,
        document_hashes=inputs.hashes,
    )
    report = replace(
        report,
        kv=kv_size(config, context, stored_dtype),
        provenance=report.provenance | facts,
        imported=earlier.imported if earlier else None,
        adapter=record,
        notes=list(dict.fromkeys(report.notes + held_out.notes)),
    )
    report, scores = add_semantic(report, network, held_out.cases, runner, seed)
    if dense_scores is not None:
        report = replace(report, attribution=attribute(scores, dense_scores, seed))
    network.to("cpu", stored_dtype)
    return write_folder(destination, converted, plan, report, notices)
