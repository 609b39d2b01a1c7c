"""Decoder layers as lists of stages. Between the stages everything is float32, whatever the weights' dtype."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from strata.kernels.decode_attention import decode_stages
from strata.kernels.dequantize import row_bytes, table
from strata.kernels.intrinsics import LOG2_E
from strata.kernels.kv_cache import Attention, write_stage
from strata.kernels.linear import linear_stage
from strata.kernels.machine import FEATURES, LANES
from strata.kernels.prefill_attention import prefill_stage
from strata.kernels.quantize import basis_stage, quantize_stage, write_quantized_stage
from strata.kernels.schedule import Stage, floats, is_ready, run_stages
from strata.kernels.tokenwise import activation_stage, norm_stage, rotary_stage

# A layer's row begins with the addresses of a weight and a bias for each of these, or 0 where it has none.
_NORM, _QUERY, _KEY, _VALUE, _QUERY_NORM, _KEY_NORM, _OUTPUT, _MLP_NORM, _GATE, _UP, _DOWN = range(0, 22, 2)
_CENTERS, _CACHE = 22, 23
_FEW_TOKENS = 32  # up to here, a step waits for memory more than for arithmetic


class Shape(NamedTuple):
    """What all layers of a model have in common."""

    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    centers: bool  # layer norms, not root mean squares
    eps: float
    qk_norm: bool
    is_gated: bool
    activation: str
    window: int
    sinks: int


class Group(NamedTuple):
    """Local heads of one layer whose window is not that of the `Shape`."""

    window: int
    exact: Sequence[torch.Tensor]  # keys and values with room for the step, or nothing
    quantized: Sequence[torch.Tensor]


class Layer(NamedTuple):
    """The kernels check none of this: every tensor is contiguous, on the CPU, and of the model's dtype and shape."""

    weights: Sequence[int]  # addresses, in the order of a row
    local: Sequence[int]  # for each KV head: 0 if it is global, 1 if it is local, or 2 + its place in `groups`
    # Keys and values with room for the step, or nothing: global, local, quantized global and quantized local.
    stores: Sequence[Sequence[torch.Tensor]]
    centers: int = 0  # for a quantized cache, the address of the keys': float32, [kv_heads, head_dim]
    groups: Sequence[Group] = ()


class LowBit(NamedTuple):
    """A quantized cache. Its tensors are float32."""

    exact_window: int
    rotation: torch.Tensor  # that rows are multiplied by
    levels: Sequence[torch.Tensor]  # of the keys and of the values, by code


class Sparse(NamedTuple):
    threshold: float
    counts: bool


