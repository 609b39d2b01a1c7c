"""What a gradient at a head's output makes of each window, and of the rounding of each window's keys and values.

For each query, a key lies in one band: the exact window, or else the shortest window that sees it. One pass over the
keys sums each band by itself, and a window is then the bands up to its own.
"""

from typing import Any, NamedTuple

import torch

from strata.kernels.cpu.compiling import helper, kernel
from strata.kernels.cpu.frozen_attention import (
    as_panels,
    as_rows,
    as_tiles,
    count_blocks,
    gather_block,
    in_blocks,
    run_on_states,
)
from strata.kernels.cpu.intrinsics import (
    LOG2_E,
    Floats,
    Pointer,
    exp2,
    int8_at,
    load,
    magnitude,
    maximum,
    reader,
    splat,
    store,
    zero_below,
)
from strata.kernels.cpu.machine import LANES
from strata.kernels.cpu.prefill_attention import score_floats
from strata.kernels.cpu.prefill_quantized import BLOCK
from strata.kernels.cpu.prefill_softmax import NO_PEAK, PANEL

_OUTSIDE = 2e38  # below its score, for a key of another band
_LEAST_WEIGHT = 2.0**-24  # whose square counts. Products with less might be subnormal, and slow.
_DEEPEST = 57.0  # powers of two by which a band's peak counts as below the query's, so that no window has no weight
# A band's rows are its peak, and sums over its keys. With w for a weight, and r for the gradient's product with the
# value, those are of w and wr; of each times the key's size, and times the residual's score; of w², w²r and w²r² times
# the key's size; and of w² times the value's size.
_PEAK, _MASS, _SQUARES, _FIELDS = 0, 1, 7, 11


class Bands(NamedTuple):
    tiles: torch.Tensor  # [panels, keys, PANEL]: each one's band, or the one past the last if no window sees it
    found: torch.Tensor  # [panels, blocks, bands]: whether it has any


def tile_bands(first_window: torch.Tensor, is_exact: torch.Tensor, windows: int, context: int) -> Bands:
    """From `[queries, keys]`. `first_window` is `windows` where none sees the key."""
    bands = (first_window + 1).masked_fill_(is_exact & (first_window == 0), 0)
    tiles = as_tiles(bands.view(torch.int8), context, windows + 1)
    blocks = tiles.view(len(tiles), -1, BLOCK * PANEL)
    return Bands(tiles, torch.stack([(blocks == band).any(2) for band in range(windows + 1)], 2).float())


class _Job(NamedTuple):
    queries: Floats  # [heads, panels, head_dim, PANEL], scaled for a softmax in powers of two
    gradient: Floats
    sums: Floats  # [heads, panels, bands, _FIELDS, PANEL]
    panels: int
    group: int
    head_dim: int
    bands: int
    tiles: int  # the address of those of the `Bands`
    found: Floats
    is_rounded: bool = False
    sizes: Floats = 0  # [kv_heads, 2, keys]
    residuals: Floats = 0  # [kv_heads, keys, head_dim]


_read_job = reader(_Job)


@helper
def _add_band(
    sums: Pointer, band: int, bands: Pointer, scores: Pointer, sizes: Pointer, stride: int, count: int
) -> None:
    """For one vector of lanes. Behind the block's `scores` lie its reads, and then its residuals' scores.

    The values' sizes lie `stride` after the keys'. With 0, nothing is rounded.
    """

    def score(place: int) -> Any:
        return load(scores + place) - magnitude(load(bands + place) - splat(float(band))) * splat(_OUTSIDE)

    peak = load(sums + _PEAK * PANEL)
    for key in range(count):
        peak = maximum(score(key * PANEL), peak)
    mass = read = sized = sized_read = shrunk = shrunk_read = plain = linear = square = values = splat(0.0)
    for key in range(count):
        weight, product = exp2(score(key * PANEL) - peak), load(scores + (BLOCK + key) * PANEL)
        mass, weight = mass + weight, zero_below(weight, splat(_LEAST_WEIGHT))
        read = read + weight * product
        if stride:
            by_size, by_residual = weight * splat(sizes[key]), weight * load(scores + (2 * BLOCK + key) * PANEL)
            sized, sized_read = sized + by_size, sized_read + by_size * product
            shrunk, shrunk_read = shrunk + by_residual, shrunk_read + by_residual * product
            twice = by_size * weight
            plain, linear, square = plain + twice, linear + twice * product, square + twice * product * product
            values = values + weight * weight * splat(sizes[stride + key])
    fade = exp2(load(sums + _PEAK * PANEL) - peak)
    store(sums + _PEAK * PANEL, peak)
    found = mass, read, sized, sized_read, shrunk, shrunk_read, plain, linear, square, values
    for field, added in enumerate(found, _MASS):
        store(sums + field * PANEL, load(sums + field * PANEL) * (fade if field < _SQUARES else fade * fade) + added)


