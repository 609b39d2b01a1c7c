"""One new token's attention in a layer with bits, in plain torch and in few operators.

Each operator costs more than its work here, and on a GPU it is a launch. So a layer's groups are taken together
wherever they can be, a row's scale meets its score and not its channels, and tokens are encoded in blocks, a
little before they leave the exact window. Every other step goes to `torch_attention`, with the same results.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, cast

import torch

from .attention_strata import AttentionCall, Scoring, attend_group, find_codecs, held_tokens, joined, pieces_of
from .cache_strata import StrataCacheLayer
from .plan_strata import SCALE_BYTES, HeadGroup
from .quantization_strata import CalibratedCodec, Codec, Coder
from .step_strata import Step, is_captured, making_constants, per_row
from .stores_strata import GroupCache, States

_BLOCK = 16  # tokens that are encoded at once

Codecs = Sequence[CalibratedCodec]  # of a group's keys, and of its values


def _suits(step: Step) -> bool:
    """Every row must quantize a token."""
    plan = step.plan
    is_plain = not (torch.is_grad_enabled() or torch.compiler.is_compiling() or is_captured() or plan.sparse_v)
    return is_plain and step.real is None and min(step.starts) >= plan.lag


def can_decode_packed(call: AttentionCall) -> bool:
    step, cache = call.step, call.cache
    if step.is_static or step.plan.quantizer is None or step.width != 1 or cache is None or call.dropout:
        return False
    if cache.record_past or cache.parts[0].is_shared or not any(len(part.stores) > 1 for part in cache.parts):
        return False
    return _suits(step)


def _plain_means(codec: CalibratedCodec) -> torch.Tensor:
    """In the model's own basis. They are kept, so they are found in float64, which autocast leaves alone."""
    return (codec.means.cpu().double() @ codec.inverse.cpu().double()).to(codec.means)


class _Layer(NamedTuple):
    """A layer's heads in another order: the groups with quantized tokens by falling window, and then the others."""

    packed: list[tuple[int, Codecs]]  # those groups' numbers
    others: list[int]
    sizes: list[int]  # the heads of each packed group
    order: torch.Tensor | None  # None if they stand so already
    restoring: torch.Tensor | None
    readers: (
        torch.Tensor
    )  # [heads, head_dim, head_dim + phases]: to a query in the keys' basis, and its phases' factors
    inverse: torch.Tensor  # [heads, head_dim, head_dim]: from the values' basis
    mean: torch.Tensor  # [heads, 1, head_dim]: of the values

    @classmethod
    def of(cls, groups: Sequence[HeadGroup], codecs: Sequence[Codecs]) -> "_Layer":
        packed = [(number, pair) for number, pair in enumerate(codecs) if pair]
        packed.sort(key=lambda group: -(groups[group[0]].window or math.inf))
        others = [number for number, pair in enumerate(codecs) if not pair]
        heads = [head for number in (*dict(packed), *others) for head in groups[number].heads]
        keys, values = zip(*dict(packed).values(), strict=True)
        with making_constants():
            readers = [torch.cat([codec.inverse.mT, _plain_means(codec).mT], dim=2) for codec in keys]
            order = None if heads == sorted(heads) else torch.tensor(heads, device="cpu").to(keys[0].basis.device)
            return cls(
                packed=packed,
                others=others,
                sizes=[len(groups[number].heads) for number, _ in packed],
                order=order,
                restoring=None if order is None else order.argsort(),
                readers=torch.cat(readers),
                inverse=torch.cat([codec.inverse for codec in values]),
                mean=torch.cat([_plain_means(codec)[:, :1] for codec in values]),
            )


class _Encoded(NamedTuple):
    """Rows for the tokens that leave the exact window in the steps from `starts` on."""

    coder: Coder
    edits: int
    starts: tuple[int, ...]
    rows: list[list[States]]  # by step and group


def _encode_ahead(cache: GroupCache, codecs: Codecs, step: Step, count: int) -> list[States]:
    device = codecs[0].basis.device
    numbers = per_row(step.starts, device) + torch.arange(-cache.group.lag, count - cache.group.lag, device=device)
    leaving = cache.ring.read(step.starts, [], numbers.to(cache.ring.states[0].device) + cache.group.sinks)
    rows = [codec.encode(state.to(device), numbers) for codec, state in zip(codecs, leaving, strict=True)]
    return list(map(list, zip(*(block.split(1, dim=2) for block in rows), strict=True)))