def suits(dtype: torch.dtype, tokens: int) -> bool:
    """Whether to use the kernels. The first call that says so has compiled them.

    They leave long steps to torch where it has matrix units that they do not use.
    """
    if dtype not in (torch.float32, torch.bfloat16):
        return False
    has_units = dtype == torch.bfloat16 and bool(FEATURES & {"avx512bf16", "amx-bf16"})
    return (tokens <= _FEW_TOKENS or ("avx2" in FEATURES and not has_units)) and is_ready(dtype)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous float32 copy."""
    return floats(*tensor.shape).copy_(tensor)


def _states(tokens: int, size: int) -> torch.Tensor:
    """With spare values behind them."""
    return floats(tokens * size + LANES).resize_(tokens, size)


def _describe(states: Sequence[torch.Tensor]) -> tuple[int, int, int]:
    return (states[0].data_ptr(), states[1].data_ptr(), states[0].shape[2]) if states else (0, 0, 0)


class AttentionStages:
    """From the queries, keys and values of `job` to its `out`. The first three are left in the cache's basis.

    Args:
        longest: The most tokens that any row has after the step.
        writes: Whether to update the cache.
    """

    def __init__(
        self, job: Attention, longest: int, writes: bool, low_bit: LowBit | None, sparse: Sparse | None
    ) -> None:
        decodes, before, after = job.width == 1 and job.writes_rings, [], []
        if sparse is not None:
            tasks = job.batch * job.kv_heads if decodes else prefill_stage(job).tasks
            self._rows = torch.zeros(tasks, 2, dtype=torch.int64, device="cpu")
            self._dropped = torch.zeros(tasks, dtype=torch.float32, device="cpu")
            threshold = max(sparse.threshold, torch.finfo(torch.float32).tiny)  # the kernels take 0 for "off"
            job = job._replace(threshold=threshold, counts=sparse.counts, rows=self._rows, dropped=self._dropped)
        if low_bit is not None:
            job, forward = self._with_codes(job, low_bit), low_bit.rotation.T.contiguous()
            before = [basis_stage(job.query, forward), basis_stage(job.keys, forward, _CENTERS, waits=False)]
            before += [basis_stage(job.values, forward, waits=False), quantize_stage(job)]
            after = [basis_stage(job.out, low_bit.rotation.contiguous())]
        storing = [write_stage(job)] if low_bit is None else [write_quantized_stage(job), write_stage(job, waits=False)]
        if decodes:
            self.stages = [*before, *storing, *decode_stages(job, longest), *after]
        else:  # a longer step overwrites tokens in a ring that its first queries see
            self.stages = [*before, prefill_stage(job), *(storing if writes else ()), *after]

    def _with_codes(self, job: Attention, low_bit: LowBit) -> Attention:
        key_bits, value_bits = (len(levels).bit_length() - 1 for levels in low_bit.levels)
        size = row_bytes(job.head_dim, key_bits) + row_bytes(job.head_dim, value_bits)
        self._leaving = torch.empty(job.batch, job.kv_heads, job.width, size, dtype=torch.uint8, device="cpu")
        return job._replace(
            exact=min(low_bit.exact_window, job.reach),
            key_bits=key_bits,
            value_bits=value_bits,
            key_levels=table(low_bit.levels[0]),
            value_levels=table(low_bit.levels[1]),
            leaving=self._leaving.data_ptr(),
        )

    def tally(self) -> tuple[int, int, float]:
        """Over the layers so far: the visible rows of values, the skipped ones, and the attention mass dropped."""
        rows, skipped = self._rows.sum(0).tolist()
        return rows, skipped, float(self._dropped.double().sum())


class Pass:
    """One step on its way through the layers.

    Args:
        hidden: `[batch, width, hidden_size]`, with each row's real tokens first. It is left as it is.
        angles: Cosines and sines, `[batch or 1, 1, width, head_dim / 2]`, if the model rotates.
        starts: Real tokens in each row before the step.
        ends: And after it.
        writes_globals: Whether to update the cache's global heads. A quantized cache takes both kinds or neither.
        writes_rings: And its local ones. What is left out is the caller's to store, from `keys` and `values`.
    """

    def __init__(
        self,
        shape: Shape,
        hidden: torch.Tensor,
        angles: Sequence[torch.Tensor] | None,
        starts: Sequence[int],
        ends: Sequence[int],
        writes_globals: bool,
        writes_rings: bool,
        low_bit: LowBit | None = None,
        sparse: Sparse | None = None,
    ) -> None:
        batch, width, size = hidden.shape
        self.hidden, self._dtype, tokens = _widened(hidden), hidden.dtype, batch * width
        residual, normed, inner = self.hidden.view(tokens, size), _states(tokens, size), _states(tokens, shape.inner)
        query, attended = (_states(tokens, shape.heads * shape.head_dim) for _ in range(2))
        keys, values = (_states(tokens, shape.kv_heads * shape.head_dim) for _ in range(2))
        gate = _states(tokens, shape.inner) if shape.is_gated else None
        self.keys, self.values = (states.view(batch, width, shape.kv_heads, -1) for states in (keys, values))
        reach = max(starts) + width  # any larger window hides nothing, and might overflow
        self._reach, self._window = reach, min(shape.window, reach)
        job = Attention(
            query=query,
            keys=keys,
            values=values,
            out=attended,
            starts=torch.tensor(starts, device="cpu"),
            ends=torch.tensor(ends, device="cpu"),
            batch=batch,
            width=width,
            kv_heads=shape.kv_heads,
            group=shape.heads // shape.kv_heads,
            head_dim=shape.head_dim,
            sinks=min(shape.sinks, reach),
            reach=reach,
            part=_CACHE,
            scale=LOG2_E * shape.head_dim**-0.5,
            writes_rings=writes_rings,
            exact=reach,
        )
        self.attention = AttentionStages(job, max(ends), writes_globals, low_bit, sparse)

        def normalize(inputs: torch.Tensor, out: torch.Tensor, size: int, part: int) -> Stage:
            return norm_stage(inputs, out, size, part, shape.centers, shape.eps)

        stages = [normalize(residual, normed, size, _NORM), linear_stage(normed, query, _QUERY)]
        stages += [linear_stage(normed, keys, _KEY, waits=False), linear_stage(normed, values, _VALUE, waits=False)]
        if shape.qk_norm:
            stages.append(normalize(query, query, shape.head_dim, _QUERY_NORM))
            stages.append(normalize(keys, keys, shape.head_dim, _KEY_NORM))
        if angles is not None:
            cos, sin = map(_widened, angles)
            stages += [rotary_stage(query, cos, sin), rotary_stage(keys, cos, sin, waits=False)]
        stages += self.attention.stages
        stages += [linear_stage(attended, residual, _OUTPUT, adds=True), normalize(residual, normed, size, _MLP_NORM)]
        stages.append(linear_stage(normed, inner, _UP))
        if gate is not None:
            stages.append(linear_stage(normed, gate, _GATE, waits=False))
        self._stages = [
            *stages,
            activation_stage(inner, gate, shape.activation),
            linear_stage(inner, residual, _DOWN, adds=True),
        ]

    def _row(self, layer: Layer) -> tuple[int, ...]:
        whole, ring, quantized_whole, quantized_ring = map(_describe, layer.stores)
        groups: tuple[int, ...] = (0, *whole, *quantized_whole, self._window, *ring, *quantized_ring)
        for window, exact, quantized in layer.groups:
            groups += (min(window, self._reach), *_describe(exact), *_describe(quantized))
        return (*layer.weights, layer.centers, *layer.local, *groups)

    def run(self, layers: Sequence[Layer]) -> None:
        """Take `hidden` through these layers."""
        table = list(map(self._row, layers))
        if len(lengths := set(map(len, table))) > 1:
            table = [row + (0,) * (max(lengths) - len(row)) for row in table]
        is_brief = self.hidden.shape[0] * self.hidden.shape[1] <= _FEW_TOKENS
        for rows in [table] if is_brief else [[row] for row in table]:  # between two calls, Ctrl-C gets through
            run_stages(self._stages, rows, self._dtype)


def linear(inputs: torch.Tensor, outputs: int, weight: int, bias: int) -> torch.Tensor:
    """A linear layer with this many `outputs`, whose tensors have the dtype of `inputs` and lie at these addresses."""
    rows = _widened(inputs).flatten(0, -2)
    out = floats(len(rows), outputs)
    run_stages([linear_stage(rows, out, 0)], [(weight, bias)], inputs.dtype)
    return out.view(*inputs.shape[:-1], outputs).to(inputs.dtype)
