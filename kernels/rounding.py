"""Vectors of floats to pairs of 16-bit integers and a unit, as `pairwise` multiplies them."""

import numpy as np

from strata.kernels.compiling import helper
from strata.kernels.intrinsics import Pointer, largest, load, splat, store, total
from strata.kernels.machine import LANES
from strata.kernels.pairwise import load_even, load_odd, store_pairs, store_whole, unit_for

_LEAST = 1e-30  # of a sum of squares. Zeros then have a unit too, and no sum is subnormal, which would be slow.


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
def round_columns(target: Pointer, units: Pointer, values: Pointer, rows: int, width: int) -> None:
    """Each column is a vector, and each two rows give a line of pairs. `target` may be `values`."""
    for lane in range(0, width, LANES):
        last = load(values + ((rows - 1) * width + lane)) if rows % 2 else splat(0.0)
        even, odd = splat(_LEAST), last * last
        for pair in range(rows // 2):
            one, other = load(values + (2 * pair * width + lane)), load(values + ((2 * pair + 1) * width + lane))
            even, odd = even + one * one, odd + other * other
        unit = unit_for(even + odd)
        factor = splat(np.float32(1)) / unit
        store(units + lane, unit)
        for pair in range(rows // 2):
            one, other = load(values + (2 * pair * width + lane)), load(values + ((2 * pair + 1) * width + lane))
            store_pairs(target + (pair * width + lane), one * factor, other * factor)
        if rows % 2:
            store_pairs(target + (rows // 2 * width + lane), last * factor, splat(0.0))


@helper
def round_pairs(panel: Pointer, units: Pointer, pairs: int, width: int) -> None:
    """The same in place, for columns that are pairs of bfloat16 already."""
    for lane in range(0, width, LANES):
        even = odd = splat(_LEAST)
        for place in range(lane, pairs * width, width):
            one, other = load_even(panel + place), load_odd(panel + place)
            even, odd = even + one * one, odd + other * other
        unit = unit_for(even + odd)
        factor = splat(np.float32(1)) / unit
        store(units + lane, unit)
        for place in range(lane, pairs * width, width):
            store_pairs(panel + place, load_even(panel + place) * factor, load_odd(panel + place) * factor)
