"""`strata eval sparse-v`: sweep the threshold of sparse V."""

from dataclasses import replace
from typing import cast

import torch

from strata.convert.output import Destination
from strata.errors_strata import StrataError
from strata.eval.checks.perplexity import PerplexityCheck
from strata.eval.report import Report
from strata.eval.sparse_v import TAUS, measure_threshold, prefixes, time_thresholds
from strata.kernels.lookup import find_kernels
from strata.runtime import memory
from strata.workflows.confirm import prepare
from strata.workflows.loading import Job
from strata.workflows.option_types import several, takes
from strata.workflows.options import SweepOptions
from strata.workflows.reporting import write_results

_PLAIN_TORCH = (
    "The CPU kernels do not run here. Plain torch drops the same weights but reads every row, so gains no time."
)


def _check_memory(report: Report, batch: int, device: torch.device) -> None:
    """Timing holds the prompt's cache, a round's copy of it, and for a moment the next round's."""
    if (needed := 3 * batch * report.kv.allocated_bytes) > (free := memory.free_bytes(device)) and batch > 1:
        raise StrataError(
            f"Timing a batch of {batch} needs {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} are free. "
            "Lower --batch or --context."
        )


@takes(SweepOptions)
def evaluate_sparse_v(options: SweepOptions) -> Report:
    """Measure what sparse V skips, loses and gains at each threshold.

    The rows are `report.sparse_v`. There is no verdict, since the largest thresholds are there to fail. Under
    `torchrun` the processes share the documents, and the first one alone measures speed.
    """
    job = Job.start(options, distributed=True)
    destination = job.claim_if_asked(Destination, options.out)
    runner, processes, seed = job.runner, job.runner.processes, options.seed
    taus = sorted({0.0, *map(float, several(options.tau) or TAUS)})
    prepared = prepare(options, job, ["retrieval"], sweeps=True)
    comparison, report, options = prepared.comparison, prepared.report, cast(SweepOptions, prepared.options)
    pair, windows = comparison.pair, comparison.windows
    if processes.is_main:
        _check_memory(report, options.batch, job.device)
    if len(windows[0].tokens) < len(taus) + 2:
        raise StrataError(f"Timing {len(taus)} thresholds needs a context of {len(taus) + 2}. Give fewer --tau.")
    checks = [PerplexityCheck(options.verdict_margin, options.kl_documents), *prepared.context_checks]
    processes.check_same("options", (taus, checks[0], options.retrieval_documents, options.contexts, seed))
    runner.say_how_to_resume()

    rows = []
    for number, tau in enumerate(taus, 1):
        runner.say(f"Threshold {tau:g} ({number} of {len(taus)}).")
        rows.append(measure_threshold(tau, checks, comparison))
    network, tokens = pair.candidate.model, windows[0].tokens
    for prefix in prefixes(len(tokens), len(taus)) if processes.is_main else ():
        speeds = time_thresholds(pair.candidate, tokens, taus, prefix, options.batch, seed, options.progress)
        rows = [replace(row, decode=[*row.decode, speed]) for row, speed in zip(rows, speeds, strict=True)]
    has_kernels = find_kernels(network.device, network.dtype, options.batch) and not report.kv.cache_dtype
    notes = [] if has_kernels else [_PLAIN_TORCH]
    report = replace(report, sparse_v=rows, notes=report.notes + notes)
    if destination is not None:
        write_results(destination, report, pair.candidate.plan)
    return report
