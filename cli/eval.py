"""`strata eval`: one confirmation at a time."""

import typer

from strata import workflows
from strata.cli.confirming import confirming_command

app = typer.Typer(help="Run one confirmation.", no_args_is_help=True)
app.command("ppl")(
    confirming_command(
        workflows.evaluate_perplexity,
        "Compare perplexity with the reference's.",
        without=["retrieval_documents", "semantic_examples"],
    )
)
app.command("retrieval")(
    confirming_command(
        workflows.evaluate_retrieval,
        "Compare recall from beyond the window with the reference's.",
        without=["retrieval_documents", "kl_documents", "margin", "max_perplexity", "semantic_examples"],
    )
)
app.command("semantic")(
    confirming_command(
        workflows.evaluate_semantic,
        "Ask for the roles of events beyond the window, under five controls. --data may be a CoNLL-U file.",
        without=[
            *("reference", "reference_revision", "trust_remote_code", "release", "key_map", "max_perplexity"),
            *("retrieval_documents", "kl_documents", "margin", "skip_selection_documents"),
        ],
    )
)
