"""`strata graph train`: read the inputs, choose the graph heads, train the adapter, confirm, write.

Graph heads must be local. If more are needed, the plan changes and is confirmed again; if not, its figures hold.
"""

from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from strata.convert.output import Destination
from strata.convert.plan import backbone_sha256, tensors_of, weights_sha256
from strata.convert.save import gather_credit
from strata.convert.source import Source, load_converted
from strata.corpus import Data, Sentence, WindowMaker, Windows, read_conllu, split_comparably
from strata.corpus.treebank import count_roles, is_treebank
from strata.defaults import MIN_DOCUMENTS
from strata.errors_strata import StrataError
from strata.eval.checks.base import Check, Comparison
from strata.eval.checks.perplexity import PerplexityCheck
from strata.eval.checks.semantic import SemanticCheck, score_packs
from strata.eval.evaluate import evaluate
from strata.eval.kv_size import kv_size
from strata.eval.pair import Pair
from strata.eval.report import CHECKS, AdapterRecord, Report
from strata.eval.retention import FAILED
from strata.eval.tasks.planted import check_room, ordinary_tokens
from strata.graph.cases import TRAINING, Pack
from strata.graph.programs import by_query_head, choose_programs, parse_programs
from strata.graph.training import GATE_STEPS, JOINT_STEPS, train_adapter, training_spacings
from strata.graph.wording import Program
from strata.plan_strata import GLOBAL, LOCAL, Plan, Selection
from strata.runtime.device import dtype_name, place
from strata.runtime.progress import waiting
from strata.runtime.runner import Runner
from strata.runtime.scoring import StrataScorer
from strata.selection.constraints import with_graph_heads
from strata.selection.headquotient.fisher import audit_length, estimate_fisher
from strata.selection.headquotient.solve import add_heads, joint_cost
from strata.selection.shape import HeadIndex
from strata.workflows.earlier import earlier_report, unpassed_checks, with_folder_settings, with_results_of
from strata.workflows.evaluation import context_checks, read_questions, supply_of
from strata.workflows.loading import Job, open_planned, other_part, stored_report, text_of
from strata.workflows.option_types import takes
from strata.workflows.options import GraphOptions
from strata.workflows.reporting import (
    describe_documents,
    describe_source,
    provenance,
    text_notes,
    write_folder,
)
from strata.workflows.semantic import (
    CaseText,
    HeldOut,
    case_source,
    evaluate_cases,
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
    checks: list[Check] | None  # None if the plan is not confirmed again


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
    """From a source of its own, the confirmation takes the documents that `strata eval semantic` would."""
    if confirming is None:
        counts = {"confirm": documents, "calibrate": _TRAINING_DOCUMENTS, "at_least": at_least, "calibrate_at_least": 1}
        confirmation, taken = split_comparably(maker, training, None, **counts)
    else:
        confirmation = maker.take(confirming, documents, at_least, f"a verdict needs {at_least}")
        taken = maker.take(training, _TRAINING_DOCUMENTS, 1, "training needs one not among the confirmation's")
    return Texts(taken, confirmation, confirming or training, maker)


def _plan_checks(source: Source, plan: Plan, context: int, options: GraphOptions) -> list[Check]:
    check_room(context, plan.local_windows[0], plan.sinks)  # refuses now what the recall check would
    questions = None
    if options.tasks is not None:
        questions = read_questions(source, plan, options, options.tasks, has_local_heads=True, used=plan.used_documents)
    return [PerplexityCheck(options.verdict_margin), *context_checks(supply_of(source, options, questions), options)]


def read_inputs(source: Source, plan: Plan, context: int, given: list[Program] | None, options: GraphOptions) -> Inputs:
    """Treebanks come first: their roles decide the heads, and those whether documents are needed."""
    config, (training, confirming), seed = source.config, _sources(options), options.seed
    sentences, unseen = _read_treebanks(training, confirming)
    roles = None if sentences is None else count_roles(sentences)
    if roles is not None and not roles:
        raise StrataError(f"{training.name} has no edge to train on: no PropBank role, and no dependent of a verb.")
    heads, programs = choose_programs(config, options.graph_heads, given, roles)
    final = zip(plan.head_modes[config.graph_layer], config.localizable[config.graph_layer], strict=True)
    missing = max(heads - sum(mode != GLOBAL or not can for mode, can in final), 0)
    confirms_again = missing or options.tasks is not None or options.questions
    checks = _plan_checks(source, plan, context, options) if confirms_again else None

    texts, confirmed_on = None, confirming or training
    if checks or sentences is None or unseen is None:
        maker = WindowMaker(needs_tokenizer(source), context, config.vocab_size, plan.used_documents if checks else ())
        sources = training if sentences is None else Data(), confirming if unseen is None else None
        texts = _read_texts(*sources, maker, options.documents, MIN_DOCUMENTS if checks else 1)
    taught: CaseText = texts.training if texts and sentences is None else sentences or []
    asked: CaseText = texts.confirmation if texts and unseen is None else unseen or []

    hashes = list(dict.fromkeys(digest for item in taught for digest in hashes_of(item)))
    held_out = held_out_cases(source, plan, programs, confirmed_on, asked, hashes, context, options.cases, seed)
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
        checks,
    )


