"""Decoder layers as lists of stages. Between the stages everything is float32, whatever the weights' dtype."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch

from strata.kernels.attention import AttentionStages, LowBit, Sparse
from strata.kernels.heads import Attention
from strata.kernels.machine import FEATURES, LANES
from strata.kernels.products import product
from strata.kernels.schedule import Stage, floats, is_ready, run_stages
from strata.kernels.tokenwise import activation, norm, rotation
from strata.kernels.vectors import LOG2_E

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


class Layer(NamedTuple):
    """The kernels check none of this: every tensor is contiguous, on the CPU, and of the model's dtype and shape."""

    weights: Sequence[int]  # addresses, in the order of a row
    local: Sequence[bool]
    # Keys and values with room for the step, or nothing: global, local, packed global and packed local.
    stores: Sequence[Sequence[torch.Tensor]]
    centers: int = 0  # for a low-bit cache, the address of the keys': float32, [kv_heads, head_dim]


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


class Pass:
    """One step on its way through the layers.

    Args:
        hidden: `[batch, width, hidden_size]`, with each row's real tokens first. It is left as it is.
        angles: Cosines and sines, `[batch or 1, 1, width, head_dim / 2]`, if the model rotates.
        starts: Real tokens in each row before the step.
        ends: And after it.
        writes_globals: Whether to update the cache's global heads. A low-bit cache takes both kinds or neither.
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
            window=min(shape.window, reach),
            sinks=min(shape.sinks, reach),
            reach=reach,
            part=_CACHE,
            scale=LOG2_E * shape.head_dim**-0.5,
            writes_rings=writes_rings,
            exact=reach,
        )
        self.attention = AttentionStages(job, max(ends), writes_globals, low_bit, _CENTERS, sparse)

        def normalize(inputs: torch.Tensor, out: torch.Tensor, size: int, part: int) -> Stage:
            return norm(inputs, out, size, part, shape.centers, shape.eps)

        stages = [normalize(residual, normed, size, _NORM), product(normed, query, _QUERY)]
        stages += [product(normed, keys, _KEY, waits=False), product(normed, values, _VALUE, waits=False)]
        if shape.qk_norm:
            stages.append(normalize(query, query, shape.head_dim, _QUERY_NORM))
            stages.append(normalize(keys, keys, shape.head_dim, _KEY_NORM))
        if angles is not None:
            cos, sin = map(_widened, angles)
            stages += [rotation(query, cos, sin), rotation(keys, cos, sin, waits=False)]
        stages += self.attention.stages
        stages += [product(attended, residual, _OUTPUT, adds=True), normalize(residual, normed, size, _MLP_NORM)]
        stages.append(product(normed, inner, _UP))
        if gate is not None:
            stages.append(product(normed, gate, _GATE, waits=False))
        self._stages = [*stages, activation(inner, gate, shape.activation), product(inner, residual, _DOWN, adds=True)]

    def run(self, layers: Sequence[Layer]) -> None:
        """Take `hidden` through these layers."""
        table = [
            (*layer.weights, layer.centers, *chain(*map(_describe, layer.stores)), *layer.local) for layer in layers
        ]
        is_brief = self.hidden.shape[0] * self.hidden.shape[1] <= _FEW_TOKENS
        for rows in [table] if is_brief else [[row] for row in table]:  # between two calls, Ctrl-C gets through
            run_stages(self._stages, rows, self._dtype)


def linear(inputs: torch.Tensor, outputs: int, weight: int, bias: int) -> torch.Tensor:
    """A linear layer with this many `outputs`, whose tensors have the dtype of `inputs` and lie at these addresses."""
    rows = _widened(inputs).flatten(0, -2)
    out = floats(len(rows), outputs)
    run_stages([product(rows, out, 0)], [(weight, bias)], inputs.dtype)
    return out.view(*inputs.shape[:-1], outputs).to(inputs.dtype)
