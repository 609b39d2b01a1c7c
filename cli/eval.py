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
