"""For scale: the source with an FP8 cache, beside the plan, on the first part of the same text. It judges nothing."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from strata.display.parts import Rows, Table
from strata.errors_strata import StrataError
from strata.eval.checks.base import Comparison, Findings
from strata.eval.checks.by_task import MIN_ITEMS
from strata.eval.checks.perplexity import paired_losses
from strata.eval.checks.sequential import ContextCheck, measure_jobs
from strata.eval.tasks.prompts import count_questions
from strata.eval.tasks.supply import Job, Supply
from strata.runtime.forecast import Cost

FP8 = "float8_e4m3fn"
_DOCUMENTS, _CONTEXTS, _QUESTIONS = 1, 2, 32
_LEAST_TOKENS = 4096  # short documents are cheap, so more of them are taken
_LABELS = {"perplexity": "perplexity ratio"}


@dataclass(frozen=True)
class Figures:
    """Ratios to the reference. One that was not measured is None."""

    perplexity: float | None = None
    recall: float | None = None
    prose: float | None = None
    answers: float | None = None
    replies: float | None = None


@dataclass(frozen=True)
class FP8Result(Figures):
    """`plan` has the plan's figures on the same part, which is too small for intervals."""

    documents: int = 0
    contexts: int = 0
    plan: Figures = Figures()

    @property
    def _pairs(self) -> list[tuple[str, str, str]]:
        names = [name for name in vars(self.plan) if getattr(self, name) is not None]
        return [(_LABELS.get(n, n), f"{getattr(self, n):.3f}", f"{getattr(self.plan, n):.3f}") for n in names]

    @property
    def brief(self) -> str:
        return "2 times smaller; " + ", ".join(f"{name} {figure}" for name, figure, _ in self._pairs)

    def rows(self) -> Rows:
        figures = ", ".join(f"{name} {figure} (the plan {other})" for name, figure, other in self._pairs)
        return [("FP8", f"for scale, a cache 2 times smaller, on a part of the text: {figures}")]

    def tables(self) -> list[Table]:
        title = f"FP8 beside the plan, on {self.documents} documents and {self.contexts} contexts"
        return [Table(title, ["", "FP8", "The plan"], [list(pair) for pair in self._pairs])]


@dataclass(frozen=True, eq=False)
class FP8Check:
    """It follows the other checks, whose readings of the reference and the plan it reuses."""

    supply: Supply
    checks: Sequence[ContextCheck]

    def _documents(self, comparison: Comparison) -> int:
        return min(max(_LEAST_TOKENS // comparison.context, _DOCUMENTS), len(comparison.windows))

    def _jobs(self, comparison: Comparison) -> list[Job]:
        """The first planted contexts, and the first of the user's."""
        sections, jobs, questions = {check.section for check in self.checks}, [], 0
        for job in replace(self.supply, contexts=_CONTEXTS).jobs(comparison, sections)[0][0]:
            if questions >= _QUESTIONS:
                break
            jobs.append(job)
            questions += count_questions([context for context in job() if not context.length])
        return jobs

    def _figures(self, comparison: Comparison, jobs: Sequence[Job], description: str) -> dict[str, float]:
        pair, runner, figures = comparison.pair, comparison.runner, dict[str, float]()

        def excess(index: int) -> tuple[float, int]:
            window = comparison.windows[index]
            losses, counted = paired_losses(pair, window, runner.store, False), window.predicting[:-1].numpy()
            return float((losses.candidate - losses.reference)[counted].sum()), int(counted.sum())

        if documents := self._documents(comparison):
            figures["perplexity"] = math.exp(np.divide(*np.sum(runner.map(excess, documents, description), axis=0)))
        rows = measure_jobs(self.checks, jobs, comparison, self.supply.tokenizer, description)
        for check in self.checks:
            for name, items in check.items(rows[check.section]).items():
                if (total := sum(item.reference for item in items)) >= MIN_ITEMS / 2:
                    figures[name] = sum(item.candidate for item in items) / total
        return figures

    def run(self, comparison: Comparison, earlier: Mapping[str, Any]) -> Findings:
        candidate = comparison.pair.candidate
        try:
            fp8 = candidate.under(candidate.plan.dense().with_fields(cache_dtype=FP8))
            if fp8.key == candidate.key:
                return Findings()
            jobs, pair = self._jobs(comparison), replace(comparison.pair, candidate=fp8)
            figures = self._figures(replace(comparison, pair=pair), jobs, "FP8, for scale")
        except StrataError as error:  # which may name a document. The verdict stands without FP8.
            return Findings(private_notes=[f"An FP8 cache could not be measured: {error}"])
        plan = self._figures(replace(comparison, runner=replace(comparison.runner, progress=False)), jobs, "")
        result = FP8Result(**figures, documents=self._documents(comparison), contexts=len(jobs), plan=Figures(**plan))
        return Findings({"fp8": result})

    def costs(self, comparison: Comparison) -> list[Cost]:
        lengths = [comparison.context] * (self._documents(comparison) + _CONTEXTS)
        return [
            Cost(words="measure an FP8 cache on a part of the text", dense=lengths, logits=sum(lengths[_CONTEXTS:]))
        ]
