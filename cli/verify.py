"""`strata verify`."""

from typing import Annotated

import typer

import strata
from strata.cli import common

_OUTCOMES = {True: "ok", False: "FAILED", None: "not checked"}


def verify(
    model: Annotated[
        str, typer.Argument(help="A checkpoint or the release: a folder or a Hub id.", show_default=False)
    ],
    key_map: common.KeyMap = None,
    revision: common.Revision = None,
    as_json: common.Json = False,
) -> None:
    """Check hashes, tensors, the plan and the mode counts, without building the model."""
    result = strata.verify(model, revision=revision, key_map=key_map)
    rows = [(check.name.capitalize(), f"{_OUTCOMES[check.passed]}: {check.detail}") for check in result.checks]
    rows += [("Failure", f"{failure.file}: {failure.problem}") for failure in result.failures]
    rows += [("Note", note) for note in result.notes]
    common.emit(result.to_dict(), [*rows, ("Verdict", "PASSED" if result.passed else "FAILED")], as_json)
    if not result.passed:
        raise typer.Exit(1)