@kernel("gradients")
def _sum_bands(arguments: int, layer: Any, head: int, scratch: Pointer, stored: Pointer) -> None:
    job = _read_job(arguments)
    blocks, depth = count_blocks(layer)[1], job.head_dim
    values, scores, stride = scratch + BLOCK * depth, scratch + 2 * BLOCK * depth, blocks * BLOCK * job.is_rounded
    for block in range(blocks):
        count = gather_block(job, layer, head, block, scratch, stored)
        sizes = job.sizes + (head // job.group * 2 * blocks + block) * BLOCK
        residuals = job.residuals + (head // job.group * blocks + block) * BLOCK * depth
        for panel in range(job.panels):
            number, tile = head * job.panels + panel, panel * blocks + block
            queries = job.queries + number * depth * PANEL
            score_floats(scores, scratch, queries, count, depth)
            score_floats(scores + BLOCK * PANEL, values, job.gradient + number * depth * PANEL, count, depth)
            score_floats(scores + 2 * BLOCK * PANEL, residuals, queries, count * job.is_rounded, depth)
            for band in range(job.bands):
                sums = job.sums + (number * job.bands + band) * _FIELDS * PANEL
                for lane in range(0, PANEL if job.found[tile * job.bands + band] else 0, LANES):
                    bands = int8_at(job.tiles) + (tile * BLOCK * PANEL + lane)
                    _add_band(sums + lane, band, bands, scores + lane, sizes, stride, count)


def attribute(
    gradient: torch.Tensor,
    query: torch.Tensor,
    states: list[torch.Tensor],
    bands: Bands,
    rounding: tuple[torch.Tensor, torch.Tensor] | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `selection.attribution.attribute`. `states` are the context's keys and values, and then the own ones."""
    queries, context = as_panels(query.float() * (LOG2_E * query.shape[2] ** -0.5)), states[0].shape[1]
    (heads, panels, depth, _), count = queries.shape, bands.found.shape[2]
    sums = queries.new_zeros(heads, panels, count, _FIELDS, PANEL)
    sums[:, :, :, _PEAK] = NO_PEAK
    shape = panels, heads // len(states[2]), depth, count
    job = _Job(queries, as_panels(gradient), sums, *shape, bands.tiles.data_ptr(), bands.found)
    if rounding is not None:
        sizes, residuals = in_blocks(rounding[0], context), in_blocks(rounding[1], context, dim=1)
        job = job._replace(is_rounded=True, sizes=sizes, residuals=residuals)
    run_on_states(_sum_bands, job, heads, states)

    found = as_rows(sums.flatten(2, 3), query.shape[1]).unflatten(2, (count, _FIELDS)).movedim(3, 0)
    shares = (found[_PEAK] - found[_PEAK].amax(2, keepdim=True)).clamp_(min=-_DEEPEST).exp2_()
    shares /= (found[_MASS] * shares).sum(2, keepdim=True)
    mass, read, sized, sized_read, shrunk, shrunk_read = found[_MASS:_SQUARES] * shares
    plain, linear, square, values = found[_SQUARES:] * shares.square()
    products = (read.cumsum(2) / mass.cumsum(2))[..., 1:]
    whole = products[..., -1:]
    slopes = (square - 2 * whole * linear + whole.square() * plain).clamp_(min=0)
    bends = sized_read - whole * sized - 2 * (linear - whole * plain)
    passed = torch.stack([slopes, values, bends, (shrunk_read - whole * shrunk) / LOG2_E, read, mass], 3)
    return products, passed[:, :, 1:].cumsum(2)
