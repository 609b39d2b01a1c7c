"""`strata convert`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import strata
from strata.cli import common
from strata.cli.terminal import printable
from strata.convert.verify import describe_counts
from strata.errors_strata import StrataError
from strata.workflows.convert import Preview


def _show_preview(preview: Preview, as_json: bool) -> None:
    if not as_json:
        for row in preview.tensors:
            typer.echo(printable(f"{row.status:<12}{row.name} {row.shape}{f' -> {row.to}' if row.to else ''}"))
    rows = [("Setting", f"{name} = {setting.value} ({setting.origin})") for name, setting in preview.settings.items()]
    if preview.heads:
        rows.append(("Heads", "; ".join([describe_counts(preview.heads), *preview.plan_from])))
    rows += [("Assumed", assumption) for assumption in preview.assumptions]
    rows += [("Unused", f"the key map's row {row!r} fits no tensor") for row in preview.unused_rows]
    common.emit(preview.to_dict(), rows + [("Problem", problem) for problem in preview.problems], as_json)
    if preview.problems:
        raise StrataError(f"{preview.checkpoint} cannot be imported as it is. --key-map places tensors by hand.")


def convert(
    model: Annotated[str, typer.Argument(help="A model or the release: a folder or a Hub id.", show_default=False)],
    out: Annotated[Path | None, typer.Option(help="The folder to write.", show_default=False)] = None,
    plan: Annotated[Path | None, typer.Option(help="A plan file that gives each head's mode.")] = None,
    window: common.Window = None,
    sinks: common.Sinks = None,
    key_bits: common.KeyBits = None,
    value_bits: common.ValueBits = None,
    exact_window: common.ExactWindow = None,
    sparse_v_threshold: common.SparseV = None,
    report: Annotated[Path | None, typer.Option(help="Results of `confirm` on this model, for the card.")] = None,
    checkpoint: Annotated[
        str | None, common.release_option("q25, dense, replication-1, replication-2, or a path in it.", "q25")
    ] = None,
    key_map: common.KeyMap = None,
    compare: Annotated[
        bool | None, common.release_option("Compare the export with the dense checkpoint.", "if that is at hand")
    ] = None,
    dry_run: Annotated[bool, common.release_option("Print where every tensor would go.", False, "--dry-run")] = False,
    dtype: common.Dtype = "auto",
    revision: common.Revision = None,
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
) -> None:
    """Write a transformers model, or the published release, as a Strata folder."""
    shared: dict[str, Any] = {"plan": plan, "window": window, "sinks": sinks, "revision": revision}
    shared |= {"checkpoint": checkpoint, "key_map": key_map}
    if dry_run:
        return _show_preview(strata.preview_import(model, **shared), as_json)
    if out is None:
        raise StrataError("--out is missing. Name the folder to write.")
    shared |= {"key_bits": key_bits, "value_bits": value_bits, "exact_window": exact_window}
    shared |= {"sparse_v_threshold": sparse_v_threshold}
    result = strata.convert_model(
        model, out, report=report, compare=compare, dtype=dtype, overwrite=overwrite, **shared
    )
    return common.show(result, out, as_json)
