"""`strata eval sparse-v`: sweep the threshold of sparse V."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from strata.configuration_strata import check_threshold
from strata.defaults import MIN_DOCUMENTS
from strata.errors_strata import StrataError
from strata.eval.report import Report
from strata.eval.runner import digest
from strata.eval.sparse_v import TAUS, measure_threshold, prefixes, time_thresholds
from strata.kernels_strata import find_kernels
from strata.workflows.confirm import prepare, start
from strata.workflows.confirmation_options import Options
from strata.workflows.loading import check_at_least
from strata.workflows.reporting import write_results

_PLAIN_TORCH = (
    "The CPU kernels do not run here. Plain torch drops the same weights but reads every row, so gains no time."
)


@dataclass(frozen=True, kw_only=True, eq=False)
class SweepOptions(Options):
    """The keywords of `evaluate_sparse_v`. They are the command's flags."""

    documents: int = MIN_DOCUMENTS
    tau: float | Sequence[float] | None = None
    batch: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least("--batch", self.batch, 1)
        if (self.sparse_v_threshold, self.release, self.semantic_examples) != (None, None, None):
            raise StrataError("A sweep takes no sparse_v_threshold, release or semantic_examples. Its own are --tau.")
        for tau in self._given:
            check_threshold(tau, "--tau")

    @property
    def _given(self) -> Sequence[Any]:
        return [self.tau] if isinstance(self.tau, int | float | str) else self.tau or TAUS

    @property
    def taus(self) -> list[float]:
        """In order, and always with 0."""
        return sorted({0.0, *map(float, self._given)})


def evaluate_sparse_v(model: str | Path, **options: Any) -> Report:
    """Measure what sparse V skips, loses and gains at each threshold. The keywords are the fields of `SweepOptions`.

    The rows are `report.sparse_v`. There is no verdict, since the largest thresholds are there to fail. Under
    `torchrun` the processes share the documents, and the first one alone measures speed.
    """
    chosen = SweepOptions(**options)
    runner, device, destination = start(model, chosen)
    processes, taus, seed = runner.processes, chosen.taus, chosen.seed
    pair, windows, vocabulary, report, *_ = prepare(model, chosen, processes, device, retrieval=True, sweeps=True)
    if len(windows[0].tokens) < len(taus) + 2:
        raise StrataError(f"Timing {len(taus)} thresholds needs a context of {len(taus) + 2}. Give fewer --tau.")
    checks: dict[str, Any] = {"margin": chosen.margin, "kl_documents": chosen.kl_documents, "seed": seed}
    checks |= {"retrieval_documents": chosen.retrieval_documents}
    processes.check_same("documents", digest([window.tokens_sha256 for window in windows]))
    processes.check_same("weights, plan or dtype", (pair.reference.key, pair.candidate.key))
    processes.check_same("options", (taus, checks))
    runner.say_how_to_resume()

    rows = []
    for number, tau in enumerate(taus, 1):
        runner.say(f"Threshold {tau:g} ({number} of {len(taus)}).")
        rows.append(measure_threshold(pair, tau, windows, vocabulary, runner, **checks))
    network, tokens = pair.candidate.model, windows[0].tokens
    for prefix in prefixes(len(tokens), len(taus)) if processes.is_main else ():
        speeds = time_thresholds(network, tokens, taus, prefix, chosen.batch, seed, chosen.progress)
        rows = [replace(row, decode=[*row.decode, speed]) for row, speed in zip(rows, speeds, strict=True)]
    notes = [] if find_kernels(network.device, network.dtype, chosen.batch) else [_PLAIN_TORCH]
    report = replace(report, sparse_v=rows, notes=report.notes + notes)
    if destination is not None:
        write_results(destination, report)
    return report
