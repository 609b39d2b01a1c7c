"""A report in words."""

from strata.eval.report import Report
from strata.eval.retrieval import RetrievalResult


def _recall(result: RetrievalResult) -> str:
    accuracies = f"accuracy {result.reference:.3f} dense, {result.candidate:.3f} localized, on {result.tokens:,} tokens"
    if result.retained is None or result.interval is None:
        return f"no verdict; {accuracies}"
    worst = next(row for row in result.by_distance if row.distance == result.worst_distance)
    return (
        f"{result.retained:.3f} retained, 95% interval {result.interval[0]:.3f} to {result.interval[1]:.3f} "
        f"(needs {result.threshold}); {accuracies}; worst {worst.retained:.3f} at distance {worst.distance}"
    )


def summarize(report: Report) -> list[tuple[str, str]]:
    """Labels and plain text, one pair for each thing that the report says."""
    kv, local = report.kv, report.kv.local_heads + report.kv.graph_heads
    rows = [
        ("Heads", f"{local} of {local + kv.global_heads} local, window {kv.local_window}, {kv.sink_tokens} sinks"),
        (
            "KV saved",
            f"{1 - kv.ratio:.1%} at {kv.context} tokens ({kv.dense_bytes / 2**20:.1f} MiB to "
            f"{kv.needed_bytes / 2**20:.1f} MiB a row in {kv.dtype})",
        ),
    ]
    if check := report.conversion:
        rows.append(("Conversion", f"all-global logits within {check.max_logit_difference:.1e} of the source's"))
    if ppl := report.perplexity:
        rows.append(
            (
                "Perplexity",
                f"ratio {ppl.ratio:.5f}, 95% interval {ppl.interval[0]:.5f} to {ppl.interval[1]:.5f} (margin "
                f"{ppl.margin}); {ppl.reference:.3f} dense, {ppl.candidate:.3f} localized, "
                f"on {ppl.documents} documents",
            )
        )
    if report.retrieval:
        rows.append(("Recall", _recall(report.retrieval)))
    if verdict := report.verdict:
        rows.append(("Verdict", "PASSED" if verdict.passed else f"FAILED: {' '.join(verdict.reasons)}"))
        rows += [("Try", advice) for advice in verdict.advice]
    return rows + [("Note", note) for note in report.notes]
