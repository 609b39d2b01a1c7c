"""plan.json: which heads are local and how far they see, how they were chosen, and how the cache is compressed."""

import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from strata.configuration_strata import (
    CALIBRATION_FILE,
    FORMAT_1_WIDTHS,
    GLOBAL,
    LOCAL,
    LOCAL_GRAPH,
    Bits,
    Compression,
    HeadBits,
    HeadModes,
    StrataConfig,
    check_window,
    read_centers,
)
from strata.convert.formats import MAX_PLAN_SIZE, build_record, check_format, read_json
from strata.convert.weights import is_quantized, plain_tensors
from strata.errors_strata import StrataError
from strata.quantization_strata import Calibration

PLAN_FORMAT = "strata-plan"
PLAN_VERSION = 3  # the newest. A plan is written in the oldest version that has all that it uses
PLAN_FILE = "plan.json"
PLAIN, CALIBRATED = "plain", "calibrated"  # the low-bit codes
_HEAD_KEYS = ("head_modes", "local_window", "sink_tokens", "selection")
COMPRESSION_KEYS = (*Compression._fields, "key_centers", "calibration")
_VERSION_3_KEYS = ("head_bits", "cache_dtype", "calibration")  # stored and hashed only where they are used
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
    bits: list[Bits | None] | None = None  # None, here or for a head, is not quantized


