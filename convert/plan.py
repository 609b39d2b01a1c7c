"""plan.json: which heads are local, how they were chosen and for which weights, and how the cache is compressed."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from strata.configuration_strata import (
    GLOBAL,
    LOCAL,
    LOCAL_GRAPH,
    Compression,
    HeadModes,
    StrataConfig,
    check_window,
    read_centers,
)
from strata.convert.formats import MAX_PLAN_SIZE, build_record, check_format, read_json
from strata.convert.weights import is_quantized, plain_tensors
from strata.errors_strata import StrataError

PLAN_FORMAT = "strata-plan"
PLAN_VERSION = 1
_HEAD_KEYS = ("head_modes", "local_window", "sink_tokens", "selection")
COMPRESSION_KEYS = (*Compression._fields, "key_centers")


@dataclass(frozen=True)
class SolverResult:
    pool: list[str]  # the heads that the program was free to change, as LAYER.HEAD
    gap: float | None  # how much cheaper, as a share, the best plan in that pool may be. None without a bound.
    timed_out: bool
    greedy_kl: float


@dataclass(frozen=True)
class Selection:
    """How a plan was chosen. A confirmation must not use the documents with these hashes."""

    method: str
    fraction: float
    estimated_kl: float | None  # None for heads that were given, not chosen
    seed: int
    audit_context: int
    weights_sha256: str
    document_hashes: list[str]
    backbone_sha256: list[str] = field(default_factory=list)
    estimated_recall: float | None = None  # None for a model with no recall to lose
    min_recall: float | None = None  # the limit that was in force
    solver: SolverResult | None = None


@dataclass(frozen=True)
class Plan:
    head_modes: HeadModes
    local_window: int
    sink_tokens: int
    selection: Selection | None = None
    compression: Compression = field(default_factory=Compression)
    key_centers: str | None = None

    @classmethod
    def of(cls, config: StrataConfig, selection: Selection | None = None) -> "Plan":
        heads = config.resolve_modes(config.head_modes), config.local_window, config.sink_tokens
        return cls(*heads, selection, config.compression, config.key_centers)

    @property
    def has_local_heads(self) -> bool:
        return any(mode != GLOBAL for row in self.head_modes for mode in row)

    @property
    def compression_settings(self) -> dict[str, Any]:
        """What the compression does, by the config's names. Nothing if it is off."""
        if not self.compression.is_lossy:
            return {}
        centers = self.key_centers if self.compression.is_packed else None
        return self.compression.resolved(self.local_window)._asdict() | {"key_centers": centers}

    def with_window(self, window: int | None, sinks: int | None) -> "Plan":
        """This plan with another window or other sinks. None keeps what it has."""
        return replace(
            self,
            local_window=self.local_window if window is None else window,
            sink_tokens=self.sink_tokens if sinks is None else sinks,
        )

    def apply(self, config: StrataConfig) -> None:
        check_window(self.local_window, self.sink_tokens)
        config.head_modes = config.resolve_modes(self.head_modes)
        config.local_window, config.sink_tokens = self.local_window, self.sink_tokens
        config.compress(self.compression)
        config.key_centers = self.key_centers

    @property
    def sha256(self) -> str:
        """A hash of what the model does under this plan, whoever chose it."""
        parts = [self.head_modes, self.local_window, self.sink_tokens, *self.compression_settings.values()]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def to_dict(self) -> dict[str, Any]:
        heads = {name: value for name, value in asdict(self).items() if name in _HEAD_KEYS}
        return {"format": PLAN_FORMAT, "version": PLAN_VERSION, **heads, **self.compression_settings}


def read_plan(path: Path, config: StrataConfig) -> Plan:
    """Read a plan for the model of `config`, whose own settings stand where the file gives none."""
    content = read_json(path, MAX_PLAN_SIZE, "a plan")
    try:
        return _parse_plan({"head_modes": content} if isinstance(content, list) else content, config)
    except StrataError as error:
        raise StrataError(f"{path}: {error}") from error


def _parse_plan(content: Any, config: StrataConfig) -> Plan:
    if not isinstance(content, dict) or content.get("head_modes") is None:
        raise StrataError('a plan needs "head_modes": one list per layer, with one mode per KV head.')
    check_format(content, PLAN_FORMAT, PLAN_VERSION, "plan")
    known = [*_HEAD_KEYS, *COMPRESSION_KEYS]
    # A misspelt "local_window" would otherwise give another model without a word.
    if unknown := sorted(set(content) - {"format", "version", *known}):
        raise StrataError(f"unknown keys {unknown}. A plan has {', '.join(known)}.")
    window, sinks = content.get("local_window", config.local_window), content.get("sink_tokens", config.sink_tokens)
    check_window(window, sinks)
    try:
        selection = build_record(Selection | None, content.get("selection"), "selection")
    except StrataError as error:
        raise StrataError(f'{error} Repair or remove "selection".') from error
    head_modes = config.resolve_modes(content["head_modes"])
    *settings, centers = (content.get(name, getattr(config, name)) for name in COMPRESSION_KEYS)
    (compression := Compression(*settings)).check()
    read_centers(centers, config.centers_shape)
    return Plan(head_modes, window, sinks, selection, compression, centers)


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
