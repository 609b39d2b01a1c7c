"""`strata push`."""

from pathlib import Path
from typing import Annotated

import typer

import strata
from strata.cli import common


def push(
    folder: Annotated[Path, typer.Argument(help="The checkpoint's folder.", show_default=False)],
    repo: Annotated[str, typer.Argument(help="The Hub id, such as owner/name.", show_default=False)],
    private: Annotated[bool, typer.Option("--private", help="Create it as private, and refuse a public one.")] = False,
    revision: Annotated[str | None, typer.Option(help="The branch, created if need be.", show_default="main")] = None,
    message: Annotated[str | None, typer.Option(help="The commit's message.", show_default=False)] = None,
    rehash: Annotated[bool, typer.Option("--rehash", help="Accept edited files: write manifest.json anew.")] = False,
    as_json: common.Json = False,
) -> None:
    """Verify a folder, and upload it to the Hub in one commit."""
    result = strata.push(folder, repo, private=private, revision=revision, message=message, rehash=rehash)
    visibility = "private" if result.private else "public"
    rows = [("Pushed", f"{len(result.files)} files to {result.repo} ({visibility}), branch {result.revision}")]
    rows += [
        (label, ", ".join(names)) for label, names in (("Removed", result.removed), ("Kept", result.kept)) if names
    ]
    common.emit(result.to_dict(), [*rows, ("Commit", result.url)], as_json)
