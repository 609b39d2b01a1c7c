"""Writing a finished folder: a model's, or a confirmation's."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from strata.configuration_strata import StrataConfig
from strata.convert.files import Files
from strata.convert.folder import Destination, write_json
from strata.convert.plan import Plan
from strata.convert.save import Credit, code_files, read_credit, read_notices, write_checkpoint, write_manifest
from strata.convert.source import Converted, Source
from strata.convert.verify import verify_checkpoint
from strata.errors_strata import StrataError, VerificationError
from strata.eval.report import Report, environment
from strata.model_card.card import render_card, render_page
from strata.model_card.plots import draw_frontier, draw_head_map, draw_plots


def describe_source(source: Source) -> dict[str, Any]:
    return {"name": source.name, "commit": source.commit, "model_type": source.model_type}


def provenance(
    source: dict[str, Any], weights_sha256: str, plan: Plan, device: torch.device, processes: int = 1
) -> dict[str, Any]:
    hashes = {"weights_sha256": weights_sha256, "plan_sha256": plan.sha256}
    return {"source": source, **hashes, **environment(device, processes)}


def gather_credit(source: Source) -> dict[str, bytes]:
    """Put the source's credit in its config, and return its licence files. Before the work, as it may need the Hub."""
    hub_id = source.location if source.commit else None
    read_credit(source.find_file, hub_id, Credit.of(source.config) if source.is_strata else None).apply(source.config)
    return read_notices(source.find_file)


def _with_confirmation(report: Report, confirmation: Report) -> Report:
    """A card shows only what was measured on these very weights, under this very plan."""
    for part in ("weights", "plan"):
        if confirmation.provenance.get(f"{part}_sha256") != report.provenance[f"{part}_sha256"]:
            raise StrataError(
                f"The --report was measured with other {part} than this folder would have, so nothing was written. "
                "Give the same --plan, --window, --sinks, compression and --dtype, or confirm again."
            )
    return replace(
        confirmation,
        provenance=confirmation.provenance | {"source": report.provenance["source"]},
        conversion=report.conversion,
        imported=report.imported,
        adapter=report.adapter or confirmation.adapter,
        notes=list(dict.fromkeys(report.notes + confirmation.notes)),
    )


def finish(
    folder: Path,
    config: StrataConfig,
    plan: Plan,
    report: Report,
    extras: Mapping[str, bytes],
    confirmation: Report | None = None,
) -> Report:
    """Add to a written checkpoint all else that a finished folder holds, and the files `extras`.

    Returns the report as stored.
    """
    if confirmation is not None:
        report = _with_confirmation(report, confirmation)
    for path in code_files():
        shutil.copyfile(path, folder / path.name)
    for name, content in extras.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    write_json(folder / "plan.json", plan.to_dict())
    write_json(folder / "report.json", report.to_dict())
    draw_head_map(plan.head_modes, folder)
    draw_frontier(report, folder)
    render_card(report, config, sorted(path.name for path in folder.iterdir())).save(folder / "README.md")
    if failures := verify_checkpoint(Files.find(folder), hashes=False).failures:
        raise VerificationError(f"Nothing was written, since {failures[0].file} {failures[0].problem}.")
    write_manifest(folder)
    return report


def write_folder(
    destination: Destination,
    converted: Converted,
    plan: Plan,
    report: Report,
    extras: Mapping[str, bytes],
    confirmation: Report | None = None,
) -> Report:
    """Write everything or nothing. Returns the report as stored, with the check of the written weights."""
    with destination.staged() as folder:
        report = replace(report, conversion=write_checkpoint(converted, folder))
        return finish(folder, converted.model.config, plan, report, extras, confirmation)


def write_results(destination: Destination, report: Report) -> None:
    """Write a confirmation's report, plots and summary, or nothing."""
    with destination.staged() as folder:
        write_json(folder / "report.json", report.to_dict())
        (folder / "summary.md").write_text(render_page(report, draw_plots(report, folder)), encoding="utf-8")
