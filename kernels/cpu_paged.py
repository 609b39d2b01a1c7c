"""A paged layer as the CPU kernels take it."""

from collections.abc import Callable

import torch

from strata.kernels.cpu.attention import describe_windows
from strata.kernels.cpu.paged_attention import PagedPass, compute_dtype
from strata.kernels.cpu.readiness import Needs, why_not_ready
from strata.kernels.cpu.schedule import Table
from strata.kernels.cpu_tables import translate_codec
from strata.kernels.pages import PagedLayer, PagedStep, Seat


def _describe_seat(seat: Seat | None) -> tuple[int, int, int]:
    return (seat.keys, seat.values, seat.slab) if seat else (0, 0, 0)


class _Attention:
    def __init__(self, layer: PagedLayer) -> None:
        self._layer, self._codecs = layer, [list(map(translate_codec, head.codecs)) for head in layer.heads]
        row = list(range(len(layer.heads)))
        for head, codecs in zip(layer.heads, self._codecs, strict=True):
            row += describe_windows(head.group.window, head.group.exact, codecs)
            row += (*_describe_seat(head.exact), *_describe_seat(head.quantized))
        self._table = Table([row])
        sizes = len(layer.heads), layer.repeats, layer.head_dim, layer.sinks
        self._shape = *sizes, layer.scale, layer.softcap, layer.sink_logits is None, layer.is_quantized

    def __call__(
        self, step: PagedStep, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, out: torch.Tensor
    ) -> None:
        if not step.chunks:
            out.zero_()
            return
        if self._shape not in step.prepared:
            step.prepared[self._shape] = PagedPass(self._layer, step, len(query))
        out.copy_(step.prepared[self._shape].run(self._layer, self._table, query, keys, values))


def _needs(layer: PagedLayer) -> Needs:
    codecs = [codec.codec for head in layer.heads for codec in head.codecs]
    widths = {(codec.bits, codec.head_dim) if codec.has_integer_levels else codec.bits for codec in codecs}
    return frozenset({"attention", "paged", *widths, *(["low-bit"] if codecs else [])})


def prepare(layer: PagedLayer) -> Callable[..., None] | str:
    """What stores a step's tokens and attends, once it is compiled. Or the reason why it cannot be."""
    return why_not_ready(compute_dtype(layer.dtype), _needs(layer)) or _Attention(layer)
