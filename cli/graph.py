"""`strata graph train`."""

from typing import Annotated

import typer

import strata
from strata.cli import common
from strata.defaults import DEFAULT_CASES, DEFAULT_MARGIN, TRAINING_CASES

app = typer.Typer(help="Heads that read a predicate graph.", no_args_is_help=True)


@app.command()
def train(
    model: common.Model,
    out: common.Out,
    data: Annotated[
        str | None, typer.Option(help="Text or a CoNLL-U file to train on.", show_default="Python's own docs")
    ] = None,
    confirmation_data: Annotated[
        str | None, typer.Option(help="Text or a CoNLL-U file to confirm on.", show_default="another part of --data")
    ] = None,
    confirmation_split: Annotated[str | None, typer.Option(help="The dataset split to confirm on.")] = None,
    graph_heads: Annotated[
        int | None,
        typer.Option(help="KV heads of the final layer.", show_default="those reserved, or enough for 9 programs"),
    ] = None,
    programs: Annotated[
        str | None, typer.Option(help="Paths of roles, as in ARG0,ARG1,ARG1/ARG0.", show_default="the commonest")
    ] = None,
    training_examples: Annotated[int, typer.Option(help="Cases to train on.")] = TRAINING_CASES,
    semantic_examples: Annotated[int, typer.Option(help="Cases to confirm on.")] = DEFAULT_CASES,
    attribution: Annotated[
        bool, typer.Option("--attribution", help="Also train the dense model, and compare the graph's effects.")
    ] = False,
    documents: common.Documents = 32,
    context: common.Context = None,
    margin: common.Margin = DEFAULT_MARGIN,
    text_column: common.TextColumn = None,
    language_column: common.LanguageColumn = None,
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
    """Give final-layer heads typed programs, train their adapter, confirm it, and write the model."""
    common.show(strata.train_graph(**common.job_options(locals())), out, as_json)
