"""summary.md: a confirmation's rows, tables, plots and provenance."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from strata.display.escaping import plain
from strata.display.parts import Plot
from strata.eval.report import Report
from strata.plan_strata import Plan


def reference_text(report: Report) -> str | None:
    """In Markdown. None for semantic cases alone, which have no reference."""
    if not (report.results.keys() - {"semantic"} or report.sparse_v):
        return None
    if "reference" in report.provenance:
        return plain(report.provenance["reference"]["name"])
    is_compressed = report.kv.plan.is_compressed or report.sparse_v
    return "the same weights with every head global" + (" and no compression" if is_compressed else "")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([plain(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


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


def _draw(plot: Plot, plan: Plan, folder: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    plot.draw(axes)
    if plot.marks_window and plan.has_local_heads:
        shortest, *longer = plan.local_windows
        axes.axvline(shortest, color="grey", linestyle=":", label="Shortest window" if longer else "Local window")
    axes.set_title(plot.title)
    axes.ticklabel_format(axis="y", useOffset=False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(folder / plot.file, dpi=110)


def write_page(report: Report, folder: Path) -> None:
    facts, reference, plots = report.provenance, reference_text(report), report.plots()
    compared = f"Reference: {reference}. " if reference else ""
    parts = [
        f"# Confirmation of {plain(facts['source']['name'])}",
        f"{compared}Text: {plain(facts['data']['confirmation']['name'])}.",
        _table(["", ""], report.rows()),
    ]
    for table in report.tables():
        parts += [f"## {table.title}", _table(table.header, table.rows)]
    for plot in plots:
        _draw(plot, report.kv.plan, folder)
    if plots:
        parts += ["## Plots", *(f"![{plot.title}]({plot.file})" for plot in plots)]
    parts += ["## Provenance", _table(["", ""], _provenance(report)), "`report.json` has each document's hashes."]
    (folder / "summary.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
