"""Decoder layers as lists of stages. Between the stages everything is float32, whatever the weights' dtype."""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from strata.kernels.cpu.attention import AttentionStages, Heads, Sparse, describe_heads, make_job, set_counts
from strata.kernels.cpu.decode_softmax import CHUNK
from strata.kernels.cpu.integer_linear import integer_stages, suits_integers, takes_integers
from strata.kernels.cpu.kv_cache import CacheTable
from strata.kernels.cpu.linear import linear_stage
from strata.kernels.cpu.machine import FEW_TOKENS, LANES
from strata.kernels.cpu.schedule import Program, Stage, Table, floats, reused
from strata.kernels.cpu.tokenwise import activation_stage, norm_stage, rotary_stage

# A layer's row begins with the addresses of a weight and a bias for each of these, or 0 where it has none.
_NORM, _QUERY, _KEY, _VALUE, _QUERY_NORM, _KEY_NORM, _OUTPUT, _MLP_NORM, _GATE, _UP, _DOWN = range(0, 22, 2)
# Then, for each of them, that of its scales if its weight is int8.
_SCALES, _ATTENTION = 22, 33
_KEPT_VALUES = 2**20  # the largest output whose buffer outlives the call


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
    sinks: int = 0
    has_int8: bool = False  # whether any layer has scales


class Layer(NamedTuple):
    """The kernels check none of this: every tensor is contiguous, on the CPU, and of the model's dtype and shape."""

    weights: Sequence[int]  # addresses, in the order of a row. Attention alone takes none.
    places: Sequence[int]  # for each KV head, that of its group in `groups`
    groups: Sequence[Heads]


def _states(tokens: int, size: int) -> torch.Tensor:
    """With spare values behind them."""
    return floats(tokens * size + LANES).resize_(tokens, size)


def tabulate(layers: Sequence[Layer]) -> CacheTable:
    """A table with a row for each layer. It serves while their tensors and codecs live."""
    rows = [[*layer.weights, *describe_heads(layer.places, layer.groups)] for layer in layers]
    return CacheTable(rows, [[bool(heads.quantized) for heads in layer.groups] for layer in layers])


def _linear_stages(
    dtype: torch.dtype,
    inputs: torch.Tensor,
    *outs: torch.Tensor,
    parts: Sequence[int],
    scales: Sequence[int],
    adds: bool = False,
) -> list[Stage]:
    """For linear layers that read the same inputs, and so may run side by side."""
    (tokens, depth), rows = inputs.shape, [out.shape[1] for out in outs]
    if not any(scales) and takes_integers(dtype, tokens) and suits_integers(dtype, depth, rows):
        return integer_stages(inputs, *outs, parts=parts, adds=adds)
    layers = enumerate(zip(outs, parts, scales, strict=True))
    return [linear_stage(inputs, out, part, adds, not number, scale) for number, (out, part, scale) in layers]


