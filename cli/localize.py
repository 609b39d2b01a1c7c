"""`strata localize`."""

from pathlib import Path
from typing import Annotated

import typer

import strata
from strata.cli import common, constraints
from strata.defaults import DEFAULT_MARGIN, DEFAULT_POOL, DEFAULT_TIME_LIMIT
from strata.workflows.selection_options import AUDIT_DOCUMENTS, RECALL_PROBES, SEARCH_DOCUMENTS


def localize(
    model: common.Model,
    out: common.Out,
    fraction: constraints.Fraction = None,
    kv_saved: constraints.KVSaved = None,
    max_ratio: Annotated[
        float | None, constraints.option("Or as many heads as keep recall and this perplexity ratio, as in 1.01.")
    ] = None,
    search_documents: Annotated[
        int | None, constraints.option("Calibration documents for that search.", str(SEARCH_DOCUMENTS))
    ] = None,
    refine_documents: Annotated[
        int | None,
        constraints.option("Improve the plan on so many more calibration documents. For large shares.", False),
    ] = None,
    graph_heads: constraints.GraphHeads = 0,
    force_global: constraints.ForceGlobal = None,
    force_local: constraints.ForceLocal = None,
    min_recall: constraints.MinRecall = None,
    pool: constraints.Pool = DEFAULT_POOL,
    time_limit: constraints.TimeLimit = DEFAULT_TIME_LIMIT,
    audit: Annotated[Path | None, typer.Option(help="An audit of this model, in place of a new one.")] = None,
    plan: Annotated[Path | None, typer.Option(help="Take the heads from this plan file, with no audit.")] = None,
    replications: Annotated[
        int, typer.Option(help="Do it all so many more times, with other seeds and other calibration text.")
    ] = 0,
    window: common.Window = None,
    sinks: common.Sinks = None,
    key_bits: common.KeyBits = None,
    value_bits: common.ValueBits = None,
    exact_window: common.ExactWindow = None,
    sparse_v_threshold: common.SparseV = None,
    context: common.Context = None,
    data: common.Data = None,
    documents: common.Documents = 32,
    calibration_data: Annotated[
        str | None, typer.Option(help="Text to choose the heads on.", show_default="other documents of --data")
    ] = None,
    calibration_documents: Annotated[int, typer.Option(help="Documents to choose the heads on.")] = AUDIT_DOCUMENTS,
    recall_probes: common.RecallProbes = RECALL_PROBES,
    calibration_split: Annotated[str | None, typer.Option(help="The dataset split to choose the heads on.")] = None,
    calibration_config: Annotated[str | None, typer.Option(help="The Hub config to choose the heads on.")] = None,
    text_column: common.TextColumn = None,
    language_column: common.LanguageColumn = None,
    sample_by: common.SampleBy = None,
    split: common.Split = None,
    data_config: common.DataConfig = None,
    data_revision: common.DataRevision = None,
    streaming: common.Streaming = False,
    margin: Annotated[
        float | None,
        typer.Option(help="The perplexity interval must end below this.", show_default=str(DEFAULT_MARGIN)),
    ] = None,
    store: common.Store = None,
    no_store: common.NoStore = False,
    device: common.Device = "auto",
    dtype: common.Dtype = "auto",
    seed: common.Seed = 0,
    revision: common.Revision = None,
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
) -> None:
    """Make some KV heads local, compress the cache if asked, confirm perplexity and recall, and write the model."""
    common.show(strata.localize(**common.job_options(locals())), out, as_json)
