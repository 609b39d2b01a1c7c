"""Vectors of floats to pairs of 16-bit integers and a unit, as `pairwise` multiplies them."""

import math

import numpy as np

from strata.kernels.cpu.compiling import helper
from strata.kernels.cpu.intrinsics import Pointer, Value, falls_short, largest, load, splat, store, total
from strata.kernels.cpu.machine import LANES
from strata.kernels.cpu.pairwise import LENGTH, load_even, load_odd, store_pairs, store_whole, unit_for

_LEAST = 1e-30  # of a sum of squares. Zeros then have a unit too, and no sum is subnormal, which would be slow.
_SAMPLED = 32  # pairs of a column, at least, which show whether outliers swamp it
_SMALL = 1 / 32  # of a column's root mean square. One Gaussian number in 40 is smaller.
_NOT_ZERO = float(np.finfo(np.float32).tiny)


@helper
def round_row(target: Pointer, values: Pointer, count: int) -> float:
    """Returns the unit. `count` is a multiple of two vectors."""
    even = odd = splat(_LEAST)
    for place in range(0, count, 2 * LANES):
        one, other = load(values + place), load(values + (place + LANES))
        even, odd = even + one * one, odd + other * other
    unit = unit_for(splat(total(even + odd)))
    factor = splat(np.float32(1)) / unit
    for place in range(0, count, LANES):
        store_whole(target + place // 2, load(values + place) * factor)
    return largest(unit)


@helper
def scaled_row(values: Pointer, row: int, width: int, scales: Pointer | None) -> Value:
    """A vector of that `row`, times its scale if there are any."""
    if scales is None:
        return load(values + row * width)
    return load(values + row * width) * splat(scales[row])


@helper
def column_units(values: Pointer, rows: int, width: int, scales: Pointer | None) -> Value:
    """Those of the first `LANES` columns. Four sums take turns, so that none waits for its last product."""
    first = second = third = fourth = splat(_LEAST)
    for row in range(0, rows - 3, 4):
        one, other = scaled_row(values, row, width, scales), scaled_row(values, row + 1, width, scales)
        first, second = first + one * one, second + other * other
        one, other = scaled_row(values, row + 2, width, scales), scaled_row(values, row + 3, width, scales)
        third, fourth = third + one * one, fourth + other * other
    for row in range(rows - rows % 4, rows):
        one = scaled_row(values, row, width, scales)
        first = first + one * one
    return unit_for((first + second) + (third + fourth))


@helper
def round_columns(
    target: Pointer, units: Pointer, values: Pointer, rows: int, width: int, scales: Pointer | None
) -> None:
    """Each column is a vector, and each two rows give a line of pairs. Any `scales` first multiply the rows."""
    for lane in range(0, width, LANES):
        given = values + lane
        unit = column_units(given, rows, width, scales)
        factor = splat(np.float32(1)) / unit
        store(units + lane, unit)
        for pair in range(rows // 2):
            one, other = scaled_row(given, 2 * pair, width, scales), scaled_row(given, 2 * pair + 1, width, scales)
            store_pairs(target + (pair * width + lane), one * factor, other * factor)
        if rows % 2:
            last = scaled_row(given, rows - 1, width, scales)
            store_pairs(target + (rows // 2 * width + lane), last * factor, splat(0.0))


@helper
def _is_swamped(columns: Pointer, units: Value, pairs: int, width: int) -> bool:
    """Whether, in any of `LANES` columns, over a third of the numbers are small. Zeros are exact, and left out."""
    limit = units * splat(np.float32(_SMALL * LENGTH / math.sqrt(2 * pairs)))
    small = zeros = sampled = splat(0.0)
    for place in range(0, pairs * width, max(pairs // _SAMPLED, 1) * width):
        one, other = load_even(columns + place), load_odd(columns + place)
        small = small + (falls_short(one, limit) + falls_short(other, limit))
        zeros = zeros + (falls_short(one, splat(_NOT_ZERO)) + falls_short(other, splat(_NOT_ZERO)))
        sampled = sampled + splat(2.0)
    return largest(splat(3.0) * (small - zeros) - (sampled - zeros)) > 0


@helper
def round_pairs(panel: Pointer, units: Pointer, pairs: int, width: int) -> bool:
    """The same in place, for columns that are an even count of pairs of bfloat16 already.

    Returns False, and leaves a spoilt panel, if outliers would swamp the rest of a column.
    """
    for lane in range(0, width, LANES):
        first = second = third = fourth = splat(_LEAST)
        for place in range(lane, pairs * width, 2 * width):
            one, other = load_even(panel + place), load_odd(panel + place)
            first, second = first + one * one, second + other * other
            one, other = load_even(panel + (place + width)), load_odd(panel + (place + width))
            third, fourth = third + one * one, fourth + other * other
        unit = unit_for((first + second) + (third + fourth))
        if _is_swamped(panel + lane, unit, pairs, width):
            return False
        factor = splat(np.float32(1)) / unit
        store(units + lane, unit)
        for place in range(lane, pairs * width, width):
            store_pairs(panel + place, load_even(panel + place) * factor, load_odd(panel + place) * factor)
    return True
