"""Rendering summary.md for a confirmation."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from strata.eval.report import Report
from strata.eval.statistics import MIN_DOCUMENTS, Perplexities
from strata.model_card.compression_summary import sweep_table
from strata.model_card.escaping import plain
from strata.model_card.graph_summary import COUNT_NAMES, count_text
from strata.model_card.summary import own_reference, summarize

_COLUMNS = ["Documents", "Tokens", "Reference", "Candidate", "Ratio", "95% interval"]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([plain(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cells(row: Perplexities) -> list[str]:
    interval = "{:.5f} to {:.5f}".format(*row.interval) if row.interval else f"needs {MIN_DOCUMENTS} documents"
    perplexities = [f"{row.reference:.3f}", f"{row.candidate:.3f}"]
    return [str(row.documents), f"{row.tokens:,}", *perplexities, f"{row.ratio:.5f}", interval]


def _provenance(report: Report) -> list[list[str]]:
    facts = report.provenance
    rows = [["Weights, SHA-256", facts["weights_sha256"]], ["Plan, SHA-256", facts["plan_sha256"]]]
    if reference := facts.get("reference"):
        rows.append(["Reference's weights, SHA-256", reference["weights_sha256"]])
    return [
        *rows,
        ["Measured in", f"{facts['dtype']}, seed {facts['seed']}"],
        ["Hardware", ", ".join(f"{name} {value}" for name, value in facts["hardware"].items())],
        ["Versions", ", ".join(f"{name} {value}" for name, value in facts["versions"].items())],
    ]


def render_page(report: Report, plots: dict[str, str]) -> str:
    """`plots` maps each picture's file name to its title."""
    facts = report.provenance
    reference = plain(facts["reference"]["name"]) if "reference" in facts else own_reference(report)
    compared = f"Reference: {reference}. " if report.perplexity or report.retrieval or report.sparse_v else ""
    parts = [
        f"# Confirmation of {plain(facts['source']['name'])}",
        f"{compared}Text: {plain(facts['data']['confirmation']['name'])}.",
        _table(["", ""], summarize(replace(report, sparse_v=None))),
    ]
    if ppl := report.perplexity:
        bands = [[f"{band.start} to {band.end - 1}", *_cells(band)] for band in ppl.by_position]
        parts += ["## Perplexity by position", _table(["Positions", *_COLUMNS], bands)]
        if languages := [[row.language, *_cells(row)] for row in ppl.by_language]:
            parts += ["## Perplexity by language", _table(["Language", *_COLUMNS], languages)]
    if report.retrieval:
        distances = [
            [str(row.distance), f"{row.tokens:,}"]
            + ["none" if value is None else f"{value:.3f}" for value in (row.reference, row.candidate, row.retained)]
            for row in report.retrieval.by_distance
        ]
        parts += [
            "## Recall by distance",
            _table(["Distance", "Tokens", "Reference", "Candidate", "Retained"], distances),
        ]
    if (semantic := report.semantic) and semantic.cases:
        kinds = {"Cases": semantic, "Two steps": semantic.two_step, "New wording": semantic.new_wording}
        columns = {label: counts for label, counts in kinds.items() if counts}
        rows = [[words, *(count_text(c, name) for c in columns.values())] for name, words in COUNT_NAMES.items()]
        parts += ["## Semantic cases", _table(["Control", *columns], rows)]
    if report.sparse_v:
        parts += ["## Sparse V", _table(*sweep_table(report.sparse_v))]
    parts += ["## Plots", *(f"![{title}]({name})" for name, title in plots.items())]
    parts += ["## Provenance", _table(["", ""], _provenance(report)), "`report.json` has each document's hashes."]
    return "\n\n".join(parts) + "\n"
