"""A report in words."""

from typing import Any

from strata.configuration_strata import LOCAL_GRAPH
from strata.eval.recall import RetrievalResult
from strata.eval.report import Report
from strata.model_card.compression_summary import compression_rows, sweep_rows
from strata.model_card.graph_summary import adapter_rows, attribution_rows, semantic_rows
from strata.model_card.release_summary import import_rows, release_rows
from strata.model_card.selection_summary import frontier_rows, ratio_text, replication_rows, selection_rows


def size(count: int) -> str:
    power = min((count.bit_length() - 1) // 10, 3)
    return f"{count / 1024**power:.1f} {('bytes', 'KiB', 'MiB', 'GiB')[power]}"


def own_reference(report: Report) -> str:
    is_lossy = report.kv.key_bits or report.kv.sparse_v_threshold or report.sparse_v
    return "the same weights with every head global" + (" and no compression" if is_lossy else "")


def _sides(report: Report, reference: float, candidate: float) -> str:
    names = ("reference", "candidate") if "reference" in report.provenance else ("dense", "localized")
    return f"{reference:.3f} {names[0]}, {candidate:.3f} {names[1]}"


def _recall(report: Report, result: RetrievalResult) -> str:
    accuracies = f"accuracy {_sides(report, result.reference, result.candidate)}, on {result.tokens:,} tokens"
    if result.retained is None or result.interval is None:
        return f"no verdict; {accuracies}"
    worst = next(row for row in result.by_distance if row.distance == result.worst_distance)
    return (
        f"{result.retained:.3f} retained, 95% interval {result.interval[0]:.3f} to {result.interval[1]:.3f} "
        f"(needs {result.threshold}); {accuracies}; worst {worst.retained:.3f} at distance {worst.distance}"
    )


def semantic_text(report: Report) -> dict[str, Any]:
    """What the provenance says of the text behind the semantic cases."""
    return dict(report.provenance.get("data", {}).get("semantic", {}))


def _graph_state(report: Report) -> str:
    text, cases = f"{report.kv.graph_node_bytes:,} bytes a node", report.semantic
    if not cases or not cases.nodes:
        return text
    return (
        f"{text}; {size(cases.graph_bytes)} for the {cases.nodes} nodes of the fullest window, beside "
        f"{size(report.kv.needed_bytes)} of token KV"
    )


def summarize(report: Report) -> list[tuple[str, str]]:
    """Labels and plain text, one pair for each thing that the report says."""
    kv, local = report.kv, report.kv.local_heads + report.kv.graph_heads
    graph = f" ({kv.graph_heads} of them {LOCAL_GRAPH})" if kv.graph_heads else ""
    rows = [
        (
            "Heads",
            f"{local} of {local + kv.global_heads} local{graph}, window {kv.local_window}, {kv.sink_tokens} sinks",
        ),
        (
            "KV saved",
            f"{1 - kv.ratio:.1%} at {kv.context} tokens ({size(kv.dense_bytes)} to {size(kv.needed_bytes)} a row in "
            f"{kv.dtype})",
        ),
    ]
    rows += compression_rows(kv)
    if kv.graph_node_bytes:
        rows.append(("Graph state", _graph_state(report)))
    if report.adapter:
        rows += adapter_rows(report.adapter)
    if check := report.conversion:
        rows.append(("Conversion", f"all-global logits within {check.max_logit_difference:.1e} of the source's"))
    if report.imported:
        rows += import_rows(report.imported)
    if report.selection:
        rows += selection_rows(report.selection)
    if report.frontier:
        rows += frontier_rows(report.frontier)
    if reference := report.provenance.get("reference"):
        rows.append(("Reference", reference["name"]))
    if ppl := report.perplexity:
        sides = _sides(report, ppl.reference, ppl.candidate)
        rows.append(
            (
                "Perplexity",
                f"{ratio_text(ppl.ratio, ppl.interval)} (margin {ppl.margin}); {sides}, on {ppl.documents} documents",
            )
        )
        rows.append(("Second half", ratio_text(ppl.second_half_ratio, ppl.second_half_interval)))
        rows.append(("By position", f"ratio in each band: {', '.join(f'{b.ratio:.4f}' for b in ppl.by_position)}"))
        if ppl.kl is not None:
            rows.append(("KL", f"{ppl.kl:.2e} nats a token, on the first {ppl.kl_documents} documents"))
        if len(ppl.by_language) > 1:
            languages = [f"{row.language} {row.ratio:.5f} ({row.documents})" for row in ppl.by_language]
            rows.append(("Languages", f"ratio (documents): {', '.join(languages)}"))
        if report.release:
            rows += release_rows(report.release, ppl)
    if report.retrieval:
        rows.append(("Recall", _recall(report, report.retrieval)))
    if report.semantic:
        rows += semantic_rows(report.semantic, semantic_text(report).get("name", ""))
    if report.attribution:
        rows += attribution_rows(report.attribution)
    if report.replication:
        rows += replication_rows(report.replication, local + kv.global_heads)
    rows += sweep_rows(report.sparse_v or [])
    if verdict := report.verdict:
        rows.append(("Verdict", "PASSED" if verdict.passed else f"FAILED: {' '.join(verdict.reasons)}"))
        rows += [("Try", advice) for advice in verdict.advice]
    return rows + [("Note", note) for note in report.notes]
