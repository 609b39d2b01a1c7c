"""Results in words, as labelled rows of plain text that the card, the summary page and the terminal share."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from strata.convert.plan import count_bits
from strata.convert.release.importer import Comparison, ImportResult
from strata.convert.tokenizer import FAST_FOLDER, FastForm
from strata.display.parts import Rows, ratio_text
from strata.eval.checks.recall import MIN_RETAINED
from strata.eval.kv_size import KVResult
from strata.eval.report import CHECKS, AdapterRecord, FrontierResult, ReplicationResult, Report, ShrinkResult, SizePoint
from strata.eval.sparse_v import SparseVResult
from strata.eval.speed.report import Profile, Speed
from strata.functional_modules.ablate import ModuleEffect
from strata.functional_modules.atoms import LOCAL_GATE
from strata.functional_modules.invariance import Invariance
from strata.functional_modules.report import RECALL_SHARE, Modules, Name, RecallOverlap
from strata.plan_strata import CALIBRATED, LOCAL_GRAPH, Plan, Selection, describe_windows
from strata.runtime.timing import Spread
from strata.selection.headquotient.ablate import SUFFICIENT
from strata.selection.headquotient.audit import Audit
from strata.terminal import size

# An audit

_SHOWN_HEADS = 6
_FITS = {
    "singles": "the estimate on single heads",
    "pairs": "the estimate on pairs",
    "interactions": "the estimate on what a pair adds to its two heads",
    "triples": "the estimate on triples",
    "triples_from_singles": "exact single heads on triples",
    "triples_from_pairs": "exact pairs on triples",
}


def audit_rows(audit: Audit) -> Rows:
    shape, recall, exact = audit.shape, audit.recall, audit.exact

    def largest(values: np.ndarray, form: str) -> str:
        return ", ".join(f"{shape.name(head)} ({values[head]:{form}})" for head in np.argsort(-values)[:_SHOWN_HEADS])

    parts = (
        "there is none to lose" if recall.parts is None else f"largest parts {largest(np.array(recall.parts), '.0%')}"
    )
    rows = [
        ("Heads", f"{shape.heads}, window {shape.local_window}, {shape.sink_tokens} sinks, context {shape.context}"),
        ("Text", f"{audit.documents} documents of {audit.provenance['data']['name']}"),
        ("Costliest", f"{largest(np.diag(audit.costs()) / 2, '.1e')}, in nats of KL a token"),
        ("Recall", f"dense accuracy {recall.reference:.3f} on {recall.tokens:,} tokens; {parts}"),
    ]
    if exact is None:
        return rows
    counts = f"{len(exact.singles)} single heads, {len(exact.pairs):,} pairs and {len(exact.triples):,} triples"
    rows.append(("Ablated", f"{counts}, with a pool of {len(exact.pool)} heads, on {exact.documents} documents"))
    for name, fit in exact.fits.items():
        ranks = "" if fit.correlation is None else f"rank correlation {fit.correlation:.3f}, "
        rows.append(("Fit", f"{_FITS[name]}: {ranks}median error {fit.median_error:.1%}"))
    if exact.pairs_suffice is not None:
        within = f"nine triples in ten within {exact.fits['triples_from_pairs'].error_90:.1%} (needs {SUFFICIENT:.0%})"
        rows.append(("Pairs", f"{'suffice' if exact.pairs_suffice else 'do NOT suffice'}: they predict {within}"))
    return rows


# A selection, a search and replications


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
    seen = f"{describe_windows(plan.local_windows)}, {plan.sinks} sinks"
    rows = [("Heads", f"{plan.local_heads} of {sum(map(len, plan.heads))} local, {seen}")]
    if plan.quantizer:
        rows += [("Low-bit", f"{bits_text(plan)}; the {plan.code} code"), *_width_rows(plan)]
    rows += _fp8_rows(plan.cache_dtype) + _sparse_rows(plan.sparse_v)
    return rows + (selection_rows(plan.selection) if plan.selection else [])


def frontier_rows(frontier: FrontierResult) -> Rows:
    tried = [
        f"{point.local_heads} at {point.ratio:.4f}"
        + ("" if point.retained is None else f" with recall {point.retained:.3f}")
        + ("" if point.answers is None else f" and answers {point.answers:.3f}")
        + ("" if point.passed else " (ruled out)")
        for point in sorted(frontier.points, key=lambda point: point.local_heads)
    ]
    goal = f"for a ratio below {frontier.max_ratio}, on {frontier.documents} calibration documents"
    return [("Search", f"{goal}; local heads tried: {', '.join(tried)}")]


def gigabytes(count: int) -> str:
    return f"{np.format_float_positional(count / 1e9, precision=3, fractional=False, trim='-')} GB"


def _size_point(point: SizePoint) -> str:
    checks = (("ratio", point.ratio, ".4f"), ("recall", point.recall, ".3f"), ("answers", point.tasks, ".3f"))
    figures = [f"{name} {value:{form}}" for name, value, form in checks if value is not None]
    figures += ["chosen"] * point.chosen + ["ruled out"] * (point.passed is False and not point.chosen)
    return f"{point.times:.2f} times" + f" ({', '.join(figures)})" * bool(figures)


def shrink_rows(result: ShrinkResult, context: int) -> Rows:
    goal = "the smallest cache that passes" if result.goal is None else f"{result.goal:g} times"
    sizes = f"{gigabytes(result.source_bytes)} to {gigabytes(result.bytes)} a sequence of {context} tokens"
    room = f"in {gigabytes(result.memory)}, beside {gigabytes(result.weight_bytes)} of weights"
    rows = [
        ("Shrunk", f"{result.times:.2f} times smaller than the source's cache in 16 bits, {sizes}. The goal: {goal}"),
        ("Sequences", f"{result.sequences:,} fit {room}; of the source's, {result.source_sequences:,}"),
    ]
    if measured := sorted((point for point in result.frontier if point.measured), key=lambda point: point.times):
        rows.append(("Search", f"measured on calibration text: {', '.join(map(_size_point, measured))}"))
    return rows


def replication_rows(result: ReplicationResult, heads: int) -> Rows:
    campaigns, rows = result.campaigns, []
    for campaign in campaigns[1:]:
        recall = "" if campaign.retained is None else f"; recall {campaign.retained:.3f}"
        figures = f"{campaign.local_heads} local heads, {ratio_text(campaign.ratio, campaign.interval)}{recall}"
        rows.append(("Replication", f"seed {campaign.seed}: {'PASSED' if campaign.passed else 'FAILED'}; {figures}"))
    shared = [
        f"seeds {one.seed} and {other.seed} share {result.shared[i][j]} "
        f"({one.local_heads * other.local_heads / heads:.0f} by chance)"
        for (i, one), (j, other) in combinations(enumerate(campaigns), 2)
    ]
    return [*rows, ("Overlap", f"{result.shared_by_all} heads are local in every plan; {', '.join(shared)}")]


# A low-bit cache, sparse V and its sweep


def bits_text(plan: Plan) -> str:
    counts, heads = count_bits(plan), sum(map(len, plan.heads))
    keys, values = (
        f"{min(widths)}- to {max(widths)}-bit" if len(set(widths)) > 1 else f"{widths[0]}-bit"
        for widths in zip(*counts, strict=True)
    )
    where = "" if (quantized := sum(counts.values())) == heads else f" in {quantized} of {heads} heads"
    return (
        f"{keys} keys and {values} values{where}, but for the last {plan.exact_window} tokens"
        f"{' and the sinks' if plan.sinks else ''}"
    )


def _width_rows(plan: Plan) -> Rows:
    """Only where heads differ."""
    parts = [f"{count} at {keys}/{values}" for (keys, values), count in count_bits(plan).items()]
    if exact := sum(head.bits is None for row in plan.heads for head in row):
        parts.append(f"{exact} not quantized")
    return [("Bits", f"heads, by their keys' and values' bits: {', '.join(parts)}")] * (len(parts) > 1)


def _fp8_rows(cache_dtype: str | None) -> Rows:
    return [("FP8", f"every key and value in {cache_dtype}, with a scale of 1")] if cache_dtype else []


def compression_rows(kv: KVResult) -> Rows:
    rows = []
    if kv.is_quantized and kv.ratio_16bit:
        centers = "keys centered" if kv.keys_centered else "no calibration, which `strata localize` makes"
        code = "the calibrated code" if kv.code == CALIBRATED else centers
        share = f"{kv.ratio_16bit:.1%} of a dense 16-bit cache"
        bits = bits_text(kv.plan)
        rows += [("Low-bit", f"{bits}; {code}; {share}, scales included"), *_width_rows(kv.plan)]
    if kv.calibration_bytes:
        rows.append(("Calibration", f"{size(kv.calibration_bytes)} beside the cache, held once for all sequences"))
    return rows + _fp8_rows(kv.cache_dtype) + _sparse_rows(kv.sparse_v_threshold)


def _sparse_rows(threshold: float) -> Rows:
    return [("Sparse V", f"skips a value below {threshold:g} of a query's largest weight")] if threshold else []


def _cells(row: SparseVResult) -> dict[str, str]:
    cells = {
        "Rows skipped": f"{row.skipped:.2%}",
        "Mass dropped": f"{row.dropped_mass:.1e}",
        "Perplexity": ratio_text(row.ratio, row.interval),
        "KL": "none" if row.kl is None else f"{row.kl:.1e}",
        "Recall": "no verdict" if row.recall is None else f"{row.recall:.3f}",
    }
    for speed in row.decode:
        text = "{:.1f} tokens/s, gain {:.2f} (quartiles {:.2f} to {:.2f})"
        label = f"Decode after {speed.prefix} tokens at batch {speed.batch}"
        cells[label] = text.format(speed.tokens_per_second, speed.gain, *speed.gain_quartiles)
    return cells | {"Checks": "pass" if row.passed else "FAIL"}


def sweep_table(sweep: Sequence[SparseVResult]) -> tuple[list[str], list[list[str]]]:
    """A header, and rows."""
    return ["Threshold", *_cells(sweep[0])], [[f"{row.tau:g}", *_cells(row).values()] for row in sweep]


def sweep_rows(sweep: Sequence[SparseVResult]) -> Rows:
    return [(f"tau {row.tau:g}", "; ".join(f"{name}: {text}" for name, text in _cells(row).items())) for row in sweep]


# Graph heads


def adapter_rows(record: AdapterRecord) -> Rows:
    programs = ", ".join("/".join(program) for program in record.programs)
    coverage = "" if record.coverage is None else f", of whose edges the programs cover {record.coverage:.1%}"
    return [
        ("Programs", programs),
        (
            "Adapter",
            f"{record.parameters:,} parameters, trained on {record.cases:,} cases from {record.data}{coverage}",
        ),
    ]


# The import of the release


_SHOWN_TENSORS = 4


def _some(items: list[str], shown: int = _SHOWN_TENSORS) -> str:
    more = f", and {len(items) - shown} more in report.json" if len(items) > shown else ""
    return ", ".join(items[:shown]) + more


def _comparison(result: Comparison) -> Rows:
    rows = [("Dense", f"{result.equal} of {result.tensors} tensors equal the dense checkpoint's")]
    differences = sorted(result.differences, key=lambda row: -(row.relative or float("inf")))
    if differences:
        sizes = ["has no counterpart" if row.largest is None else f"by up to {row.largest:.3g}" for row in differences]
        rows.append(
            ("Differing", _some([f"{row.tensor} {size}" for row, size in zip(differences, sizes, strict=True)]))
        )
    if result.reordered:
        rows.append(("Reordered", f"heads put back in the dense order: {_some(result.reordered)}"))
    return rows


def _fast(form: FastForm) -> str:
    if not form.offered:
        return f"no fast form, since it gave other ids on {form.disagreements} of {form.texts:,} test texts"
    but = f", but not on {' or '.join(form.differs_on)}" if form.differs_on else ""
    return f"the fast form in {FAST_FOLDER}/ gave the same ids on {form.texts:,} test texts{but}"


def import_rows(result: ImportResult) -> Rows:
    vouched = f"its hash is the one in {result.hash_list}" if result.hash_list else "no listed hash was found for it"
    rows = [("Imported", f"{result.tensors} tensors of {result.checkpoint}; {vouched}")]
    for reason in dict.fromkeys(row.to for row in result.left_out):
        rows.append(("Left out", f"{_some([row.name for row in result.left_out if row.to == reason])} ({reason})"))
    if result.comparison:
        rows += _comparison(result.comparison)
    if result.fast_tokenizer:
        rows.append(("Tokenizer", f"exactly sentencepiece's ids; {_fast(result.fast_tokenizer)}"))
    return rows + [("Assumed", assumption) for assumption in result.assumptions]


# A whole report


def own_reference(report: Report) -> str:
    is_compressed = report.kv.plan.is_compressed or report.sparse_v
    return "the same weights with every head global" + (" and no compression" if is_compressed else "")


def reach_text(report: Report) -> str:
    """The length and the texts that the results speak for."""
    names = dict.fromkeys(report.text_of(section)["name"] for section in report.results)
    short = f", not the whole context of {report.context}" if report.reach < report.context else ""
    return f"{report.reach} tokens{short}, on {' and '.join(names)}"


def _graph_state(report: Report) -> str:
    text, cases = f"{report.kv.graph_node_bytes:,} bytes a node", report.semantic
    if not cases or not cases.nodes:
        return text
    return (
        f"{text}; {size(cases.graph_bytes)} for the {cases.nodes} nodes of the fullest window, beside "
        f"{size(report.kv.needed_bytes)} of token KV"
    )


def _source_rows(kv: KVResult) -> Rows:
    """What the source saves by itself."""
    layers, parts = kv.plan.layers, []
    if kv.sliding_heads:
        windows = sorted({layer.window for layer in layers if layer.window and layer.kv_heads})
        parts.append(f"{kv.sliding_heads} of the global heads slide already, with {describe_windows(windows)}")
    if keyless := sum(not layer.kv_heads for layer in layers):
        parts.append(f"{keyless} of {len(layers)} layers have no keys of their own")
    return [("Source", f"{'; '.join(parts)}. Savings count against the source's own KV cache")] if parts else []


def summarize(report: Report) -> Rows:
    """Labels and plain text, one pair for each thing that the report says."""
    kv, local = report.kv, report.kv.local_heads + report.kv.graph_heads
    graph = f" ({kv.graph_heads} of them {LOCAL_GRAPH})" if kv.graph_heads else ""
    seen = f"{describe_windows(kv.plan.local_windows)}, {kv.sink_tokens} sinks"
    rows = [
        ("Heads", f"{local} of {local + kv.global_heads} local{graph}, {seen}"),
        (
            "KV saved",
            f"{1 - kv.ratio:.1%} at {kv.context} tokens ({size(kv.dense_bytes)} to {size(kv.needed_bytes)} a row in "
            f"{kv.dtype})",
        ),
    ]
    if report.shrink:
        rows = shrink_rows(report.shrink, report.context) + rows
    elif (kv.is_quantized or kv.cache_dtype) and (times := kv.times_smaller or 0) > 1:
        smaller = f"{times:.2f} times smaller than the source's cache in 16 bits"
        rows.append(("Size", f"{gigabytes(kv.needed_bytes)} a sequence of {kv.context} tokens, {smaller}"))
    rows += _source_rows(kv) + compression_rows(kv)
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
    for result in report.check_sections.values():
        rows += result.rows()
    if report.attribution:
        rows += report.attribution.rows()
    if report.replication:
        rows += replication_rows(report.replication, local + kv.global_heads)
    rows += sweep_rows(report.sparse_v or [])
    if verdict := report.verdict:
        if verdict.not_run:
            rows.append(("Not checked", ", ".join(CHECKS.get(name, name) for name in verdict.not_run)))
        rows.append(("Reach", reach_text(report)))
        reasons = f": {' '.join(verdict.reasons)}" if verdict.reasons else ""
        rows.append(("Verdict", verdict.outcome.upper() + reasons))
        rows += [("Try", advice) for advice in verdict.advice]
    return rows + [("Note", note) for note in report.notes]


# A profile

_SPEED = [
    "Prefix",
    "Batch",
    "Model",
    "Tokens/s",
    "Over stock",
    "Kernel gain",
    "Plan gain",
    "Compression gain",
    "Peak MiB",
]
_NAME = _SPEED.index("Model")


def _spread(spread: Spread | None, form: str) -> str:
    if spread is None:
        return ""
    median, low, high = (format(value, form) for value in (spread.median, spread.low, spread.high))
    return median if low == high else f"{median} ({low}-{high})"


def _speed(speed: Speed) -> list[str]:
    rate = _spread(speed.tokens_per_second, ".1f" if speed.tokens_per_second.median < 100 else ".0f")
    ratios = (speed.over_stock, speed.kernel_gain, speed.plan_gain, speed.compression_gain)
    return [rate, *(_spread(ratio, ".2f") for ratio in ratios), f"{speed.peak_bytes / 2**20:.0f}"]


def _table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Without the columns that are empty, and nothing at all without rows."""
    columns = []
    for number, (name, *cells) in enumerate(zip(header, *rows, strict=True)):
        if any(cells := list(map(str, cells))):
            width = max(map(len, [name, *cells]))
            columns.append([(str.ljust if number == _NAME else str.rjust)(text, width) for text in [name, *cells]])
    return [title, *("  ".join(line).rstrip() for line in zip(*columns, strict=True)), ""] if rows else []


