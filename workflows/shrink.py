"""`strata shrink`: calibrate, price, choose a window and bits for each head, confirm, write."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from strata.configuration_strata import CALIBRATION_FILE
from strata.convert.output import Destination
from strata.convert.plan import Plan, Selection
from strata.convert.save import gather_credit
from strata.convert.source import Source
from strata.convert.weights import plain_tensors
from strata.corpus import Window, WindowMaker, split_comparably
from strata.defaults import MIN_DOCUMENTS
from strata.eval.kv_size import KVResult
from strata.eval.recall import SEARCHING
from strata.eval.report import Report, ShrinkResult, SizePoint
from strata.eval.runner import Runner
from strata.eval.tasks.answering import Context, first_questions
from strata.selection.calibration import CALIBRATION_DOCUMENTS, calibrate
from strata.selection.questions import Asking
from strata.selection.shape import Shape
from strata.selection.shrink.choices import Choices, shortest_window
from strata.selection.shrink.prices import PRICES_FILE, prices_to_dict
from strata.selection.shrink.pricing import Auditor, answers_of
from strata.selection.shrink.search import ROUNDS, Search, allowed_losses, estimated
from strata.selection.shrink.trials import Trial
from strata.serving.limits import BLOCK_SIZE, SERVING_SINKS, check_servable
from strata.workflows.advice import advise_larger
from strata.workflows.forecast import Forecast
from strata.workflows.judging import Confirmation
from strata.workflows.loading import (
    Job,
    Subject,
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


def _open(options: ShrinkOptions) -> tuple[Source, Shape, WindowMaker]:
    """The source under no plan, with the shortest window as its own."""
    source, for_engine = open_model(options), options.engine == "vllm"
    config, context = source.config, source.choose_context(options.context)
    window, sinks = (BLOCK_SIZE, SERVING_SINKS) if for_engine else (shortest_window(context), None)
    Plan(config.resolve_modes(None), config.local_window, config.sink_tokens).apply(config)
    shape = set_shape(source, context, window, sinks if options.sinks is None else options.sinks)
    maker, block = WindowMaker(source.tokenizer, context, config.vocab_size, ()), BLOCK_SIZE if for_engine else 1
    shape = cover_system_prompt(source, shape, maker, text_of(options), options.sinks is not None, block)
    maker.beyond = config.layout.local_slots
    if for_engine:
        check_servable(config)
    return source, shape, maker


def _questions(
    check: TasksCheck, windows: Sequence[Window], can_copy: bool, options: ShrinkOptions, asking: Asking | None = None
) -> tuple[Sequence[Context], Sequence[Context]]:
    """Contexts to price heads on, and others to measure plans on: a plan is fitted to the first, and keeps too many.

    With `asking`, both are crowded for a model that gets few right.
    """
    contexts = check.for_selection(windows, 2 * options.calibration_questions, can_copy, options.seed)
    pricing = first_questions(contexts[: max(2 * len(contexts) // 3, 1)], options.calibration_questions)
    both = [*pricing, *first_questions(contexts[len(pricing) :], options.calibration_questions)]
    if asking and both and (crowded := check.crowding(windows, options.seed)):
        both = asking.where_able(both, crowded)
    return both[: len(pricing)], both[len(pricing) :]


def _forecast(
    subject: Subject,
    calibration: Sequence[Window],
    confirmation: Confirmation,
    options: ShrinkOptions,
    runner: Runner,
) -> None:
    forecast, check = Forecast(subject.dense, subject.shape.context, runner), confirmation.check
    contexts, held_out = _questions(check, calibration, True, options)
    if options.engine != "vllm":
        forecast.calibration(calibration[:CALIBRATION_DOCUMENTS])
    forecast.shrinking(contexts, held_out, options.recall_probes, _USUAL_LOCAL, searches=options.times is None)
    confirmation.foresee(forecast, _USUAL_LOCAL)
    forecast.say()


def choose(
    subject: Subject,
    choices: Choices,
    windows: Sequence[Window],
    check: TasksCheck,
    options: ShrinkOptions,
    runner: Runner,
) -> tuple[Plan, list[SizePoint], dict[str, bytes]]:
    """On calibration text alone. With the plan come its frontier, and the files that serve other sizes."""
    seed, dense, config = options.seed, subject.dense, subject.source.config
    code = calibrate(dense, windows[:CALIBRATION_DOCUMENTS], choices.context, runner) if choices.has_bits else None
    probing = windows, subject.vocabulary, -(-options.recall_probes // 2)
    auditor = Auditor(dense, choices, code, *probing, runner, seed, allowed_losses(options.verdict_margin))
    runner.say(f"Round 1 of {ROUNDS}: pricing {choices.sizes.shape[1]} choices for each of {choices.heads} KV heads.")
    auditor.probe_around(choices.source)
    asking = Asking(dense, subject.source.tokenizer, runner)
    contexts, held_out = _questions(check, windows, auditor.can_copy, options, asking)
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
    used += [question.sha256 for context in (*contexts, *held_out) for question in context.questions]
    method = f"a window{' and bits' * choices.has_bits} for each head, priced in {ROUNDS} rounds"
    record = Selection(method, 0.0, None, seed, choices.context, subject.weights, used, subject.backbone)
    files = {PRICES_FILE: f"{json.dumps(prices_to_dict(prices := search.prices, record, code))}\n".encode()}
    files |= {} if code is None else {CALIBRATION_FILE: code.data}
    plan = replace(choices.plan(chosen, code), selection=estimated(record, prices, chosen))
    return plan, search.frontier(chosen), files


def _sizes(
    subject: Subject, choices: Choices, kv: KVResult, frontier: list[SizePoint], options: ShrinkOptions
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
    A failed verdict is no error: the folder is written, and `report.verdict.passed` is False.

    Raises:
        StrataError: On bad input. Nothing is written then.
    """
    job = Job.start(options)
    destination, runner = job.claim(Destination, options.out), job.runner

    # Everything that can be refused without the weights comes before them.
    source, shape, maker = _open(options)
    config, data, for_engine = source.config, text_of(options), options.engine == "vllm"
    if options.times is not None:
        Choices.of(config, shape.context, 2, for_engine).budget(options.times)  # and again once the dtype is known
    check = check_for_choice(source, shape.context, options)
    other = other_part(data, options.calibration_data, options.calibration_split, options.calibration_config)
    wanted = {"confirm": options.documents, "calibrate": options.calibration_documents}
    confirmation, calibration = split_comparably(
        maker, data, other, **wanted, at_least=MIN_DOCUMENTS, calibrate_at_least=1
    )
    source.check_savable()
    notices, earlier = gather_credit(source), inherited_sections(source)
    subject = Subject.load(source, shape, job.device, job.dtype)
    choices = Choices.of(config, shape.context, subject.stored_dtype.itemsize, for_engine)
    if options.times is not None:
        choices.budget(options.times)

    checks = Confirmation(confirmation, check, options.verdict_margin)
    if runner.progress:
        _forecast(subject, calibration, checks, options, runner)
    plan, frontier, files = choose(subject, choices, calibration, check, options, runner)
    judged = checks.run(subject, plan, runner, options.seed)
    sizes = _sizes(subject, choices, judged.kv, frontier, options)

    read = {
        "confirmation": describe_documents(data, confirmation),
        "calibration": describe_documents(other or data, calibration),
        "passed_over": dict(maker.passed_over),
    }
    counts = {name: (len(own), wanted[name]) for name, own in zip(wanted, (confirmation, calibration), strict=True)}
    report = judged.report(job.device, read, text_notes(data, maker, counts), shrink=sizes, **earlier)
    return judged.write(destination, advise_larger(report, options), notices | files)
