"""`strata eval`: one confirmation at a time."""

from typing import Annotated

import typer

import strata
from strata.cli import common
from strata.cli.confirming import confirming_command
from strata.defaults import MIN_DOCUMENTS


def _sweep_flags(
    documents: common.Documents = MIN_DOCUMENTS,
    tau: Annotated[
        list[float] | None, typer.Option(help="A threshold to try beside 0. Repeat it.", show_default="1e-8 to 1e-1")
    ] = None,
    batch: Annotated[int, typer.Option(help="Rows to time decoding with.")] = 1,
) -> None:
    """Only a signature."""


app = typer.Typer(help="Run one confirmation.", no_args_is_help=True)
app.command("ppl")(
    confirming_command(
        strata.evaluate_perplexity,
        "Compare perplexity with the reference's.",
        without=["retrieval_documents", "semantic_examples"],
    )
)
app.command("retrieval")(
    confirming_command(
        strata.evaluate_retrieval,
        "Compare recall from beyond the window with the reference's.",
        without=["retrieval_documents", "kl_documents", "margin", "max_perplexity", "semantic_examples"],
    )
)
app.command("semantic")(
    confirming_command(
        strata.evaluate_semantic,
        "Ask for the roles of events beyond the window, under five controls. --data may be a CoNLL-U file.",
        without=[
            *("reference", "reference_revision", "trust_remote_code", "release", "key_map", "max_perplexity"),
            *("retrieval_documents", "kl_documents", "margin", "skip_selection_documents"),
        ],
    )
)
app.command("sparse-v")(
    confirming_command(
        strata.evaluate_sparse_v,
        "Sweep the threshold of sparse V: the rows skipped, the loss, and decoding speed.",
        without=["sparse_v_threshold", "semantic_examples", "release", "key_map", "max_perplexity"],
        own=_sweep_flags,
    )
)