def _more_heads(count: int) -> str:
    return f"{count} more {'head' if count == 1 else 'heads'} of the final layer had to become local"


def localize_more(scorer: StrataScorer, count: int, texts: Texts, runner: Runner, seed: int) -> Plan:
    """The scorer's plan, with the `count` cheapest of the final layer's global heads local, and a record of all."""
    runner.say(f"{_more_heads(count)}, so the plan is confirmed again.")
    plan, windows = scorer.plan, texts.training[:_AUDIT_DOCUMENTS]
    length, shape = audit_length(plan, texts.maker.context), HeadIndex.of(plan, texts.maker.context)
    modes, earlier = plan.head_modes, plan.selection
    fisher = estimate_fisher(scorer.under(plan.dense()), windows, runner, seed)
    before = shape.local(modes)
    local = add_heads(fisher, before, shape.final, count)
    for layer, head in compress(shape.places, local & ~before):
        modes[layer][head] = LOCAL
    method = f"{earlier.method}; then " if earlier else "an unrecorded plan; then " if before.any() else ""
    used = (earlier.document_hashes if earlier else []) + [digest for window in windows for digest in window.hashes]
    cost, fraction = joint_cost(fisher, local), float(local.mean())
    weights, backbone = scorer.weights, backbone_sha256(tensors_of(scorer.model))
    record = Selection(f"{method}graph heads by gradient audit", fraction, cost, seed, length, weights, used, backbone)
    return replace(plan.with_fields(head_modes=modes), selection=record)


def confirm_again(
    report: Report, pair: Pair, inputs: Inputs, vocabulary: np.ndarray, runner: Runner, options: GraphOptions
) -> Report:
    """Before the adapter is added: no score without a graph depends on it, and stored dense ones then serve."""
    texts, checks, seed = inputs.texts, inputs.checks, options.seed
    assert texts is not None
    assert checks is not None
    windows, data = texts.confirmation, texts.confirmation_data
    read = {"confirmation": describe_documents(data, windows), "passed_over": dict(texts.maker.passed_over)}
    notes = text_notes(data, texts.maker, {"confirm": (len(windows), options.documents)})
    if inputs.missing:
        notes.insert(
            0,
            f"{_more_heads(inputs.missing)} for the graph, so the plan was confirmed again. "
            "`strata localize --graph-heads` reserves them within its budget.",
        )
    comparison = Comparison(
        pair=pair, windows=windows, context=report.context, vocabulary=vocabulary, runner=runner, seed=seed
    )
    report = replace(report, provenance={"data": read}, notes=notes)
    return evaluate(report, checks, comparison)


def carry_over(report: Report, earlier: Report | None, weights: str) -> Report:
    """With the source's results, if they were measured on these weights and at this context."""
    is_same = earlier and (earlier.provenance["weights_sha256"], earlier.context) == (weights, report.context)
    if earlier is None or not is_same or not (names := [name for name in earlier.outcomes if name != "semantic"]):
        return report.noting(["No head had to become local. Perplexity, recall and answers need `strata confirm`."])
    note = "No head had to become local, so the other checks are the source folder's. They need no graph."
    facts: dict[str, Any] = {key: earlier.provenance[key] for key in ("data", "reference") if key in earlier.provenance}
    report = with_results_of(replace(report, provenance=facts), earlier, names)
    return report.noting([note])


