"""What a job reports: where its figures come from, how far they reach, the verdict, and the folder that holds them."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from strata.configuration_strata import StrataConfig
from strata.convert.formats import write_manifest
from strata.convert.hub import Files
from strata.convert.output import Destination, write_json
from strata.convert.parity import Agreement
from strata.convert.plan import count_modes, write_plan
from strata.convert.release import layout
from strata.convert.release.importer import ImportResult
from strata.convert.save import code_files, write_checkpoint
from strata.convert.source import Converted, Source
from strata.convert.verify import has_native_tensors, stored_sha256, verify_checkpoint
from strata.corpus import Data, Window, WindowMaker
from strata.errors_strata import StrataError, VerificationError
from strata.eval.evaluate import conclude
from strata.eval.report import Report, environment
from strata.model_card.card import write_card
from strata.model_card.page import write_page
from strata.plan_strata import Plan
from strata.workflows.privacy import for_its_author, published

NO_ADAPTER = (
    "The release's graph adapter is not imported, since its inner design is not published. `strata graph train` makes "
    "one."
)
_REASONS = {"selection": "used to select the plan", "unanswered": "with no token of the assistant"}


def describe_documents(data: Data, windows: Sequence[Window]) -> dict[str, Any]:
    return {
        "name": data.name,
        "hub_id": data.hub_id,
        "documents": len(windows),
        "text_sha256": [window.text_sha256 for window in windows],
        "tokens_sha256": [window.tokens_sha256 for window in windows],
    }


def text_notes(data: Data, maker: WindowMaker, counts: dict[str, tuple[int, int]]) -> list[str]:
    """`counts` has, for each purpose, the documents found and those asked for."""
    notes = list(maker.notes)
    if data.source is None:
        notes.append(f"The verdict speaks only for {data.name}. Confirm on your own text with --data.")
    notes += [
        f"The text gave {found} of the {asked} documents asked for to {purpose}."
        for purpose, (found, asked) in counts.items()
        if found < asked
    ]
    if skipped := [f"{count} {_REASONS.get(reason, reason)}" for reason, count in maker.passed_over.items() if count]:
        notes.append(f"Documents passed over: {', '.join(skipped)}.")
    return notes


def hosting_notes(config: StrataConfig, source: dict[str, Any], agreement: Agreement) -> list[str]:
    notes = []
    if towers := source.get("left_out"):
        notes.append(
            f"Only the source's text decoder is here. Its other towers ({', '.join(towers)}) and their projectors are "
            "left out, so this model reads text alone."
        )
    if (window := max(layer.window or 0 for layer in config.attention_layers)) >= agreement.tokens:
        notes.append(
            f"The conversion was checked on {agreement.tokens} tokens, which is short of the source's own window of "
            f"{window}. Its mask was checked at that window's edges."
        )
    return notes


def import_notes(result: ImportResult, plan: Plan, unused_rows: list[str]) -> list[str]:
    notes, counts = [NO_ADAPTER], tuple(count_modes(plan.head_modes).values())
    if result.checkpoint == layout.EXPORT and counts != layout.COUNTS:
        notes.append(
            "The plan has {} GLOBAL, {} LOCAL and {} LOCAL_GRAPH heads, where the release's description has {}, {} and "
            "{}.".format(*counts, *layout.COUNTS)
        )
    if result.comparison is None and result.checkpoint != layout.DENSE:
        notes.append("The export was not compared with the dense checkpoint. --compare does that.")
    if unused_rows:
        notes.append(f"These rows of the key map fit no tensor: {', '.join(unused_rows)}.")
    return [*notes, "Names and shapes cannot show that an import is right. `strata confirm --release` checks it."]


def describe_source(source: Source) -> dict[str, Any]:
    facts: dict[str, Any] = {"name": source.name, "commit": source.commit, "model_type": source.model_type}
    if source.other_towers:
        facts["left_out"] = source.other_towers
    # A model in memory may have been trained since it was loaded.
    return facts if source.in_memory is None else facts | {"commit": None, "in_memory": True}


def provenance(
    source: dict[str, Any], weights_sha256: str, plan: Plan, device: torch.device, processes: int = 1
) -> dict[str, Any]:
    hashes = {"weights_sha256": weights_sha256, "plan_sha256": plan.sha256}
    return {"source": source, **hashes, **environment(device, processes)}


def _with_confirmation(report: Report, confirmation: Report) -> Report:
    """A card shows only what was measured on these very weights, under this very plan."""
    for part in ("weights", "plan"):
        if confirmation.provenance.get(f"{part}_sha256") != report.provenance[f"{part}_sha256"]:
            raise StrataError(
                f"The --report was measured with other {part} than this folder would have, so nothing was written. "
                "Give the same --plan, --window, --sinks, compression and --dtype, or confirm again."
            )
    confirmed = replace(
        confirmation,
        kv=replace(confirmation.kv, layers=report.kv.layers),  # the first reports did not list them
        provenance=confirmation.provenance | {"source": report.provenance["source"]},
        conversion=report.conversion,
        imported=report.imported,
        adapter=report.adapter or confirmation.adapter,
        notes=report.notes,
    )
    return conclude(confirmed.noting(confirmation.notes))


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
    report = published(report)
    if not has_native_tensors(config):
        stored = {"stored_sha256": stored_sha256(folder.glob("model*.safetensors"))}
        report = replace(report, provenance=report.provenance | stored)
    for path in code_files():
        shutil.copyfile(path, folder / path.name)
    for name, content in extras.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    write_plan(plan, folder)
    write_json(folder / "report.json", report.to_dict())
    write_card(report, config, folder)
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
    """Write everything or nothing. Returns the report as stored, with what only its author may see."""
    verdict = (confirmation or report).verdict
    converted.model.config.verdict_reach = verdict.reach if verdict else None
    with destination.staged() as folder:
        agreement = write_checkpoint(converted, plan, folder)
        notes = report.notes + converted.notes
        notes += hosting_notes(converted.model.config, report.provenance["source"], agreement)
        report = replace(report, conversion=agreement, notes=notes)
        return for_its_author(finish(folder, converted.model.config, plan, report, extras, confirmation), report)


def write_results(destination: Destination, report: Report, plan: Plan) -> None:
    """Write a confirmation's report, plots and summary, or nothing. A calibrated plan too: no flags repeat it."""
    with destination.staged() as folder:
        if plan.calibration is not None:
            write_plan(plan, folder)
        write_json(folder / "report.json", report.to_dict())
        write_page(report, folder)
