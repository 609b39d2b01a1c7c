"""`strata localize`: convert, audit, select, confirm, write.

A campaign is one audit, selection and confirmation. Replications repeat it on text of their own.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np

from strata.configuration_strata import GLOBAL, StrataConfig
from strata.convert.output import Destination
from strata.convert.plan import CALIBRATED, PLAIN, Plan, Selection, check_plan_weights, tensors_of
from strata.convert.save import gather_credit
from strata.convert.source import Source
from strata.corpus import Data, Window, WindowMaker, split_comparably
from strata.defaults import MIN_DOCUMENTS, ROUNDS, ROUNDS_ABOVE
from strata.errors_strata import StrataError
from strata.eval.pair import check_reads_quantized
from strata.eval.report import CampaignResult, FrontierResult, ReplicationResult, Report
from strata.eval.tasks.answering import question_hashes
from strata.runtime.runner import Runner
from strata.selection.calibration import calibrate
from strata.selection.estimator import answers_of
from strata.selection.headquotient.audit import AUDIT_FILE, Audit, read_audit
from strata.selection.headquotient.refine import Search, refine_plan
from strata.selection.headquotient.select import Constraints, also_chosen_on, select_plan
from strata.selection.headquotient.shape import Shape
from strata.selection.key_centers import CENTER_DOCUMENTS, calibrate_centers
from strata.selection.questions import Asking, Pricing
from strata.selection.validation import Trial
from strata.workflows.advice import advise
from strata.workflows.audit import take_audit
from strata.workflows.for_serving import check_for_engine, rank_notes, shape_for_engine, sink_block
from strata.workflows.forecast import Forecast, local_share
from strata.workflows.judging import Confirmation, Judged
from strata.workflows.loading import (
    Job,
    LoadedModel,
    choose_plan,
    compressed,
    cover_system_prompt,
    inherited_sections,
    open_model,
    other_part,
    set_shape,
    text_of,
    unaffected_tokens,
)
from strata.workflows.option_types import takes
from strata.workflows.options import LocalizeOptions
from strata.workflows.privacy import public_provenance
from strata.workflows.questions import TasksCheck, check_for_choice
from strata.workflows.reporting import (
    campaign_notes,
    describe_documents,
    text_notes,
)
from strata.workflows.select import constraints_of
from strata.workflows.verdict import earlier_report

_SPARE = 1 / 3  # of what the margin allows. An estimate of KL can be half of the truth, and the interval needs room.


class CampaignTexts(NamedTuple):
    """One campaign's own documents. Each part is empty where it is not needed."""

    auditing: Sequence[Window]  # they also calibrate a low-bit code
    further: Sequence[Window]  # for a search or a refinement


@dataclass(frozen=True, eq=False)
class Texts:
    confirmation: Sequence[Window]
    calibration: list[CampaignTexts]  # one for each campaign
    calibration_data: Data
    counts: dict[str, tuple[int, int]]  # for each purpose, the documents found and those asked for


