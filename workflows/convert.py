"""`strata convert`: write a transformers model, or import the published release, as a Strata folder."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from strata.convert.dropped import dropped_notes
from strata.convert.families import EMBEDDING, LM_HEAD, expected_shapes
from strata.convert.formats import read_json, read_tensors, write_shards
from strata.convert.hub import Files
from strata.convert.output import Destination
from strata.convert.plan import (
    PLAN_FILE,
    NamedTensors,
    check_plan_weights,
    count_modes,
    hash_tensors,
    read_plan,
    tensors_of,
    weights_sha256,
    with_window,
)
from strata.convert.release import layout
from strata.convert.release.checkpoint import Checkpoint, Weights, open_checkpoint
from strata.convert.release.importer import ImportResult, check_import_precision, import_weights, read_tokenizer
from strata.convert.release.layout import find_release
from strata.convert.release.names import KeyMap, read_key_map
from strata.convert.release.placement import Row, Setting
from strata.convert.save import NOTICES, Credit, gather_credit
from strata.convert.source import load_converted
from strata.convert.tokenizer import write_fast, write_sentencepiece
from strata.corpus import WindowMaker, Windows
from strata.errors_strata import StrataError
from strata.eval.kv_size import kv_size
from strata.eval.report import Report, read_confirmation
from strata.modeling_strata import StrataForCausalLM
from strata.plan_strata import CALIBRATED, COMPRESSION_FIELDS, PLAN_FORMAT, Plan
from strata.runtime.device import parse_dtype
from strata.runtime.runner import Runner
from strata.runtime.scoring import StrataScorer
from strata.selection.calibration import CALIBRATION_DOCUMENTS
from strata.tokenization_strata import StrataTokenizer
from strata.workflows.calibrating import calibrated, needs_calibration
from strata.workflows.earlier import earlier_report, with_open_results
from strata.workflows.loading import choose_plan, compressed, default_plan, inherited_sections, open_model, text_of
from strata.workflows.option_types import takes
from strata.workflows.options import ConvertOptions, ImportOptions, PreviewOptions
from strata.workflows.reporting import (
    describe_source,
    finish,
    import_notes,
    provenance,
    write_folder,
)

PREVIEW_VERSION = 1
IMPORT_FIRST = (
    "The release is imported with one window, and with no compression, --fraction or --context. Import it first, and "
    "then localize or convert that folder."
)
_NO_USE_FOR_DATA = (
    "--data calibrates the bits that are turned on, and this plan has none, or brings its own quantizer. Leave it out."
)
_CREDIT = Credit(layout.RELEASE_ID, ["cc-by-4.0"], language=["multilingual"])


@dataclass(frozen=True)
class Preview:
    """Where every tensor would go. With any `problems`, the import would stop."""

    checkpoint: str
    tensors: list[Row]
    problems: list[str]
    settings: dict[str, Setting]
    heads: dict[str, int] | None
    plan_from: list[str]
    assumptions: list[str]
    unused_rows: list[str]  # of the key map

    def to_dict(self) -> dict[str, Any]:
        return {"format": "strata-preview", "version": PREVIEW_VERSION, **asdict(self)}


def _open_for_import(files: Files, key_map: KeyMap, options: ImportOptions) -> Checkpoint:
    asked = {"local_window": options.window, "sink_tokens": options.sinks}
    given = {field: value for field, value in asked.items() if value is not None}
    plan_file = None if options.plan is None else Path(options.plan).expanduser()
    return open_checkpoint(files, layout.choose_checkpoint(files, options.checkpoint), key_map, plan_file, given)


@takes(PreviewOptions)
def preview_import(options: PreviewOptions) -> Preview:
    """What `convert_model` would do with the release, by names and shapes. Nothing is written.

    Raises:
        StrataError: If the checkpoint or its plan cannot be read at all.
    """
    rows = read_key_map(options.key_map)
    opened = _open_for_import(layout.open_release(options.release, options.revision), rows, options)
    config, placement = opened.config, opened.placement
    return Preview(
        checkpoint=opened.name,
        tensors=placement.rows,
        problems=placement.problems,
        settings=opened.settings,
        heads=count_modes(config.plan.head_modes) if config else None,
        plan_from=opened.plan_origins,
        assumptions=placement.assumptions,
        unused_rows=rows.unused([*opened.pickle.tensors, *opened.pickle.values]),
    )


def _write_model(weights: Weights, tokenizer: StrataTokenizer, dtype: torch.dtype, folder: Path) -> NamedTensors:
    """Write what `save_pretrained` would, without ever holding the model. Returns a reader of the written weights."""
    config = weights.config
    config.architectures, config.dtype = [StrataForCausalLM.__name__], dtype
    tokens = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config.update({name: index for name, index in tokens.items() if getattr(config, name) is None})
    config.save_pretrained(folder)
    GenerationConfig(**{name: getattr(config, name) for name in tokens}).save_pretrained(folder)
    write_sentencepiece(tokenizer, folder)
    stored = write_shards(expected_shapes(config), dtype, partial(weights.read_as, dtype=dtype), folder)
    names = sorted({*stored, LM_HEAD})
    places = [name if name in stored else EMBEDDING for name in names]
    return lambda: zip(names, read_tensors(stored, places), strict=True)


def _plan(weights: Weights, plan_file: str | Path | None) -> Plan:
    """One of our own plan files also says which documents chose it."""
    path = None if plan_file is None else Path(plan_file).expanduser()
    found = read_json(path) if path else None
    content = found if isinstance(found, dict) else {}
    if any(map(content.get, [*COMPRESSION_FIELDS, "head_windows"])):
        raise StrataError(IMPORT_FIRST)
    is_ours = content.get("format") == PLAN_FORMAT
    plan = weights.config.plan
    return replace(plan, selection=read_plan(path, plan).selection) if path and is_ours else plan


def _import_release(
    files: Files, key_map: KeyMap, options: ConvertOptions, destination: Destination, confirmation: Report | None
) -> Report:
    if options.hosted:
        raise StrataError("No stock family has the release's architecture, so leave out --hosted.")
    if options.compression or (options.fraction, options.context) != (None, None):
        raise StrataError(IMPORT_FIRST)
    if options.data is not None:
        raise StrataError(_NO_USE_FOR_DATA)
    dtype, plan_file, opened = parse_dtype(options.dtype), options.plan, _open_for_import(files, key_map, options)
    config = opened.require_placed()
    tokenizer = read_tokenizer(files, config.max_position_embeddings, config.vocab_size)
    weights, result = import_weights(files, opened, key_map, options.compare)
    plan, dtype = _plan(weights, plan_file), dtype or weights.dtype
    check_import_precision(weights, tokenizer, dtype)
    notices = {name: files.fetch(name).read_bytes() for name in NOTICES if files.has(name) and not files.leaves(name)}
    _CREDIT.apply(config)
    config.verdict_reach = confirmation.reach if confirmation else None
    with destination.staged() as folder:
        written = _write_model(weights, tokenizer, dtype, folder)
        weights_hash = hash_tensors(written())
        check_plan_weights(plan_file, plan.selection, weights_hash, written)
        imported: ImportResult = replace(result, fast_tokenizer=write_fast(tokenizer, folder))
        source = {"name": files.name, "commit": files.commit, "model_type": "release"}
        notes = import_notes(imported, plan, key_map.unused([*opened.pickle.tensors, *opened.pickle.values]))
        notes += dropped_notes(row.name for row in imported.left_out)
        report = Report(
            kv=kv_size(config, plan, config.max_position_embeddings, dtype),
            provenance=provenance(source, weights_hash, plan, torch.device("cpu")),
            imported=imported,
            notes=notes,
        )
        return finish(folder, config, plan, report, notices, confirmation)


def _as_confirmed(plan: Plan, confirmation: Report, results: Path) -> Plan:
    """`plan` with the calibration that was confirmed. A new one would be another plan, and lose the verdict."""
    if confirmation.kv.code != CALIBRATED:
        return plan
    confirmed = read_plan((results if results.is_dir() else results.parent) / PLAN_FILE, plan)
    plan = plan.with_fields(calibration=confirmed.calibration, key_centers=None)
    return replace(plan, selection=confirmed.selection or plan.selection)


@takes(ConvertOptions)
def convert_model(options: ConvertOptions) -> Report:
    """Write `model` as a Strata folder. It is a transformers model or the published release, as a folder or a Hub id.

    Bits that it turns on are calibrated on `data`, by default the built-in text.

    Raises:
        StrataError: On bad input, or as VerificationError if a check fails. Nothing is written then.
    """
    model, plan, stored_dtype = options.model, options.plan, parse_dtype(options.dtype)
    destination, rows = Destination(options.out, options.overwrite, options.inputs), read_key_map(options.key_map)
    confirmation = None if options.report is None else read_confirmation(Path(options.report).expanduser())
    if isinstance(model, str | Path) and (files := find_release(model, options.revision)):
        return _import_release(files, rows, options, destination, confirmation)

    source = open_model(options)
    if (options.checkpoint, options.key_map, options.compare) != (None, None, None):
        raise StrataError(
            f"--checkpoint, --key-map and --compare apply to the published release, which {source.location} is not."
        )
    chosen = choose_plan(source, default_plan(source), plan, options.context, options.fraction)
    chosen = compressed(with_window(chosen, options.window, options.sinks), options)
    context, data = source.choose_context(options.context), text_of(options)
    calibrates = needs_calibration(chosen, source.config.plan, plan)
    if calibrates and confirmation is not None:
        chosen, calibrates = _as_confirmed(chosen, confirmation, Path(str(options.report)).expanduser()), False
    if options.data is not None and not calibrates:
        raise StrataError(_NO_USE_FOR_DATA)
    maker, windows = WindowMaker(source.tokenizer, context, source.config.vocab_size, beyond=chosen.sinks), Windows()
    if calibrates and (source.tokenizer is not None or options.data is not None):
        windows = maker.take(data, CALIBRATION_DOCUMENTS, 1, "the calibration needs one")
    source.check_savable()
    notices = gather_credit(source)

    converted = load_converted(source, stored_dtype)
    weights = weights_sha256(converted.model)
    check_plan_weights(plan, chosen.selection, weights, tensors_of(converted.model))
    texts = {}
    if calibrates:
        scorer, runner = StrataScorer(converted.model, chosen, weights), Runner(progress=options.progress)
        chosen, described = calibrated(scorer, context, runner, data=data, windows=windows)
        texts["data"] = {"code": described}
    notes = ["The source has no tokenizer, so this folder has none."] if source.tokenizer is None else []
    result = Report(
        kv=kv_size(source.config, chosen, context, converted.model.dtype),
        provenance=provenance(describe_source(source), weights, chosen, converted.model.device) | texts,
        notes=notes,
        **inherited_sections(source),
    ).noting([], maker.reading_notes)
    earlier = earlier_report(source, chosen, plan)
    if earlier and earlier.verdict and earlier.provenance["weights_sha256"] == weights:
        confirmation = earlier if confirmation is None else with_open_results(confirmation, earlier)
    return write_folder(destination, converted, chosen, result, notices, confirmation)
