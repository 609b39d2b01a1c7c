"""The two products of a long step's attention in 16-bit integers, for a bfloat16 model.

Each query, key, channel of a block's values and query's weights in a block has its own unit. Before that, each token's
value hands its size over to its weights, so that neither a massive value nor a sink's tiny one costs any precision.

Rounding also tells whether integers will do. Where they will not, the caller multiplies floats.
"""

import math
from typing import NamedTuple

import numpy as np

from strata.kernels.cpu.compiling import helper
from strata.kernels.cpu.intrinsics import Pointer, falls_short, largest, load, maximum, splat, store, total
from strata.kernels.cpu.machine import COLUMNS, LANES, ROWS
from strata.kernels.cpu.pairwise import BFLOAT16_NOISE, LENGTH, NOISE, integer_tile
from strata.kernels.cpu.prefill_quantized import BLOCK
from strata.kernels.cpu.prefill_softmax import PANEL
from strata.kernels.cpu.rounding import column_units, round_columns, round_row, scaled_row

# AVX2 needs a register for each product before it is added, and `ROWS` lines would leave it none.
_LINES = ROWS if LANES == 16 else ROWS // 2
_score, _weigh = (integer_tile(_LINES, COLUMNS, adds) for adds in (False, True))
_KEYS = BLOCK + ROWS  # that a tile may read
# Of a query's unit times a key's. Their score, in powers of two, then moves its weight as rounding to bfloat16 would.
_COARSEST = BFLOAT16_NOISE / math.log(2) / NOISE
_LEAST_SIZE = 2.0**-20  # of a token's value, beside the others. Less would make its weights subnormal.
_LEAST_SHARE = 1 / 32  # of the plain length that a value of its size has, if it is spread as the others are
_SMALL = 1 / 64  # of a channel's root mean square. One Gaussian number in 80 is smaller.


class _Parts(NamedTuple):
    weights: Pointer
    weight_units: Pointer
    values: Pointer
    value_units: Pointer
    keys: Pointer
    key_units: Pointer
    sizes: Pointer  # of each token's value
    inverse_sizes: Pointer


@helper
def rounded_size(head_dim: int) -> int:
    """Of all the `_Parts`."""
    return -(-(_KEYS * (head_dim + 3) + head_dim + (_KEYS // 2 + 1) * PANEL) // 16) * 16


@helper
def _find_parts(rounded: Pointer, head_dim: int) -> _Parts:
    values = rounded + (_KEYS // 2 + 1) * PANEL
    keys = values + (_KEYS // 2 + 1) * head_dim
    key_units = keys + _KEYS * head_dim // 2
    sizes = key_units + _KEYS
    return _Parts(rounded, values + -PANEL, values, keys + -head_dim, keys, key_units, sizes, sizes + _KEYS)


@helper
def query_rows(head_dim: int) -> int:
    """Of a panel's rounded queries: their pairs, and then their units."""
    return head_dim // 2 + 1


@helper
def round_queries(target: Pointer, queries: Pointer, head_dim: int) -> None:
    round_columns(target, target + head_dim // 2 * PANEL, queries, head_dim, PANEL, None)


@helper
def round_keys(rounded: Pointer, keys: Pointer, count: int, head_dim: int) -> float:
    """Returns their largest unit."""
    parts, coarsest = _find_parts(rounded, head_dim), np.float32(0)
    for key in range(count):
        parts.key_units[key] = round_row(parts.keys + key * head_dim // 2, keys + key * head_dim, head_dim)
        coarsest = max(coarsest, parts.key_units[key])
    return coarsest  # type: ignore[return-value]


@helper
def suits_scores(queries: Pointer, key_unit: float, head_dim: int) -> bool:
    """Whether a panel's rounded `queries` and keys of this unit give close scores. A softmax minds absolute errors."""
    units, coarsest = queries + head_dim // 2 * PANEL, splat(0.0)
    for lane in range(0, PANEL, LANES):
        coarsest = maximum(load(units + lane), coarsest)
    return largest(coarsest) * key_unit < _COARSEST


@helper
def _find_sizes(parts: _Parts, values: Pointer, count: int, head_dim: int) -> bool:
    """The length of each token's value, once every channel has the length 1, so that no outlier channel decides it.

    Returns False if one is too short, or lacks the large channels that the others have.
    """
    factors, channel_squares = parts.value_units, splat(0.0)
    for lane in range(0, head_dim, LANES):
        lengths = column_units(values + lane, count, head_dim, None) * splat(LENGTH)
        store(factors + lane, splat(1.0) / lengths)
        channel_squares = channel_squares + lengths * lengths
    least = np.float32(_LEAST_SHARE**2 * total(channel_squares) / head_dim)
    for token in range(count):
        squares = plain_squares = splat(0.0)
        for lane in range(0, head_dim, LANES):
            value = load(values + (token * head_dim + lane))
            share = value * load(factors + lane)
            squares, plain_squares = squares + share * share, plain_squares + value * value
        parts.sizes[token] = total(squares)
        if parts.sizes[token] < _LEAST_SIZE**2 or total(plain_squares) < least * parts.sizes[token]:
            return False
    for token in range(count):
        parts.sizes[token] = math.sqrt(parts.sizes[token])
        parts.inverse_sizes[token] = np.float32(1) / parts.sizes[token]
    return True


@helper
def round_values(rounded: Pointer, values: Pointer, count: int, head_dim: int) -> bool:
    """Returns whether they are fit for use. They are not if, in any channel, outliers swamp an eighth of the tokens."""
    parts = _find_parts(rounded, head_dim)
    if not _find_sizes(parts, values, count, head_dim):
        return False
    round_columns(parts.values, parts.value_units, values, count, head_dim, parts.inverse_sizes)
    for lane in range(0, head_dim, LANES):
        limit = load(parts.value_units + lane) * splat(np.float32(_SMALL * LENGTH / math.sqrt(count)))
        small = splat(0.0)
        for token in range(count):
            small = small + falls_short(scaled_row(values + lane, token, head_dim, parts.inverse_sizes), limit)
        if 8 * largest(small) > count:
            return False
    return True


@helper
def score_block(scores: Pointer, rounded: Pointer, queries: Pointer, first: int, count: int, head_dim: int) -> None:
    """For `count` keys from the block's `first` on, in whole tiles."""
    parts, pairs = _find_parts(rounded, head_dim), head_dim // 2
    for key in range(first, first + count, _LINES):
        out, lines = scores + (key - first) * PANEL, parts.keys + key * pairs
        _score(out, lines, pairs, 1, parts.key_units + key, queries, queries + pairs * PANEL, pairs)


@helper
def weigh_block(sums: Pointer, rounded: Pointer, scores: Pointer, first: int, count: int, head_dim: int) -> None:
    """Likewise for the values. `first` is even."""
    parts, pairs = _find_parts(rounded, head_dim), -(-count // 2)
    round_columns(parts.weights, parts.weight_units, scores, count, PANEL, parts.sizes + first)
    for channel in range(0, head_dim, _LINES):
        out, lines = sums + channel * PANEL, parts.values + (first // 2 * head_dim + channel)
        _weigh(out, lines, 1, head_dim, parts.value_units + channel, parts.weights, parts.weight_units, pairs)
