"""The flags that `confirm` and the `eval` commands share."""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from strata.cli import common
from strata.defaults import DEFAULT_CASES, DEFAULT_MARGIN, KL_DOCUMENTS
from strata.eval.report import Report
from strata.workflows.confirmation_options import DEFAULT_DOCUMENTS


def _flags(
    model: common.Model,
    out: Annotated[Path | None, typer.Option(help="A folder for report.json, summary.md and the plots.")] = None,
    plan: Annotated[Path | None, typer.Option(help="A plan file to confirm.", show_default="the model's own")] = None,
    reference: Annotated[
        str | None, typer.Option(help="A causal model with the same tokenizer.", show_default="MODEL, all global")
    ] = None,
    data: common.Data = None,
    documents: common.Documents = DEFAULT_DOCUMENTS,
    retrieval_documents: Annotated[
        int | None,
        typer.Option(help="Check recall on only the first so many.", show_default="all; none with --release"),
    ] = None,
    kl_documents: Annotated[int, typer.Option(help="Take the KL on the first so many.")] = KL_DOCUMENTS,
    semantic_examples: Annotated[
        int | None, typer.Option(help="Semantic cases. They need a graph adapter.", show_default=str(DEFAULT_CASES))
    ] = None,
    context: common.Context = None,
    margin: common.Margin = DEFAULT_MARGIN,
    key_bits: common.KeyBits = None,
    value_bits: common.ValueBits = None,
    exact_window: common.ExactWindow = None,
    sparse_v_threshold: common.SparseV = None,
    text_column: common.TextColumn = None,
    language_column: common.LanguageColumn = None,
    sample_by: common.SampleBy = None,
    split: common.Split = None,
    data_config: common.DataConfig = None,
    data_revision: common.DataRevision = None,
    streaming: common.Streaming = False,
    skip_selection_documents: Annotated[
        bool, typer.Option("--skip-selection-documents", help="Pass over documents that chose the plan.")
    ] = False,
    release: Annotated[
        str | None, common.release_option("Score its windows, against its dense checkpoint: a folder or a Hub id.")
    ] = None,
    key_map: common.KeyMap = None,
    max_perplexity: Annotated[
        float | None, common.release_option("The dense checkpoint must stay below this.", "worked out")
    ] = None,
    store: common.Store = None,
    no_store: common.NoStore = False,
    device: common.Device = "auto",
    dtype: common.Dtype = "auto",
    seed: common.Seed = 0,
    revision: common.Revision = None,
    reference_revision: Annotated[str | None, typer.Option(help="The same for a Hub reference or release.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the code that comes with the reference.")
    ] = False,
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
) -> None:
    """Only a signature: typer reads a command's flags from one."""


def confirming_command(
    job: Callable[..., Report], summary: str, without: Collection[str] = (), own: Callable[..., None] | None = None
) -> Callable[..., None]:
    """A command that passes its flags to `job` as keywords. The signature of `own` adds or replaces some."""

    def command(**flags: Any) -> None:
        common.show(job(**common.job_options(flags)), flags["out"], flags["as_json"])

    named = {**inspect.signature(_flags).parameters, **(inspect.signature(own).parameters if own else {})}
    flags = [flag for name, flag in named.items() if name not in without]
    vars(command)["__signature__"], command.__annotations__ = inspect.Signature(flags), {}
    command.__doc__ = summary
    return command
