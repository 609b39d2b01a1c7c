"""Reading and writing plan.json, and the hashes that tie a plan to its weights."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from strata.configuration_strata import CALIBRATION_FILE
from strata.convert.formats import MAX_PLAN_SIZE, build_record, check_format, read_json
from strata.convert.weights import is_quantized, plain_tensors
from strata.errors_strata import StrataError
from strata.plan_strata import (
    GLOBAL,
    LOCAL,
    LOCAL_GRAPH,
    PLAN_FORMAT,
    PLAN_VERSION,
    AttentionLayer,
    HeadModes,
    Plan,
    PlanFields,
    Selection,
    centers_shape,
    read_centers,
)
from strata.quantization_strata import Calibration

PLAN_FILE = "plan.json"


def plan_files(plan: Plan) -> dict[str, bytes]:
    """By name: the plan file, and the calibration that must lie beside it."""
    files = {PLAN_FILE: f"{json.dumps(plan.to_dict(), indent=2, allow_nan=False)}\n".encode()}
    if plan.quantizer and plan.quantizer.calibration:
        if plan.calibration is None:
            raise StrataError("This plan has only the hash of its calibration. Give it `Calibration.read(path)`.")
        files[CALIBRATION_FILE] = plan.calibration.data
    return files


def write_plan(plan: Plan, folder: Path) -> None:
    for name, content in plan_files(plan).items():
        (folder / name).write_bytes(content)


def read_calibration(path: Path | None, sha256: str, layers: Sequence[AttentionLayer]) -> Calibration:
    """The one that a plan or a config names, for a model with these `layers`."""
    if path is None or not path.is_file():
        raise StrataError(
            f"it names a calibration, but no {CALIBRATION_FILE} lies beside it. Copy the one that was written with it."
        )
    calibration = Calibration.read(path, sha256)
    calibration.check(layers)
    return calibration


def read_plan(path: Path, base: Plan, with_calibration: bool = True) -> Plan:
    """Read a plan for the model of `base`, whose settings stand where the file gives none."""
    content = read_json(path, MAX_PLAN_SIZE, "a plan")
    try:
        return parse_plan(content, base, path.parent if with_calibration else None)
    except StrataError as error:
        raise StrataError(f"{path}: {error}") from error


def _inherited(content: dict[str, Any], base: Plan) -> PlanFields:
    """What stands where the file gives nothing, without what would override something that it does give."""
    fields = base.fields._replace(head_windows=None)  # they go with their modes
    if content.keys() & {"key_bits", "value_bits"}:
        fields = fields._replace(head_bits=None, cache_dtype=None)
    if "key_centers" in content:
        fields = fields._replace(calibration=None)
    return fields


def _calibration(named: Any, base: Plan, folder: Path | None) -> Calibration | str | None:
    if named is None or isinstance(named, Calibration):  # inherited from `base`
        return named
    if not isinstance(named, str) or not re.fullmatch("[0-9a-fA-F]{64}", named):
        raise StrataError(f'"calibration" must be the SHA-256 of {CALIBRATION_FILE}, or null; got {named!r:.40}.')
    sha256, known = named.lower(), base.fields.calibration
    if isinstance(known, Calibration) and known.sha256 == sha256:
        return known
    return sha256 if folder is None else read_calibration(folder / CALIBRATION_FILE, sha256, base.layers)


def parse_plan(content: Any, base: Plan, folder: Path | None = None) -> Plan:
    """A calibration that `base` does not have already is read from `folder`. Without one, it stays a hash."""
    content = {"head_modes": content} if isinstance(content, list) else content
    if not isinstance(content, dict) or content.get("head_modes") is None:
        raise StrataError('a plan needs "head_modes": one list per layer, with one mode per KV head.')
    check_format(content, PLAN_FORMAT, PLAN_VERSION, "plan")
    known = [*PlanFields._fields, "selection"]
    # A misspelt "local_window" would otherwise give another model without a word.
    if unknown := sorted(set(content) - {"format", "version", *known}):
        raise StrataError(f"unknown keys {unknown}. A plan has {', '.join(known)}.")
    try:
        selection = build_record(Selection | None, content.get("selection"), "selection")
    except StrataError as error:
        raise StrataError(f'{error} Repair or remove "selection".') from error
    given = {name: content[name] for name in PlanFields._fields if name in content}
    plan = Plan(base.layers, _inherited(content, base)._replace(**given), selection)
    read_centers(plan.fields.key_centers, centers_shape(plan.layers))
    return plan.with_fields(calibration=_calibration(plan.fields.calibration, base, folder))


def with_window(plan: Plan, window: int | None, sinks: int | None) -> Plan:
    """`plan` under --window and --sinks. None keeps what it has."""
    windows_given = sum(bool(given) for row in plan.fields.head_windows or () for given in row)
    if window is not None and 0 < windows_given == plan.local_heads:
        raise StrataError("Every local head of this plan has a window of its own, so leave out --window.")
    return plan.with_fields(
        local_window=plan.local_window if window is None else window,
        sink_tokens=plan.sinks if sinks is None else sinks,
    )


def localizable_heads(plan: Plan) -> list[tuple[int, int]]:
    """Each as its layer and its number there."""
    heads = [
        (index, head) for index, layer in enumerate(plan.layers) if not layer.window for head in range(layer.kv_heads)
    ]
    if not heads:
        raise StrataError("Every layer of this model slides in the source, so no head can be made local.")
    return heads


def local_head_count(fraction: float, heads: int) -> int:
    """The nearest whole number of heads, with halves rounded up."""
    count = math.floor(fraction * heads + 0.5)
    if not count:
        raise StrataError(
            f"--fraction {fraction} makes none of the {heads} KV heads local. Raise it, or use `strata convert`."
        )
    return count


def count_modes(modes: HeadModes) -> dict[str, int]:
    flat = [mode for row in modes for mode in row]
    return {
        "global_heads": flat.count(GLOBAL),
        "local_heads": flat.count(LOCAL),
        "graph_heads": flat.count(LOCAL_GRAPH),
    }


def describe_counts(counts: dict[str, Any]) -> str:
    return "{global_heads} {}, {local_heads} {}, {graph_heads} {}".format(GLOBAL, LOCAL, LOCAL_GRAPH, **counts)


# Gives every tensor with its name, in the order of the names, each time that it is called.
NamedTensors = Callable[[], Iterable[tuple[str, torch.Tensor]]]


def hash_tensors(tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    digest = hashlib.sha256()
    for name, tensor in tensors:
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def tensors_of(model: torch.nn.Module) -> NamedTensors:
    return lambda: sorted(plain_tensors(model.state_dict()))


def weights_sha256(model: torch.nn.Module, dtype: torch.dtype | None = None) -> str:
    """A hash of every tensor's name, type, shape and bytes. It depends on neither the plan nor the sharding.

    With `dtype`, it is the hash that the model has once it is stored in that.
    """
    dtype = None if is_quantized(model) else dtype
    return hash_tensors((name, tensor.to(dtype=dtype)) for name, tensor in tensors_of(model)())


def backbone_sha256(tensors: NamedTensors) -> list[str]:
    """Of the weights without a graph adapter, rounded to each half precision. A copy in another dtype shares one."""
    return [
        hash_tensors((name, tensor.to(dtype)) for name, tensor in tensors() if ".graph_adapter." not in name)
        for dtype in (torch.bfloat16, torch.float16)
    ]


def check_plan_weights(plan_file: object, selection: Selection | None, weights: str, tensors: NamedTensors) -> None:
    """Refuse a plan file that was chosen for other weights. A folder's own plan is not checked: its config rules."""
    if plan_file is None or selection is None or selection.weights_sha256 == weights:
        return
    if set(selection.backbone_sha256).isdisjoint(backbone_sha256(tensors)):
        raise StrataError(
            f"{plan_file} was made for other weights ({selection.weights_sha256[:12]}; this model's are "
            f'{weights[:12]}). Select a plan for this model, or remove "selection" from the file to use it anyway.'
        )
