"""A plan in words: its heads, its compression, how it was chosen, and the size of its cache."""

from collections import Counter

from strata.display.parts import Rows
from strata.eval.kv_size import KVResult
from strata.eval.retention import MIN_RETAINED
from strata.plan_strata import LOCAL_GRAPH, Bits, Plan, Selection, describe_windows
from strata.terminal import size


def heads_text(plan: Plan) -> str:
    heads = [head for row in plan.heads for head in row]
    graph_heads = sum(head.graph for head in heads)
    graph = f" ({graph_heads} of them {LOCAL_GRAPH})" if graph_heads else ""
    seen = f"{describe_windows(plan.local_windows)}, {plan.sinks} sinks"
    return f"{plan.local_heads} of {len(heads)} local{graph}, {seen}"


def _count_bits(plan: Plan) -> dict[Bits, int]:
    """The quantized heads that have each pair of widths, from the narrowest keys up."""
    return dict(sorted(Counter(head.bits for row in plan.heads for head in row if head.bits).items()))


def bits_text(plan: Plan) -> str:
    counts, heads = _count_bits(plan), sum(map(len, plan.heads))
    keys, values = (
        f"{min(widths)}- to {max(widths)}-bit" if len(set(widths)) > 1 else f"{widths[0]}-bit"
        for widths in zip(*counts, strict=True)
    )
    quantized = sum(counts.values())
    where = "" if quantized == heads else f" in {quantized} of {heads} heads"
    sinks = " and the sinks" if plan.sinks else ""
    return f"{keys} keys and {values} values{where}, but for the last {plan.exact_window} tokens{sinks}"


def compression_rows(plan: Plan, code: str | None) -> Rows:
    """A report knows its `code`, though its plan lacks the calibration."""
    rows = []
    if plan.quantizer:
        rows.append(("Low-bit", f"{bits_text(plan)}; the {code} code"))
        parts = [f"{count} at {keys}/{values}" for (keys, values), count in _count_bits(plan).items()]
        if exact := sum(head.bits is None for row in plan.heads for head in row):
            parts.append(f"{exact} not quantized")
        if len(parts) > 1:
            rows.append(("Bits", f"heads, by their keys' and values' bits: {', '.join(parts)}"))
    if plan.cache_dtype:
        rows.append(("FP8", f"every key and value in {plan.cache_dtype}, with a scale of 1"))
    if plan.sparse_v:
        rows.append(("Sparse V", f"skips a value below {plan.sparse_v:g} of a query's largest weight"))
    return rows


def selection_rows(selection: Selection) -> Rows:
    if selection.estimated_kl is None:
        return [("Selection", selection.method)]
    estimate, recall = f"KL {selection.estimated_kl:.2e} nats a token", selection.estimated_recall
    if recall is not None:
        short = ", too little for a verdict" if recall < MIN_RETAINED else ""
        limit = "" if selection.min_recall is None else f" (limit {selection.min_recall:.3g})"
        estimate += f"; recall {recall:.3f} retained{limit}{short}"
    rows = [("Selection", selection.method), ("Estimate", estimate)]
    if (solver := selection.solver) and solver.pool:
        gap = "no bound on the gap" if solver.gap is None else f"optimality gap {solver.gap:.2%}"
        stopped = ". The time limit stopped it, so another run may differ" if solver.timed_out else ""
        rows.append(("Solver", f"{len(solver.pool)} undecided heads, {gap}; greedy KL {solver.greedy_kl:.2e}{stopped}"))
    return rows


def plan_rows(plan: Plan) -> Rows:
    rows = [("Heads", heads_text(plan)), *compression_rows(plan, plan.code)]
    return rows + (selection_rows(plan.selection) if plan.selection else [])


def cache_rows(kv: KVResult) -> Rows:
    """All but its size."""
    rows, layers, parts = [("Heads", heads_text(kv.plan))], kv.plan.layers, []
    if kv.sliding_heads:
        windows = sorted({layer.window for layer in layers if layer.window and layer.kv_heads})
        parts.append(f"{kv.sliding_heads} of the global heads slide already, with {describe_windows(windows)}")
    if keyless := sum(not layer.kv_heads for layer in layers):
        parts.append(f"{keyless} of {len(layers)} layers have no keys of their own")
    if parts:
        rows.append(("Source", f"{'; '.join(parts)}. Savings count against the source's own KV cache"))
    rows += compression_rows(kv.plan, kv.code)
    if kv.calibration_bytes:
        rows.append(("Calibration", f"{size(kv.calibration_bytes)} beside the cache, held once for all sequences"))
    return rows