def share_texts(maker: WindowMaker, data: Data, options: LocalizeOptions, for_code: int, rounds: int = 0) -> Texts:
    """No document serves twice. A short supply gives each part its least, and the rest in proportion.

    `for_code` counts the documents that calibrate a low-bit code, which an audit may share.
    """
    wanted = np.tile([options.calibration_documents, options.further_documents], options.replications + 1)
    if options.audit is not None or not options.chooses_heads:
        wanted[0] = min(wanted[0], for_code)
    least = np.minimum(wanted, np.tile([1, MIN_DOCUMENTS], options.replications + 1))
    if rounds:  # beside a given audit, they take documents only if there are any to spare
        wanted[0] = options.calibration_documents
    other = other_part(data, options.calibration_data, options.calibration_split, options.calibration_config)
    confirmation, pool = split_comparably(
        maker,
        data,
        other,
        confirm=options.documents,
        calibrate=int(wanted.sum()),
        at_least=MIN_DOCUMENTS,
        calibrate_at_least=int(least.sum()),
    )
    spare = np.cumsum([0, *(wanted - least)])
    sizes = least + np.diff(spare * (len(pool) - least.sum()) // max(spare[-1], 1))
    parts = [pool[start:end] for start, end in pairwise(accumulate(sizes.tolist(), initial=0))]
    counts = {"confirm": (len(confirmation), options.documents), "calibrate": (len(pool), int(wanted.sum()))}
    return Texts(confirmation, list(map(CampaignTexts, parts[::2], parts[1::2])), other or data, counts)


class Campaign(NamedTuple):
    audit: Audit | None  # None if the heads were given
    priced: Audit | None  # the same, with the parts that chose the plan
    frontier: FrontierResult | None
    judged: Judged


def _code_to_calibrate(config: StrataConfig, options: LocalizeOptions) -> tuple[str | None, int]:
    """And on how many documents. A plan file's calibration is kept, since the file records its documents."""
    if not config.is_quantized:
        return None, 0
    if options.calibrated_code or (config.calibration is not None and options.plan is None):
        return CALIBRATED, options.calibration_documents
    return (PLAIN, CENTER_DOCUMENTS) if config.calibration is None else (None, 0)


def _record_code(plan: Plan, subject: LoadedModel, windows: Sequence[Window], seed: int) -> Plan:
    """No confirmation may take the documents that calibrated the code, even if the heads came with no record."""
    if plan.selection is None:
        share = int(subject.shape.local(plan.head_modes).sum()) / max(subject.shape.heads, 1)
        context = subject.shape.context
        record = Selection("heads as given", share, None, seed, context, subject.weights, [], subject.backbone)
        plan = replace(plan, selection=record)
    return also_chosen_on(plan, windows)


def _count_rounds(shape: Shape, check: TasksCheck, options: LocalizeOptions) -> int:
    """Of pricing heads around the plan. The audit holds well for a small plan, but knows no question of the user's."""
    if options.selection_rounds is not None or not options.allows_rounds:
        return options.selection_rounds or 0
    if options.max_ratio is not None:
        return ROUNDS if options.calibration_questions else 0
    if ROUNDS_ABOVE * shape.heads < constraints_of(options).count(shape) < shape.heads:
        return ROUNDS
    return int(bool(check.given and check.given.calibration and options.calibration_questions))


def _select(
    subject: LoadedModel,
    audit: Audit,
    texts: CampaignTexts,
    check: TasksCheck,
    options: LocalizeOptions,
    runner: Runner,
    seed: int,
) -> tuple[Plan, Audit]:
    """A plan of the size that was asked for, and the audit as it was priced for that."""
    asked, rounds, can_copy = (
        constraints_of(options),
        _count_rounds(subject.shape, check, options),
        bool(audit.recall.parts),
    )

    def solve(priced: Audit, asked: Constraints) -> Plan:
        if texts.further:
            return refine_plan(priced, asked, subject.dense, texts.further, runner, seed)
        return select_plan(priced, asked, asked.count(subject.shape), seed)

    if rounds and not texts.auditing:
        runner.say("No calibration document is left beside the audit's, so the heads are chosen by the audit alone.")
    if not (rounds and texts.auditing):
        return solve(audit, asked), audit
    contexts = check.for_selection(texts.auditing, options.calibration_questions, can_copy, seed)
    probing = texts.auditing, subject.vocabulary, options.recall_probes
    crowded = check.crowding(texts.auditing, seed)
    pricing = Pricing(subject.dense, subject.source.tokenizer, contexts, *probing, runner, seed, crowded)
    if not (can_copy or pricing.questions):
        return solve(audit, asked), audit
    asked = replace(asked, spare_kl=_SPARE * math.log(options.verdict_margin))
    priced = pricing.reprice(audit, asked, rounds, asked.count(subject.shape))
    return pricing.record(solve(priced, asked), audit, rounds), priced


def _search(
    subject: LoadedModel,
    audit: Audit,
    texts: CampaignTexts,
    confirmation: Confirmation,
    options: LocalizeOptions,
    runner: Runner,
    seed: int,
) -> tuple[Plan, Audit, FrontierResult]:
    """The largest plan that should pass, and the audit as it was priced for that."""
    asked, check, dense = constraints_of(options), confirmation.check, subject.dense
    compression, windows = Plan.of(subject.source.config), texts.auditing or texts.further
    asking, most = Asking(dense, subject.source.tokenizer, runner), options.calibration_questions
    contexts, held_out = check.for_search(windows, most, bool(audit.recall.parts), seed, asking)
    probing = windows, subject.vocabulary, options.recall_probes
    pricing = Pricing(dense, subject.source.tokenizer, contexts, *probing, runner, seed, asking=asking)
    priced, counts = audit, asked.counts(audit.shape)
    if rounds := _count_rounds(subject.shape, check, options) if pricing.questions or options.selection_rounds else 0:
        priced = pricing.reprice(audit, asked, rounds, counts[len(counts) // 2])
    answered = asking.batches(held_out, most) or asking.batches([*contexts, *held_out], most)
    trial = Trial(dense, [], [answers_of(*batch) for batch in answered], replace(runner, progress=False))
    plan, frontier = Search(
        audit=priced,
        constraints=asked,
        pair_under=lambda plan: subject.pair_under(plan.compressed_as(compression)),
        windows=texts.further,
        vocabulary=subject.vocabulary,
        runner=runner,
        seed=seed,
        max_ratio=confirmation.margin,
        confirmation_documents=len(confirmation.windows),
        answers_lost=trial.answers_lost if answered else None,
    ).run()
    if rounds:
        plan = pricing.record(plan, audit, rounds)
    if answered:
        plan = also_chosen_on(plan, windows, question_hashes([*contexts, *held_out]))
    return plan, priced, frontier


def run_campaign(
    number: int,
    subject: LoadedModel,
    texts: Texts,
    given: Audit | Plan | None,
    confirmation: Confirmation,
    options: LocalizeOptions,
    runner: Runner,
) -> Campaign:
    """Leaves the model under the campaign's plan. The confirmation's text is not scored until that plan is final.

    The model has its compression already. The audit leaves that out, and a search and the confirmation measure it.
    """
    seed, calibration, frontier = options.seed + number, texts.calibration[number], None
    auditing = calibration.auditing
    code, for_code = _code_to_calibrate(config := subject.source.config, options)
    if code == PLAIN:
        config.key_centers = calibrate_centers(subject.dense, auditing[:for_code], runner)
    elif code == CALIBRATED:
        config.key_centers = None
        config.calibration = calibrate(subject.dense, auditing[:for_code], subject.shape.context, runner)
    compression = Plan.of(config)
    if isinstance(given, Plan):
        audit, priced, plan = None, None, given
    else:
        audit = priced = given or take_audit(
            subject, texts.calibration_data, auditing, runner, options.recall_probes, seed
        )
        if options.max_ratio is not None:
            plan, priced, frontier = _search(subject, audit, calibration, confirmation, options, runner, seed)
        else:
            plan, priced = _select(subject, audit, calibration, confirmation.check, options, runner, seed)
    plan = plan.compressed_as(compression)
    if code is not None:
        plan = _record_code(plan, subject, auditing[:for_code], seed)
    return Campaign(audit, priced, frontier, confirmation.run(subject, plan, runner, seed))


def compare_campaigns(campaigns: Sequence[Judged]) -> ReplicationResult:
    local = np.array([[mode != GLOBAL for mode in chain(*own.plan.head_modes)] for own in campaigns], dtype=int)
    rows = []
    for campaign, heads in zip(campaigns, local, strict=True):
        ppl, recall, verdict = campaign.results.perplexity, campaign.results.retrieval, campaign.results.verdict
        assert ppl and recall and verdict  # noqa: PT018
        rows.append(
            CampaignResult(
                seed=campaign.seed,
                plan_sha256=campaign.plan.sha256,
                local_heads=int(heads.sum()),
                ratio=ppl.ratio,
                interval=ppl.interval,
                retained=recall.retained,
                passed=verdict.passed,
                reasons=verdict.reasons,
            )
        )
    return ReplicationResult(rows, (local @ local.T).tolist(), int(local.all(0).sum()))


def _open(audit: Audit | None, options: LocalizeOptions) -> tuple[Source, Shape]:
    """An audit holds for one context, window and number of sinks, so it brings them along."""
    source, given = open_model(options), (options.context, options.window, options.sinks)
    if audit is None:
        return source, set_shape(source, *given)
    audited = audit.shape.context, audit.shape.local_window, audit.shape.sink_tokens
    for flag, asked, own in zip(("--context", "--window", "--sinks"), given, audited, strict=True):
        if asked not in (None, own):
            raise StrataError(f"The audit was made with {flag} {own}, not {asked}. Leave out {flag}, or --audit.")
    found = Shape.of(source.config, audit.shape.context)
    if (found.layers, found.kv_heads, found.rows) != (audit.shape.layers, audit.shape.kv_heads, audit.shape.rows):
        raise StrataError(
            f"The audit was made for another model: it has {audit.shape.describe()}, and {source.location} has "
            f"{found.describe()}."
        )
    return source, set_shape(source, *audited)


def _give_heads(source: Source, options: LocalizeOptions) -> tuple[Plan, Shape]:
    """The plan file's, or none."""
    config = source.config
    if options.plan is None:
        plan = replace(Plan.of(config), head_modes=config.resolve_modes(None))
    else:
        plan = choose_plan(source, options.plan, options.context, options.fraction)
        plan = plan.with_window(options.window, options.sinks)
    plan.apply(config)
    shape = set_shape(source, options.context, config.layout.local_windows[0], plan.sink_tokens)
    plan.apply(config)  # with its heads' own windows again
    return plan, shape


def _forecast(
    subject: LoadedModel,
    texts: Texts,
    given: Audit | Plan | None,
    check: TasksCheck,
    options: LocalizeOptions,
    runner: Runner,
) -> None:
    """The steps of `run_campaign`."""
    shape, config, (auditing, further) = subject.shape, subject.source.config, texts.calibration[0]
    forecast, asked = Forecast(subject.dense, shape.context, runner), constraints_of(options)
    code, for_code = _code_to_calibrate(config, options)
    if code is not None:
        (forecast.centers if code == PLAIN else forecast.calibration)(auditing[:for_code])
    if given is None:
        forecast.audit(auditing, options.recall_probes)
    if isinstance(given, Plan):
        local = local_share(given.head_modes)
    elif options.max_ratio is not None:
        local = 0.5
        contexts, _ = check.for_search(auditing or further, options.calibration_questions, True, options.seed)
        if contexts and (rounds := _count_rounds(shape, check, options)):
            forecast.pricing(auditing or further, contexts, options.recall_probes, rounds)
        forecast.search(further, len(asked.counts(shape)))
    else:
        local = asked.count(shape) / shape.heads
        if auditing and (rounds := _count_rounds(shape, check, options)):
            contexts = check.for_selection(auditing, options.calibration_questions, can_copy=True, seed=options.seed)
            forecast.pricing(auditing, contexts, options.recall_probes, rounds)
        if further:
            forecast.refinement(further)
    Confirmation(texts.confirmation, check, options.verdict_margin).foresee(forecast, local)
    forecast.say(options.replications + 1)


def _records(campaigns: list[Campaign]) -> dict[str, bytes]:
    """Each audit can serve another budget, and each replication's plan can be applied."""
    files = {}
    for number, campaign in enumerate(campaigns):
        folder = f"replications/seed-{campaign.judged.seed}/" if number else ""
        if campaign.audit is not None:
            audit = replace(campaign.audit, provenance=public_provenance(campaign.audit.provenance))
            files[folder + AUDIT_FILE] = f"{json.dumps(audit.to_dict())}\n".encode()
        if number:
            files |= {folder + name: content for name, content in campaign.judged.plan.files().items()}
    return files


@takes(LocalizeOptions)
def localize(options: LocalizeOptions) -> Report:
    """Make some KV heads of `model` local and compress its cache as asked, confirm that, and write it to `out`.

    `data` and `calibration_data` may also be datasets or lists.
    A verdict that did not pass is no error: the folder is written, and `report.verdict.passed` is False.

    Raises:
        StrataError: On bad input. Nothing is written then.
    """
    job = Job.start(options)
    destination, runner = job.claim(Destination, options.out), job.runner

    # Everything that can be refused without the weights comes before them.
    audit = options.audit if options.audit is None or isinstance(options.audit, Audit) else read_audit(options.audit)
    source, shape = _open(audit, options)
    config, given, shape_notes = source.config, None, list[str]()
    if options.chooses_heads:
        asked, shape = constraints_of(options), shape if audit else shape_for_engine(source, shape, options)
        (asked.count if options.max_ratio is None else asked.counts)(shape)
        for note in (shape_notes := shape.savings_notes()):
            runner.say(note)
    else:
        given, shape = _give_heads(source, options)
    compressed(Plan.of(config), options).apply(config)
    if given and not (given.has_local_heads or config.compression.is_compressed):
        raise StrataError("No head is local and nothing is compressed, so there is nothing to confirm.")
    if options.calibrated_code and not config.is_quantized:
        raise StrataError("--calibrated-code applies only to a low-bit cache. Pass --key-bits or --value-bits.")
    code, for_code = _code_to_calibrate(config, options)
    check_reads_quantized(config.layout.lag, shape.context)
    record = given.selection if given else audit
    maker = WindowMaker(source.tokenizer, shape.context, config.vocab_size, record.document_hashes if record else ())
    data, has_local_heads = text_of(options), given is None or given.has_local_heads
    if has_local_heads:
        is_given = (options.sinks, audit, given) != (None,) * 3
        shape = cover_system_prompt(source, shape, maker, data, is_given, sink_block(options))
    for note in check_for_engine(config, has_local_heads, options):
        runner.say(note)
        shape_notes.append(note)
    maker.beyond = unaffected_tokens(config, has_local_heads)
    check = check_for_choice(source, shape.context, options, given)
    texts = share_texts(maker, data, options, for_code, _count_rounds(shape, check, options))
    check.check_possible(texts.confirmation, options.seed)
    judged_before = earlier_report(source, Plan.of(config), options.plan) if given else None
    margin = options.verdict_margin
    if options.margin is None and judged_before and judged_before.perplexity:
        margin = judged_before.perplexity.margin
    confirmation = Confirmation(texts.confirmation, check, margin, judged_before)
    source.check_savable()
    notices, earlier = gather_credit(source), inherited_sections(source)
    subject = LoadedModel.load(source, shape, job.device, job.dtype)
    if audit and set(audit.backbone_sha256).isdisjoint(subject.backbone):
        raise StrataError(
            f"The audit was made for other weights ({audit.weights_sha256[:12]}; this model's are "
            f"{subject.weights[:12]}). Leave out --audit, or run `strata audit` on this model."
        )
    check_plan_weights(
        options.plan, given.selection if given else None, subject.weights, tensors_of(subject.converted.model)
    )

    if runner.progress:
        _forecast(subject, texts, audit or given, check, options, runner)
    campaigns = [own := run_campaign(0, subject, texts, audit or given, confirmation, options, runner)]
    for number in range(1, options.replications + 1):
        runner.say(f"Replication {number} of {options.replications}.")
        campaigns.append(run_campaign(number, subject, texts, None, confirmation, options, runner))
    replication = compare_campaigns([campaign.judged for campaign in campaigns]) if options.replications else None
    own.judged.plan.apply(config)

    read = {
        "confirmation": describe_documents(data, own.judged.windows),
        "calibration": own.audit.provenance.get("data", {}) if own.audit else {},
        "passed_over": dict(maker.passed_over),
    }
    if code is not None:
        coding = texts.calibration[0].auditing[:for_code]
        read["centers" if code == PLAIN else "code"] = describe_documents(texts.calibration_data, coding)
    if further := texts.calibration[0].further:
        read["search" if own.frontier else "refinement"] = describe_documents(texts.calibration_data, further)
    notes = text_notes(text_of(options), maker, texts.counts) + shape_notes + rank_notes(config, shape.context, options)
    notes += campaign_notes(own.frontier, replication)
    report = own.judged.report(job.device, read, notes, frontier=own.frontier, replication=replication, **earlier)
    report = report.noting([], maker.reading_notes)
    return own.judged.write(destination, advise(report, options, own.priced), notices | _records(campaigns))
