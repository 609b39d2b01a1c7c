"""`strata graph train`: read the inputs, choose the graph heads, train the adapter, confirm, write.

Graph heads must be local. If more are needed, the plan changes and is confirmed again; if not, its figures hold.
"""

from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from strata.configuration_strata import GLOBAL, LOCAL
from strata.convert.output import Destination
from strata.convert.plan import Plan, Selection, backbone_sha256, tensors_of, weights_sha256
from strata.convert.save import gather_credit
from strata.convert.source import Source, load_converted
from strata.corpus import Data, Sentence, WindowMaker, Windows, read_conllu, split_corpus
from strata.corpus.treebank import count_roles, is_treebank
from strata.defaults import MIN_DOCUMENTS
from strata.errors_strata import StrataError
from strata.eval.device import dtype_name, place
from strata.eval.kv_size import kv_size
from strata.eval.perplexity import confirm_perplexity
from strata.eval.recall import ProbeGrid, confirm_recall, ordinary_tokens
from strata.eval.report import AdapterRecord, Report
from strata.eval.runner import Runner, waiting
from strata.eval.scoring import Pair, StrataScorer
from strata.eval.semantic.cases import TRAINING, Pack
from strata.eval.semantic.confirmation import attribute, score_packs
from strata.eval.semantic.wording import Program
from strata.graph_training.programs import by_query_head, choose_programs, parse_programs
from strata.graph_training.train import GATE_STEPS, JOINT_STEPS, train_adapter, training_spacings
from strata.selection.estimate import audit_length, estimate_fisher
from strata.selection.select import with_graph_heads
from strata.selection.shape import Shape
from strata.selection.solve import add_heads, joint_cost
from strata.workflows.loading import Job, open_planned, other_part, stored_report, text_of
from strata.workflows.option_types import takes
from strata.workflows.options import GraphOptions
from strata.workflows.reporting import (
    describe_documents,
    describe_source,
    judge,
    judge_import,
    provenance,
    recall_notes,
    text_notes,
    warn_if_uncalibrated,
    write_folder,
)
from strata.workflows.semantic import (
    HeldOut,
    Material,
    add_semantic,
    case_source,
    hashes_of,
    held_out_cases,
    needs_tokenizer,
)

_TRAINING_DOCUMENTS = 32
_HELD_OUT_SENTENCES = 4  # one in so many, when one treebank both trains and confirms
_AUDIT_DOCUMENTS = 2  # the choice is among a few heads of one layer


class Texts(NamedTuple):
    """Documents. Where treebanks give the cases, the built-in text stands in for the checks that need documents."""

    training: Windows
    confirmation: Windows
    confirmation_data: Data
    maker: WindowMaker


class Inputs(NamedTuple):
    heads: int
    missing: int  # how many of those are still global
    programs: list[Program]
    packs: list[Pack]  # to train on
    role_tokens: list[int]
    name: str
    hashes: list[str]
    coverage: float | None
    held_out: HeldOut
    texts: Texts | None  # None if no documents are needed


def _sources(options: GraphOptions) -> tuple[Data, Data | None]:
    """To train and to confirm on. None shares out the first."""
    training = text_of(options)
    confirming = other_part(training, options.confirmation_data, options.confirmation_split, None)
    return training, confirming and replace(confirming, language_column=options.language_column)


def _read_treebanks(training: Data, confirming: Data | None) -> tuple[list[Sentence] | None, list[Sentence] | None]:
    """None for a source that is text. One file is shared out by its sentences' text, so no repeat is on both sides."""
    first, second = (
        read_conllu(str(data.source)) if data and is_treebank(data.source) else None for data in (training, confirming)
    )
    if first is None or confirming is not None:
        return first, second
    sides: tuple[list[Sentence], list[Sentence]] = [], []
    for sentence in first:
        sides[int(sentence.digest, 16) % _HELD_OUT_SENTENCES == 0].append(sentence)
    return sides


def _read_texts(training: Data, confirming: Data | None, maker: WindowMaker, documents: int, at_least: int) -> Texts:
    sources = (training, None) if confirming is None else (confirming, training)
    confirmation, taken = split_corpus(
        maker, *sources, confirm=documents, calibrate=_TRAINING_DOCUMENTS, at_least=at_least, purpose="training"
    )
    return Texts(taken, confirmation, confirming or training, maker)


