"""Paged attention in plain torch, a request and a head at a time: the kernels' reference, and their stand-in."""

from collections.abc import Iterator

import torch

from strata.attention_strata import Scoring
from strata.kernels.pages import Chunk, PagedHead, PagedLayer, PagedStep, Seat
from strata.plan_strata import is_visible, row_bytes
from strata.step_strata import at_least_float32

_QUERIES = 128  # at a time


def _rows(step: PagedStep, seat: Seat, which: int, size: int) -> torch.Tensor:
    """A view, `[blocks, block_size, size]`, of the keys for 0 and of the values for 1."""
    first = seat.values if which else seat.keys
    return step.pages[:, first : first + seat.block_size * size].unflatten(1, (seat.block_size, size))


def _write(step: PagedStep, seat: Seat, request: int, positions: torch.Tensor, states: list[torch.Tensor]) -> None:
    blocks = step.tables[seat.slab][request, positions // seat.block_size]
    kept = blocks > 0
    for which, state in enumerate(states):
        rows = state.contiguous().view(torch.uint8)
        _rows(step, seat, which, rows.shape[1])[blocks[kept], positions[kept] % seat.block_size] = rows[kept]


def read_rows(
    step: PagedStep, seat: Seat, request: int, positions: torch.Tensor, which: int, size: int
) -> torch.Tensor:
    """`[positions, size]` bytes: keys for 0, and values for 1."""
    blocks = step.tables[seat.slab][request, positions // seat.block_size]
    return _rows(step, seat, which, size)[blocks, positions % seat.block_size]


def _store(step: PagedStep, head: PagedHead, chunk: Chunk, states: list[torch.Tensor]) -> None:
    positions = torch.arange(chunk.start, chunk.end, device=step.pages.device)
    _write(step, head.exact, chunk.request, positions, states)
    if head.quantized:
        numbers = positions[None] - head.group.sinks
        rows = [
            codec.encode(state[None, None], numbers)[0, 0] for codec, state in zip(head.codecs, states, strict=True)
        ]
        _write(step, head.quantized, chunk.request, positions, rows)


def _seen(
    layer: PagedLayer, step: PagedStep, head: PagedHead, chunk: Chunk, states: list[torch.Tensor]
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """The positions, keys and values that any query of `chunk` reads exact, and then those that any reads quantized."""
    group, every = head.group, torch.arange(chunk.end, device=step.pages.device)
    earlier = every[: chunk.start]
    held = earlier[is_visible(every[chunk.start], earlier, group.exact_window, group.sinks)]
    size = layer.head_dim * layer.dtype.itemsize
    keys, values = (
        torch.cat([read_rows(step, head.exact, chunk.request, held, which, size).view(layer.dtype), state])
        for which, state in enumerate(states)
    )
    yield torch.cat([held, every[chunk.start :]]), keys, values
    if head.quantized and group.exact:
        oldest = max(group.sinks, chunk.start - (group.window or chunk.end) + 1)
        held = every[oldest : max(chunk.end - group.exact, 0)]
        keys, values = (
            codec.decode(
                read_rows(
                    step, head.quantized, chunk.request, held, which, row_bytes(layer.head_dim, codec.codec.bits)
                ),
                held[None] - group.sinks,
            ).reshape(-1, layer.head_dim)
            for which, codec in enumerate(head.codecs)
        )
        yield held, keys, values


def _attend(
    layer: PagedLayer, step: PagedStep, number: int, chunk: Chunk, query: torch.Tensor, states: list[torch.Tensor]
) -> torch.Tensor:
    """`query` and the result are `[tokens, repeats, head_dim]`, in at least float32."""
    group, parts = layer.heads[number].group, list(_seen(layer, step, layer.heads[number], chunk, states))
    keys, values = (torch.cat([part[which].to(query.dtype) for part in parts]) for which in (1, 2))
    sink_logits = None if layer.sink_logits is None else layer.sink_logits.view(-1, layer.repeats)[number]
    scoring, outputs = Scoring(layer.softcap, sink_logits), []
    positions = torch.arange(chunk.start, chunk.end, device=query.device)[:, None]
    for queries, at in zip(query.split(_QUERIES), positions.split(_QUERIES), strict=True):
        masks = [is_visible(at, parts[0][0], group.exact_window, group.sinks)]
        for held, _, _ in parts[1:]:
            masks.append(is_visible(at, held, group.window) & (at - held >= (group.exact or 0)))
        scores = queries.transpose(0, 1) @ keys.T * layer.scale
        weights, total = scoring.softmax(scores[None, None], torch.cat(masks, dim=1))
        outputs.append((weights @ values / total)[0, 0].transpose(0, 1))
    return torch.cat(outputs)


def attend(
    layer: PagedLayer, step: PagedStep, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, out: torch.Tensor
) -> None:
    """Store the step's tokens, and attend. All four are `[tokens, heads or kv_heads, head_dim]`."""
    states = [layer.as_stored(keys), layer.as_stored(values)]
    pairs = [(chunk, number) for chunk in step.chunks for number in range(len(layer.heads))]
    for chunk, number in pairs:  # all first: a prefix hit may read what another request writes in this very step
        _store(step, layer.heads[number], chunk, [state[chunk.tokens, number] for state in states])
    out.zero_()
    for chunk, number in pairs:
        heads = slice(number * layer.repeats, (number + 1) * layer.repeats)
        queries, new = at_least_float32(query[chunk.tokens, heads]), [state[chunk.tokens, number] for state in states]
        out[chunk.tokens, heads] = _attend(layer, step, number, chunk, queries, new)