def keep_failures(report: Report, earlier: Report | None) -> Report:
    """Graph heads only take from what the other heads see, so they cannot mend a check that the source did not pass."""
    if earlier is None:
        return report
    names = [name for name in unpassed_checks(earlier) if name != "semantic"]
    names = [name for name in names if getattr(report, name) is not getattr(earlier, name)]
    names = [name for name in names if report.outcomes.get(name) != FAILED]
    notes = [f"The figures on {CHECKS[name]} are the source folder's, which did not pass." for name in names]
    return with_results_of(report, earlier, names).noting(notes)


@takes(GraphOptions)
def train_graph(options: GraphOptions) -> Report:
    """Give `model` graph heads and a trained adapter, confirm them on other text, and write the result to `out`.

    An adapter that `model` has is replaced. A verdict that did not pass is no error: the folder is written,
    and `report.verdict.passed` is False.

    Raises:
        StrataError: On bad input. Nothing is written then.
    """
    given = None if options.programs is None else parse_programs(options.programs)
    job = Job.start(options)
    destination = job.claim(Destination, options.out)
    runner, device, dtype, seed = job.runner, job.device, job.dtype, options.seed

    # Everything that can be refused comes before the weights.
    source, source_plan = open_planned(options)
    judged = earlier_report(source, source_plan)
    options = with_folder_settings(options, judged)
    config, context = source.config, source.choose_context(options.context)
    vocabulary = ordinary_tokens(needs_tokenizer(source), config)
    with waiting("Making cases", options.progress):
        inputs = read_inputs(source, source_plan, context, given, options)
    texts, held_out, missing = inputs.texts, inputs.held_out, inputs.missing
    source.check_savable()
    notices, earlier = gather_credit(source), stored_report(source)

    converted = load_converted(source, dtype, device)
    network, stored_dtype = converted.model, converted.model.dtype
    backbone = source_weights = weights_sha256(network)
    if config.programs:
        network.strata_model.graph_adapter = config.graph_programs = None
        backbone = weights_sha256(network)
    place(network, device, dtype)
    report, plan = Report(kv=kv_size(config, source_plan, context, stored_dtype), provenance={}), source_plan
    if missing and texts is not None:
        plan = localize_more(StrataScorer(network, plan, backbone), missing, texts, runner, seed)
    if inputs.checks:
        pair = Pair.of(network, plan=plan, weights=backbone)
        report = confirm_again(report, pair, inputs, vocabulary, runner, options)
    else:
        report = carry_over(report, judged, source_weights)
    report = keep_failures(report, judged)
    plan = plan.with_fields(head_modes=with_graph_heads(plan.head_modes, inputs.heads, config.graph_layer))
    config.graph_programs = by_query_head(config, plan, inputs.programs)

    def give_adapter(plan: Plan) -> int:
        """Train one, and round it as it will be stored: the cases must confirm what users load. Returns its size."""
        scorer = StrataScorer(network, plan)
        adapter = train_adapter(scorer, inputs.packs, vocabulary, inputs.role_tokens, seed, options.progress)
        network.strata_model.graph_adapter = adapter.to(stored_dtype).to(network.dtype)
        return sum(parameter.numel() for parameter in adapter.parameters())

    dense_scores = None
    if options.attribution:
        runner.say("Training H0, which has the same programs and every head global.")
        give_adapter(plan.dense())
        dense = StrataScorer(network, plan.dense())
        dense_scores = score_packs(dense, held_out.cases.main, runner, seed, "Semantic cases of H0")
    parameters = give_adapter(plan)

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
        kv=kv_size(config, plan, context, stored_dtype),
        provenance=report.provenance | facts,
        imported=earlier.imported if earlier else None,
        adapter=record,
    ).noting(held_out.notes, texts.maker.reading_notes if texts else ())
    check = SemanticCheck(held_out.cases, report.kv.graph_node_bytes, dense_scores)
    report = evaluate_cases(report, StrataScorer(network, plan, facts["weights_sha256"]), check, runner, seed)
    return write_folder(destination, converted, plan, report, notices)