def _leaving_rows(layer: _Layer, coder: Coder, cache: StrataCacheLayer, step: Step) -> list[States]:
    """For each packed group. Beams are chosen anew at every step, so after an edit one token is encoded alone."""
    block, edits = cache.scratch.get("encoded"), cache.history.edits
    is_edited = block is not None and (block.coder is not coder or block.edits != edits)
    if block is not None and not is_edited:
        passed = {start - first for start, first in zip(step.starts, block.starts, strict=True)}
        if len(passed) == 1 and (place := passed.pop()) < len(block.rows):
            return block.rows[place]
    count = 1 if is_edited else min(_BLOCK, cast(int, step.plan.exact_window))
    rows = [_encode_ahead(cache.parts[number], codecs, step, count) for number, codecs in layer.packed]
    block = cache.scratch["encoded"] = _Encoded(coder, edits, step.starts, list(map(list, zip(*rows, strict=True))))
    return block.rows[0]


def _split(tensor: torch.Tensor, heads: list[int]) -> Sequence[torch.Tensor]:
    return [tensor] if len(heads) == 1 else tensor.split_with_sizes(heads, dim=1)


def _unpack(stores: Sequence[tuple[Codec, torch.Tensor]], piece: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """Some slots of stores, side by side: levels, and scales as `[batch, heads, 1, slots]`. A width is one look-up."""
    levels, words = [], []
    for codec, alike in groupby(stores, key=itemgetter(0)):
        rows = joined([rows.narrow(2, piece.start, piece.stop - piece.start) for _, rows in alike], 1)
        levels.append(codec.levels_of(rows))
        words.append(rows.narrow(3, -SCALE_BYTES, SCALE_BYTES))
    is_aligned = len(words) == 1 and rows.shape[3] % 2 == 0
    return joined(levels, 1), (words[0] if is_aligned else torch.cat(words, 1)).view(torch.bfloat16).mT


class _Slots(NamedTuple):
    """What the quantized stores with one window have in common."""

    pieces: list[slice]
    phases: list[torch.Tensor]  # of each piece: [batch or 1, 1, phases, slots]
    is_empty: torch.Tensor | None  # [batch, 1, 1, slots], if the rows differ

    @classmethod
    def of(cls, late: Step, window: int | None, codec: CalibratedCodec) -> "_Slots":
        count, device = min(max(late.ends), window or max(late.ends)), codec.basis.device
        ends, slots = per_row(late.ends, device), torch.arange(count, device=device)[None]
        numbers = held_tokens(slots, ends - 1, window) if window and max(late.ends) > window else slots
        phases, pieces = codec.phases(numbers + codec.first)[:, None].mT, pieces_of(slice(0, count))
        is_empty = (slots >= ends)[:, None, None] if min(late.ends) < count else None
        return cls(pieces, [phases[..., piece] for piece in pieces], is_empty)


def _attend_to_rows(
    groups: Sequence[tuple[GroupCache, Codecs]],
    slots: _Slots,
    readers: torch.Tensor,
    exact: torch.Tensor,
    scoring: Scoring,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The quantized values' weighted sum, in their basis and less their mean, and the weights of `exact`."""
    keys, values = ([(codecs[i].codec, part.stores[1].states[i]) for part, codecs in groups] for i in (0, 1))
    size, scores, sums = keys[0][0].head_dim, [], []
    query, factors = readers.split_with_sizes([size, readers.shape[3] - size], dim=3)
    for piece, phases in zip(slots.pieces, slots.phases, strict=True):
        levels, scales = _unpack(keys, piece)
        scores.append((factors @ phases).addcmul_(query @ levels.mT, scales))
    if scoring.softcap or slots.is_empty is not None:
        capped = scoring.capped(joined(scores, 3))
        scores = [capped if slots.is_empty is None else capped.masked_fill_(slots.is_empty, -torch.inf)]
    sizes = [*(piece.stop - piece.start for piece in slots.pieces), exact.shape[3]]
    *shares, rest = torch.cat([*scores, exact], dim=3).softmax(3).split_with_sizes(sizes, dim=3)
    for piece, share in zip(slots.pieces, shares, strict=True):
        levels, scales = _unpack(values, piece)
        sums.append((share * scales) @ levels)
    return sum(sums[1:], sums[0]), rest


def _attend_packed(call: AttentionCall, layer: _Layer, coder: Coder, tensors: States) -> torch.Tensor:
    """`[batch, kv_heads, group, head_dim]`, as the queries are, for the packed groups' heads of `tensors`."""
    step, cache, scoring = cast(Step, call.step), cast(StrataCacheLayer, call.cache), call.scoring or Scoring()
    query, keys, values, *sink_logits = tensors
    parts, sizes, dtype = [cache.parts[number] for number, _ in layer.packed], layer.sizes, layer.readers.dtype
    late = step.delayed(parts[0].group)
    new = zip(_split(keys, sizes), _split(values, sizes), strict=True)
    for part, rows, states in zip(parts, _leaving_rows(layer, coder, cache, step), new, strict=True):
        part.stores[1].write_token(late, rows)
        part.stores[0].write_token(step, list(states))

    rings = [part.stores[0].states[which] for which in (0, 1) for part in parts]
    keys, values = torch.cat(rings, dim=1).to(dtype).chunk(2, dim=1)
    query = query.to(dtype) * query.shape[3] ** -0.5
    exact = scoring.capped(query @ keys.mT)
    if sink_logits:
        exact = torch.cat([exact, sink_logits[0].to(exact).expand(len(exact), -1, -1, 1)], dim=3)
    # Groups are read together while their slots hold the same tokens, as all do until a ring is full.
    alike: dict[int | None, list[tuple[GroupCache, Codecs]]] = {}
    for part, (_, codecs) in zip(parts, layer.packed, strict=True):
        window = part.group.quantized_window
        alike.setdefault(window if window and window < max(late.ends) else None, []).append((part, codecs))
    found, codec = [], layer.packed[0][1][0]
    heads = [sum(len(part.group.heads) for part, _ in groups) for groups in alike.values()]
    by_window = (_split(tensor, heads) for tensor in (query @ layer.readers, exact))
    for (window, groups), readers, scores in zip(alike.items(), *by_window, strict=True):
        slots = late.remember((window, codec.positions), partial(_Slots.of, late, window, codec))
        found.append(_attend_to_rows(groups, slots, readers, scores, scoring))

    sums, weights = (joined(tensors, 1) for tensors in zip(*found, strict=True))
    output = (weights[..., :-1] if sink_logits else weights) @ values + layer.mean + sums @ layer.inverse
    return output.addcmul_(weights.sum(3, keepdim=True), layer.mean, value=-1).to(call.query.dtype)


def decode_packed(call: AttentionCall) -> torch.Tensor:
    """A layer's attention, shaped like its query. It also adds the keys and values to the cache."""
    (coder, codecs), groups, (batch, heads, _, size) = find_codecs(call), call.groups, call.query.shape
    assert coder is not None
    if (layer := coder.joined.get((call.layer_idx, groups))) is None:
        layer = coder.joined[call.layer_idx, groups] = _Layer.of(groups, codecs)
    kv_heads, (_, sink_logits) = call.states[0].shape[1], call.scoring or Scoring()
    tensors = [call.query.reshape(batch, kv_heads, -1, size), *call.states]
    tensors += [] if sink_logits is None else [sink_logits.reshape(1, kv_heads, -1, 1)]
    if layer.order is not None:
        tensors = [tensor.index_select(1, layer.order) for tensor in tensors]

    if layer.others:
        sizes = [sum(layer.sizes), *(len(groups[number].heads) for number in layer.others)]
        packed, *rest = map(list, zip(*(_split(tensor, sizes) for tensor in tensors), strict=True))
        outputs = [_attend_packed(call, layer, coder, packed)]
        for number, (query, *states) in zip(layer.others, rest, strict=True):
            outputs.append(attend_group(call, number, (), [query.reshape(batch, -1, 1, size), *states]).view_as(query))
        output = torch.cat(outputs, dim=1)
    else:
        output = _attend_packed(call, layer, coder, tensors)
    return (output if layer.restoring is None else output.index_select(1, layer.restoring)).view(batch, heads, 1, size)