def profile_tables(profile: Profile) -> list[str]:
    prefill = [[c.prefix, c.batch, c.variant, *_speed(c.prefill)] for c in profile.cells if c.prefill]
    decode = [
        [
            c.prefix,
            c.batch,
            c.variant,
            *_speed(c.decode),
            f"{c.kv_bytes / 2**20:.1f}",
            _spread(c.bandwidth_share, ".0%"),
        ]
        for c in profile.cells
    ]
    return _table("Prefill", _SPEED, prefill) + _table("Decode", [*_SPEED, "KV MiB", "Of the limit"], decode)


def profile_rows(profile: Profile) -> Rows:
    grid, provenance, hardware = profile.grid, profile.provenance, profile.provenance["hardware"]
    machine = f"{hardware['processor']}, {hardware['threads']} threads" if hardware["device"] == "cpu" else None
    bandwidth = Spread(*(value / 1e9 for value in vars(profile.bandwidth).values()))
    return [
        ("Model", f"{provenance['model']} in {provenance['dtype']}, on {machine or hardware['device']}"),
        ("Figures", f"The median and range of {grid.repeats} rounds, with {grid.new_tokens} new tokens"),
        ("Bandwidth", f"{_spread(bandwidth, '.1f')} GB/s"),
        *(
            (
                "Plan",
                f"{name}: {local} of {local + kv.global_heads} heads local, {describe_windows(kv.plan.local_windows)}",
            )
            for name, kv in profile.variants.items()
            if (local := kv.local_heads + kv.graph_heads) and not kv.plan.is_compressed
        ),
        *((label, f"{name}: {text}") for name, kv in profile.variants.items() for label, text in compression_rows(kv)),
        *(("Skipped", f"{s.variant}, prefix {s.prefix}, batch {s.batch}: {s.reason}") for s in profile.skipped),
        *(("Note", note) for note in profile.notes),
    ]


