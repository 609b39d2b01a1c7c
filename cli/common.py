"""The options and the output that commands share."""

import json
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from strata.eval.report import Report
from strata.model_card import summarize

Model = Annotated[str, typer.Argument(help="A model folder or a Hub id.", show_default=False)]
Out = Annotated[Path, typer.Option(help="The folder to write.", show_default=False)]
Window = Annotated[int | None, typer.Option(help="Tokens that a local head sees.", show_default="context / 8")]
Sinks = Annotated[int | None, typer.Option(help="First tokens that a local head also keeps.", show_default="4")]
Dtype = Annotated[str, typer.Option(help="float32, bfloat16 or float16. auto stores the source's dtype.")]
Revision = Annotated[str | None, typer.Option(help="The branch, tag or commit of a Hub model.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output folder if it exists.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as one JSON object.")]


def show(report: Report, out: Path, as_json: bool) -> None:
    """Print the report, and exit with status 1 if its verdict failed."""
    if as_json:
        typer.echo(json.dumps(report.to_dict(), indent=2))
    else:
        for label, text in summarize(report):
            lines = textwrap.wrap(text, 88, break_on_hyphens=False, break_long_words=False)
            typer.echo(f"{label:<12}" + f"\n{'':<12}".join(lines))
        typer.echo(f"{'Written to':<12}{out}")
    if report.verdict is not None and not report.verdict.passed:
        raise typer.Exit(1)
