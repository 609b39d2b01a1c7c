"""Attention under autograd, for an audit: any mask, over a context that gets no gradient and some keys that do.

As in a long step, queries lie along the lanes, a panel at a time. The way back finds each block's weights again from
the logarithm of its softmax's total, and so keeps no more than the output.
"""

from typing import Any, NamedTuple

import torch
from torch.nn import functional as F

from strata.kernels.cpu.compiling import helper, kernel
from strata.kernels.cpu.intrinsics import (
    LOG2_E,
    Floats,
    Pointer,
    exp2,
    int8_at,
    load,
    pointer_like,
    reader,
    splat,
    store,
    zero_below,
)
from strata.kernels.cpu.linear import add_weighted, clear, is_zero
from strata.kernels.cpu.machine import LANES, ROWS
from strata.kernels.cpu.prefill_attention import score_floats, weigh_floats
from strata.kernels.cpu.prefill_quantized import BLOCK
from strata.kernels.cpu.prefill_softmax import (
    NO_PEAK,
    PANEL,
    PEAKS,
    TALLIES,
    TOTALS,
    exponentiate,
    mask_key,
    raise_peaks,
)
from strata.kernels.cpu.schedule import Stage, run_stages

_PANELS = 16  # of a task on the way there
_LEAST_WEIGHT = 2.0**-40  # a product with less might be subnormal, and slow
_HIDDEN, _DEPTH = -128, 1e36  # a mask's entry, and its factor. Their product is below `NO_PEAK`.
# The layer's row has these for the context, and again for the own keys: two addresses, a head's values, and the tokens.
_KEYS, _VALUES, _STRIDE, _TOKENS, _PART = range(5)


class Tiles(NamedTuple):
    """A mask, for each panel of queries and block of keys. The own keys begin a block."""

    hidden: torch.Tensor  # [panels, keys, PANEL]
    seen: torch.Tensor  # [panels, blocks]: how many of its entries


def in_blocks(table: torch.Tensor, context: int, filler: int = 0, dim: int = -1) -> torch.Tensor:
    """With the `context`'s keys, which are the first along `dim`, and the others each in whole blocks."""
    parts, later = table.tensor_split([context], dim), (0, 0) * (table.ndim - 1 - dim % table.ndim)
    return torch.cat([F.pad(part, (*later, 0, -part.shape[dim] % BLOCK), value=filler) for part in parts], dim)


def as_tiles(table: torch.Tensor, context: int, filler: int = 0) -> torch.Tensor:
    """From `[queries, keys]` to `[panels, keys, PANEL]`."""
    padded = F.pad(in_blocks(table, context, filler), (0, 0, 0, -len(table) % PANEL), value=filler)
    return padded.unflatten(0, (-1, PANEL)).mT.contiguous()


def tile_mask(visible: torch.Tensor, context: int) -> Tiles:
    tiles = as_tiles(visible, context)
    return Tiles((~tiles).to(torch.int8) * _HIDDEN, tiles.view(len(tiles), -1, BLOCK * PANEL).sum(2).float())


class _Job(NamedTuple):
    queries: Floats  # [heads, panels, head_dim, PANEL], scaled for a softmax in powers of two
    sums: Floats  # on the way there, each panel's running sums. On the way back, the gradient of its queries.
    panels: int
    group: int
    head_dim: int
    hidden: int  # the address of `Tiles.hidden`, or 0 for a causal mask with no context
    seen: Floats
    gradient: Floats = 0  # of the output, as the queries
    shifts: Floats = 0  # [heads, panels, 2, PANEL]: the logarithm of the total, and the output times its gradient
    rows: Floats = 0  # [heads, 2, panels * PANEL, head_dim]: the queries and that gradient
    new_gradients: Floats = 0  # [heads, 2, new keys, head_dim]: the gradients of those and of their values


_read_job = reader(_Job)


