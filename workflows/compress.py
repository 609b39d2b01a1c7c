"""The pipeline of `shrink` and `localize`: load, split, calibrate, search, evaluate, write."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from strata.convert.output import Destination
from strata.convert.plan import plan_files
from strata.convert.save import gather_credit
from strata.convert.source import Source
from strata.corpus import Data, Window, WindowMaker, Windows, split_comparably
from strata.defaults import MIN_DOCUMENTS
from strata.errors_strata import StrataError
from strata.eval.checks.base import Check, Comparison
from strata.eval.checks.perplexity import PerplexityCheck
from strata.eval.evaluate import costs_of, evaluate
from strata.eval.kv_size import kv_size
from strata.eval.pair import Pair
from strata.eval.report import CampaignResult, ReplicationResult, Report
from strata.eval.retention import ERROR
from strata.eval.tasks.question_set import QuestionSet
from strata.eval.tasks.supply import Supply
from strata.plan_strata import GLOBAL, Plan
from strata.runtime.device import dtype_name
from strata.runtime.forecast import Cost, say_forecast
from strata.runtime.runner import Runner
from strata.runtime.store import digest
from strata.selection.calibration import CALIBRATION_DOCUMENTS, calibrate, calibration_cost
from strata.selection.calibration_set import CalibrationSet
from strata.selection.shape import HeadIndex
from strata.selection.validation import Trial
from strata.workflows.earlier import with_open_results
from strata.workflows.evaluation import context_checks, read_questions, supply_of, text_of_questions
from strata.workflows.loading import Job, LoadedModel, inherited_sections, open_model, other_part, text_of
from strata.workflows.options import CompressOptions
from strata.workflows.reporting import describe_documents, describe_source, provenance, text_notes, write_folder
from strata.workflows.second_try import FIRST_ERROR, SECOND_ERROR, Reserve, keep_back, needs_larger_cache, share_out

_ENOUGH_TOKENS = 32_000  # scored ones. Perplexity's interval is then well within what the search leaves for it.


class Texts(NamedTuple):
    """The calibration documents of one run. A part is empty where it is not needed."""

    first: Sequence[Window]
    further: Sequence[Window]  # to validate or to refine plans on


@dataclass(frozen=True, kw_only=True, eq=False)
class Run:
    """One selection and its verdict. A replication is another run, with its own seed and calibration text."""

    number: int
    model: LoadedModel
    data: Data  # that `texts` are of
    texts: Texts
    supply: Supply
    confirmation_documents: int
    runner: Runner
    seed: int

    def trial(
        self, start: Plan, context: int, windows: Sequence[Window], options: CompressOptions, validates: bool
    ) -> Trial:
        """On the contexts that `windows` give, for plans with the shortest window and the sinks of `start`."""
        pair = Pair(self.model.dense, self.model.dense.under(start))
        facts: dict[str, Any] = {"vocabulary": self.model.vocabulary, "runner": self.runner, "seed": self.seed}
        text = Comparison(pair=pair, windows=windows, context=context, **facts)
        counts = options.recall_probes, options.calibration_questions
        return Trial(CalibrationSet.of(self.supply, text, *counts, validates), text)


@dataclass(frozen=True, eq=False)
class Chosen:
    plan: Plan
    files: dict[str, bytes] = field(default_factory=dict)  # that serve other sizes
    sections: dict[str, Any] = field(default_factory=dict)  # of the report
    texts: dict[str, Any] = field(default_factory=dict)  # for its provenance
    notes: list[str] = field(default_factory=list)


class Strategy(ABC):
    """How a command chooses its plan. The pipeline calls these in their order, and each may refuse the input."""

    shape: HeadIndex
    start: Plan  # with the shape's window and sinks, and any heads and compression that are not chosen
    margin: float
    calibrates: bool  # a quantizer
    kept_tokens: float  # the share that the plan's mean head will keep, for the forecast
    given: Plan | None = None  # whose heads are settled
    earlier: Report | None = None  # on that plan
    fits_context_to_text = False  # in place of the default context
    may_grow = False  # the cache, if the first plan does not pass

    @abstractmethod
    def open(self, source: Source, data: Data, runner: Runner) -> WindowMaker:
        """Settle the context, the shortest window and the sinks. Returns what reads documents for those."""

    @abstractmethod
    def documents(self) -> tuple[Sequence[int], Sequence[int]]:
        """How many each part of each run's `Texts` wants, and the fewest that it can do with."""

    def fit(self, confirmation: Sequence[Window], maker: WindowMaker) -> None:  # noqa: B027
        """Once the text is known."""

    @abstractmethod
    def check_weights(self, model: LoadedModel) -> None: ...

    @abstractmethod
    def costs(self, run: Run) -> list[Cost]: ...

    @abstractmethod
    def choose(self, run: Run, calibration: Any) -> Chosen:
        """On calibration text alone."""

    def larger(self, first: Report) -> Chosen | None:
        """A plan for the second try. All that it takes from the `first` report is which text is used up."""
        return None

    @abstractmethod
    def finish(self, report: Report) -> Report:
        """With what follows from the verdict, such as the next command if that failed."""


