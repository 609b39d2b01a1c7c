"""The flags that `select` and `localize` share."""

from typing import Annotated, Any

import typer

from strata.defaults import DEFAULT_FRACTION, DEFAULT_MIN_RECALL


def option(help_text: str, default: str | bool = True) -> Any:
    return typer.Option(help=help_text, show_default=default, rich_help_panel="Which heads")


Fraction = Annotated[float | None, option("The share of KV heads to make local.", str(DEFAULT_FRACTION))]
KVSaved = Annotated[float | None, option("Or the share of KV bytes to free, at the full context.")]
GraphHeads = Annotated[int, option("So many local heads are final-layer heads, kept for `strata graph train`.")]
ForceGlobal = Annotated[str | None, option("Heads that stay global, as LAYER.HEAD: 5.1,6.9,0.*")]
ForceLocal = Annotated[str | None, option("Heads that become local, in the same form.")]
MinRecall = Annotated[
    float | None,
    option(
        "The estimated share of recall to keep. 0 ignores recall.", f"{DEFAULT_MIN_RECALL}, or near the best there is"
    ),
]
Pool = Annotated[int, option("Undecided heads that the solver may change.")]
TimeLimit = Annotated[float, option("Seconds for the solver.")]
