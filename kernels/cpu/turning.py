"""The turning mean of a calibration: `phases(index) @ means`.

An angle is `index * turns`, in 2**32 parts of a turn, so 32-bit integers reduce it exactly. Phases are all cosines, and
then all sines.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from llvmlite import ir

from strata.kernels.cpu.compiling import helper
from strata.kernels.cpu.intrinsics import (
    FLOATS,
    I32,
    I64,
    INT,
    VECTOR,
    WIDE,
    WORDS,
    Memory,
    Pointer,
    Value,
    fetch,
    load,
    polynomial,
    primitive,
    shuffle,
    store,
)
from strata.kernels.cpu.machine import LANES
from strata.kernels.cpu.tiles import outer_tile

TURN = 2**32
_OFFSETS = 4 * LANES  # tokens to either side of a point between two
MEAN_BLOCK = 2 * _OFFSETS  # they share one turn of a query's factors

# sin(2 pi x) / x on [-1/4, 1/4], in powers of x squared.
_SINE = np.polynomial.Chebyshev.interpolate(lambda square: math.tau * np.sinc(2 * np.sqrt(square)), 5, (0, 1 / 16))
_SINE_POWERS = _SINE.convert(kind=np.polynomial.Polynomial).coef

_three, _one = (outer_tile(rows, 4, adds=False) for rows in (3, 1))


@lru_cache(maxsize=64)
def phase_tables(turns: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """`turns` as 32-bit words, with spare ones behind them, and the phases at 0.5, 1.5, ..., `[phases, tokens]`."""
    angles = (np.outer(turns, np.arange(_OFFSETS)) + np.array(turns)[:, None] // 2) % TURN * (math.tau / TURN)
    words, phases = np.array(turns + (0,) * LANES, np.uint32), np.concatenate([np.cos(angles), np.sin(angles)])
    return torch.from_numpy(words.view(np.int32)), torch.tensor(phases, dtype=torch.float32, device="cpu")


@primitive(VECTOR, FLOATS, INT, INT)
def _sines(builder: ir.IRBuilder, turns: Memory, halves: Value, shift: Value) -> Value:
    def spread(number: Value) -> Value:
        single = builder.insert_element(WORDS(None), builder.trunc(number, I32), I32(0))
        return shuffle(builder, single, single, [0] * LANES)

    words, odd = builder.bitcast(turns.load(LANES), WORDS), spread(builder.neg(builder.and_(halves, I64(1))))
    angles = builder.add(builder.mul(words, spread(builder.ashr(halves, I64(1)))), spread(shift))
    angles = builder.add(angles, builder.and_(builder.lshr(words, WORDS(1)), odd))
    is_far = builder.icmp_signed("<", builder.add(angles, WORDS(TURN // 4)), WORDS(0))
    mirrored = builder.select(is_far, builder.sub(WORDS(-TURN // 2), angles), angles)
    near = builder.fmul(builder.sitofp(mirrored, WIDE), WIDE(1 / TURN))
    return builder.fmul(near, polynomial(builder, _SINE_POWERS, builder.fmul(near, near)))


@helper
def write_phases(phases: Pointer, turns: Pointer, frequencies: int, halves: int) -> None:
    """At the index `halves / 2`. It needs `LANES` spare values behind them."""
    for half in range(2):
        for first in range(0, frequencies, LANES):
            store(phases + (half * frequencies + first), _sines(turns + first, halves, (1 - half) * TURN // 4))


@primitive(VECTOR, VECTOR)
def _reversed(builder: ir.IRBuilder, vector: Value) -> Value:
    return shuffle(builder, vector, vector, list(reversed(range(LANES))))


@helper
def mean_scratch(group: int, frequencies: int) -> int:
    return 2 * (group + 1) * (frequencies + LANES) + 2 * group * _OFFSETS


@helper
def score_means(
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
    wanted: int,
    each: int,
) -> None:
    """`scores[q, k] = factors[q] . phases(index + k)`, and junk to the end of a `MEAN_BLOCK`.

    The factors are turned to the middle of a block, and then serve for all of its tokens with one small `table`.
    To either side the cosines are the same and the sines opposite, which halves the products. It reads `LANES` values
    past the factors. Meanwhile it fetches from the address `wanted` on, so many bytes for `each` token.
    """
    size, reach = -(-frequencies // LANES) * LANES, group * _OFFSETS
    even, odd, by_cos = scratch, scratch + reach, scratch + 2 * reach
    by_sin, phases, burst = (
        by_cos + group * size,
        by_cos + 2 * group * size,
        each * min(count, MEAN_BLOCK) // (group + 3),
    )
    for first in range(0, count, MEAN_BLOCK):
        wanted = fetch(wanted, burst)
        write_phases(phases, turns, frequencies, 2 * (index + first + _OFFSETS) - 1)
        for query in range(group):
            for place in range(0, frequencies, LANES):
                query_factors, cos, sin = (
                    factors + (2 * query * frequencies + place),
                    load(phases + place),
                    load(phases + (frequencies + place)),
                )
                store(
                    by_cos + (query * size + place), load(query_factors) * cos + load(query_factors + frequencies) * sin
                )
                store(
                    by_sin + (query * size + place), load(query_factors + frequencies) * cos - load(query_factors) * sin
                )
        for half in range(2):
            out, given, rows = even + half * reach, by_cos + half * group * size, table + half * frequencies * _OFFSETS
            wanted = fetch(wanted, burst)
            for query in range(0, group - 2, 3):
                _three(out + query * _OFFSETS, _OFFSETS, given + query * size, size, 1, rows, _OFFSETS, frequencies)
            for query in range(group - group % 3, group):
                _one(out + query * _OFFSETS, _OFFSETS, given + query * size, size, 1, rows, _OFFSETS, frequencies)
        for query in range(group):
            middle, wanted = scores + (query * stride + first + _OFFSETS), fetch(wanted, burst)
            for offset in range(0, _OFFSETS, LANES):
                same, opposite = load(even + (query * _OFFSETS + offset)), load(odd + (query * _OFFSETS + offset))
                store(middle + offset, same + opposite)
                store(middle + (-LANES - offset), _reversed(same - opposite))
