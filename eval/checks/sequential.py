"""Checks that share their readings of contexts, and that ask more, in up to three looks, until each is decided."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from transformers import PreTrainedTokenizerBase

from strata.eval.checks.base import Comparison, Findings
from strata.eval.reader import Reader
from strata.eval.reading import Reading
from strata.eval.retention import FAILED, UNDECIDED, tail_of
from strata.eval.tasks.prompts import Context
from strata.eval.tasks.supply import LOOKS, Job, Supply
from strata.runtime.forecast import Cost
from strata.runtime.runner import naming


class Item(NamedTuple):
    """One thing that the reference can do, with each model's score for it, from 0 to 1."""

    task: str
    unit: str
    reference: float
    candidate: float


class Look(NamedTuple):
    tail: float  # the probability beyond each end of an interval
    is_last: bool
    sections: Mapping[str, Any]  # the results so far


class ContextCheck(Protocol):
    """A check that continues contexts. Its rows are whatever it keeps of them."""

    @property
    def section(self) -> str: ...

    def looks(self, supply: Supply) -> int:
        """In how many it can find something to ask."""

    def measure(self, reading: Reading, context: Context, earlier: Sequence[Any]) -> list[Any]:
        """None, for a context with nothing of its kind. `earlier` has the rows of earlier looks."""

    def judge(self, rows: Sequence[Any], look: Look) -> Findings: ...

    def items(self, rows: Sequence[Any]) -> dict[str, list[Item]]:
        """For each figure that it retains."""


def measure_jobs(
    checks: Sequence[ContextCheck],
    jobs: Sequence[Job],
    comparison: Comparison,
    tokenizer: PreTrainedTokenizerBase | None,
    description: str,
    earlier: Mapping[str, Sequence[Any]] | None = None,
) -> dict[str, list[Any]]:
    """Each check's rows, by its section. Every model reads each context once."""
    pair, runner, earlier = comparison.pair, comparison.runner, earlier or {}

    def measure(index: int) -> list[list[Any]]:
        reading = Reading(Reader(pair.reference, runner.store), Reader(pair.candidate, runner.store), tokenizer)
        rows: list[list[Any]] = [[] for _ in checks]
        for context in jobs[index]():
            with naming(context.origin):
                for found, check in zip(rows, checks, strict=True):
                    found += check.measure(reading, context, earlier.get(check.section, ()))
        return rows

    done = runner.map(measure, len(jobs), description)
    return {check.section: [row for rows in done for row in rows[number]] for number, check in enumerate(checks)}


@dataclass(frozen=True, eq=False)
class SequentialChecks:
    """A failure ends the asking, since it decides the verdict."""

    supply: Supply
    checks: Sequence[ContextCheck]

    def run(self, comparison: Comparison, earlier: Mapping[str, Any]) -> Findings:
        pair, asking = comparison.pair, list(self.checks)
        pair.check_differs()
        comparison.runner.processes.check_same("questions", self.supply.sha256)
        rows: dict[str, list[Any]] = {check.section: [] for check in asking}
        findings, sections = dict[str, Findings](), dict(earlier)
        jobs, described = self.supply.jobs(comparison, rows)
        for number in range(LOOKS):
            description = "Reading more contexts" if number else "Reading contexts"
            found = measure_jobs(asking, jobs[number], comparison, self.supply.tokenizer, description, rows)
            for check in self.checks:  # a decided one too, since what it must judge can depend on the others
                looks = check.looks(self.supply)
                rows[check.section] += found.get(check.section, [])
                look = Look(tail_of(looks, comparison.error), number + 1 >= looks, sections)
                findings[check.section] = check.judge(rows[check.section], look)
                sections |= findings[check.section].sections
            outcomes = {name: result.outcome for name, result in sections.items()}
            asking = [
                check
                for check in self.checks
                if outcomes.get(check.section) == UNDECIDED and number + 1 < check.looks(self.supply)
            ]
            if FAILED in outcomes.values() or not asking:
                break
        for found_by_check in findings.values():
            described |= found_by_check
        return described

    def costs(self, comparison: Comparison) -> list[Cost]:
        return self.supply.costs(comparison, {check.section for check in self.checks})
