"""`strata modules`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import strata
from strata.cli import common
from strata.defaults import MAX_EXPONENT, SPLIT_ATOMS
from strata.model_card.summary import module_rows
from strata.workflows.modules_options import NEURON_CONTEXT
from strata.workflows.modules_options import ModulesOptions as Default


def _consensus(help_text: str) -> Any:
    return typer.Option(help=help_text, rich_help_panel="Consensus")


def _check(help_text: str, default: str | bool = True, *names: str) -> Any:
    return typer.Option(*names, help=help_text, show_default=default, rich_help_panel="Checks")


def modules(
    model: common.Model,
    out: Annotated[Path | None, typer.Option(help="A folder for modules.json and the pictures.")] = None,
    atoms: Annotated[str, typer.Option(help="heads or neurons.")] = Default.atoms,
    layer: Annotated[
        int | None, typer.Option(help="The atoms' layer.", show_default="all for heads, the middle one for neurons")
    ] = None,
    metric: Annotated[
        str, typer.Option(help="l2 compares what atoms write, and fisher what that does to the predictions.")
    ] = Default.metric,
    gate: Annotated[
        str | None,
        typer.Option(help="local: what a head reads beyond the window. output: all of it.", show_default="local"),
    ] = None,
    plan: Annotated[Path | None, typer.Option(help="The plan on the head map.", show_default="the model's")] = None,
    window: common.Window = None,
    sinks: common.Sinks = None,
    context: Annotated[
        int | None,
        typer.Option(help="Tokens read from each document.", show_default=f"the model's; {NEURON_CONTEXT} for neurons"),
    ] = None,
    normalization: Annotated[str, _consensus("cosine, or dice: 2 G_ij / (G_ii + G_jj).")] = "cosine",
    collinear: Annotated[float | None, _consensus("Merge atoms from this absolute cosine on.")] = Default.collinear,
    min_clusters: Annotated[int, _consensus("The fewest clusters for the eigengap.")] = Default.min_clusters,
    max_clusters: Annotated[int, _consensus("The most clusters for the eigengap.")] = Default.max_clusters,
    starts: Annotated[int, _consensus("Starts of k-means.")] = Default.starts,
    bootstraps: Annotated[int, _consensus("Resamples of the documents.")] = Default.bootstraps,
    together: Annotated[float, _consensus("The share of bootstraps that links two atoms.")] = Default.together,
    min_size: Annotated[int, _consensus("The fewest atoms in a module.")] = Default.min_size,
    max_share: Annotated[float, _consensus("The largest share of the atoms in one module.")] = Default.max_share,
    significance: Annotated[
        float, _consensus("The level of the test against noise. 1 is none.")
    ] = Default.significance,
    invariance: Annotated[bool, _check("Replay, rescale and split, and compare.", False, "--invariance")] = False,
    split_atoms: Annotated[int | None, _check("Atoms to split in halves.", str(SPLIT_ATOMS))] = None,
    max_exponent: Annotated[int | None, _check("Rescale by 2 to at most this power.", str(MAX_EXPONENT))] = None,
    causal_data: Annotated[str | None, _check("Text to ablate on.", "other documents of --data")] = None,
    causal_documents: Annotated[int, _check("Documents to ablate on. 0 is none.")] = Default.causal_documents,
    random_sets: Annotated[int, _check("Random sets for each document and size.")] = Default.random_sets,
    recall_probes: Annotated[int, _check("Probes for the heads that recall. 0 is none.")] = Default.recall_probes,
    data: Annotated[
        str | None, common.text_option("Text to find modules on: a file, a folder or a Hub id.", "Python's own docs")
    ] = None,
    documents: Annotated[
        int, common.text_option("Documents to find modules on, at least 8.", True)
    ] = Default.documents,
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
    """Find the heads or neurons that work together, and test whether those groups are real."""
    result = strata.find_modules(**common.job_options(locals()))
    written = [] if out is None else [("Written to", str(out))]
    common.emit(result.to_dict(), [*module_rows(result), *written], as_json)
