"""`strata shrink`: calibrate, price, choose a window and bits for each head, confirm, write."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from strata.configuration_strata import CALIBRATION_FILE
from strata.convert.output import Destination
from strata.convert.plan import Plan, Selection
from strata.convert.save import gather_credit
from strata.convert.source import Source
from strata.convert.weights import plain_tensors
from strata.corpus import Data, Window, WindowMaker, split_comparably
from strata.defaults import MIN_DOCUMENTS
from strata.errors_strata import StrataError
from strata.eval.checks.perplexity import reach_of
from strata.eval.checks.recall import SEARCHING, ProbeGrid
from strata.eval.kv_size import KVResult
from strata.eval.report import Report, ShrinkResult, SizePoint
from strata.eval.tasks.answering import question_hashes
from strata.runtime.runner import Runner
from strata.selection.calibration import CALIBRATION_DOCUMENTS, calibrate
from strata.selection.estimator import Estimator, answers_of
from strata.selection.headquotient.shape import Shape
from strata.selection.questions import Asking
from strata.selection.search import ROUNDS, Search, allowed_losses, estimated
from strata.selection.search_space import SearchSpace, shortest_window
from strata.selection.sensitivities import PRICES_FILE, prices_to_dict
from strata.selection.validation import Trial
from strata.serving.limits import BLOCK_SIZE, SERVING_SINKS, check_servable
from strata.workflows.advice import advise_larger
from strata.workflows.forecast import Forecast
from strata.workflows.judging import Confirmation
from strata.workflows.loading import (
    Job,
    LoadedModel,
    cover_system_prompt,
    inherited_sections,
    open_model,
    other_part,
    set_shape,
    text_of,
)
from strata.workflows.option_types import takes
from strata.workflows.options import ShrinkOptions
from strata.workflows.questions import TasksCheck, check_for_choice
from strata.workflows.reporting import (
    describe_documents,
    text_notes,
)

_USUAL_LOCAL = 0.75  # of the heads, for the forecast


def _open(options: ShrinkOptions, data: Data) -> tuple[Source, Shape, WindowMaker]:
    """The source under no plan, with the shortest window as its own."""
    source, for_engine = open_model(options), options.engine == "vllm"
    config, context = source.config, source.choose_context(options.context)
    window, sinks = (BLOCK_SIZE, SERVING_SINKS) if for_engine else (shortest_window(context), None)
    Plan(config.resolve_modes(None), config.local_window, config.sink_tokens).apply(config)
    shape = set_shape(source, context, window, sinks if options.sinks is None else options.sinks)
    maker = WindowMaker(source.tokenizer, context, config.vocab_size, takes_window=False)
    block = BLOCK_SIZE if for_engine else 1
    shape = cover_system_prompt(source, shape, maker, data, options.sinks is not None, block)
    maker.beyond = config.layout.local_slots
    if for_engine:
        check_servable(config)
    return source, shape, maker


def _fit_to_text(
    source: Source, shape: Shape, confirmation: Sequence[Window], maker: WindowMaker, for_engine: bool
) -> tuple[Shape, SearchSpace]:
    """A plan is made for the length that its verdict will reach, so that the text tests every window."""
    reach, sinks = reach_of(confirmation), shape.sink_tokens
    window = shape.local_window if for_engine else shortest_window(reach)
    if reach < shape.context:
        found = f"Only {reach} of the context's {shape.context} tokens are reached by {MIN_DOCUMENTS} documents"
        if not ProbeGrid.has_room(reach, window, sinks):
            raise StrataError(f"{found}: too few to test a window of {window} and {sinks} sinks. Give longer ones.")
        maker.remark(f"{found}, so the plan and its size are for that length. Give longer text for a longer one.")
    set_shape(source, reach, window, sinks)
    choices = SearchSpace.of(source.config, reach, 2, for_engine)
    return set_shape(source, reach, choices.windows[0], sinks), choices


def _check_goal(choices: SearchSpace, times: float | None) -> None:
    choices.check_any()
    if times is not None:
        choices.budget(times)


def _forecast(
    subject: LoadedModel,
    calibration: Sequence[Window],
    confirmation: Confirmation,
    options: ShrinkOptions,
    runner: Runner,
) -> None:
    forecast, check = Forecast(subject.dense, subject.shape.context, runner), confirmation.check
    contexts, held_out = check.for_search(calibration, options.calibration_questions, True, options.seed)
    if options.engine != "vllm":
        forecast.calibration(calibration[:CALIBRATION_DOCUMENTS])
    forecast.shrinking(contexts, held_out, options.recall_probes, _USUAL_LOCAL, searches=options.times is None)
    confirmation.foresee(forecast, _USUAL_LOCAL)
    forecast.say()


def choose(
    subject: LoadedModel,
    choices: SearchSpace,
    windows: Sequence[Window],
    check: TasksCheck,
    options: ShrinkOptions,
    runner: Runner,
) -> tuple[Plan, list[SizePoint], dict[str, bytes]]:
    """On calibration text alone. With the plan come its frontier, and the files that serve other sizes."""
    seed, dense, config = options.seed, subject.dense, subject.source.config
    code = calibrate(dense, windows[:CALIBRATION_DOCUMENTS], choices.context, runner) if choices.has_bits else None
    probing = windows, subject.vocabulary, -(-options.recall_probes // 2)
    auditor = Estimator(dense, choices, code, *probing, runner, seed, allowed_losses(options.verdict_margin))
    runner.say(f"Round 1 of {ROUNDS}: pricing {choices.sizes.shape[1]} choices for each of {choices.heads} KV heads.")
    auditor.probe_around(choices.source)
    asking = Asking(dense, subject.source.tokenizer, runner)
    contexts, held_out = check.for_search(windows, options.calibration_questions, auditor.can_copy, seed, asking)
    batches = partial(asking.batches, most=options.calibration_questions)
    answered = batches(contexts) or batches([*contexts, *held_out])
    auditor.questions = [answers_of(*own) for own in answered]
    auditor.ask_around(choices.source)

    numbers, unplanned = range(options.recall_probes), Plan.of(config)
    probes = [auditor.grid.probe(windows, number, subject.vocabulary, seed, SEARCHING) for number in numbers]

    def measure(chosen: np.ndarray, is_brief: bool) -> np.ndarray:
        some = slice(None, None, 1 + is_brief)
        fresh = auditor.questions and (batches(held_out[some]) or batches(held_out))
        trial = Trial(dense, probes[some], [answers_of(*own) for own in fresh] or auditor.questions[some], runner)
        try:
            return trial.losses(subject.pair_under(choices.plan(chosen, code)).candidate)
        finally:
            unplanned.apply(config)

    search = Search(auditor, measure)
    chosen = search.smallest() if options.times is None else search.of_size(choices.budget(options.times))
    used = [digest for window in windows for digest in window.hashes]
    used += question_hashes([*contexts, *held_out])
    method = f"a window{' and bits' * choices.has_bits} for each head, priced in {ROUNDS} rounds"
    record = Selection(method, 0.0, None, seed, choices.context, subject.weights, used, subject.backbone)
    files = {PRICES_FILE: f"{json.dumps(prices_to_dict(prices := search.prices, record, code))}\n".encode()}
    files |= {} if code is None else {CALIBRATION_FILE: code.data}
    plan = replace(choices.plan(chosen, code), selection=estimated(record, prices, chosen))
    return plan, search.frontier(chosen), files


def _sizes(
    subject: LoadedModel, choices: SearchSpace, kv: KVResult, frontier: list[SizePoint], options: ShrinkOptions
) -> ShrinkResult:
    model, memory = subject.converted.model, int(options.memory * 1e9)
    stored = {own.data_ptr(): own for _, own in plain_tensors(model.state_dict())}.values()  # tied weights count once
    weights = sum(own.numel() * (choices.itemsize if own.dtype == model.dtype else own.itemsize) for own in stored)
    return ShrinkResult(
        goal=options.times,
        times=choices.source_bytes / kv.needed_bytes,
        bytes=kv.needed_bytes,
        source_bytes=choices.source_bytes,
        weight_bytes=weights,
        memory=memory,
        sequences=max(memory - weights - kv.calibration_bytes, 0) // kv.allocated_bytes,
        source_sequences=max(memory - weights, 0) // choices.source_bytes,
        frontier=frontier,
    )


@takes(ShrinkOptions)
def shrink(options: ShrinkOptions) -> Report:
    """Give each KV head of `model` the window and the bits that it needs, confirm that, and write it to `out`.

    The cache is `times` smaller than the source's in 16 bits, or else the smallest that should pass.
    A verdict that did not pass is no error: the folder is written, and `report.verdict.passed` is False.

    Raises:
        StrataError: On bad input. Nothing is written then.
    """
    job = Job.start(options)
    destination, runner = job.claim(Destination, options.out), job.runner

    # Everything that can be refused without the weights comes before them.
    data = text_of(options)
    source, shape, maker = _open(options, data)
    other = other_part(data, options.calibration_data, options.calibration_split, options.calibration_config)
    wanted = {"confirm": options.documents, "calibrate": options.calibration_documents}
    confirmation, calibration = split_comparably(
        maker, data, other, **wanted, at_least=MIN_DOCUMENTS, calibrate_at_least=1
    )
    shape, choices = _fit_to_text(source, shape, confirmation, maker, options.engine == "vllm")
    dtype = job.dtype or source.config.dtype
    choices = replace(choices, itemsize=dtype.itemsize if isinstance(dtype, torch.dtype) else 2)
    _check_goal(choices, options.times)  # and again once the weights show their dtype
    check = check_for_choice(source, shape.context, options)
    check.check_possible(confirmation, options.seed)
    source.check_savable()
    notices, earlier = gather_credit(source), inherited_sections(source)
    subject = LoadedModel.load(source, shape, job.device, job.dtype)
    choices = replace(choices, itemsize=subject.stored_dtype.itemsize)
    _check_goal(choices, options.times)

    checks = Confirmation(confirmation, check, options.verdict_margin)
    if runner.progress:
        _forecast(subject, calibration, checks, options, runner)
    plan, frontier, files = choose(subject, choices, calibration, check, options, runner)
    judged = checks.run(subject, plan, runner, options.seed)
    sizes = _sizes(subject, choices, judged.results.kv, frontier, options)

    read = {
        "confirmation": describe_documents(data, judged.windows),
        "calibration": describe_documents(other or data, calibration),
        "passed_over": dict(maker.passed_over),
    }
    counts = {name: (len(own), wanted[name]) for name, own in zip(wanted, (confirmation, calibration), strict=True)}
    report = judged.report(job.device, read, text_notes(data, maker, counts), shrink=sizes, **earlier)
    report = report.noting([], maker.reading_notes)
    return judged.write(destination, advise_larger(report, options), notices | files)