class _Layers:
    """A `Pass`'s buffers and program. `angles` is the shape of its cosines, and `longest` a bound on its ends."""

    def __init__(
        self,
        shape: Shape,
        sizes: Sequence[int],
        dtype: torch.dtype,
        angles: Sequence[int] | None,
        longest: int,
        writes: tuple[bool, bool],
        is_quantized: bool,
        sparse: Sparse | None,
        are_forks: bool,
    ) -> None:
        batch, width, size = sizes
        self.hidden, self.angles, tokens = (
            floats(*sizes),
            [floats(*angles) for _ in range(2)] if angles else [],
            batch * width,
        )
        residual, normed, inner = self.hidden.view(tokens, size), _states(tokens, size), _states(tokens, shape.inner)
        gate = _states(tokens, shape.inner) if shape.is_gated else None
        self.job = make_job(
            batch, width, shape.heads, shape.kv_heads, shape.head_dim, shape.sinks, _ATTENTION, writes[1], dtype
        )._replace(are_forks=are_forks)
        self.attention = AttentionStages(self.job, longest, writes[0], is_quantized, sparse)
        query, keys, values, attended = self.job[:4]
        self.keys, self.values = (states.view(batch, width, shape.kv_heads, -1) for states in (keys, values))

        def normalize(inputs: torch.Tensor, out: torch.Tensor, size: int, part: int) -> Stage:
            return norm_stage(inputs, out, size, part, shape.centers, shape.eps)

        def project(inputs: torch.Tensor, outs: dict[int, torch.Tensor], adds: bool = False) -> list[Stage]:
            scales = [_SCALES + part // 2 if shape.has_int8 else 0 for part in outs]
            return _linear_stages(dtype, inputs, *outs.values(), parts=list(outs), scales=scales, adds=adds)

        stages = [normalize(residual, normed, size, _NORM)]
        stages += project(normed, {_QUERY: query, _KEY: keys, _VALUE: values})
        if shape.qk_norm:
            stages.append(normalize(query, query, shape.head_dim, _QUERY_NORM))
            stages.append(normalize(keys, keys, shape.head_dim, _KEY_NORM))
        if angles:
            cos, sin = self.angles
            stages += [rotary_stage(query, cos, sin), rotary_stage(keys, cos, sin, waits=False)]
        stages += self.attention.stages
        stages += [*project(attended, {_OUTPUT: residual}, adds=True), normalize(residual, normed, size, _MLP_NORM)]
        stages += project(normed, {_UP: inner} if gate is None else {_UP: inner, _GATE: gate})
        stages += [activation_stage(inner, gate, shape.activation), *project(inner, {_DOWN: residual}, adds=True)]
        self.program = Program(stages, dtype)


class Pass:
    """One step on its way through the layers.

    Args:
        hidden: `[batch, width, hidden_size]`, with each row's real tokens first. It is left as it is.
        angles: Cosines and sines, `[batch or 1, 1, width, head_dim / 2]`, if the model rotates.
        starts: Real tokens in each row before the step.
        ends: And after it.
        writes_globals: Whether to update the cache's global heads. A quantized cache takes both kinds or neither.
        writes_rings: And its local ones. What is left out is the caller's to store, from `keys` and `values`.
        are_forks: Whether all rows continue the cache's only one. They then write nothing, and count no skipped rows.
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
        is_quantized: bool = False,
        sparse: Sparse | None = None,
        are_forks: bool = False,
    ) -> None:
        sizes, longest = hidden.shape, -(-max(ends) // CHUNK) * CHUNK
        form = shape, sizes, hidden.dtype, angles[0].shape if angles else None, longest, (writes_globals, writes_rings)
        make, self._is_brief = (
            partial(_Layers, *form, is_quantized, sparse, are_forks),
            sizes[0] * sizes[1] <= FEW_TOKENS,
        )
        if self._is_brief and sizes[1] == 1 and writes_rings and not (sparse and sparse.counts):
            self._layers = reused((form, is_quantized, sparse), make)
            self.hidden = floats(*sizes).copy_(hidden)
        else:
            self._layers = make()
            self.hidden = self._layers.hidden.copy_(hidden)
        self._angles, self._counts = angles or (), (starts, ends)
        self.attention, self.keys, self.values = self._layers.attention, self._layers.keys, self._layers.values

    def run(self, table: Table, first: int = 0, count: int | None = None) -> None:
        """Take `hidden` through the layers of `table`, or through `count` of them from the `first` on."""
        whole, count = self._layers, count or table.layers
        set_counts(whole.job, *self._counts)
        for buffer, given in zip(whole.angles, self._angles, strict=True):
            buffer.copy_(given)
        _move(whole.hidden, self.hidden)
        stride = count if self._is_brief else 1  # between two calls, Ctrl-C gets through
        for layer in range(first, first + count, stride):
            whole.program.run(table, layer, stride)
        _move(self.hidden, whole.hidden)


def _move(target: torch.Tensor, source: torch.Tensor) -> None:
    if target is not source:
        ctypes.memmove(target.data_ptr(), source.data_ptr(), target.nbytes)


def apply_stages(
    key: Hashable, stages: Callable[..., list[Stage]], inputs: torch.Tensor, outputs: int, row: Sequence[int]
) -> torch.Tensor:
    """Put each token through the `stages` that are made for an input and an output, with this `row` of addresses."""

    def make() -> tuple[torch.Tensor, torch.Tensor, Program]:
        given, out = floats(*inputs.shape), floats(*inputs.shape[:-1], outputs)
        return given, out, Program(stages(given.view(tokens, -1), out.view(tokens, -1)), inputs.dtype)

    tokens = inputs.numel() // inputs.shape[-1]
    is_kept = tokens <= FEW_TOKENS and tokens * outputs <= _KEPT_VALUES
    given, out, program = reused((key, inputs.shape, inputs.dtype, outputs), make) if is_kept else make()
    given.copy_(inputs)
    program.run(Table([row]))
    return out.to(inputs.dtype, copy=is_kept)


def linear(inputs: torch.Tensor, outputs: int, weight: int, bias: int, scales: int = 0) -> torch.Tensor:
    """A linear layer with this many `outputs`, whose tensors have the dtype of `inputs` and lie at these addresses.

    With `scales`, float32 and one for each output, the weight is int8.
    """
    stages = partial(_linear_stages, inputs.dtype, parts=[0], scales=[2 if scales else 0])
    return apply_stages(bool(scales), stages, inputs, outputs, (weight, bias, scales))


def norm(inputs: torch.Tensor, weight: int, bias: int, centers: bool, eps: float) -> torch.Tensor:
    """Likewise a layer norm if it `centers`, and otherwise a root mean square."""
    stage = partial(norm_stage, size=inputs.shape[-1], part=0, subtracts_mean=centers, eps=eps, rounds=not centers)
    return apply_stages((centers, eps), lambda *ends: [stage(*ends)], inputs, inputs.shape[-1], (weight, bias))