def read_inputs(source: Source, plan: Plan, context: int, given: list[Program] | None, options: GraphOptions) -> Inputs:
    """Treebanks come first: their roles decide the heads, and those whether documents are needed."""
    config, (training, confirming), seed = source.config, _sources(options), options.seed
    sentences, unseen = _read_treebanks(training, confirming)
    if (roles := None if sentences is None else count_roles(sentences)) is not None and not roles:
        raise StrataError(f"{training.name} has no edge to train on: no PropBank role, and no dependent of a verb.")
    heads, programs = choose_programs(config, options.graph_heads, given, roles)
    final = zip(plan.head_modes[config.graph_layer], config.localizable[config.graph_layer], strict=True)
    if missing := max(heads - sum(mode != GLOBAL or not can for mode, can in final), 0):
        ProbeGrid.of(config, context)  # refuses now what the recall check would

    texts, confirmed_on = None, confirming or training
    if missing or sentences is None or unseen is None:
        skipped = plan.selection.document_hashes if missing and plan.selection else ()
        maker = WindowMaker(needs_tokenizer(source), context, config.vocab_size, skipped)
        sources = training if sentences is None else Data(), confirming if unseen is None else None
        texts = _read_texts(*sources, maker, options.documents, MIN_DOCUMENTS if missing else 1)
    taught: Material = texts.training if texts and sentences is None else sentences or []
    asked: Material = texts.confirmation if texts and unseen is None else unseen or []

    hashes = list(dict.fromkeys(digest for item in taught for digest in hashes_of(item)))
    held_out = held_out_cases(source, programs, confirmed_on, asked, hashes, context, options.cases, seed)
    if texts:
        held_out = held_out._replace(notes=text_notes(confirmed_on, texts.maker, {}) + held_out.notes)
    if options.attribution and (windows := len(held_out.cases.main)) < MIN_DOCUMENTS:
        raise StrataError(
            f"--attribution resamples windows and needs {MIN_DOCUMENTS}, but the cases fill {windows}. "
            "Raise --semantic-examples."
        )
    lessons = case_source(source, programs, taught, training.name, held_out=False)
    if not (packs := lessons.make(TRAINING, training_spacings(context), options.training_examples, seed)):
        raise StrataError(f"{training.name} gives no case: fewer than two sentences have an edge to read.")
    return Inputs(
        heads,
        missing,
        programs,
        packs,
        lessons.packer.role_tokens,
        training.name,
        hashes,
        lessons.coverage,
        held_out,
        texts,
    )


def _more_heads(count: int) -> str:
    return f"{count} more head{'s' * (count > 1)} of the final layer had to become local"


def localize_more(
    network: Any, count: int, earlier: Selection | None, texts: Texts, weights: str, runner: Runner, seed: int
) -> Selection:
    """Make the `count` cheapest of the final layer's global heads local. Returns the record of the whole plan."""
    runner.say(f"{_more_heads(count)}, so perplexity and recall are confirmed again.")
    config, windows = network.config, texts.training[:_AUDIT_DOCUMENTS]
    length, shape = audit_length(config, texts.maker.context), Shape.of(config, texts.maker.context)
    modes = config.resolve_modes(config.head_modes)
    fisher = estimate_fisher(StrataScorer(network, weights, dense=True), windows, runner, seed)
    local = add_heads(fisher, before := shape.local(modes), shape.final, count)
    for layer, head in compress(shape.places, local & ~before):
        modes[layer][head] = LOCAL
    network.set_head_modes(modes)
    method = f"{earlier.method}; then " if earlier else "an unrecorded plan; then " if before.any() else ""
    used = (earlier.document_hashes if earlier else []) + [digest for window in windows for digest in window.hashes]
    cost, fraction = joint_cost(fisher, local), float(local.mean())
    backbone = backbone_sha256(tensors_of(network))
    return Selection(f"{method}graph heads by gradient audit", fraction, cost, seed, length, weights, used, backbone)


def confirm_again(
    report: Report,
    network: Any,
    count: int,
    texts: Texts,
    vocabulary: np.ndarray,
    weights: str,
    runner: Runner,
    options: GraphOptions,
) -> Report:
    """Before the adapter is added: no score without a graph depends on it, and stored dense ones then serve."""
    pair, windows, data = Pair.of(network, weights=weights), texts.confirmation, texts.confirmation_data
    perplexity = confirm_perplexity(pair, windows, runner, margin=options.verdict_margin, seed=options.seed)
    retrieval = confirm_recall(pair, windows, vocabulary, runner, documents=MIN_DOCUMENTS, seed=options.seed)
    read = {"confirmation": describe_documents(data, windows), "passed_over": dict(texts.maker.passed_over)}
    notes = [
        f"{_more_heads(count)} for the graph, so perplexity and recall were confirmed again, on {data.name}. "
        "`strata localize --graph-heads` reserves them within its budget.",
        *text_notes(data, texts.maker, {"confirm": (len(windows), options.documents)}),
        *recall_notes(retrieval),
    ]
    verdict = judge(kv_size(network.config, report.kv.context, network.dtype), perplexity, retrieval)
    return replace(
        report, provenance={"data": read}, perplexity=perplexity, retrieval=retrieval, verdict=verdict, notes=notes
    )


