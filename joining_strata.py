"""A layer's groups with bits, taken together.

A small operator costs more than its work, and on a GPU each is a launch. So a prompt (`prompt_strata.py`) and a single
token (`decoding_strata.py`) treat all such heads at once wherever they can, whatever their windows and widths. Every
other step goes to `torch_attention`, with the same results.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple, cast

import torch

from .attention_strata import AttentionCall, Scoring, attend_group, find_codecs
from .plan_strata import HeadGroup
from .quantization_strata import CalibratedCodec, Rounded, Rounder, find_coder
from .step_strata import Step, making_constants
from .stores_strata import States

Codecs = Sequence[CalibratedCodec]  # of a group's keys, and of its values


def split_heads(tensor: torch.Tensor, sizes: list[int]) -> Sequence[torch.Tensor]:
    return [tensor] if len(sizes) == 1 else tensor.split_with_sizes(sizes, dim=1)


def _plain_means(codec: CalibratedCodec) -> torch.Tensor:
    """In the model's own basis. They are kept, so they are found in float64, which autocast leaves alone."""
    return (codec.means.cpu().double() @ codec.inverse.cpu().double()).to(codec.means)


class Run(NamedTuple):
    """Neighbouring groups of a `JoinedLayer`."""

    window: int | None  # of their quantized tokens. None if it has lost none.
    places: slice
    heads: int


class JoinedLayer:
    """A layer's heads in another order: the groups with quantized tokens by falling window, and then the others.

    It codes *joined states*, `[batch, 2 * heads, tokens, head_dim]`: the keys of those groups, and then their values.
    """

    def __init__(self, groups: Sequence[HeadGroup], codecs: Sequence[Codecs]) -> None:
        self.numbers = [number for number, pair in enumerate(codecs) if pair]
        self.numbers.sort(key=lambda number: -(groups[number].window or math.inf))
        self.others = [number for number, pair in enumerate(codecs) if not pair]
        self.groups = [groups[number] for number in self.numbers]
        self.codecs = [codecs[number] for number in self.numbers]
        self.sizes = [len(group.heads) for group in self.groups]
        self._windows = [group.quantized_window for group in self.groups]

        keys, values = zip(*self.codecs, strict=True)
        self.device, self.dtype = keys[0].basis.device, keys[0].basis.dtype
        heads = [head for number in (*self.numbers, *self.others) for head in groups[number].heads]
        self.order = None if heads == sorted(heads) else torch.tensor(heads, device="cpu").to(self.device)
        self.restoring = None if self.order is None else self.order.argsort()

        by_width = groupby(zip((*keys, *values), 2 * self.sizes, strict=True), key=lambda pair: pair[0].codec)
        self._widths = [(codec, [size for _, size in pairs]) for codec, pairs in by_width]
        levels = [codec.positive for codec, sizes in self._widths for _ in range(sum(sizes))]
        self._round = Rounder(levels, self.device, self.dtype)
        self._basis = torch.cat([codec.basis for codec in (*keys, *values)])
        self.inverse = torch.cat([codec.inverse for codec in (*keys, *values)])
        self._key_means = torch.cat([codec.means for codec in keys])
        self._value_means = torch.cat([codec.means[:, :1] for codec in values])

        # For one token, whose query and sum change their basis in place of the rows.
        # [heads, head_dim, head_dim + phases]: to a query in the keys' basis, and its phases' factors
        self.readers = torch.cat([torch.cat([codec.inverse.mT, _plain_means(codec).mT], dim=2) for codec in keys])
        self.scale = self.inverse.new_full((1,), self.inverse.shape[2] ** -0.5)  # which also widens a query
        self.value_inverse = self.inverse.chunk(2)[1]
        self.value_mean = torch.cat([_plain_means(codec)[:, :1] for codec in values])

    def by_window(self, tokens: int) -> list[Run]:
        """Groups are read together while they hold the same of so many quantized tokens, as all do at first."""
        runs, first = [], 0
        for window, alike in groupby(window if window and window < tokens else None for window in self._windows):
            places = slice(first, first := first + len(list(alike)))
            runs.append(Run(window, places, sum(self.sizes[places])))
        return runs

    def phases(self, step: Step, name: object, numbers: torch.Tensor) -> torch.Tensor:
        """`[batch or 1, 1, tokens, phases]`. The step's layers share them, under a `name` for these tokens."""
        codec = self.codecs[0][0]
        return step.remember((name, codec.positions), lambda: codec.phases(numbers + codec.first)[:, None])

    def means(self, phases: torch.Tensor) -> torch.Tensor:
        """Of joined states, in their bases."""
        of_keys = phases @ self._key_means
        return torch.cat([of_keys, self._value_means.to(of_keys.dtype).expand_as(of_keys)], dim=1)

    def round(self, states: torch.Tensor, means: torch.Tensor) -> Rounded:
        return self._round((states.to(self.device, self.dtype) @ self._basis).sub_(means))

    def rows_of(self, rounded: Rounded) -> list[States]:
        """For each group."""
        rows: States = []
        codes, scales = (split_heads(tensor, [sum(sizes) for _, sizes in self._widths]) for tensor in rounded[1:])
        for (codec, sizes), *alike in zip(self._widths, codes, scales, strict=True):
            rows += split_heads(codec.rows_of(*alike), sizes)
        return list(map(list, zip(rows[: len(self.sizes)], rows[len(self.sizes) :], strict=True)))


def has_quantized_tokens(groups: Sequence[HeadGroup]) -> bool:
    return any(group.bits and group.quantized_window != 0 for group in groups)


def _find_layer(call: AttentionCall) -> JoinedLayer:
    step, query, key = cast(Step, call.step), call.query, (call.layer_idx, call.groups)
    form = query.shape[3], query.device, query.dtype
    coder = step.remember(form, partial(find_coder, step.plan.quantizer, step.plan.calibration, *form))
    if (layer := coder.joined.get(key)) is None:
        with making_constants():
            layer = coder.joined[key] = JoinedLayer(call.groups, find_codecs(call)[1])
    return layer


def attend_joined(
    call: AttentionCall, attend: Callable[[AttentionCall, JoinedLayer, States], torch.Tensor]
) -> torch.Tensor:
    """A layer's attention, shaped like its query. It also adds the keys and values to the cache.

    `attend` gets the joined heads of the queries, the keys, the values and any learned sinks. Its queries and output
    are `[batch, kv_heads, group * tokens, head_dim]`.
    """
    layer, groups, (batch, _, width, size) = _find_layer(call), call.groups, call.query.shape
    kv_heads, (_, sink_logits) = call.states[0].shape[1], call.scoring or Scoring()
    tensors = [call.query.reshape(batch, kv_heads, -1, size), *call.states]
    tensors += [] if sink_logits is None else [sink_logits.reshape(1, kv_heads, -1, 1)]
    if layer.order is not None:
        tensors = [tensor.index_select(1, layer.order) for tensor in tensors]

    if layer.others:
        sizes = [sum(layer.sizes), *(len(groups[number].heads) for number in layer.others)]
        packed, *rest = map(list, zip(*(split_heads(tensor, sizes) for tensor in tensors), strict=True))
        outputs = [attend(call, layer, packed)]
        for number, (query, *states) in zip(layer.others, rest, strict=True):
            output = attend_group(call, number, (), [query.reshape(batch, -1, width, size), *states])
            outputs.append(output.reshape(query.shape))
        output = torch.cat(outputs, dim=1)
    else:
        output = attend(call, layer, tensors)
    return (output if layer.restoring is None else output.index_select(1, layer.restoring)).view(call.query.shape)
