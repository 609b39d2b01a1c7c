"""`strata audit`."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import strata
from strata.cli import common
from strata.defaults import RELEASE_POOL, RELEASE_TRIPLES
from strata.selection.ablate import SUFFICIENT
from strata.selection.audit import Audit
from strata.workflows.selection_options import AUDIT_DOCUMENTS, EXACT_DOCUMENTS, RECALL_PROBES

_SHOWN = 6
_FITS = {
    "singles": "the estimate on single heads",
    "pairs": "the estimate on pairs",
    "interactions": "the estimate on what a pair adds to its two heads",
    "triples": "the estimate on triples",
    "triples_from_singles": "exact single heads on triples",
    "triples_from_pairs": "exact pairs on triples",
}


def _exact_option(help_text: str, default: str | int | None = None, *names: str) -> Any:
    return typer.Option(
        *names, help=help_text, show_default=False if default is None else str(default), rich_help_panel="Real ablation"
    )


def _rows(result: Audit) -> list[tuple[str, str]]:
    shape, recall, exact = result.shape, result.recall, result.exact

    def largest(values: np.ndarray, form: str) -> str:
        return ", ".join(f"{shape.name(head)} ({values[head]:{form}})" for head in np.argsort(-values)[:_SHOWN])

    parts = (
        "there is none to lose" if recall.parts is None else f"largest parts {largest(np.array(recall.parts), '.0%')}"
    )
    rows = [
        ("Heads", f"{shape.heads}, window {shape.local_window}, {shape.sink_tokens} sinks, context {shape.context}"),
        ("Text", f"{result.documents} documents of {result.provenance['data']['name']}"),
        ("Costliest", f"{largest(np.diag(result.costs()) / 2, '.1e')}, in nats of KL a token"),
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


def audit(
    model: common.Model,
    out: Annotated[Path, typer.Option(help="The audit file to write.", show_default=False)],
    data: Annotated[
        str | None, common.text_option("Text to audit on: a file, a folder or a Hub id.", "Python's own docs")
    ] = None,
    documents: Annotated[int, typer.Option(help="Documents to audit on.")] = AUDIT_DOCUMENTS,
    recall_probes: common.RecallProbes = RECALL_PROBES,
    window: common.Window = None,
    sinks: common.Sinks = None,
    context: common.Context = None,
    exact: Annotated[bool, _exact_option("Also ablate heads, pairs and triples. Far slower.", None, "--exact")] = False,
    exact_documents: Annotated[int | None, _exact_option("Ablate on the first so many.", EXACT_DOCUMENTS)] = None,
    pool: Annotated[int | None, _exact_option("Heads of which every pair is ablated.", RELEASE_POOL)] = None,
    pool_around: Annotated[
        float | None, _exact_option("Centre the pool on the heads that this --fraction would decide.", "the cheapest")
    ] = None,
    triples: Annotated[int | None, _exact_option("Triples drawn from the pool.", RELEASE_TRIPLES)] = None,
    text_column: common.TextColumn = None,
    sample_by: common.SampleBy = None,
    split: common.Split = None,
    data_config: common.DataConfig = None,
    data_revision: common.DataRevision = None,
    streaming: common.Streaming = False,
    store: common.Store = None,
    no_store: common.NoStore = False,
    device: common.Device = "auto",
    dtype: common.Dtype = "auto",
    seed: common.Seed = 0,
    revision: common.Revision = None,
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
) -> None:
    """Measure what each head and each pair would cost if local, and write an audit for `strata select`."""
    result = strata.audit(**common.job_options(locals()))
    if common.is_main():
        common.emit(result.to_dict(), [*_rows(result), ("Written to", str(out))], as_json)
