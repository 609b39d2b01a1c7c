"""The job behind `strata convert`."""

from pathlib import Path

import torch

from strata.convert.folder import Destination
from strata.convert.hashes import check_plan_weights, tensors_of, weights_sha256
from strata.convert.release.layout import find_release
from strata.convert.release.names import read_key_map
from strata.convert.source import load_converted, open_source
from strata.errors_strata import StrataError
from strata.eval.device import parse_dtype
from strata.eval.kv_size import kv_size
from strata.eval.report import Report
from strata.eval.stored_report import read_confirmation
from strata.workflows.compression_options import CompressionFlags
from strata.workflows.finishing import describe_source, gather_credit, provenance, write_folder
from strata.workflows.importing import IMPORT_FIRST, import_release, open_for_import
from strata.workflows.options import check_at_least, choose_plan, inherited_sections, set_default_window


def convert_model(
    model: str | Path,
    out: str | Path,
    *,
    plan: str | Path | None = None,
    window: int | None = None,
    sinks: int | None = None,
    key_bits: int | None = None,
    value_bits: int | None = None,
    exact_window: int | None = None,
    sparse_v_threshold: float | None = None,
    report: str | Path | None = None,
    checkpoint: str | None = None,
    key_map: str | Path | None = None,
    compare: bool | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    overwrite: bool = False,
) -> Report:
    """Write `model` as a Strata folder. It is a transformers model or the published release, as a folder or a Hub id.

    Args:
        plan: A plan file. Without one, every head of a stock model stays global.
        window, sinks: Override the plan's, and the defaults.
        key_bits, value_bits, exact_window, sparse_v_threshold: Likewise. Only `localize` calibrates the keys' centers.
        report: The report of a confirmation of these weights and this plan, for the card.
        checkpoint: Which of the release's checkpoints. By default, the Q25 export.
        key_map: A file that places the release's tensors where the built-in table does not.
        compare: Whether to compare the release's export with its dense checkpoint. By default, if that is at hand.
        dtype: The dtype to store. By default, the source's.

    Raises:
        StrataError: On bad input, or as VerificationError if a check fails. Nothing is written then.
    """
    check_at_least("--window", window, 1)
    check_at_least("--sinks", sinks, 0)
    stored_dtype, rows = parse_dtype(dtype), read_key_map(key_map)
    confirmation = None if report is None else read_confirmation(Path(report).expanduser())
    destination = Destination(out, overwrite, inputs=[model, plan, report, key_map])
    flags = CompressionFlags(
        key_bits=key_bits, value_bits=value_bits, exact_window=exact_window, sparse_v_threshold=sparse_v_threshold
    )
    if files := find_release(model, revision):
        if flags.compression_flags:
            raise StrataError(IMPORT_FIRST)
        opened = open_for_import(files, checkpoint, rows, plan, window, sinks)
        return import_release(
            files,
            destination,
            opened,
            rows,
            plan_file=plan,
            compare=compare,
            dtype=stored_dtype,
            confirmation=confirmation,
        )

    source = open_source(model, revision)
    if (checkpoint, key_map, compare) != (None, None, None):
        raise StrataError(
            f"--checkpoint, --key-map and --compare apply to the published release, which {model} is not."
        )
    set_default_window(source)
    chosen = flags.compressed(choose_plan(source, plan).with_window(window, sinks))
    chosen.apply(source.config)
    notices = gather_credit(source)

    converted = load_converted(source, stored_dtype)
    weights = weights_sha256(converted.model)
    check_plan_weights(plan, chosen.selection, weights, tensors_of(converted.model))
    facts = provenance(describe_source(source), weights, chosen, converted.model.device)
    result = Report(
        kv=kv_size(source.config, source.choose_context(None), converted.model.dtype),
        provenance=facts,
        notes=[] if source.tokenizer is not None else ["The source has no tokenizer, so this folder has none."],
        **inherited_sections(source),
    )
    return write_folder(destination, converted, chosen, result, notices, confirmation)
