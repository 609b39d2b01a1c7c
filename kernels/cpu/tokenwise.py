"""What a layer does to each token by itself: norms, the rotary embedding and the activation."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from strata.kernels.cpu.compiling import helper, kernel
from strata.kernels.cpu.intrinsics import (
    LOG2_E,
    Floats,
    Pointer,
    exp2,
    load,
    pointer_like,
    reader,
    rounded_like,
    splat,
    store,
)
from strata.kernels.cpu.machine import LANES
from strata.kernels.cpu.schedule import Stage

_TASK = 8192  # values

# Each is x * sigmoid(a * x + b * x**3), for this a and b.
ACTIVATIONS = {"silu": (1.0, 0.0), "gelu_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))}


class _Norm(NamedTuple):
    inputs: Floats
    out: Floats
    rows: int
    size: int
    block: int
    part: int
    subtracts_mean: bool
    eps: float
    rounds: bool


class _Rotary(NamedTuple):
    states: Floats
    cos: Floats
    sin: Floats
    tokens: int
    angles: int  # rows of `cos`. They repeat if the batch's rows share them.
    heads: int
    half: int
    block: int


class _Activation(NamedTuple):
    inner: Floats
    gate: Floats
    is_gated: bool
    size: int
    linear: float
    cubic: float


_read_norm, _read_rotary, _read_activation = reader(_Norm), reader(_Rotary), reader(_Activation)


@kernel("layers")
def _normalize(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = _read_norm(arguments)
    weight, bias = pointer_like(stored, layer[job.part]), pointer_like(stored, layer[job.part + 1])
    for row in range(task * job.block, min((task + 1) * job.block, job.rows)):
        given, out = job.inputs + row * job.size, job.out + row * job.size
        mean = squares = np.float32(0)
        if job.subtracts_mean:
            for column in range(job.size):
                mean += given[column]
            mean /= np.float32(job.size)
        for column in range(job.size):
            squares += (given[column] - mean) * (given[column] - mean)
        scale = np.float32(1 / math.sqrt(squares / job.size + job.eps))
        for column in range(job.size):
            normed = (given[column] - mean) * scale
            out[column] = (rounded_like(stored, normed) if job.rounds else normed) * weight[column]
        if layer[job.part + 1]:
            for column in range(job.size):
                out[column] += bias[column]


def norm_stage(
    inputs: torch.Tensor,
    out: torch.Tensor,
    size: int,
    part: int,
    subtracts_mean: bool,
    eps: float,
    rounds: bool = False,
) -> Stage:
    """Normalize each run of `size` values, by a layer norm if it `subtracts_mean`, or by the root mean square.

    If it `rounds`, it does so to the weights' dtype before it applies them, as torch's steps do.
    """
    rows, block = inputs.numel() // size, -(-_TASK // size)
    return Stage(
        _normalize, _Norm(inputs, out, rows, size, block, part, subtracts_mean, eps, rounds), -(-rows // block)
    )


@kernel("layers", reads_stored=False)
def _rotate(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = _read_rotary(arguments)
    for token in range(task * job.block, min((task + 1) * job.block, job.tokens)):
        cos, sin = job.cos + token % job.angles * job.half, job.sin + token % job.angles * job.half
        for head in range(token * job.heads, (token + 1) * job.heads):
            low, high = job.states + 2 * head * job.half, job.states + (2 * head + 1) * job.half
            for pair in range(job.half):
                first, second = low[pair], high[pair]
                low[pair] = first * cos[pair] - second * sin[pair]
                high[pair] = second * cos[pair] + first * sin[pair]


def rotary_stage(states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, waits: bool = True) -> Stage:
    """Rotate the heads of `states`, `[tokens, heads * head_dim]`, in place."""
    (tokens, size), half = states.shape, cos.shape[-1]
    block = -(-_TASK // size)
    job = _Rotary(states, cos, sin, tokens, cos.numel() // half, size // (2 * half), half, block)
    return Stage(_rotate, job, -(-tokens // block), waits=waits)


@helper
def cap(scores: Pointer, count: int, limit: float) -> None:
    """`limit * tanh(score / limit)`, for whole vectors."""
    bound, slope, one = splat(limit), splat(2 * LOG2_E / limit), splat(1.0)
    for first in range(0, count, LANES):
        power = exp2(load(scores + first) * slope)
        store(scores + first, bound * ((power - one) / (power + one)))


@kernel("layers", reads_stored=False)
def _activate(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = _read_activation(arguments)
    linear, cubic, one = splat(job.linear), splat(job.cubic), splat(1.0)
    for first in range(task * _TASK, min((task + 1) * _TASK, job.size), LANES):
        value = load(job.gate + first)
        value = value / (one + exp2(value * (linear + cubic * value * value)))
        store(job.inner + first, value * load(job.inner + first) if job.is_gated else value)


def activation_stage(inner: torch.Tensor, gate: torch.Tensor | None, name: str) -> Stage:
    """`inner *= f(gate)`, or `inner = f(inner)`. Both need `LANES` spare values behind them."""
    linear, cubic = (-LOG2_E * factor for factor in ACTIVATIONS[name])
    job = _Activation(inner, inner if gate is None else gate, gate is not None, inner.numel(), linear, cubic)
    return Stage(_activate, job, -(-inner.numel() // _TASK))
