"""The bytes that a plan's cache takes."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch

from strata.cache_strata import planned_bytes
from strata.configuration_strata import GLOBAL, LOCAL, Bits, StrataConfig
from strata.convert.plan import CALIBRATED, PLAIN, LayerHeads, Plan, count_modes, count_windows
from strata.quantization_strata import row_bytes
from strata.runtime.device import dtype_name


def _packed_bytes(head_dim: int, bits: Bits | None) -> int:
    """Of one token's key and value."""
    return sum(row_bytes(head_dim, own) for own in bits or ())


@dataclass(frozen=True)
class KVResult:
    """For one row of `context` tokens. Needed bytes include a quantized cache's scales.

    A prompt of that length allocates just those, as does a `generate` that ends there. The allocated bytes of an older
    report also have spare slots.

    The dense cache is the source's own, in which a sliding layer keeps only its window. `ratio` is needed over dense
    bytes, both in `dtype`. `ratio_16bit` takes the dense cache in a 16-bit dtype, and `times_smaller` is its inverse.
    """

    ratio: float
    global_heads: int
    local_heads: int
    graph_heads: int
    context: int
    local_window: int
    sink_tokens: int
    dtype: str
    dense_bytes: int
    needed_bytes: int
    allocated_bytes: int
    graph_node_bytes: int = 0  # graph state grows by this with each node, apart from the figures above
    ratio_16bit: float | None = None
    key_bits: int | None = None
    value_bits: int | None = None
    exact_window: int | None = None
    packed_token_bytes: int = 0  # of the widest head's key and value
    keys_centered: bool = False
    sparse_v_threshold: float = 0.0
    layers: list[LayerHeads] | None = None  # None in an older report, all of whose layers are alike
    cache_dtype: str | None = None
    code: str | None = None  # of a low-bit cache. None in an older report, whose code is the plain one.
    calibration_bytes: int = 0  # held once for all sequences, apart from the figures above
    gigabytes: float | None = None  # the needed bytes
    times_smaller: float | None = None

    @property
    def is_quantized(self) -> bool:
        return self.exact_window is not None

    @property
    def is_compressed(self) -> bool:
        return self.is_quantized or self.cache_dtype is not None or self.sparse_v_threshold > 0

    @property
    def has_head_bits(self) -> bool:
        """Whether `key_bits` and `value_bits` do not say it all."""
        common = (self.key_bits, self.value_bits)
        return any(bits != common for layer in self.layers or [] for bits in layer.bits or ())

    @property
    def windows(self) -> list[int]:
        """Those of the local heads, from the shortest up. With no such head, `local_window`."""
        return list(count_windows(self.layers or [])) or [self.local_window]

    @property
    def kept_tokens(self) -> float:
        """The share of the context that the mean head keeps."""
        windows = [window or self.context for layer in self.heads for window in layer.windows]
        return sum(min(window / self.context, 1) for window in windows) / max(len(windows), 1)

    @property
    def sliding_heads(self) -> int:
        """The global heads that keep only the source's own window."""
        return sum(len(layer.modes) for layer in self.layers or [] if layer.source_window)

    @property
    def _itemsize(self) -> int:
        return getattr(torch, self.dtype).itemsize

    @property
    def heads(self) -> list[LayerHeads]:
        """`layers`, with what an older report does not spell out."""
        if (layers := self.layers) is None:
            windows = [None] * self.global_heads + [self.local_window] * (self.local_heads + self.graph_heads)
            values = self.dense_bytes // (len(windows) * self.context * self._itemsize)
            layers = [LayerHeads([LOCAL if window else GLOBAL for window in windows], windows, values // 2)]
        common = (self.key_bits, self.value_bits) if self.key_bits and self.value_bits else None
        return [replace(layer, bits=layer.bits or [common] * len(layer.modes)) for layer in layers]

    def bytes_at(self, tokens: int) -> tuple[int, int]:
        """The dense and the needed bytes for a row of another length."""
        dense = needed = 0
        for layer in self.heads:
            width, in_source = layer.head_dim or 0, min(layer.source_window or tokens, tokens)
            slot, sinks = 2 * width * self._itemsize, 0 if layer.source_window else self.sink_tokens
            exact_slot = 2 * width if self.cache_dtype else slot
            for window, bits in zip(layer.windows, layer.bits or (), strict=True):
                held = min(window + sinks, tokens) if window else in_source
                exact = min(self.exact_window + sinks, held) if bits and self.exact_window else held
                dense += in_source * slot
                needed += exact * exact_slot + (held - exact) * _packed_bytes(width, bits)
        return dense, needed


def kv_size(config: StrataConfig, context: int, dtype: torch.dtype) -> KVResult:
    plan, source = Plan.of(config), copy.copy(config)
    Plan(config.resolve_modes(None), config.local_window, config.sink_tokens).apply(source)
    compression = config.compression.resolved(config.local_window)
    (needed, allocated), (dense, _) = planned_bytes(config, context, dtype), planned_bytes(source, context, dtype)
    layers, dense_16bit = plan.layers(config), 2 * dense // dtype.itemsize
    packed = [_packed_bytes(layer.head_dim or 0, bits) for layer in layers for bits in layer.bits or ()]
    counts: dict[str, Any] = count_modes(plan.head_modes)
    return KVResult(
        ratio=needed / dense,
        **counts,
        context=context,
        local_window=config.local_window,
        sink_tokens=config.sink_tokens,
        dtype=dtype_name(dtype),
        dense_bytes=dense,
        needed_bytes=needed,
        allocated_bytes=allocated,
        graph_node_bytes=config.graph_state_size * dtype.itemsize if config.programs else 0,
        ratio_16bit=needed / dense_16bit,
        **{name: own for name, own in compression._asdict().items() if name != "head_bits"},
        packed_token_bytes=max(packed, default=0),
        keys_centered=plan.code == CALIBRATED or (plan.code == PLAIN and plan.key_centers is not None),
        layers=layers,
        code=plan.code,
        calibration_bytes=len(getattr(plan.calibration, "data", b"")) if plan.code == CALIBRATED else 0,
        gigabytes=needed / 1e9,
        times_smaller=dense_16bit / needed,
    )
