"""The turning mean of the calibrated code: `phases(index) @ means`.

An angle is `index * turns`, in 2**32 parts of a turn, so 32-bit integers reduce it exactly. Phases are all cosines, and
then all sines.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from llvmlite import ir

from strata.kernels.compiling import helper
from strata.kernels.intrinsics import (
    FLOATS,
    I32,
    INT,
    VECTOR,
    WIDE,
    WORDS,
    Memory,
    Pointer,
    Value,
    polynomial,
    primitive,
    shuffle,
    store,
)
from strata.kernels.linear import add_weighted, clear
from strata.kernels.machine import LANES

TURN = 2**32
_OFFSETS = 4 * LANES  # neighbouring tokens, which share one turn of a query's factors

# sin(2 pi x) / x on [-1/4, 1/4], in powers of x squared.
_SINE = np.polynomial.Chebyshev.interpolate(lambda square: math.tau * np.sinc(2 * np.sqrt(square)), 5, (0, 1 / 16))
_SINE_POWERS = _SINE.convert(kind=np.polynomial.Polynomial).coef


@lru_cache(maxsize=64)
def phase_tables(turns: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """`turns` as 32-bit words, with spare ones behind them, and the phases of the first tokens, `[phases, tokens]`."""
    angles = np.outer(turns, np.arange(_OFFSETS)) % TURN * (math.tau / TURN)
    words, phases = np.array(turns + (0,) * LANES, np.uint32), np.concatenate([np.cos(angles), np.sin(angles)])
    return torch.from_numpy(words.view(np.int32)), torch.from_numpy(phases.astype(np.float32))


@primitive(VECTOR, FLOATS, INT, INT)
def _sines(builder: ir.IRBuilder, turns: Memory, index: Value, shift: Value) -> Value:
    def spread(number: Value) -> Value:
        single = builder.insert_element(WORDS(None), builder.trunc(number, I32), I32(0))
        return shuffle(builder, single, single, [0] * LANES)

    angles = builder.add(builder.mul(builder.bitcast(turns.load(LANES), WORDS), spread(index)), spread(shift))
    is_far = builder.icmp_signed("<", builder.add(angles, WORDS(TURN // 4)), WORDS(0))
    mirrored = builder.select(is_far, builder.sub(WORDS(-TURN // 2), angles), angles)
    near = builder.fmul(builder.sitofp(mirrored, WIDE), WIDE(1 / TURN))
    return builder.fmul(near, polynomial(builder, _SINE_POWERS, builder.fmul(near, near)))


@helper
def write_phases(phases: Pointer, turns: Pointer, frequencies: int, index: int) -> None:
    """It needs `LANES` spare values behind them."""
    for half in range(2):
        for first in range(0, frequencies, LANES):
            store(phases + (half * frequencies + first), _sines(turns + first, index, (1 - half) * TURN // 4))


@helper
def mean_scratch(group: int, frequencies: int) -> int:
    return (group + 1) * 2 * frequencies + LANES + group * _OFFSETS


@helper
def add_mean_scores(
    scores: Pointer,
    stride: int,
    factors: Pointer,
    group: int,
    turns: Pointer,
    table: Pointer,
    frequencies: int,
    index: int,
    count: int,
    scratch: Pointer,
) -> None:
    """`scores[q, k] += factors[q] . phases(index + k)`.

    The factors are turned to the first of some tokens, and then serve for all of them with one small `table`.
    """
    size = 2 * frequencies
    sums, turned, phases = scratch, scratch + group * _OFFSETS, scratch + group * (_OFFSETS + size)
    for first in range(0, count, _OFFSETS):
        write_phases(phases, turns, frequencies, index + first)
        cos, sin = phases, phases + frequencies
        for query in range(group):
            of_cos, of_sin, target = (
                factors + query * size,
                factors + (query * size + frequencies),
                turned + query * size,
            )
            for place in range(frequencies):
                target[place] = of_cos[place] * cos[place] + of_sin[place] * sin[place]
            for place in range(frequencies):
                target[frequencies + place] = of_sin[place] * cos[place] - of_cos[place] * sin[place]
        clear(sums, group * _OFFSETS)
        add_weighted(sums, turned, size, group, table, _OFFSETS, size, 1)
        for query in range(group):
            target, found = scores + (query * stride + first), sums + query * _OFFSETS
            for key in range(min(_OFFSETS, count - first)):
                target[key] += found[key]
