"""The options and the output that commands share."""

import json
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from torch import distributed

from strata.cli.terminal import printable
from strata.errors_strata import StrataError
from strata.eval.report import Report
from strata.model_card.summary import summarize

Model = Annotated[str, typer.Argument(help="A model folder or a Hub id.", show_default=False)]
Out = Annotated[Path, typer.Option(help="The folder to write.", show_default=False)]
Window = Annotated[int | None, typer.Option(help="Tokens that a local head sees.", show_default="context / 8")]
Sinks = Annotated[int | None, typer.Option(help="First tokens that a local head also keeps.", show_default="4")]
Dtype = Annotated[str, typer.Option(help="float32, bfloat16 or float16. auto is the source's.")]
Revision = Annotated[str | None, typer.Option(help="The branch, tag or commit of a Hub model.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as one JSON object.")]
Context = Annotated[
    int | None, typer.Option(help="Tokens read from each document.", show_default="the model's, at most 8192")
]
Documents = Annotated[int, typer.Option(help="Documents to confirm on, at least 8.")]
Margin = Annotated[float, typer.Option(help="The perplexity interval must end below this.")]
RecallProbes = Annotated[int, typer.Option(help="Windows with planted repeats, to find the heads that recall.")]
Device = Annotated[str, typer.Option(help="A torch device. auto takes a GPU if there is one.")]
Seed = Annotated[int, typer.Option(help="Seeds everything that is drawn at random.")]
Store = Annotated[Path | None, typer.Option(help="Where scores are kept for reuse.", show_default="~/.cache/strata")]
NoStore = Annotated[bool, typer.Option("--no-store", help="Neither save scores nor reuse them.")]


def text_option(help_text: str, default: str | bool = False) -> Any:
    return typer.Option(help=help_text, show_default=default, rich_help_panel="Text")


Data = Annotated[str | None, text_option("Text to confirm on: a file, a folder or a Hub id.", "Python's own docs")]
TextColumn = Annotated[str | None, text_option("The column that holds the text.", "found")]
LanguageColumn = Annotated[str | None, text_option("The column to group results by.", "lang or language")]
SampleBy = Annotated[
    str | None, text_option("A text file's documents: line, paragraph or document.", "line; in a folder, document")
]
Split = Annotated[str | None, text_option("The split of a dataset.")]
DataConfig = Annotated[str | None, text_option("The config of a Hub dataset.")]
DataRevision = Annotated[str | None, text_option("The branch, tag or commit of a Hub dataset.")]
Streaming = Annotated[
    bool, typer.Option("--streaming", help="Download a Hub dataset only as far as it is read.", rich_help_panel="Text")
]


def compression_option(help_text: str, default: str | bool = False) -> Any:
    return typer.Option(help=help_text, show_default=default, rich_help_panel="Compression")


KeyBits = Annotated[int | None, compression_option("Store keys in 3, 4 or 8 bits.", "8, with --value-bits")]
ValueBits = Annotated[int | None, compression_option("Store values in 3, 4 or 8 bits.", "as --key-bits")]
ExactWindow = Annotated[int | None, compression_option("Latest tokens that stay exact.", "128, or a shorter --window")]
SparseV = Annotated[float | None, compression_option("Skip values below this share of the largest weight.", "off")]


def release_option(help_text: str, default: str | bool = False, *names: str) -> Any:
    return typer.Option(*names, help=help_text, show_default=default, rich_help_panel="The published release")


KeyMap = Annotated[Path | None, release_option("A JSON file that places tensors with unknown names.")]


def job_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """A command's flags as its job's keywords. A job that keeps scores is long, so it also shows its progress."""
    options = {name: value for name, value in flags.items() if name not in ("as_json", "no_store")}
    if "store" not in flags:
        return options
    if flags["store"] is not None and flags["no_store"]:
        raise StrataError("--store and --no-store contradict each other. Pass one of them.")
    return options | {"store": flags["store"] or not flags["no_store"], "progress": True}


def is_main() -> bool:
    return not (distributed.is_available() and distributed.is_initialized() and distributed.get_rank() > 0)


def emit(content: dict[str, Any], rows: Iterable[tuple[str, str]], as_json: bool) -> None:
    """Print a result as one JSON object, or as labels and text."""
    if as_json:
        return typer.echo(json.dumps(content, indent=2))
    for label, text in rows:
        lines = textwrap.wrap(text, 88, break_on_hyphens=False, break_long_words=False)
        typer.echo(f"{label:<12}" + f"\n{'':<12}".join(map(printable, lines)))
    return None


def show(report: Report, out: Path | None, as_json: bool) -> None:
    """Print the report, and exit with status 1 if its verdict failed."""
    # torchrun kills the job when any process fails, so the others leave the verdict to the one that writes it.
    if not is_main():
        return
    emit(report.to_dict(), summarize(report) + ([] if out is None else [("Written to", str(out))]), as_json)
    if report.verdict is not None and not report.verdict.passed:
        raise typer.Exit(1)
