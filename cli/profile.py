"""`strata profile`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import strata
from strata.cli import common
from strata.cli.terminal import printable
from strata.model_card.summary import profile_rows, profile_tables


def _grid(help_text: str, default: str | bool = False, *names: str) -> Any:
    return typer.Option(*names, help=help_text, show_default=default, rich_help_panel="The grid")


def profile(
    model: Annotated[str, typer.Argument(help="A model folder, a Hub id or a bare config file.", show_default=False)],
    out: Annotated[Path | None, typer.Option(help="A folder for profile.json and the plots.")] = None,
    plan: Annotated[
        list[Path] | None, typer.Option(help="A plan file to time. Repeat it for more.", show_default="the model's")
    ] = None,
    fraction: Annotated[
        list[float] | None,
        typer.Option(help="Time this share of local heads, spread evenly.", show_default="0.25, if there is no plan"),
    ] = None,
    window: common.Window = None,
    sinks: common.Sinks = None,
    key_bits: common.KeyBits = None,
    value_bits: common.ValueBits = None,
    exact_window: common.ExactWindow = None,
    sparse_v_threshold: common.SparseV = None,
    prefix: Annotated[list[int] | None, _grid("A prompt length. Repeat it for more.", "2048, 4096, 8160")] = None,
    batch: Annotated[list[int] | None, _grid("A batch size. Repeat it for more.", "1, 4, 8, 16")] = None,
    new_tokens: Annotated[int | None, _grid("Tokens to decode.", "32")] = None,
    repeats: Annotated[int | None, _grid("Rounds over the grid.", "3")] = None,
    quick: Annotated[
        bool, _grid("The shortest prefix, batches 1 and 4, 8 tokens, 2 rounds.", False, "--quick")
    ] = False,
    random_weights: Annotated[bool, typer.Option("--random-weights", help="Read only the model's config.")] = False,
    compile: Annotated[
        bool, typer.Option("--compile", help="Time FlexAttention and compiled decoding, the path for a GPU.")
    ] = False,
    device: common.Device = "auto",
    dtype: common.Dtype = "auto",
    seed: common.Seed = 0,
    revision: common.Revision = None,
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
) -> None:
    """Time prefill and decode under a plan, beside the dense and the stock model."""
    result = strata.profile(**common.job_options(locals()), progress=True)
    for line in () if as_json else profile_tables(result):
        typer.echo(printable(line))
    common.emit(result.to_dict(), profile_rows(result) + ([] if out is None else [("Written to", str(out))]), as_json)