def count_bits(layers: Sequence[LayerHeads]) -> dict[Bits, int]:
    """The quantized heads that have each pair of widths, from the narrowest keys up."""
    return dict(sorted(Counter(bits for layer in layers for bits in layer.bits or () if bits).items()))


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
    calibration: str | None = None  # a `Calibration`, or only its hash while its file has not been read

    def __post_init__(self) -> None:
        """A global head's window means nothing, so it is not kept. Equal bits are equal tuples."""
        bits = tuple(tuple(own and (own[0], own[1]) for own in row) for row in self.head_bits or ())
        compression = self.compression._replace(head_bits=bits if any(map(any, bits)) else None)
        object.__setattr__(self, "compression", compression)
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
        windows = config.resolve_windows(config.head_windows)
        return cls(*heads, selection, config.compression, config.key_centers, windows, config.calibration)

    @property
    def head_bits(self) -> HeadBits | None:
        return self.compression.head_bits

    @property
    def cache_dtype(self) -> str | None:
        return self.compression.cache_dtype

    @property
    def code(self) -> str | None:
        """Of the low-bit cache, if there is one."""
        return (CALIBRATED if self.calibration else PLAIN) if self.compression.is_quantized else None

    @property
    def bits(self) -> list[list[Bits | None]]:
        """Each head's, spelled out. None for a head that is not quantized."""
        keys, values, *_ = self.compression.resolved(self.local_window)
        common = (keys, values) if keys and values else None
        return [[own or common for own in row] for row in self.head_bits or [[None] * len(m) for m in self.head_modes]]

    @property
    def packed_bits(self) -> list[list[Bits | None]]:
        """As `bits`, with None also for a local head whose whole window stays exact."""
        exact = self.compression.resolved(self.local_window).exact_window or 0
        return [
            [None if window and window <= exact else bits for bits, window in zip(*row, strict=True)]
            for row in zip(self.bits, self.windows, strict=True)
        ]

    def compressed_as(self, other: "Plan") -> "Plan":
        return replace(
            self, compression=other.compression, key_centers=other.key_centers, calibration=other.calibration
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
            LayerHeads(list(modes), windows, bits=bits if self.compression.is_quantized else None)
            for modes, windows, bits in zip(self.head_modes, self.windows, self.bits, strict=True)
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
        settings = self.compression.resolved(self.local_window)._asdict()
        settings["head_bits"] = self.head_bits and [[own and list(own) for own in row] for row in self.head_bits]
        settings["key_centers"] = self.key_centers if self.code == PLAIN else None
        settings["calibration"] = str(self.calibration) if self.code == CALIBRATED else None
        return {name: own for name, own in settings.items() if own or name not in _VERSION_3_KEYS}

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
        config.key_centers, config.calibration = self.key_centers, self.calibration

    @property
    def sha256(self) -> str:
        """A hash of what the model does under this plan, whoever chose it."""
        parts = [self.head_modes, self.local_window, self.sink_tokens, *self.compression_settings.values()]
        return hashlib.sha256(json.dumps(parts + self.differing_windows).encode()).hexdigest()

    def to_dict(self) -> dict[str, Any]:
        heads = {name: value for name, value in asdict(self).items() if name in _HEAD_KEYS}
        windows, settings = {"head_windows": self.head_windows} if self.head_windows else {}, self.compression_settings
        has_new_widths = any(bits not in (None, *FORMAT_1_WIDTHS) for bits in self.compression[:2])
        version = 3 if has_new_widths or settings.keys() & _VERSION_3_KEYS else 2 if windows else 1
        return {"format": PLAN_FORMAT, "version": version, **heads, **windows, **settings}

    def files(self) -> dict[str, bytes]:
        """By name: the plan file, and the calibration that must lie beside it."""
        files = {PLAN_FILE: f"{json.dumps(self.to_dict(), indent=2, allow_nan=False)}\n".encode()}
        if self.code == CALIBRATED:
            if (data := getattr(self.calibration, "data", None)) is None:
                raise StrataError("This plan has only the hash of its calibration. Give it `Calibration.read(path)`.")
            files[CALIBRATION_FILE] = data
        return files

    def write(self, folder: Path) -> None:
        for name, content in self.files().items():
            (folder / name).write_bytes(content)


def read_calibration(path: Path | None, sha256: str, config: StrataConfig) -> Calibration:
    """The one that a plan or a config names, for the model of `config`."""
    if path is None or not path.is_file():
        raise StrataError(
            f"it names a calibration, but no {CALIBRATION_FILE} lies beside it. Copy the one that was written with it."
        )
    (calibration := Calibration.read(path, sha256)).check(config)
    return calibration


def read_plan(path: Path, config: StrataConfig, with_calibration: bool = True) -> Plan:
    """Read a plan for the model of `config`, whose own settings stand where the file gives none."""
    content = read_json(path, MAX_PLAN_SIZE, "a plan")
    try:
        return parse_plan(content, config, path.parent if with_calibration else None)
    except StrataError as error:
        raise StrataError(f"{path}: {error}") from error


def _settings(content: dict[str, Any], config: StrataConfig) -> dict[str, Any]:
    """The model's stand where the file gives none, unless they would override what it does give."""
    own = {name: getattr(config, name) for name in COMPRESSION_KEYS}
    if content.keys() & {"key_bits", "value_bits"}:
        own["head_bits"] = own["cache_dtype"] = None
    if "key_centers" in content:
        own["calibration"] = None
    return {name: content.get(name, own[name]) for name in COMPRESSION_KEYS}


def _calibration(named: Any, config: StrataConfig, folder: Path | None) -> str | None:
    if named is None:
        return None
    if not isinstance(named, str) or not re.fullmatch("[0-9a-fA-F]{64}", named):
        raise StrataError(f'"calibration" must be the SHA-256 of {CALIBRATION_FILE}, or null; got {named!r:.40}.')
    if (sha256 := named.lower()) == config.calibration and hasattr(config.calibration, "tensors"):
        return config.calibration
    return sha256 if folder is None else read_calibration(folder / CALIBRATION_FILE, sha256, config)


def parse_plan(content: Any, config: StrataConfig, folder: Path | None = None) -> Plan:
    """Heads' own windows go with their modes, so the model's never stand in for the file's.

    A calibration that the model does not have already is read from `folder`. Without one, it stays a hash.
    """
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
    settings, windows = _settings(content, config), config.resolve_windows(content.get("head_windows"))
    settings["head_bits"] = config.resolve_bits(settings["head_bits"])
    centers, named = settings.pop("key_centers"), settings.pop("calibration")
    (compression := Compression(**settings)).check()
    read_centers(centers, config.centers_shape)
    return Plan(
        head_modes, window, sinks, selection, compression, centers, windows, _calibration(named, config, folder)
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
