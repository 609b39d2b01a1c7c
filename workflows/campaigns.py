"""A campaign is one audit, selection and confirmation. Replications repeat it on text of their own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from strata.configuration_strata import GLOBAL
from strata.convert.plan import Plan, Selection
from strata.corpus import Data, Window, WindowMaker, split_corpus
from strata.eval.kv_size import KVResult, kv_size
from strata.eval.perplexity import PerplexityResult, confirm_perplexity
from strata.eval.recall import RetrievalResult, confirm_retrieval
from strata.eval.report import CampaignResult, FrontierResult, ReplicationResult, Verdict
from strata.eval.runner import Runner
from strata.eval.statistics import MIN_DOCUMENTS
from strata.selection.audit import Audit
from strata.selection.key_centers import CENTER_DOCUMENTS, calibrate_centers
from strata.selection.search import Search, refine_plan
from strata.selection.select import also_chosen_on, select_plan
from strata.workflows.auditing import take_audit
from strata.workflows.options import other_part
from strata.workflows.selection_options import LocalizeOptions
from strata.workflows.subject import Subject
from strata.workflows.verdict import judge


class Calibration(NamedTuple):
    """One campaign's own documents. Each part is empty where it is not needed."""

    auditing: Sequence[Window]  # the first few also center the keys
    further: Sequence[Window]  # for a search or a refinement


@dataclass(frozen=True, eq=False)
class Texts:
    confirmation: Sequence[Window]
    calibration: list[Calibration]  # one for each campaign
    calibration_data: Data
    counts: dict[str, tuple[int, int]]  # for each purpose, the documents found and those asked for


def share_texts(maker: WindowMaker, options: LocalizeOptions, centers_keys: bool) -> Texts:
    """No document serves twice. A short supply gives each part its least, and the rest in proportion."""
    wanted = np.tile([options.calibration_documents, options.further_documents], options.replications + 1)
    if options.audit is not None or not options.chooses_heads:
        wanted[0] = min(wanted[0], CENTER_DOCUMENTS) if centers_keys else 0
    least = np.minimum(wanted, np.tile([1, MIN_DOCUMENTS], options.replications + 1))
    other = other_part(options.text, options.calibration_data, options.calibration_split, options.calibration_config)
    confirmation, pool = split_corpus(
        maker,
        options.text,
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
    return Texts(confirmation, list(map(Calibration, parts[::2], parts[1::2])), other or options.text, counts)


@dataclass(frozen=True, eq=False)
class Campaign:
    seed: int
    audit: Audit | None  # None if the heads were given
    plan: Plan
    frontier: FrontierResult | None
    kv: KVResult
    perplexity: PerplexityResult
    retrieval: RetrievalResult
    verdict: Verdict


def _record_centers(plan: Plan, subject: Subject, windows: Sequence[Window], seed: int) -> Plan:
    """No confirmation may take the documents that centered the keys, even if the heads came with no record."""
    if plan.selection is None:
        share, context = float(np.mean(np.ravel(plan.head_modes) != GLOBAL)), subject.shape.context
        record = Selection("heads as given", share, None, seed, context, subject.weights, [], subject.backbone)
        plan = replace(plan, selection=record)
    return also_chosen_on(plan, windows)


def run_campaign(
    number: int, subject: Subject, texts: Texts, given: Audit | Plan | None, options: LocalizeOptions, runner: Runner
) -> Campaign:
    """Leaves the model under the campaign's plan. The confirmation's text is not scored until that plan is final.

    The model has its compression already. The audit leaves that out, and a search and the confirmation measure it.
    """
    seed, (auditing, further), frontier = options.seed + number, texts.calibration[number], None
    config, centering = subject.source.config, auditing[:CENTER_DOCUMENTS]
    if config.compression.is_packed:
        config.key_centers = calibrate_centers(subject.dense, centering, runner)
    if isinstance(given, Plan):
        audit, plan = None, given
    else:
        audit = given or take_audit(subject, texts.calibration_data, auditing, runner, options.recall_probes, seed)
        if options.max_ratio is not None:
            goal = options.max_ratio, len(texts.confirmation)
            search = Search(audit, options, subject.pair_under, further, subject.vocabulary, runner, seed, *goal)
            plan, frontier = search.run()
        elif further:
            plan = refine_plan(audit, options, subject.dense, further, runner, seed)
        else:
            plan = select_plan(audit, options, options.count(subject.shape), seed)
    plan = replace(plan, compression=config.compression, key_centers=config.key_centers)
    if config.compression.is_packed:
        plan = _record_centers(plan, subject, centering, seed)
    pair, windows = subject.pair_under(plan), texts.confirmation
    perplexity = confirm_perplexity(pair, windows, runner, margin=options.verdict_margin, seed=seed)
    retrieval = confirm_retrieval(pair, windows, subject.vocabulary, runner, documents=MIN_DOCUMENTS, seed=seed)
    kv = kv_size(config, subject.shape.context, subject.stored_dtype)
    verdict = judge(kv, perplexity, retrieval)
    assert verdict is not None
    return Campaign(seed, audit, plan, frontier, kv, perplexity, retrieval, verdict)


def compare_campaigns(campaigns: Sequence[Campaign]) -> ReplicationResult:
    local = np.array([np.ravel(campaign.plan.head_modes) != GLOBAL for campaign in campaigns], dtype=int)
    rows = [
        CampaignResult(
            seed=campaign.seed,
            plan_sha256=campaign.plan.sha256,
            local_heads=int(heads.sum()),
            ratio=campaign.perplexity.ratio,
            interval=campaign.perplexity.interval,
            retained=campaign.retrieval.retained,
            passed=campaign.verdict.passed,
            reasons=campaign.verdict.reasons,
        )
        for campaign, heads in zip(campaigns, local, strict=True)
    ]
    return ReplicationResult(rows, (local @ local.T).tolist(), int(local.all(0).sum()))