# Functional modules

_SHOWN_NAMES = 16


def _listed(names: list[Name]) -> str:
    more = f" and {len(names) - _SHOWN_NAMES:,} more" if len(names) > _SHOWN_NAMES else ""
    return ", ".join(map(str, names[:_SHOWN_NAMES])) + more


def describe_atoms(result: Modules) -> str:
    place = "" if result.layer is None else f" of layer {result.layer}"
    part = ", beyond the window" if result.gate == LOCAL_GATE else ""
    return f"{result.atom_count:,} {result.atoms}{place} under {result.metric}{part}"


def _effect(effect: ModuleEffect) -> str:
    low, high = effect.excess_interval
    finding = "more than" if low > 0 else "less than" if high < 0 else "not distinguishable from"
    own, random = ("{:+.2g} to {:+.2g}".format(*ends) for ends in (effect.interval, effect.random_interval))
    return (
        f"Ablated, the loss moves by {effect.loss:+.2g} ({own}): {finding} random sets' {effect.random_loss:+.2g} "
        f"({random})."
    )


def _recall_overlap(recall: RecallOverlap) -> str:
    heads = f"{RECALL_SHARE:.0%} of it rests on {_listed(recall.heads)}."
    if recall.best_module is None:
        return f"{heads} None of them is in a module."
    inside = f"{recall.modules.count(recall.best_module)} of these {len(recall.heads)}"
    return f"{heads} Module {recall.best_module} holds {inside}, with a Jaccard index of {recall.jaccard:.2f}."


