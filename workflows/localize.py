"""`strata localize`: one window for some heads, by an audit and a mixed-integer program, or as they are given."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from strata.convert.plan import check_plan_weights, tensors_of, with_window
from strata.convert.source import Source
from strata.corpus import Data, WindowMaker
from strata.defaults import MIN_DOCUMENTS, ROUNDS, ROUNDS_ABOVE
from strata.errors_strata import StrataError
from strata.eval.frontier import FrontierPoint, FrontierResult
from strata.eval.pair import check_reads_quantized
from strata.eval.report import Report
from strata.eval.tasks.prompts import count_questions
from strata.plan_strata import Plan
from strata.runtime.forecast import Cost
from strata.runtime.runner import Runner
from strata.selection.calibration import CALIBRATION_DOCUMENTS
from strata.selection.estimator import Estimator, estimating_cost
from strata.selection.headquotient.audit import AUDIT_FILE, Audit, read_audit
from strata.selection.headquotient.fisher import audit_costs
from strata.selection.headquotient.frontier import measure_point
from strata.selection.headquotient.program import Program, with_parts
from strata.selection.headquotient.refine import refine_plan, refinement_cost
from strata.selection.headquotient.select import Budget, also_chosen_on, select_plan
from strata.selection.search import Search, allowed_losses
from strata.selection.search_space import SearchSpace
from strata.selection.sensitivities import RECALL
from strata.selection.shape import HeadIndex
from strata.selection.validation import Trial
from strata.workflows.advice import advise
from strata.workflows.audit import take_audit
from strata.workflows.calibrating import with_calibration_record
from strata.workflows.compress import Chosen, Run, Strategy, compress
from strata.workflows.earlier import earlier_report
from strata.workflows.for_serving import check_for_engine, rank_notes
from strata.workflows.loading import (
    LoadedModel,
    choose_plan,
    choose_shape,
    compressed,
    cover_system_prompt,
    plan_in_shape,
    unaffected_tokens,
)
from strata.workflows.option_types import takes
from strata.workflows.options import LocalizeOptions
from strata.workflows.privacy import public_provenance
from strata.workflows.reporting import describe_documents
from strata.workflows.select import budget_of

TRIALS = 4  # of --max-ratio. A trial moves whole heads, so it takes more of them than one of `shrink`.
_SPARE = 1 / 3  # of what the margin allows. An estimate of KL can be half of the truth, and the interval needs room.


class GivenHeads(Strategy):
    """Those of --plan, or none, under the compression that the options ask for."""

    def __init__(self, options: LocalizeOptions) -> None:
        self.options, self.margin, self.notes = options, options.verdict_margin, list[str]()
        self.audit: Audit | None = None  # that the advice goes by

    def _settle_heads(self, source: Source) -> Sequence[str]:
        """Returns the hashes of the documents that chose them."""
        options = self.options
        base = plan_in_shape(source, choose_shape(source, options.context, options.window, options.sinks))
        if options.plan is None:
            plan = base.with_modes(None)
        else:
            plan = choose_plan(source, base, options.plan, options.context, options.fraction)
            plan = with_window(plan, options.window, options.sinks)
        self.shape = choose_shape(source, options.context, plan.local_windows[0], plan.sinks)
        self.given = plan
        return plan.used_documents

    def open(self, source: Source, data: Data, runner: Runner) -> WindowMaker:
        options, used = self.options, self._settle_heads(source)
        start = compressed(self.given or plan_in_shape(source, self.shape), options)
        has_local_heads = self.given is None or self.given.has_local_heads
        if not (has_local_heads or start.is_compressed):
            raise StrataError("No head is local and nothing is compressed, so there is nothing to confirm.")
        if options.calibrated_code and start.quantizer is None:
            raise StrataError("--calibrated-code applies only to a low-bit cache. Pass --key-bits or --value-bits.")
        # A plan file's calibration is kept, since the file records its documents.
        self.calibrates = start.quantizer is not None and (
            options.plan is None or start.quantizer.calibration is None or options.calibrated_code
        )
        check_reads_quantized(start.lag, self.shape.context)
        maker = WindowMaker(source.tokenizer, self.shape.context, source.config.vocab_size, used)
        if has_local_heads:
            is_given = (options.sinks, options.audit, self.given) != (None, None, None)
            self.shape = cover_system_prompt(source, self.shape, maker, data, is_given)
            start = start.with_fields(sink_tokens=self.shape.sink_tokens)
        check_for_engine(start, options)
        for note in self.notes:
            runner.say(note)
        maker.beyond, self.start = unaffected_tokens(start, has_local_heads), start
        self.kept_tokens = 0.6 if has_local_heads else 1.0
        self.earlier = earlier_report(source, self.start, options.plan) if self.given else None
        if options.margin is None and self.earlier and self.earlier.perplexity:
            self.margin = self.earlier.perplexity.margin
        return maker

    def documents(self) -> tuple[Sequence[int], Sequence[int]]:
        wanted = min(self.options.calibration_documents, CALIBRATION_DOCUMENTS) if self.calibrates else 0
        return [wanted, 0], [min(wanted, 1), 0]

    def check_weights(self, model: LoadedModel) -> None:
        selection = self.given.selection if self.given else None
        check_plan_weights(self.options.plan, selection, model.weights, tensors_of(model.converted.model))

    def costs(self, run: Run) -> list[Cost]:
        return []

    def _compressed(self, plan: Plan, calibration: Any) -> Plan:
        plan = plan.compressed_as(self.start)
        return plan if calibration is None else plan.with_fields(calibration=calibration, key_centers=None)

    def _chosen(self, plan: Plan, run: Run, calibration: Any) -> Chosen:
        plan, texts = self._compressed(plan, calibration), dict[str, Any](calibration={})
        if calibration is not None:
            windows = run.texts.first[:CALIBRATION_DOCUMENTS]
            plan = with_calibration_record(plan, run.model.dense, windows, self.shape.context, run.seed)
            texts["code"] = describe_documents(run.data, windows)
        return Chosen(plan, texts=texts, notes=self.notes + rank_notes(plan, self.shape.context, self.options))

    def choose(self, run: Run, calibration: Any) -> Chosen:
        assert self.given is not None
        return self._chosen(self.given, run, calibration)

    def finish(self, report: Report) -> Report:
        return advise(report, self.options, self.audit)


class Localizing(GivenHeads):
    """The audit leaves the compression out, and a search and the verdict measure it."""

    def __init__(self, options: LocalizeOptions) -> None:
        super().__init__(options)
        self.asked, self.searches, given = budget_of(options), options.max_ratio is not None, options.audit
        self.given_audit = given if given is None or isinstance(given, Audit) else read_audit(given)

    def _settle_heads(self, source: Source) -> Sequence[str]:
        """An audit holds for one context, window and number of sinks, so it brings them along."""
        options, audit = self.options, self.given_audit
        flags = {"--context": options.context, "--window": options.window, "--sinks": options.sinks}
        if audit is None:
            self.shape = choose_shape(source, *flags.values())
        else:
            audited = audit.shape.context, audit.shape.local_window, audit.shape.sink_tokens
            for (flag, asked), value in zip(flags.items(), audited, strict=True):
                if asked not in (None, value):
                    raise StrataError(
                        f"The audit was made with {flag} {value}, not {asked}. Leave out {flag}, or --audit."
                    )
            found = HeadIndex.of(source.config.plan, audit.shape.context)
            if (found.layers, found.kv_heads, found.rows) != (
                audit.shape.layers,
                audit.shape.kv_heads,
                audit.shape.rows,
            ):
                raise StrataError(
                    f"The audit was made for another model: it has {audit.shape.describe()}, and {source.location} "
                    f"has {found.describe()}."
                )
            self.shape = choose_shape(source, *audited)
        (self.asked.counts if self.searches else self.asked.count)(self.shape)
        self.notes += self.shape.savings_notes()
        return audit.document_hashes if audit else ()

    def _rounds(self, has_users_questions: bool) -> int:
        """Around the plan. The audit holds well for a small plan, but knows no question of the user's."""
        options, heads = self.options, self.shape.heads
        if options.selection_rounds is not None or not options.allows_rounds:
            return options.selection_rounds or 0
        if self.searches or ROUNDS_ABOVE * heads < self.asked.count(self.shape) < heads:
            return ROUNDS
        return int(has_users_questions and options.calibration_questions > 0)

    def documents(self) -> tuple[Sequence[int], Sequence[int]]:
        options, runs = self.options, self.options.replications + 1
        wanted = [options.calibration_documents, options.further_documents] * runs
        least = [1, min(options.further_documents, MIN_DOCUMENTS)] * runs
        if self.given_audit is not None:  # beside it, the rounds take documents only if there are any to spare
            (for_calibration, _), (least[0], _) = super().documents()
            wanted[0] = wanted[0] if self._rounds(options.tasks is not None) else for_calibration
        return wanted, least

    def check_weights(self, model: LoadedModel) -> None:
        if (audit := self.given_audit) and set(audit.backbone_sha256).isdisjoint(model.backbone):
            raise StrataError(
                f"The audit was made for other weights ({audit.weights_sha256[:12]}; this model's are "
                f"{model.weights[:12]}). Leave out --audit, or run `strata audit` on this model."
            )

    def _estimating(self, run: Run) -> tuple[int, Trial | None]:
        """The rounds, and what they and a search measure on."""
        windows, given = run.texts.first or (run.texts.further if self.searches else ()), run.supply.given
        rounds = self._rounds(bool(given and given.calibration)) if windows else 0
        if not (rounds or self.searches):
            return 0, None
        return rounds, run.trial(run.model.dense.plan, self.shape.context, windows, self.options, self.searches)

    def costs(self, run: Run) -> list[Cost]:
        dense, (first, further), (rounds, trial) = run.model.dense.plan, run.texts, self._estimating(run)
        costs = [] if self.given_audit else audit_costs(dense, first, self.options.recall_probes)
        if rounds and trial:
            costs.append(replace(estimating_cost(dense, trial.calibration, rounds, with_text=False), is_optional=True))
        if self.searches and trial:
            cost, lengths = trial.cost(f"measure about {TRIALS} plans", TRIALS), [len(doc.tokens) for doc in further]
            return [*costs, replace(cost, dense=[*cost.dense, *lengths], planned=[*cost.planned, *lengths * TRIALS])]
        return [*costs, refinement_cost(further)] if further else costs

    def _solve(self, run: Run, audit: Audit, asked: Budget, count: int) -> Plan:
        """The solver has a time limit, so processes may find different plans."""
        if run.texts.further and not self.searches:
            plan = refine_plan(audit, asked, run.model.dense, run.texts.further, run.runner, run.seed)
        else:
            plan = select_plan(audit, asked, count, run.seed)
        return run.runner.processes.agreed(plan)

    def _search(self, run: Run, audit: Audit, calibration: Any) -> tuple[Plan, Audit, list[FrontierPoint]]:
        """The plan, the audit with the parts that chose it, and the plans that were measured."""
        model, further, (rounds, trial) = run.model, run.texts.further, self._estimating(run)
        if trial is None or not (self.searches or audit.recall.parts or trial.calibration.estimating):
            return self._solve(run, audit, self.asked, self.asked.count(self.shape)), audit, []
        data, plans, points = trial.calibration, dict[bytes, Plan](), list[FrontierPoint]()
        space, allowed = SearchSpace.of_one_window(model.dense.plan, data.planter.length), allowed_losses(self.margin)
        estimator = Estimator(
            dense=model.dense, space=space, data=data, runner=run.runner, allowed=allowed, fisher=audit.costs()
        )
        estimator.start_from(audit.recall.parts, audit.recall.probes)
        asked = self.asked if self.searches else replace(self.asked, spare_kl=_SPARE * math.log(self.margin))
        exactly = partial(self._solve, run)
        program = partial(Program, audit=audit, asked=asked, searches=self.searches, solve_exactly=exactly, plans=plans)

        def measure(chosen: np.ndarray) -> np.ndarray:
            plan = plans[chosen.tobytes()]
            comparison = replace(
                trial.text, pair=model.pair_under(self._compressed(plan, calibration)), windows=further
            )
            goal: dict[str, Any] = {"margin": self.margin, "documents": run.confirmation_documents}
            point, losses = measure_point(plan, self.shape, comparison, trial, can_copy=estimator.can_copy, **goal)
            points.append(point)
            return losses

        search = Search(estimator, program, measure, rounds, tries_early=False, most_trials=TRIALS)
        if self.searches and not rounds and data.estimating:
            estimator.estimate_around(space.source)
        chosen = search.smallest() if self.searches else search.of_size(0)
        read = [*data.windows, *further] if self.searches else data.windows
        plan = also_chosen_on(plans[chosen.tobytes()], read, data.question_hashes)
        assert plan.selection is not None
        count = sum(map(count_questions, data.estimating))
        asked_on = f" on {count} prompts" if count else ""
        method = f"; heads estimated{asked_on} in {rounds} {'round' if rounds == 1 else 'rounds'} around the plan"
        recall = max(1 - float(search.sensitivities.losses(chosen)[RECALL]), 0.0) if estimator.can_copy else None
        record = replace(
            plan.selection,
            method=plan.selection.method + (method if rounds else ""),
            estimated_recall=recall,
            min_recall=None,
        )
        return replace(plan, selection=record), with_parts(audit, estimator.sensitivities, as_shares=True), points

    def choose(self, run: Run, calibration: Any) -> Chosen:
        options, (first, further) = self.options, run.texts
        audit = self.given_audit if run.number == 0 else None
        audit = audit or take_audit(run.model, run.data, first, run.runner, options.recall_probes, run.seed)
        plan, estimated, points = self._search(run, audit, calibration)
        self.audit = self.audit or estimated
        chosen, stored = (
            self._chosen(plan, run, calibration),
            replace(audit, provenance=public_provenance(audit.provenance)),
        )
        chosen.files[AUDIT_FILE] = f"{json.dumps(stored.to_stored())}\n".encode()
        chosen.texts["calibration"] = audit.provenance.get("data", {})
        if further:
            chosen.texts["search" if self.searches else "refinement"] = describe_documents(run.data, further)
        if self.searches:
            chosen.sections["frontier"] = FrontierResult(self.margin, len(further), points)
        if self.searches and not any(point.passed for point in points):
            chosen.notes.append(
                f"No plan kept {self.margin}, recall and answers in the search, so this is the smallest one."
            )
        return chosen


@takes(LocalizeOptions)
def localize(options: LocalizeOptions) -> Report:
    """Make some KV heads of `model` local and compress its cache as asked, confirm that, and write it to `out`.

    `data` and `calibration_data` may also be datasets or lists.
    A verdict that did not pass is no error: the folder is written, and `report.verdict.passed` is False.

    Raises:
        StrataError: On bad input. Nothing is written then.
    """
    return compress(options, Localizing(options) if options.chooses_heads else GivenHeads(options))
