"""The plan: which tokens each KV head keeps, in how many bits, and the bytes that this takes."""

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from .errors_strata import StrataError

GLOBAL = "GLOBAL"
LOCAL = "LOCAL"
LOCAL_GRAPH = "LOCAL_GRAPH"
MODES = (GLOBAL, LOCAL, LOCAL_GRAPH)

WIDTHS = (2, 3, 4, 5, 6, 8)
CACHE_DTYPES = ("float8_e4m3fn", "float8_e5m2")
PLAIN, CALIBRATED = "plain", "calibrated"  # the low-bit codes
DEFAULT_KEY_BITS = 8  # keys are far more fragile than values
DEFAULT_EXACT_WINDOW = 128
SCALE_BYTES = 2  # of a quantized key or value

PLAN_FORMAT = "strata-plan"
PLAN_VERSION = 3

_LARGEST_WINDOW = 2**62  # an index minus it must fit 64 bits
_LISTED_WINDOWS = 4

HeadModes = list[list[str]]
Bits = tuple[int, int]  # of the keys, and of the values


def is_visible(
    query_index: torch.Tensor,
    key_index: torch.Tensor,
    window: int | torch.Tensor | None = None,
    sinks: int | torch.Tensor = 0,
) -> torch.Tensor:
    """The visibility rule, for indices that count a row's real tokens from 0. A global head has no `window`."""
    causal = key_index <= query_index
    if window is None:
        return causal
    return causal & ((key_index > query_index - window) | (key_index < sinks))


class AttentionLayer(NamedTuple):
    """A layer as the source has it. One that is only recurrent, or that reads another's keys, has no KV heads."""

    kv_heads: int = 0
    heads: int = 0
    head_dim: int = 0
    window: int | None = None  # if it slides in the source
    shares: int | None = None  # the layer whose keys it reads
    is_recurrent: bool = False  # whether it keeps a recurrent or a convolution's state


class HeadSpec(NamedTuple):
    """What a plan gives one KV head. The defaults leave it as the source has it."""

    window: int | None = None
    bits: Bits | None = None
    graph: bool = False

    @property
    def mode(self) -> str:
        if self.window is None:
            return GLOBAL
        return LOCAL_GRAPH if self.graph else LOCAL


class Quantizer(NamedTuple):
    """What a low-bit cache's codecs are built from."""

    calibration: str | None  # its SHA-256. None stands for a rotation: the plain code
    centers: str | None  # of the plain code's keys
    shape: tuple[int, int, int]  # layers, and the most KV heads and channels of any


class HeadGroup(NamedTuple):
    """The KV heads of a layer that keep the same tokens in the same bits, and so share their stores."""

    heads: tuple[int, ...]
    window: int | None  # None keeps every token
    sinks: int
    exact: int | None = None  # in a low-bit cache, the latest tokens that are not quantized
    bits: Bits | None = None  # of the others

    @property
    def exact_window(self) -> int | None:
        """The latest tokens that it reads exact, beside the sinks. None is all of them."""
        return min(self.window, self.exact) if self.window and self.exact else self.window or self.exact

    @property
    def quantized_window(self) -> int | None:
        """The tokens before those, which it reads quantized. None is all of them."""
        if self.exact is None:
            return 0
        return None if self.window is None else max(self.window - self.exact, 0)

    @property
    def lag(self) -> int:
        """How many of a row's tokens are not quantized, once any is: the sinks and the exact window."""
        return 0 if self.exact is None else self.sinks + self.exact

    def quantized_counts(self, counts: Sequence[int]) -> tuple[int, ...]:
        """For rows of so many tokens, how many have left the exact window."""
        return tuple(max(count - self.lag, 0) for count in counts)


