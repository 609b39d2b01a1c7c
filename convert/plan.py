"""plan.json: which heads are local and how far they see, how they were chosen, and how the cache is compressed."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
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
PLAN_VERSION = 2  # only a plan with `head_windows` is written as that
_HEAD_KEYS = ("head_modes", "local_window", "sink_tokens", "selection")
COMPRESSION_KEYS = (*Compression._fields, "key_centers")
_LISTED_WINDOWS = 4

HeadWindows = list[list[int | None]]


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
class LayerHeads:
    """One layer's KV heads under a plan. A layer with no keys of its own has none."""

    modes: list[str]
    windows: list[int | None]  # None for a global head
    head_dim: int | None = None  # these three are the model's, and a plan alone does not know them
    source_window: int | None = None  # of a layer that slides in the source
    shares: int | None = None  # the layer whose keys it reads


def count_windows(layers: Sequence[LayerHeads]) -> dict[int, int]:
    """The local heads that have each window, from the shortest up."""
    return dict(sorted(Counter(window for layer in layers for window in layer.windows if window).items()))


def describe_windows(windows: Sequence[int]) -> str:
    """`windows` are in rising order."""
    if len(windows) > _LISTED_WINDOWS:
        return f"{len(windows)} windows from {windows[0]} to {windows[-1]}"
    *others, last = windows
    return f"windows {', '.join(map(str, others))} and {last}" if others else f"window {last}"


@dataclass(frozen=True)
class Plan:
    head_modes: HeadModes
    local_window: int
    sink_tokens: int
    selection: Selection | None = None
    compression: Compression = field(default_factory=Compression)
    key_centers: str | None = None
    head_windows: HeadWindows | None = None  # None, here or for a head, is `local_window`

    def __post_init__(self) -> None:
        """A global head's window means nothing, so it is not kept."""
        rows = zip(self.head_modes, self.head_windows, strict=True) if self.head_windows else ()
        windows = [[None if mode == GLOBAL else own for mode, own in zip(*row, strict=True)] for row in rows]
        object.__setattr__(self, "head_windows", windows if any(map(any, windows)) else None)

    def __repr__(self) -> str:
        heads, windows = sum(map(len, self.head_modes)), count_windows(self.layers())
        seen = describe_windows(list(windows) or [self.local_window])
        return f"<Plan: {sum(windows.values())} of {heads} heads local, {seen}, {self.sink_tokens} sinks>"

    def _repr_html_(self) -> str:
        from strata.model_card.notebook import plan_html

        return plan_html(self)

    @classmethod
    def of(cls, config: StrataConfig, selection: Selection | None = None) -> "Plan":
        heads = config.resolve_modes(config.head_modes), config.local_window, config.sink_tokens
        return cls(
            *heads, selection, config.compression, config.key_centers, config.resolve_windows(config.head_windows)
        )

    @property
    def windows(self) -> HeadWindows:
        """Each head's, spelled out. None for a global head."""
        own = self.head_windows or [[None] * len(row) for row in self.head_modes]
        return [
            [None if mode == GLOBAL else window or self.local_window for mode, window in zip(*row, strict=True)]
            for row in zip(self.head_modes, own, strict=True)
        ]

    @property
    def differing_windows(self) -> list[HeadWindows]:
        """For a hash: `windows`, or nothing if `local_window` says it all."""
        return [self.windows] if count_windows(self.layers()).keys() - {self.local_window} else []

    def layers(self, config: StrataConfig | None = None) -> list[LayerHeads]:
        """With `config`, they also say what the model's own layers are like."""
        layers = [
            LayerHeads(list(modes), windows) for modes, windows in zip(self.head_modes, self.windows, strict=True)
        ]
        if config is None:
            return layers
        return [
            replace(layer, head_dim=own.head_dim, source_window=own.window, shares=own.shares)
            for layer, own in zip(layers, config.attention_layers, strict=True)
        ]

    @property
    def has_local_heads(self) -> bool:
        return any(mode != GLOBAL for row in self.head_modes for mode in row)

    @property
    def compression_settings(self) -> dict[str, Any]:
        """What the compression does, by the config's names. Nothing if it is off."""
        if not self.compression.is_compressed:
            return {}
        centers = self.key_centers if self.compression.is_quantized else None
        settings = self.compression.resolved(self.local_window)._asdict() | {"key_centers": centers}
        return {name: own for name, own in settings.items() if own or name not in ("head_bits", "cache_dtype")}

    def with_window(self, window: int | None, sinks: int | None) -> "Plan":
        """This plan with another window or other sinks. None keeps what it has."""
        own = sum(map(bool, chain(*self.head_windows or ())))
        if window is not None and own and own == sum(count_windows(self.layers()).values()):
            raise StrataError("Every local head of this plan has a window of its own, so leave out --window.")
        return replace(
            self,
            local_window=self.local_window if window is None else window,
            sink_tokens=self.sink_tokens if sinks is None else sinks,
        )

    def apply(self, config: StrataConfig) -> None:
        check_window(self.local_window, self.sink_tokens)
        config.head_modes = config.resolve_modes(self.head_modes)
        config.head_windows = config.resolve_windows(self.head_windows)
        config.local_window, config.sink_tokens = self.local_window, self.sink_tokens
        config.compress(self.compression)
        config.key_centers = self.key_centers

    @property
    def sha256(self) -> str:
        """A hash of what the model does under this plan, whoever chose it."""
        parts = [self.head_modes, self.local_window, self.sink_tokens, *self.compression_settings.values()]
        return hashlib.sha256(json.dumps(parts + self.differing_windows).encode()).hexdigest()

    def to_dict(self) -> dict[str, Any]:
        heads = {name: value for name, value in asdict(self).items() if name in _HEAD_KEYS}
        windows = {"version": PLAN_VERSION, "head_windows": self.head_windows} if self.head_windows else {}
        return {"format": PLAN_FORMAT, "version": 1, **heads, **windows, **self.compression_settings}


def read_plan(path: Path, config: StrataConfig) -> Plan:
    """Read a plan for the model of `config`, whose own settings stand where the file gives none."""
    content = read_json(path, MAX_PLAN_SIZE, "a plan")
    try:
        return parse_plan(content, config)
    except StrataError as error:
        raise StrataError(f"{path}: {error}") from error


def parse_plan(content: Any, config: StrataConfig) -> Plan:
    """Heads' own windows go with their modes, so the model's never stand in for the file's."""
    content = {"head_modes": content} if isinstance(content, list) else content
    if not isinstance(content, dict) or content.get("head_modes") is None:
        raise StrataError('a plan needs "head_modes": one list per layer, with one mode per KV head.')
    check_format(content, PLAN_FORMAT, PLAN_VERSION, "plan")
    known = [*_HEAD_KEYS, "head_windows", *COMPRESSION_KEYS]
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
    return Plan(
        head_modes,
        window,
        sinks,
        selection,
        compression,
        centers,
        config.resolve_windows(content.get("head_windows")),
    )


def localizable_heads(config: StrataConfig) -> list[tuple[int, int]]:
    """Each as its layer and its number there."""
    heads = [(layer, head) for layer, row in enumerate(config.localizable) for head, can in enumerate(row) if can]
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
