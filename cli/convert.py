"""`strata convert`."""

from pathlib import Path
from typing import Annotated

import typer

from strata import workflows
from strata.cli import common


def convert(
    model: common.Model,
    out: common.Out,
    plan: Annotated[Path | None, typer.Option(help="A plan file that gives each head's mode.")] = None,
    window: common.Window = None,
    sinks: common.Sinks = None,
    dtype: common.Dtype = "auto",
    revision: common.Revision = None,
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
) -> None:
    """Write a model as a Strata folder, checked against the source's logits."""
    report = workflows.convert_model(
        model, out, plan=plan, window=window, sinks=sinks, dtype=dtype, revision=revision, overwrite=overwrite
    )
    common.show(report, out, as_json)
