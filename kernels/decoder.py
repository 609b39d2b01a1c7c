"""Decoder layers as lists of stages. Between the stages everything is float32, whatever the weights' dtype."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch

from strata.kernels.attention import AttentionStages, Codes, Heads, Sparse, describe_heads
from strata.kernels.codec import Codec
from strata.kernels.intrinsics import LOG2_E
from strata.kernels.kv_cache import UNBOUNDED, Attention
from strata.kernels.linear import linear_stage
from strata.kernels.machine import LANES
from strata.kernels.readiness import FEW_TOKENS
from strata.kernels.schedule import Stage, floats, run_stages
from strata.kernels.tokenwise import activation_stage, norm_stage, rotary_stage

# A layer's row begins with the addresses of a weight and a bias for each of these, or 0 where it has none.
_NORM, _QUERY, _KEY, _VALUE, _QUERY_NORM, _KEY_NORM, _OUTPUT, _MLP_NORM, _GATE, _UP, _DOWN = range(0, 22, 2)
_ATTENTION = 22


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
    heads: Sequence[Heads] = ()  # in place of `stores` and `groups`. `local` then has each head's place here.


class LowBit(NamedTuple):
    """A quantized cache whose heads all have one plain code. Its tensors are float32."""

    exact_window: int
    rotation: torch.Tensor  # that rows are multiplied by
    levels: Sequence[torch.Tensor]  # of the keys and of the values, by code


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous float32 copy."""
    return floats(*tensor.shape).copy_(tensor)


def _states(tokens: int, size: int) -> torch.Tensor:
    """With spare values behind them."""
    return floats(tokens * size + LANES).resize_(tokens, size)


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
        low_bit: LowBit | Codes | None = None,
        sparse: Sparse | None = None,
    ) -> None:
        batch, width, size = hidden.shape
        self.hidden, self._dtype, tokens = _widened(hidden), hidden.dtype, batch * width
        residual, normed, inner = self.hidden.view(tokens, size), _states(tokens, size), _states(tokens, shape.inner)
        query, attended = (_states(tokens, shape.heads * shape.head_dim) for _ in range(2))
        keys, values = (_states(tokens, shape.kv_heads * shape.head_dim) for _ in range(2))
        gate = _states(tokens, shape.inner) if shape.is_gated else None
        self.keys, self.values = (states.view(batch, width, shape.kv_heads, -1) for states in (keys, values))
        self._window, self._code = shape.window, cast(tuple[Any, ...], ())
        if isinstance(low_bit, LowBit):
            self._code, low_bit = (low_bit.exact_window, list(map(Codec, low_bit.levels))), Codes(low_bit.rotation)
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
            sinks=min(shape.sinks, UNBOUNDED),
            part=_ATTENTION,
            scale=LOG2_E * shape.head_dim**-0.5,
            writes_rings=writes_rings,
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

    def _row(self, layer: Layer) -> list[int]:
        """In its first form a layer has a global group, a local one and any others, all in the code of the pass."""
        groups = layer.heads
        if layer.stores:
            whole, ring, quantized_whole, quantized_ring = layer.stores
            listed = [(None, whole, quantized_whole), (self._window, ring, quantized_ring), *layer.groups]
            groups = [Heads(*group, *self._code) for group in listed]
        return [*layer.weights, *describe_heads(layer.centers, layer.local, groups)]

    def run(self, layers: Sequence[Layer]) -> None:
        """Take `hidden` through these layers."""
        table = list(map(self._row, layers))
        if len(lengths := set(map(len, table))) > 1:
            table = [row + [0] * (max(lengths) - len(row)) for row in table]
        is_brief = self.hidden.shape[0] * self.hidden.shape[1] <= FEW_TOKENS
        for rows in [table] if is_brief else [[row] for row in table]:  # between two calls, Ctrl-C gets through
            run_stages(self._stages, rows, self._dtype)


def linear(inputs: torch.Tensor, outputs: int, weight: int, bias: int) -> torch.Tensor:
    """A linear layer with this many `outputs`, whose tensors have the dtype of `inputs` and lie at these addresses."""
    rows = _widened(inputs).flatten(0, -2)
    out = floats(len(rows), outputs)
    run_stages([linear_stage(rows, out, 0)], [(weight, bias)], inputs.dtype)
    return out.view(*inputs.shape[:-1], outputs).to(inputs.dtype)
