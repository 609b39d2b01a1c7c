"""How `localize` and `shrink` end: a final plan is confirmed once, reported and written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from strata.convert.output import Destination
from strata.convert.plan import Plan
from strata.corpus import Window, Windows
from strata.defaults import MIN_DOCUMENTS
from strata.eval.checks.perplexity import confirm_perplexity
from strata.eval.checks.recall import confirm_recall
from strata.eval.kv_size import kv_size
from strata.eval.report import Report
from strata.runtime.device import dtype_name
from strata.runtime.runner import Runner
from strata.workflows.forecast import Forecast
from strata.workflows.loading import LoadedModel
from strata.workflows.questions import TasksCheck
from strata.workflows.reporting import adapter_notes, describe_source, provenance, recall_notes, write_folder
from strata.workflows.verdict import conclude, with_open_results


@dataclass(frozen=True, eq=False)
class Judged:
    subject: LoadedModel
    plan: Plan
    seed: int
    windows: Sequence[Window]  # those that could show a loss of this plan
    results: Report  # the checks and their verdict

    def report(self, device: torch.device, read: dict[str, Any], notes: list[str], **sections: Any) -> Report:
        """`read` describes the text, and `notes` are the command's own."""
        subject, results = self.subject, self.results
        facts = provenance(describe_source(subject.source), subject.weights, self.plan, device) | results.provenance
        facts |= {"seed": self.seed, "dtype": dtype_name(subject.converted.model.dtype), "data": read | facts["data"]}
        notes = notes + results.notes + adapter_notes(subject.source.config)
        return replace(results, provenance=facts, selection=self.plan.selection, notes=notes, **sections)

    def write(self, destination: Destination, report: Report, files: Mapping[str, bytes]) -> Report:
        return write_folder(destination, self.subject.converted, self.plan, report, files)


@dataclass(frozen=True, eq=False)
class Confirmation:
    """The checks of a verdict, on text that chose nothing."""

    windows: Sequence[Window]
    check: TasksCheck
    margin: float
    earlier: Report | None = None  # of a plan that was given

    def foresee(self, forecast: Forecast, local: float) -> None:
        forecast.perplexity(self.windows, local)
        forecast.recall(self.windows, MIN_DOCUMENTS, local)
        forecast.tasks(self.check, self.windows, local)

    def run(self, subject: LoadedModel, plan: Plan, runner: Runner, seed: int) -> Judged:
        """Leaves the model under `plan`."""
        pair, config, context = subject.pair_under(plan), subject.source.config, subject.shape.context
        windows = Windows(window for window in self.windows if window.reach - 1 > pair.candidate.intact_tokens)
        perplexity = confirm_perplexity(pair, windows, runner, margin=self.margin, seed=seed)
        retrieval = confirm_recall(
            pair, windows, subject.vocabulary, runner, documents=MIN_DOCUMENTS, seed=seed, context=context
        )
        notes = recall_notes(retrieval)
        if unseen := len(self.windows) - len(windows):
            notes.append(f"{unseen} documents are not counted: the plan sees them whole.")
        kv = kv_size(config, context, subject.stored_dtype)
        results = Report(kv=kv, provenance={}, perplexity=perplexity, retrieval=retrieval, notes=notes)
        results = self.check.run(pair, windows, retrieval, runner, seed).added_to(results)
        if self.earlier and self.earlier.provenance["plan_sha256"] == plan.sha256:
            results = with_open_results(results, self.earlier)
        return Judged(subject, plan, seed, windows, conclude(results, config))