def carry_over(report: Report, earlier: Report | None, weights: str, plan: Plan) -> Report:
    """With the source's perplexity and recall, if they were measured on these weights, this plan and this context."""
    facts = earlier.provenance if earlier else {}
    is_same = (facts.get("weights_sha256"), facts.get("plan_sha256")) == (weights, plan.sha256)
    if earlier is None or not is_same or earlier.kv.context != report.kv.context or earlier.perplexity is None:
        return replace(report, notes=["No head had to become local. Perplexity and recall need `strata confirm`."])
    perplexity, retrieval, release = earlier.perplexity, earlier.retrieval, earlier.release
    verdict = judge(earlier.kv, perplexity, retrieval)
    note = (
        f"No head had to become local, so perplexity and recall are the source folder's, on "
        f"{facts['data']['confirmation']['name']}. Without a graph, the logits are the same."
    )
    return replace(
        report,
        provenance={key: facts[key] for key in ("data", "reference") if key in facts},
        perplexity=perplexity,
        retrieval=retrieval,
        release=release,
        verdict=judge_import(verdict, perplexity, release) if verdict and release else verdict,
        notes=[note, *recall_notes(retrieval)],
    )


@takes(GraphOptions)
def train_graph(options: GraphOptions) -> Report:
    """Give `model` graph heads and a trained adapter, confirm them on other text, and write the result to `out`.

    An adapter that `model` has is replaced. A failed verdict is no error: the folder is written, and
    `report.verdict.passed` is False.

    Raises:
        StrataError: On bad input. Nothing is written then.
    """
    given = None if options.programs is None else parse_programs(options.programs)
    job = Job.start(options)
    destination = job.claim(Destination, options.out)
    runner, device, dtype, seed = job.runner, job.device, job.dtype, options.seed

    # Everything that can be refused comes before the weights.
    source, source_plan = open_planned(options)
    config, context = source.config, source.choose_context(options.context)
    vocabulary = ordinary_tokens(needs_tokenizer(source), config)
    with waiting("Making cases", options.progress):
        inputs = read_inputs(source, source_plan, context, given, options)
    texts, held_out, missing = inputs.texts, inputs.held_out, inputs.missing
    source.check_savable()
    notices, earlier, warned = gather_credit(source), stored_report(source), warn_if_uncalibrated(source_plan)

    converted = load_converted(source, dtype)
    network, stored_dtype = converted.model, converted.model.dtype
    backbone = source_weights = weights_sha256(network)
    if config.programs:
        network.strata_model.graph_adapter = config.graph_programs = None
        backbone = weights_sha256(network)
    place(network, device, dtype)
    report, selection = Report(kv=kv_size(config, context, stored_dtype), provenance={}), source_plan.selection
    if missing and texts is not None:
        selection = localize_more(network, missing, selection, texts, backbone, runner, seed)
        report = confirm_again(report, network, missing, texts, vocabulary, backbone, runner, options)
    else:
        report = carry_over(report, earlier, source_weights, source_plan)
    network.set_head_modes(with_graph_heads(config.resolve_modes(config.head_modes), inputs.heads, config.graph_layer))
    config.graph_programs, plan = by_query_head(config, inputs.programs), Plan.of(config, selection)

    def give_adapter() -> int:
        """Train one, and round it as it will be stored: the cases must confirm what users load. Returns its size."""
        adapter = train_adapter(network, inputs.packs, vocabulary, inputs.role_tokens, seed, options.progress)
        network.strata_model.graph_adapter = adapter.to(stored_dtype).to(network.dtype)
        return sum(parameter.numel() for parameter in adapter.parameters())

    dense_scores = None
    if options.attribution:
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
        notes=list(dict.fromkeys(warned + report.notes + held_out.notes)),
    )
    report, scores = add_semantic(report, network, held_out.cases, runner, seed)
    if dense_scores is not None:
        report = replace(report, attribution=attribute(scores, dense_scores, seed))
    return write_folder(destination, converted, plan, report, notices)
