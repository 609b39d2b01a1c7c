"""How `localize` and `shrink` end: a final plan is confirmed once, reported and written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from strata.convert.output import Destination
from strata.convert.plan import Plan
from strata.corpus import Window
from strata.defaults import MIN_DOCUMENTS
from strata.eval.device import dtype_name
from strata.eval.kv_size import KVResult, kv_size
from strata.eval.perplexity import PerplexityResult, confirm_perplexity
from strata.eval.recall import RecallResult, confirm_recall
from strata.eval.report import Report, Verdict
from strata.eval.runner import Runner
from strata.workflows.forecast import Forecast
from strata.workflows.loading import Subject
from strata.workflows.questions import Checked, TasksCheck
from strata.workflows.reporting import adapter_notes, describe_source, judge, provenance, recall_notes, write_folder


@dataclass(frozen=True, eq=False)
class Judged:
    subject: Subject
    plan: Plan
    seed: int
    kv: KVResult
    perplexity: PerplexityResult
    retrieval: RecallResult
    tasks: Checked
    verdict: Verdict

    def report(self, device: torch.device, read: dict[str, Any], notes: list[str], **sections: Any) -> Report:
        """`read` describes the text, and `notes` are the command's own."""
        subject = self.subject
        facts = provenance(describe_source(subject.source), subject.weights, self.plan, device)
        report = Report(
            kv=self.kv,
            provenance=facts | {"seed": self.seed, "dtype": dtype_name(subject.converted.model.dtype), "data": read},
            perplexity=self.perplexity,
            retrieval=self.retrieval,
            verdict=self.verdict,
            selection=self.plan.selection,
            notes=notes + recall_notes(self.retrieval) + adapter_notes(subject.source.config),
            **sections,
        )
        return self.tasks.added_to(report)

    def write(self, destination: Destination, report: Report, files: Mapping[str, bytes]) -> Report:
        """Returns the report as stored, but with the questions and replies, which the folder leaves out."""
        stored = write_folder(destination, self.subject.converted, self.plan, report, files)
        return replace(stored, tasks=report.tasks)


@dataclass(frozen=True, eq=False)
class Confirmation:
    """The checks of a verdict, on text that chose nothing."""

    windows: Sequence[Window]
    check: TasksCheck
    margin: float

    def foresee(self, forecast: Forecast, local: float) -> None:
        forecast.perplexity(self.windows, local)
        forecast.recall(self.windows, MIN_DOCUMENTS, local)
        forecast.tasks(self.check, self.windows, local)

    def run(self, subject: Subject, plan: Plan, runner: Runner, seed: int) -> Judged:
        """Leaves the model under `plan`."""
        pair, windows = subject.pair_under(plan), self.windows
        perplexity = confirm_perplexity(pair, windows, runner, margin=self.margin, seed=seed)
        retrieval = confirm_recall(pair, windows, subject.vocabulary, runner, documents=MIN_DOCUMENTS, seed=seed)
        tasks = self.check.run(pair, windows, retrieval, runner, seed)
        kv = kv_size(subject.source.config, subject.shape.context, subject.stored_dtype)
        verdict = judge(kv, perplexity, retrieval, tasks.result)
        assert verdict is not None
        return Judged(subject, plan, seed, kv, perplexity, retrieval, tasks, verdict)
