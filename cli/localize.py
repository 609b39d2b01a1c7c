"""`strata localize`."""

from typing import Annotated

import typer

from strata import workflows
from strata.cli import common
from strata.eval.statistics import DEFAULT_MARGIN


def localize(
    model: common.Model,
    out: common.Out,
    fraction: Annotated[float, typer.Option(help="The share of KV heads to make local.")] = 0.25,
    graph_heads: Annotated[
        int, typer.Option(help="So many of them are final-layer heads, kept for `strata graph train`.")
    ] = 0,
    window: common.Window = None,
    sinks: common.Sinks = None,
    context: common.Context = None,
    data: common.Data = None,
    documents: common.Documents = 32,
    calibration_data: Annotated[
        str | None, typer.Option(help="Text to choose the heads on.", show_default="other documents of --data")
    ] = None,
    calibration_documents: Annotated[int, typer.Option(help="Documents to choose the heads on.")] = 8,
    calibration_split: Annotated[str | None, typer.Option(help="The dataset split to choose the heads on.")] = None,
    calibration_config: Annotated[str | None, typer.Option(help="The Hub config to choose the heads on.")] = None,
    text_column: common.TextColumn = None,
    language_column: common.LanguageColumn = None,
    sample_by: common.SampleBy = None,
    split: common.Split = None,
    data_config: common.DataConfig = None,
    data_revision: common.DataRevision = None,
    streaming: common.Streaming = False,
    margin: common.Margin = DEFAULT_MARGIN,
    store: common.Store = None,
    no_store: common.NoStore = False,
    device: common.Device = "auto",
    dtype: common.Dtype = "auto",
    seed: common.Seed = 0,
    revision: common.Revision = None,
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
) -> None:
    """Make some KV heads local, confirm perplexity and recall, and write the model."""
    report = workflows.localize(
        model,
        out,
        fraction=fraction,
        graph_heads=graph_heads,
        window=window,
        sinks=sinks,
        context=context,
        data=data,
        documents=documents,
        calibration_data=calibration_data,
        calibration_documents=calibration_documents,
        calibration_split=calibration_split,
        calibration_config=calibration_config,
        text_column=text_column,
        language_column=language_column,
        sample_by=sample_by,
        split=split,
        data_config=data_config,
        data_revision=data_revision,
        streaming=streaming,
        store=common.choose_store(store, no_store),
        margin=margin,
        device=device,
        dtype=dtype,
        seed=seed,
        revision=revision,
        overwrite=overwrite,
        progress=True,
    )
    common.show(report, out, as_json)