def _invariance(row: Invariance) -> str:
    if row.both_empty:
        parts = ["no module before or after, so no ARI"]
    else:
        parts = [f"ARI {row.adjusted_rand:.2f}", "recovered exactly" if row.exact_recovery else "not recovered exactly"]
        parts.append(f"coverage {row.coverage_before:.1%} to {row.coverage:.1%}")
    if row.split_pairs_together is not None:
        parts.append(f"{row.split_pairs_together:.0%} of split pairs together")
    if row.max_logit_difference is not None:
        parts.append(f"logits within {row.max_logit_difference:.1g}")
    return f"{row.transformation}: {', '.join(parts)}"


def module_rows(result: Modules) -> Iterator[tuple[str, str]]:
    yield "Atoms", f"{describe_atoms(result)}; {len(result.dead)} dead, {sum(map(len, result.merged))} merged"
    source = result.provenance["data"]["modules"]["name"]
    yield "Text", f"{result.documents} documents of {source}, {result.context} tokens each"
    yield (
        "Modules",
        f"{len(result.modules)} from {result.clusters} clusters, with {result.coverage:.1%} of the atoms. The rest has "
        f"{result.rest:,}, of which the test against noise put {len(result.noise):,} there.",
    )
    for number, (module, cohesion) in enumerate(zip(result.modules, result.cohesion, strict=True)):
        coupling = f"Coupling {cohesion.within:.2g} within and {cohesion.outside:.2g} outside."
        effect = f" {_effect(result.causal.effects[number])}" if result.causal else ""
        yield f"Module {number}", f"{_listed(module)}. {coupling}{effect}"
    if causal := result.causal:
        yield "Ablation", f"in nats a token, from {causal.reference_loss:.3f}, on {causal.documents} other documents"
    if result.recall:
        yield "Recall", _recall_overlap(result.recall)
    yield from (("Invariance", _invariance(row)) for row in result.invariance or [])
    yield from (("Note", note) for note in result.notes)