def _split(
    maker: WindowMaker, data: Data, other: Data | None, strategy: Strategy, options: CompressOptions
) -> tuple[Windows, list[Texts]]:
    """No document serves twice. A short supply gives each part its least, and the rest in proportion."""
    wanted, least = map(np.array, strategy.documents())
    confirmation, pool = split_comparably(
        maker,
        data,
        other,
        confirm=options.verdict_documents,
        calibrate=int(wanted.sum()),
        at_least=MIN_DOCUMENTS,
        calibrate_at_least=int(least.sum()),
    )
    spare = np.cumsum([0, *(wanted - least)])
    sizes = least + np.diff(spare * (len(pool) - least.sum()) // max(spare[-1], 1))
    parts = [pool[start:end] for start, end in pairwise(accumulate(sizes.tolist(), initial=0))]
    return confirmation, list(map(Texts, parts[::2], parts[1::2]))


def _questions(source: Source, strategy: Strategy, options: CompressOptions) -> QuestionSet | None:
    """As with documents, questions that chose a given plan are skipped."""
    plan = strategy.given
    read = partial(read_questions, source, strategy.start, options, has_local_heads=not plan or plan.has_local_heads)
    if options.tasks is None:
        if options.calibration_tasks is not None:
            raise StrataError("--calibration-tasks chooses a plan, and --tasks must then confirm it. Give both.")
        return None
    questions = read(options.tasks, used=plan.used_documents if plan else ())
    if options.calibration_tasks is None:
        return questions if plan else questions.set_aside()
    return questions.calibrated_on(read(options.calibration_tasks, flag="--calibration-tasks"))


def _texts(options: CompressOptions, data: Data, given: QuestionSet | None, beyond: int) -> tuple[Data, Data | None]:
    """To confirm on, and any other to calibrate on. Without --data, prompts give the text, if they are enough."""
    other = other_part(data, options.calibration_data, options.calibration_split, options.calibration_config)
    if given is None or options.data is not None:
        return data, other
    if (prompts := text_of_questions(given.name, given.confirmation, 2 * beyond)) is None:
        return data, other
    return prompts, other or text_of_questions(given.name, given.calibration, 2 * beyond, least=2) or data


@dataclass(frozen=True, kw_only=True, eq=False)
class Inputs:
    """All that can be read, and refused, without the weights."""

    source: Source
    maker: WindowMaker
    data: Data
    calibration_data: Data
    confirmation: Windows
    texts: list[Texts]
    supply: Supply
    reserve: Reserve | None


def read_inputs(options: CompressOptions, strategy: Strategy, runner: Runner) -> Inputs:
    source, data = open_model(options), text_of(options)
    maker = strategy.open(source, data, runner)
    questions = _questions(source, strategy, options)
    shares = share_out(questions) if questions and strategy.may_grow else None
    first, second = shares or (questions, None)
    given, (data, other) = data, _texts(options, data, first, maker.beyond or 0)
    if options.data is None and data is given and strategy.fits_context_to_text:  # which is then the built-in one
        strategy.fits_context_to_text = False
        maker = strategy.open(source, data, runner)
    confirmation, texts = _split(maker, data, other, strategy, options)
    strategy.fit(confirmation, maker)
    reserve = None
    if strategy.may_grow and (second or not questions):
        spare: Data | None = data
        if second and data is not given:  # each try reads its own prompts as text
            spare = text_of_questions(second.name, second.confirmation, 2 * (maker.beyond or 0))
        reserve = keep_back(maker, spare, confirmation, second)
    supply = supply_of(source, options, first if reserve else questions)
    context_checks(supply, options)  # which refuses options that leave the questions unasked
    source.check_savable()
    return Inputs(
        source=source,
        maker=maker,
        data=data,
        calibration_data=other or data,
        confirmation=confirmation,
        texts=texts,
        supply=supply,
        reserve=reserve,
    )


def _checks(supply: Supply, strategy: Strategy, options: CompressOptions) -> list[Check]:
    enough = None if options.documents else _ENOUGH_TOKENS
    return [PerplexityCheck(strategy.margin, enough_tokens=enough), *context_checks(supply, options)]


class Work(NamedTuple):
    """The runs, and what confirms their plans."""

    runs: list[Run]
    checks: list[Check]
    comparison: Comparison

    @classmethod
    def of(
        cls, inputs: Inputs, model: LoadedModel, strategy: Strategy, options: CompressOptions, runner: Runner
    ) -> "Work":
        shared: dict[str, Any] = {"model": model, "data": inputs.calibration_data, "supply": inputs.supply}
        shared |= {"runner": runner, "confirmation_documents": len(inputs.confirmation)}
        runs = [
            Run(number=number, texts=part, seed=options.seed + number, **shared)
            for number, part in enumerate(inputs.texts)
        ]
        comparison = Comparison(
            pair=Pair(model.dense, model.dense.under(strategy.start)),
            windows=inputs.confirmation,
            context=strategy.shape.context,
            vocabulary=model.vocabulary,
            runner=runner,
            error=FIRST_ERROR if inputs.reserve else ERROR,
        )
        inputs.supply.check_has_questions(comparison)
        return cls(runs, _checks(inputs.supply, strategy, options), comparison)

    def costs(self, strategy: Strategy) -> list[Cost]:
        """Of one run."""
        run, context = self.runs[0], self.comparison.context
        windows = run.texts.first[:CALIBRATION_DOCUMENTS]
        calibrating = [calibration_cost(run.model.dense, windows, context)] if strategy.calibrates else []
        return calibrating + strategy.costs(run) + costs_of(self.checks, self.comparison)


def _confirm(run: Run, plan: Plan, work: Work, job: Job, data: Data) -> Report:
    """On the documents that could show a loss of this plan."""
    model, pair, comparison, processes = run.model, run.model.pair_under(plan), work.comparison, run.runner.processes
    processes.check_same("plan", plan.sha256)
    windows = Windows(window for window in comparison.windows if window.reach - 1 > pair.candidate.intact_tokens)
    facts = provenance(describe_source(model.source), model.weights, plan, job.device, processes.count)
    texts = {"confirmation": describe_documents(data, windows)}
    facts |= {"seed": run.seed, "dtype": dtype_name(model.converted.model.dtype), "data": texts}
    kv = kv_size(model.source.config, pair.candidate.plan, comparison.context, model.stored_dtype)
    report = Report(kv=kv, provenance=facts, selection=plan.selection, **inherited_sections(model.source))
    if unseen := len(comparison.windows) - len(windows):
        report = report.noting([f"{unseen} documents are not counted: the plan sees them whole."])
    return evaluate(report, work.checks, replace(comparison, pair=pair, windows=windows, seed=run.seed))


def _second_try(
    first: Report, inputs: Inputs, work: Work, strategy: Strategy, options: CompressOptions, job: Job
) -> tuple[Chosen, Report] | None:
    """A larger cache on the text that was kept back, if that could pass where the first plan did not."""
    if inputs.reserve is None or not needs_larger_cache(first) or (chosen := strategy.larger(first)) is None:
        return None
    assert first.verdict is not None
    note = f"A first plan, {first.kv.times_smaller:.2f} times smaller, did not pass. {' '.join(first.verdict.reasons)}"
    job.runner.say(f"{note} Confirming a larger cache, on other text.")
    checks = _checks(supply_of(inputs.source, options, inputs.reserve.questions), strategy, options)
    comparison = replace(work.comparison, windows=inputs.reserve.windows, error=SECOND_ERROR)
    run = replace(work.runs[0], seed=options.seed + 1)  # which plants other facts
    report = _confirm(run, chosen.plan, Work([run], checks, comparison), job, inputs.reserve.data)
    return chosen, report.noting([f"{note} This one is confirmed on other text."])


def _replication(plans: Sequence[Plan], reports: Sequence[Report]) -> ReplicationResult:
    local, rows = np.array([[mode != GLOBAL for mode in chain(*plan.head_modes)] for plan in plans], dtype=int), []
    for plan, report, heads in zip(plans, reports, local, strict=True):
        ppl, recall, verdict = report.perplexity, report.retrieval, report.verdict
        assert ppl and recall and verdict  # noqa: PT018
        figures = ppl.ratio, ppl.interval, recall.retained, verdict.passed, verdict.reasons
        rows.append(CampaignResult(report.provenance["seed"], plan.sha256, int(heads.sum()), *figures))
    return ReplicationResult(rows, (local @ local.T).tolist(), int(local.all(0).sum()))


def _with_replications(
    report: Report, files: dict[str, bytes], runs: Sequence[tuple[Chosen, Report]]
) -> tuple[Report, dict[str, bytes]]:
    """Each one's audit can serve another budget, and its plan can be applied."""
    if len(runs) == 1:
        return report, files
    for chosen, judged in runs[1:]:
        folder = f"replications/seed-{judged.provenance['seed']}/"
        files = files | {folder + name: content for name, content in (chosen.files | plan_files(chosen.plan)).items()}
    result = _replication([chosen.plan for chosen, _ in runs], [judged for _, judged in runs])
    if failed := sum(not campaign.passed for campaign in result.campaigns[1:]):
        note = f"{failed} of {len(runs) - 1} replications failed. The verdict speaks for this folder's plan alone."
        report = report.noting([note])
    return replace(report, replication=result), files


def compress(options: CompressOptions, strategy: Strategy) -> Report:
    """Choose a plan by `strategy`, confirm it once on text that chose nothing, and write the model's folder."""
    job = Job.start(options, distributed=True)
    destination, runner, processes = job.claim_if_asked(Destination, options.out), job.runner, job.runner.processes

    # Split the text. Everything that can be refused without the weights comes before them.
    inputs = read_inputs(options, strategy, runner)
    data, maker, confirmation, texts = inputs.data, inputs.maker, inputs.confirmation, inputs.texts
    notices, context = gather_credit(inputs.source), strategy.shape.context
    documents = [*confirmation, *chain(*chain(*texts))]
    processes.check_same("documents", digest([window.tokens_sha256 for window in documents]))

    # Load, and say what the rest will take.
    model = LoadedModel.load(
        inputs.source, strategy.shape, job.device, job.dtype, keeps_bfloat16=True, may_spread=job.may_spread
    )
    processes.check_same("weights, dtype or seed", (model.dense.key, options.seed))
    strategy.check_weights(model)
    work = Work.of(inputs, model, strategy, options, runner)
    if runner.progress:
        say_forecast(work.costs(strategy), model.dense, context, runner, strategy.kept_tokens, repeats=len(work.runs))

    # Calibrate, search, evaluate.
    results = []
    for run in work.runs:
        if run.number:
            runner.say(f"Replication {run.number} of {len(work.runs) - 1}.")
        calibrating = run.texts.first[:CALIBRATION_DOCUMENTS]
        calibration = calibrate(model.dense, calibrating, context, runner) if strategy.calibrates else None
        chosen = strategy.choose(run, calibration)
        results.append((chosen, _confirm(run, chosen.plan, work, job, data)))
    results[0] = _second_try(results[0][1], inputs, work, strategy, options, job) or results[0]

    # Write the first run's plan: picking the best would bias its interval.
    chosen, report = results[0]
    wanted, found = sum(strategy.documents()[0]), sum(len(part) for parts in texts for part in parts)
    notes = text_notes(
        data, maker, {"confirm": (len(confirmation), options.verdict_documents), "calibrate": (found, wanted)}
    )
    if inputs.source.config.programs:
        notes.append(
            "The graph adapter was trained under another plan. `strata eval semantic` checks it under this one."
        )
    described = report.provenance["data"] | chosen.texts | {"passed_over": dict(maker.passed_over)}
    report = replace(report, provenance=report.provenance | {"data": described}, **chosen.sections)
    report = replace(report, notes=notes + chosen.notes).noting(report.notes, maker.reading_notes)
    if strategy.earlier and strategy.earlier.provenance["plan_sha256"] == chosen.plan.sha256:
        report = with_open_results(report, strategy.earlier)
    report, files = _with_replications(report, notices | chosen.files, results)
    if destination is not None:
        report = write_folder(destination, model.converted, chosen.plan, strategy.finish(report), files)
    return processes.agreed(report)
