"""`strata localize`."""

from pathlib import Path
from typing import Annotated

import typer

from strata import workflows
from strata.cli import common
from strata.eval.perplexity import DEFAULT_MARGIN


def localize(
    model: common.Model,
    out: common.Out,
    fraction: Annotated[float, typer.Option(help="The share of KV heads to make local.")] = 0.25,
    window: common.Window = None,
    sinks: common.Sinks = None,
    context: Annotated[
        int | None, typer.Option(help="Tokens read from each document.", show_default="the model's, at most 8192")
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(help="Text to confirm on: JSON Lines, JSON, or a folder.", show_default="Python's own docs"),
    ] = None,
    documents: Annotated[int, typer.Option(help="Documents to confirm on, at least 8.")] = 32,
    calibration_data: Annotated[
        Path | None, typer.Option(help="Text to choose the heads on.", show_default="other documents of --data")
    ] = None,
    calibration_documents: Annotated[int, typer.Option(help="Documents to choose the heads on.")] = 8,
    text_column: Annotated[str, typer.Option(help="The field of a JSON record that holds its text.")] = "text",
    margin: Annotated[float, typer.Option(help="The perplexity interval must end below this.")] = DEFAULT_MARGIN,
    device: Annotated[str, typer.Option(help="A torch device. auto takes a GPU if there is one.")] = "auto",
    dtype: common.Dtype = "auto",
    seed: Annotated[int, typer.Option(help="Seeds the audit, the recall probes and the bootstrap.")] = 0,
    revision: common.Revision = None,
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
) -> None:
    """Make some KV heads local, confirm perplexity and recall, and write the model."""
    report = workflows.localize(
        model,
        out,
        fraction=fraction,
        window=window,
        sinks=sinks,
        context=context,
        data=data,
        documents=documents,
        calibration_data=calibration_data,
        calibration_documents=calibration_documents,
        text_column=text_column,
        margin=margin,
        device=device,
        dtype=dtype,
        seed=seed,
        revision=revision,
        overwrite=overwrite,
        progress=True,
    )
    common.show(report, out, as_json)