def row_bytes(head_dim: int, bits: int) -> int:
    """Of one quantized key or value."""
    return -(-head_dim * bits // 8) + SCALE_BYTES


def head_bytes(
    layer: AttentionLayer, head: HeadSpec, tokens: int, *, itemsize: int, sinks: int, exact_window: int | None = None
) -> int:
    """What one KV head stores of a row of `tokens`. An exact channel takes `itemsize` bytes."""
    sinks = 0 if layer.window else sinks
    window = layer.window or head.window
    held = tokens if window is None else min(window + sinks, tokens)
    exact = min(exact_window + sinks, held) if head.bits and exact_window else held
    packed = sum(row_bytes(layer.head_dim, bits) for bits in head.bits or ())
    return exact * 2 * layer.head_dim * itemsize + (held - exact) * packed


def graph_layer_of(layers: Sequence[AttentionLayer]) -> int:
    """The final layer, as graph heads count: the last whose heads can be local, or else the last with KV heads."""
    return max([(layer.kv_heads > 0, layer.window is None, index) for index, layer in enumerate(layers)])[2]


def centers_shape(layers: Sequence[AttentionLayer]) -> tuple[int, int, int]:
    return len(layers), max([layer.kv_heads for layer in layers]), max([layer.head_dim for layer in layers])


def describe_windows(windows: Sequence[int]) -> str:
    """`windows` are in rising order."""
    if len(windows) > _LISTED_WINDOWS:
        return f"{len(windows)} windows from {windows[0]} to {windows[-1]}"
    *others, last = windows
    return f"windows {', '.join(map(str, others))} and {last}" if others else f"window {last}"


# The stored spelling


class PlanFields(NamedTuple):
    """A plan as the config and plan.json spell it, with defaults that stand for many heads. See `StrataConfig`."""

    head_modes: Any = None
    local_window: int = 1024
    sink_tokens: int = 0
    head_windows: Any = None
    key_bits: int | None = None
    value_bits: int | None = None
    exact_window: int | None = None
    sparse_v_threshold: float = 0.0
    head_bits: Any = None
    cache_dtype: str | None = None
    key_centers: str | None = None
    calibration: Any = None  # a `Calibration`, or only its hash while its file has not been read


COMPRESSION_FIELDS = PlanFields._fields[4:]


def as_lists(value: Any) -> Any:
    """A field as JSON has it, in new lists."""
    return [as_lists(item) for item in value] if isinstance(value, list | tuple) else value


def check_window(window: Any, sinks: Any) -> None:
    """Refuse a window or a number of sinks that the visibility rule cannot use."""
    if type(window) is not int or window < 1:
        raise StrataError(
            f"local_window must be a whole number of at least 1, as it includes the current token; got {window!r}."
        )
    if type(sinks) is not int or sinks < 0:
        raise StrataError(f"sink_tokens must be a whole number of at least 0; got {sinks!r}.")


def _by_head(name: str, entry: str, rows: Any, layers: Sequence[AttentionLayer]) -> list[tuple[int, int, Any]]:
    """Each entry of `rows` after its layer and head, once it is clear that every KV head has one."""
    if not isinstance(rows, list | tuple) or not all(isinstance(row, list | tuple) for row in rows):
        raise StrataError(f"{name} must hold one list per layer, with one {entry} per KV head.")
    if len(rows) != len(layers):
        raise StrataError(
            f"{name} lists {len(rows)} layers, but this model has {len(layers)}. Was the plan made for another model?"
        )
    for index, layer in enumerate(layers):
        if len(rows[index]) != layer.kv_heads:
            raise StrataError(
                f"{name}: layer {index} lists {len(rows[index])} heads, but this model has {layer.kv_heads} KV heads. "
                "Was the plan made for another model?"
            )
    return [(index, head, value) for index, row in enumerate(rows) for head, value in enumerate(row)]


def check_head_modes(head_modes: Any, layers: Sequence[AttentionLayer]) -> None:
    final = graph_layer_of(layers)
    for index, head, mode in _by_head("head_modes", "mode", head_modes, layers):
        if mode not in MODES:
            raise StrataError(
                f"head_modes: layer {index}, head {head} has the unknown mode {mode!r}. Use one of {', '.join(MODES)}."
            )
        if mode == LOCAL_GRAPH and index != final:
            raise StrataError(
                f"head_modes: layer {index}, head {head} is {LOCAL_GRAPH}, but only the final layer "
                f"({final}) can read a graph. Use {LOCAL} there."
            )
        if mode != GLOBAL and layers[index].window is not None:
            raise StrataError(
                f"head_modes: layer {index} slides in the source, over {layers[index].window} tokens, so its heads "
                f"keep no more than that already. Leave them {GLOBAL}."
            )


def _check_head_windows(head_windows: Any, layers: Sequence[AttentionLayer]) -> None:
    for index, head, window in _by_head("head_windows", "window", head_windows, layers):
        if window is not None and (type(window) is not int or not 1 <= window <= _LARGEST_WINDOW):
            raise StrataError(
                f"head_windows: layer {index}, head {head} has {window!r:.40}. A window is a whole number "
                "from 1 to 2**62, or null for local_window."
            )


def _is_width(bits: Any) -> bool:
    return type(bits) is int and bits in WIDTHS


def _check_head_bits(head_bits: Any, layers: Sequence[AttentionLayer]) -> None:
    for index, head, pair in _by_head("head_bits", "pair of widths", head_bits, layers):
        is_pair = isinstance(pair, list | tuple) and len(pair) == 2
        if pair is not None and not (is_pair and all(_is_width(bits) for bits in pair)):
            raise StrataError(
                f"head_bits: layer {index}, head {head} has {pair!r:.40}. Give [key bits, value bits], each "
                "2, 3, 4, 5, 6 or 8, or null for the model's setting."
            )


def _check_compression(fields: PlanFields) -> None:
    for name, bits in (("key_bits", fields.key_bits), ("value_bits", fields.value_bits)):
        if bits is not None and not _is_width(bits):
            raise StrataError(f"{name} must be 2, 3, 4, 5, 6 or 8; got {bits!r}.")
    exact_window, threshold = fields.exact_window, fields.sparse_v_threshold
    if exact_window is not None and (type(exact_window) is not int or exact_window < 1):
        raise StrataError(
            "exact_window must be a whole number of at least 1, as it includes the current token; "
            f"got {exact_window!r}."
        )
    if isinstance(threshold, bool) or not isinstance(threshold, int | float) or not 0 <= threshold < 1:
        raise StrataError(f"sparse_v_threshold must be at least 0 and below 1, as in 1e-6; got {threshold!r}.")
    if fields.cache_dtype is None:
        return
    if fields.cache_dtype not in CACHE_DTYPES:
        raise StrataError(f"cache_dtype must be {' or '.join(CACHE_DTYPES)}; got {fields.cache_dtype!r:.40}.")
    if fields.key_bits or fields.value_bits or fields.head_bits:
        raise StrataError("cache_dtype stores every token in FP8, so it does not go with bits.")


def read_centers(text: Any, shape: tuple[int, int, int]) -> torch.Tensor:
    """`[layers, kv_heads, head_dim]`, from base64 of little-endian bfloat16. Zeros for None."""
    if text is None:
        return torch.zeros(shape, device="cpu")
    remedy = "Remove them. `strata convert` then calibrates the low-bit cache."
    try:
        data = torch.tensor(list(base64.b64decode(text, validate=True)), dtype=torch.int32, device="cpu")
    except (TypeError, ValueError):
        raise StrataError(f"key_centers must be base64 text. {remedy}") from None
    if len(data) != 2 * shape[0] * shape[1] * shape[2]:
        raise StrataError(
            "key_centers has {} bytes, which does not fit {} layers of {} KV heads with {} channels. Were they "
            "calibrated for another model? {}".format(len(data), *shape, remedy)
        )
    if not (centers := (data[::2] << 16 | data[1::2] << 24).view(torch.float32)).isfinite().all():
        raise StrataError(f"key_centers holds a value that is not finite. {remedy}")
    return centers.view(shape)


def _unless_empty(rows: Sequence[Sequence[Any]]) -> tuple[tuple[Any, ...], ...] | None:
    return tuple(tuple(row) for row in rows) if any(any(row) for row in rows) else None


def _checked(fields: PlanFields, layers: Sequence[AttentionLayer]) -> PlanFields:
    """`fields` in tuples, with every mode spelled out, and with no window of a global head."""
    check_window(fields.local_window, fields.sink_tokens)
    modes, windows, bits = fields.head_modes, fields.head_windows, fields.head_bits
    if modes is None:
        modes = [[GLOBAL] * layer.kv_heads for layer in layers]
    check_head_modes(modes, layers)
    if windows is not None:
        _check_head_windows(windows, layers)
        rows = [zip(*row, strict=True) for row in zip(modes, windows, strict=True)]
        windows = _unless_empty([[None if mode == GLOBAL else window for mode, window in row] for row in rows])
    if bits is not None:
        _check_head_bits(bits, layers)
        bits = _unless_empty([[pair and (pair[0], pair[1]) for pair in row] for row in bits])
    fields = fields._replace(head_modes=tuple(tuple(row) for row in modes), head_windows=windows, head_bits=bits)
    _check_compression(fields)
    return fields


def _resolved(fields: PlanFields, layers: Sequence[AttentionLayer]) -> dict[str, Any]:
    """A plan's attributes, from its checked spelling. Nothing else knows what a field that is left out stands for."""
    default_bits: Any = None
    if fields.key_bits or fields.value_bits:
        default_bits = (fields.key_bits or DEFAULT_KEY_BITS, fields.value_bits or fields.key_bits)

    def head(layer: int, number: int, mode: str) -> HeadSpec:
        window = fields.head_windows[layer][number] if fields.head_windows else None
        bits = fields.head_bits[layer][number] if fields.head_bits else None
        return HeadSpec(
            window=None if mode == GLOBAL else window or fields.local_window,
            bits=bits or default_bits,
            graph=mode == LOCAL_GRAPH,
        )

    heads = tuple(
        tuple(head(layer, number, mode) for number, mode in enumerate(row))
        for layer, row in enumerate(fields.head_modes)
    )
    exact_window = quantizer = None
    if default_bits or fields.head_bits:
        exact_window = fields.exact_window or min(DEFAULT_EXACT_WINDOW, fields.local_window)
        centers = None if fields.calibration else fields.key_centers
        quantizer = Quantizer(fields.calibration and str(fields.calibration), centers, centers_shape(layers))
    groups = tuple(_grouped(*row, fields.sink_tokens, exact_window) for row in zip(layers, heads, strict=True))
    return {
        "heads": heads,
        "local_window": fields.local_window,
        "default_bits": default_bits,
        "sinks": fields.sink_tokens,
        "exact_window": exact_window,
        "quantizer": quantizer,
        "cache_dtype": fields.cache_dtype,
        "sparse_v": float(fields.sparse_v_threshold),
        "_groups": groups,
    }


def _grouped(
    layer: AttentionLayer, heads: Sequence[HeadSpec], sinks: int, exact_window: int | None
) -> tuple[HeadGroup, ...]:
    numbers: dict[tuple[int, Any], list[int]] = {}
    for number, head in enumerate(heads):
        numbers.setdefault((layer.window or head.window or 0, head.bits or ()), []).append(number)
    return tuple(
        HeadGroup(
            heads=tuple(numbers[window, bits]),
            window=window or None,
            sinks=0 if layer.window else sinks,
            exact=exact_window if bits else None,
            bits=bits or None,
        )
        for window, bits in sorted(numbers)
    )


# The plan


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


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """What each KV head of a model with these `layers` keeps: checked, resolved, immutable and hashable.

    Read its attributes, and not its `fields`. Those are kept since files and `sha256` spell a plan as it was given.
    Plans that do the same are equal, whatever their spelling, their `selection` and their copy of this class.
    """

    layers: tuple[AttentionLayer, ...]
    fields: PlanFields = field(default_factory=PlanFields)
    selection: Selection | None = None

    heads: tuple[tuple[HeadSpec, ...], ...] = field(init=False)  # [layer][kv_head]
    local_window: int = field(init=False)  # what a head gets that is made local
    default_bits: Bits | None = field(init=False)  # of the heads that have none of their own
    sinks: int = field(init=False)
    exact_window: int | None = field(init=False)  # None if no head has bits
    quantizer: Quantizer | None = field(init=False)  # likewise
    cache_dtype: str | None = field(init=False)  # of an FP8 cache
    sparse_v: float = field(init=False)  # its threshold
    _groups: tuple[tuple[HeadGroup, ...], ...] = field(init=False)

    def __post_init__(self) -> None:
        fields = _checked(self.fields, self.layers)
        for name, value in {"fields": fields, **_resolved(fields, self.layers)}.items():
            object.__setattr__(self, name, value)

    @property
    def storage(self) -> tuple[Any, ...]:
        """All that a cache depends on. It serves every plan that is equal in this."""
        return self._groups, self.quantizer, self.cache_dtype

    @property
    def identity(self) -> tuple[Any, ...]:
        """What equal plans have in common, in plain values."""
        return self.layers, self.heads, self.local_window, self.sinks, self.sparse_v, self.storage

    def __eq__(self, other: object) -> bool:
        return self is other or self.identity == getattr(other, "identity", None)

    @cached_property
    def _hash(self) -> int:
        return hash(self.identity)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the hash, which holds for one process."""
        return type(self), (self.layers, self.fields, self.selection)

    def __deepcopy__(self, memo: Any) -> "Plan":
        return self

    def __repr__(self) -> str:
        seen = f"{describe_windows(self.local_windows)}, {self.sinks} sinks"
        return f"<Plan: {self.local_heads} of {sum(map(len, self.heads))} heads local, {seen}>"

    # Other plans for the same model

    def with_fields(self, **changes: Any) -> "Plan":
        """By the config's names. A new `local_window` or `key_bits` reaches the heads that have none of their own."""
        return replace(self, fields=self.fields._replace(**changes))

    def with_heads(self, heads: Sequence[Sequence[HeadSpec]]) -> "Plan":
        """With this window and these bits for each head."""
        return self.with_fields(
            head_modes=[[head.mode for head in row] for row in heads],
            head_windows=[[head.window for head in row] for row in heads],
            head_bits=[[head.bits for head in row] for row in heads],
            key_bits=None,
            value_bits=None,
        )

    def with_modes(self, head_modes: Sequence[Sequence[str]] | None) -> "Plan":
        """With `local_window` for every local head. None makes all global."""
        return self.with_fields(head_modes=head_modes, head_windows=None)

    def compressed_as(self, other: "Plan") -> "Plan":
        """These heads' modes and windows, with the layers and all the compression of `other`."""
        compression = {name: getattr(other.fields, name) for name in COMPRESSION_FIELDS}
        return replace(self, layers=other.layers, fields=self.fields._replace(**compression))

    def uncompressed(self) -> "Plan":
        return self.with_fields(**{name: PlanFields._field_defaults[name] for name in COMPRESSION_FIELDS})

    @cached_property
    def without_sparse_v(self) -> "Plan":
        """For what is kept from step to step, and serves every threshold."""
        return self.with_fields(sparse_v_threshold=0.0)

    def dense(self) -> "Plan":
        """The source model. It keeps `local_window` and the sinks, for the heads that are then made local."""
        return Plan(self.layers, PlanFields(local_window=self.local_window, sink_tokens=self.sinks))

    # What follows from it

    def groups(self, layer: int) -> tuple[HeadGroup, ...]:
        """The heads that keep everything first, then by rising window, and within a window by rising bits."""
        return self._groups[layer]

    def nbytes(self, tokens: int, dtype: torch.dtype) -> int:
        """What the cache needs for one row of `tokens`, in a model of `dtype`. It includes scales."""
        itemsize = 1 if self.cache_dtype else dtype.itemsize
        return sum(
            head_bytes(layer, head, tokens, itemsize=itemsize, sinks=self.sinks, exact_window=self.exact_window)
            for layer, row in zip(self.layers, self.heads, strict=True)
            for head in row
        )

    @property
    def head_modes(self) -> HeadModes:
        return [[head.mode for head in row] for row in self.heads]

    @property
    def local_heads(self) -> int:
        return sum(head.window is not None for row in self.heads for head in row)

    @property
    def has_local_heads(self) -> bool:
        return self.local_heads > 0

    @property
    def used_documents(self) -> list[str]:
        """The hashes of the documents that chose this plan, as far as it records them."""
        return self.selection.document_hashes if self.selection else []

    @property
    def is_compressed(self) -> bool:
        """Whether it has bits, FP8 or sparse V."""
        return self.quantizer is not None or self.cache_dtype is not None or self.sparse_v > 0

    @property
    def is_dense(self) -> bool:
        return not (self.has_local_heads or self.is_compressed)

    @property
    def calibration(self) -> Any:
        """The `Calibration` that `quantizer` names, once its file has been read. Otherwise None."""
        calibration = self.fields.calibration
        return None if self.quantizer is None or isinstance(calibration, str) else calibration

    @property
    def code(self) -> str | None:
        """Of the low-bit cache, if there is one."""
        if self.quantizer is None:
            return None
        return CALIBRATED if self.quantizer.calibration else PLAIN

    @property
    def packed_bits(self) -> list[Bits]:
        """Of each group that has any, and keeps more than its exact tokens."""
        return [group.bits for row in self._groups for group in row if group.bits and group.quantized_window != 0]

    @property
    def local_windows(self) -> list[int]:
        """The windows of the local heads, each once and rising. With no such head, `local_window`."""
        return sorted({head.window for row in self.heads for head in row if head.window}) or [self.local_window]

    @property
    def local_slots(self) -> int:
        """The most tokens that a row can have before a local head drops one."""
        return self.local_windows[0] + self.sinks

    @property
    def lag(self) -> int:
        """As a group's, for those with sinks."""
        return self.sinks + self.exact_window if self.exact_window else 0

    @property
    def intact_tokens(self) -> int | None:
        """The most tokens that a row can have before any head drops or quantizes one. None if no head ever does."""
        slots = [group.exact_window + group.sinks for row in self._groups for group in row if group.exact_window]
        return min(slots) if slots else None

    # In files

    @property
    def compression_settings(self) -> dict[str, Any]:
        """The fields that act, with their defaults spelled out. Their order and what is left out fix `sha256`."""
        if not self.is_compressed:
            return {}
        key_bits, value_bits = self.default_bits or (None, None)
        calibration, centers, _ = self.quantizer or (None, None, None)
        settings = {
            "key_bits": key_bits,
            "value_bits": value_bits,
            "exact_window": self.exact_window,
            "sparse_v_threshold": self.sparse_v,
            "head_bits": as_lists(self.fields.head_bits),
            "cache_dtype": self.cache_dtype,
            "key_centers": centers,
            "calibration": calibration,
        }
        unused = [name for name in ("head_bits", "cache_dtype", "calibration") if settings[name] is None]
        return {name: value for name, value in settings.items() if name not in unused}

    @property
    def sha256(self) -> str:
        """The hash that ties stored reports to this plan, whoever chose it."""
        parts = [self.head_modes, self.local_window, self.sinks, *self.compression_settings.values()]
        if self.local_windows != [self.local_window]:
            parts.append([[head.window for head in row] for row in self.heads])
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def to_dict(self) -> dict[str, Any]:
        """The content of plan.json."""
        windows = {"head_windows": as_lists(self.fields.head_windows)} if self.fields.head_windows else {}
        return {
            "format": PLAN_FORMAT,
            "version": PLAN_VERSION,
            "head_modes": self.head_modes,
            "local_window": self.local_window,
            "sink_tokens": self.sinks,
            "selection": self.selection and asdict(self.selection),
            **windows,
            **self.compression_settings,
        }