@helper
def count_blocks(layer: Any) -> tuple[int, int]:
    """The context's, and all."""
    context = -(-layer[_TOKENS] // BLOCK)
    return context, context - -layer[_PART + _TOKENS] // BLOCK


@helper
def _is_seen(job: _Job, layer: Any, panel: int, block: int) -> bool:
    return job.seen[panel * count_blocks(layer)[1] + block] > 0 if job.hidden else block * BLOCK < (panel + 1) * PANEL


@helper
def gather_block(job: Any, layer: Any, head: int, block: int, out: Pointer, stored: Pointer) -> int:
    """A block's keys and then its values, in whole tiles. Returns how many they are."""
    context = count_blocks(layer)[0]
    part, first = (0, block * BLOCK) if block < context else (_PART, (block - context) * BLOCK)
    count, start = min(BLOCK, layer[part + _TOKENS] - first), head // job.group * layer[part + _STRIDE]
    for which in range(2):
        source = pointer_like(stored, layer[part + _KEYS + which]) + (start + first * job.head_dim)
        target = out + which * BLOCK * job.head_dim
        for place in range(count * job.head_dim):
            target[place] = source[place]
        clear(target + count * job.head_dim, -count % ROWS * job.head_dim)
    return count


@helper
def _score(job: _Job, layer: Any, head: int, panel: int, block: int, keys: Pointer, count: int, out: Pointer) -> None:
    score_floats(out, keys, job.queries + (head * job.panels + panel) * job.head_dim * PANEL, count, job.head_dim)
    tile = panel * count_blocks(layer)[1] + block
    if not job.hidden:
        for key in range(max(panel * PANEL - block * BLOCK, 0), count):
            mask_key(out + key * PANEL, block * BLOCK + key - panel * PANEL, PANEL)
    elif job.seen[tile] < BLOCK * PANEL:
        hidden = int8_at(job.hidden) + tile * BLOCK * PANEL
        for place in range(0, count * PANEL, LANES):
            store(out + place, load(out + place) + load(hidden + place) * splat(_DEPTH))


@kernel("gradients")
def _attend(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = _read_job(arguments)
    (head, part), depth = divmod(task, -(-job.panels // _PANELS)), job.head_dim
    values, scores = scratch + BLOCK * depth, scratch + 2 * BLOCK * depth
    for block in range(count_blocks(layer)[1]):
        count = 0
        for panel in range(part * _PANELS, min((part + 1) * _PANELS, job.panels)):
            if _is_seen(job, layer, panel, block):
                count = count or -(-gather_block(job, layer, head, block, scratch, stored) // ROWS) * ROWS
                sums = job.sums + (head * job.panels + panel) * (depth + TALLIES) * PANEL
                _score(job, layer, head, panel, block, scratch, count, scores)
                raise_peaks(scores, count, sums, depth)
                exponentiate(scores, count, sums, depth, 0.0)
                weigh_floats(sums, values, scores, count, depth)


@helper
def _differentiate(scores: Pointer, slopes: Pointer, shifts: Pointer, count: int) -> None:
    """Scores become weights, and the `slopes` by those weights become the slopes by the scores."""
    for lane in range(0, PANEL, LANES):
        total, mean = load(shifts + lane), load(shifts + (PANEL + lane))
        for place in range(lane, count * PANEL, PANEL):
            weights = zero_below(exp2(load(scores + place) - total), splat(_LEAST_WEIGHT))
            store(scores + place, weights)
            store(slopes + place, weights * (load(slopes + place) - mean))


@kernel("gradients")
def _go_back(arguments: int, layer: Any, head: int, scratch: Pointer, stored: Pointer) -> None:
    job = _read_job(arguments)
    (context, blocks), depth, size = count_blocks(layer), job.head_dim, job.head_dim * PANEL
    values, weights, slopes = (
        scratch + BLOCK * depth,
        scratch + 2 * BLOCK * depth,
        scratch + BLOCK * (2 * depth + PANEL),
    )
    if is_zero(job.gradient + head * job.panels * size, job.panels * size):  # as behind a closed gate
        return
    for block in range(blocks):
        count = 0
        for panel in range(job.panels):
            if not _is_seen(job, layer, panel, block):
                continue
            count, number = count or gather_block(job, layer, head, block, scratch, stored), head * job.panels + panel
            _score(job, layer, head, panel, block, scratch, count, weights)
            score_floats(slopes, values, job.gradient + number * size, count, depth)
            _differentiate(weights, slopes, job.shifts + number * 2 * PANEL, count)
            weigh_floats(job.sums + number * size, scratch, slopes, count, depth)
            for which in range(2 if block >= context else 0):
                out = (
                    job.new_gradients
                    + ((2 * head + which) * layer[_PART + _TOKENS] + (block - context) * BLOCK) * depth
                )
                rows = job.rows + ((2 * head + which) * job.panels + panel) * size
                add_weighted(out, weights if which else slopes, PANEL, count, rows, depth, PANEL, 1)


def _padded(rows: torch.Tensor) -> torch.Tensor:
    """`[heads, queries, size]`, in whole panels."""
    return F.pad(rows.float(), (0, 0, 0, -rows.shape[1] % PANEL))


def as_panels(rows: torch.Tensor) -> torch.Tensor:
    return _padded(rows).unflatten(1, (-1, PANEL)).mT.contiguous()


def as_rows(panels: torch.Tensor, queries: int) -> torch.Tensor:
    return panels.mT.flatten(1, 2)[:, :queries]


def run_on_states(function: Any, job: Any, tasks: int, states: list[torch.Tensor]) -> None:
    """`states` are the context's keys and values, and then the own ones."""
    pairs = [states[:2], states[2:]]
    for number, (keys, values) in enumerate(pairs):
        if keys.stride() != values.stride() or keys.stride()[1:] != (job.head_dim, 1):
            pairs[number] = [keys.contiguous(), values.contiguous()]
    row = [
        number
        for keys, values in pairs
        for number in (keys.data_ptr(), values.data_ptr(), keys.stride(0), keys.shape[1])
    ]
    run_stages([Stage(function, job, tasks, BLOCK * (2 * job.head_dim + 3 * PANEL))], [row], states[2].dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def _begin(query: torch.Tensor, kv_heads: int, mask: Tiles | None, tallies: int) -> tuple[torch.Tensor, _Job]:
        scaled = query.float() * (LOG2_E * query.shape[2] ** -0.5)
        queries = as_panels(scaled)
        heads, panels, head_dim, _ = queries.shape
        sums = queries.new_zeros(heads, panels, head_dim + tallies, PANEL)
        masks = (0, 0) if mask is None else (mask.hidden.data_ptr(), mask.seen)
        return scaled, _Job(queries, sums, panels, heads // kv_heads, head_dim, *masks)

    @staticmethod
    def forward(ctx: Any, mask: Tiles | None, query: torch.Tensor, *states: torch.Tensor) -> torch.Tensor:
        _, job = _Attention._begin(query, len(states[2]), mask, TALLIES)
        job.sums[:, :, job.head_dim + PEAKS] = NO_PEAK
        run_on_states(_attend, job, len(query) * -(-job.panels // _PANELS), list(states))
        sums, tallies = as_rows(job.sums, query.shape[1]).split([job.head_dim, TALLIES], 2)
        output = sums / (totals := tallies[..., TOTALS, None])
        ctx.mask = mask
        ctx.save_for_backward(query, output, totals.log2() + tallies[..., PEAKS, None], *states)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, output, totals, *states = ctx.saved_tensors
        scaled, job = _Attention._begin(query, len(states[2]), ctx.mask, 0)
        job = job._replace(
            gradient=as_panels(gradient),
            shifts=as_panels(torch.cat([totals, (output * gradient).sum(2, keepdim=True)], 2)),
            rows=torch.stack([_padded(scaled), _padded(gradient)], 1),
            new_gradients=output.new_zeros(len(query), 2, *states[2].shape[1:]),
        )
        run_on_states(_go_back, job, len(query), states)
        keys, values = job.new_gradients.unflatten(0, (-1, job.group)).sum(1).unbind(1)
        return None, as_rows(job.sums, query.shape[1]) * job.head_dim**-0.5, None, None, keys / LOG2_E, values


def suits_gradients(head_dim: int) -> bool:
    return head_dim % ROWS == 0


def frozen_attention(
    query: torch.Tensor, context: list[torch.Tensor], new: list[torch.Tensor], mask: Tiles | None
) -> torch.Tensor:
    """All are on the CPU, of one dtype, and `[1, heads or kv_heads, tokens, head_dim]`. The `context` gets no gradient.

    With no `mask`, there is no context, and each query sees its own key and those before it.
    """
    return _Attention.apply(mask, *(tensor[0] for tensor in (query, *context, *new))).to(query.dtype)[None]
