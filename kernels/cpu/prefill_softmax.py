"""The running softmax of a panel of queries. They lie along the vector lanes, so it needs no sums across lanes.

A panel's sums have a row for each channel of the weighted values, and then the rows that are named here.
"""

import numpy as np

from strata.kernels.cpu.compiling import helper
from strata.kernels.cpu.intrinsics import Pointer, exp2, load, maximum, splat, store, zero_below
from strata.kernels.cpu.machine import COLUMNS, LANES

PANEL = COLUMNS * LANES  # queries
TOTALS, PEAKS, DROPPED, TALLIES = range(4)
NO_PEAK = -1e38  # finite, so that a query which has seen no key yet gets weights of 0 and not NaN


@helper
def mask_key(scores: Pointer, first: int, end: int) -> None:
    """The visibility rule for one key, which the lanes from `first` up to `end` see."""
    for lane in range(PANEL):
        scores[lane] = scores[lane] if first <= lane < end else np.float32(-np.inf)


@helper
def raise_peaks(scores: Pointer, count: int, sums: Pointer, channels: int) -> None:
    """Bring the running sums to the peaks that include a block's scores. `count` is even."""
    for lane in range(0, PANEL, LANES):
        peaks = sums + ((channels + PEAKS) * PANEL + lane)
        even = odd = load(peaks)
        for key in range(0, count, 2):
            even = maximum(even, load(scores + (key * PANEL + lane)))
            odd = maximum(odd, load(scores + ((key + 1) * PANEL + lane)))
        peak = maximum(even, odd)
        fade = exp2(load(peaks) - peak)
        store(peaks, peak)
        for channel in range(channels + TOTALS + 1):
            store(sums + (channel * PANEL + lane), load(sums + (channel * PANEL + lane)) * fade)


@helper
def exponentiate(scores: Pointer, count: int, sums: Pointer, channels: int, threshold: float) -> None:
    """Turn a block's scores into weights. Sparse V then zeroes the small ones, which the totals keep."""
    for lane in range(0, PANEL, LANES):
        lane_sums = sums + (channels * PANEL + lane)
        peak, total, dropped = (
            load(lane_sums + PEAKS * PANEL),
            load(lane_sums + TOTALS * PANEL),
            load(lane_sums + DROPPED * PANEL),
        )
        for key in range(count):
            weight = exp2(load(scores + (key * PANEL + lane)) - peak)
            store(scores + (key * PANEL + lane), weight)
            total = total + weight
        for key in range(count if threshold else 0):
            weight = load(scores + (key * PANEL + lane))
            kept = zero_below(weight, splat(threshold))
            store(scores + (key * PANEL + lane), kept)
            dropped = dropped + (weight - kept)
        store(lane_sums + TOTALS * PANEL, total)
        store(lane_sums + DROPPED * PANEL, dropped)
