"""One new token's attention in a layer with bits, in plain torch and in few operators.

A row's scale meets its score and not its channels, and tokens are encoded in blocks, a little before they leave the
exact window.
"""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, cast

import torch
from torch.nn import functional as F

from .attention_strata import AttentionCall, Scoring, held_tokens, joined, pieces_of
from .cache_strata import StrataCacheLayer
from .joining_strata import Codecs, JoinedLayer, has_quantized_tokens, split_heads
from .plan_strata import SCALE_BYTES
from .quantization_strata import CalibratedCodec, Codec
from .step_strata import Step, is_eager_inference, per_row
from .stores_strata import GroupCache, States, take_tokens

_BLOCK = 16  # tokens that are encoded at once
_PIECES = 4  # that are expanded at once, over all rows. Larger operators are quicker, and one query's scores are few.


def _suits(step: Step) -> bool:
    """Every row must quantize a token."""
    plan = step.plan
    return not plan.sparse_v and step.real is None and min(step.starts) >= plan.lag and is_eager_inference()


def is_joined_token(call: AttentionCall) -> bool:
    step, cache = call.step, call.cache
    if step.is_static or step.plan.quantizer is None or step.width != 1 or cache is None or call.dropout:
        return False
    if cache.record_past or cache.parts[0].is_shared or not has_quantized_tokens(call.groups):
        return False
    return _suits(step)


class _Encoded(NamedTuple):
    """Rows for the tokens that leave the exact window in the steps from `starts` on."""

    layer: JoinedLayer
    edits: int
    starts: tuple[int, ...]
    rows: list[list[States]]  # by step and group


def _exact_states(parts: Sequence[GroupCache]) -> torch.Tensor:
    return torch.cat([part.stores[0].states[which] for which in (0, 1) for part in parts], dim=1)


def _encode_ahead(layer: JoinedLayer, parts: Sequence[GroupCache], step: Step, count: int) -> list[list[States]]:
    group, exact = parts[0].group, _exact_states(parts).to(layer.device)
    numbers = per_row(step.starts, layer.device) + torch.arange(-group.lag, count - group.lag, device=layer.device)
    leaving = take_tokens(exact, cast(torch.Tensor, parts[0].ring.slot_of(numbers + group.sinks)))
    rounded = layer.round(leaving, layer.means(layer.phases(step, ("ahead", count), numbers)))
    by_group = [zip(*(rows.split(1, dim=2) for rows in pair), strict=True) for pair in layer.rows_of(rounded)]
    return [list(map(list, pairs)) for pairs in zip(*by_group, strict=True)]


def _leaving_rows(layer: JoinedLayer, cache: StrataCacheLayer, step: Step) -> list[States]:
    """For each joined group. Beams are chosen anew at every step, so after an edit one token is encoded alone."""
    block, edits = cache.scratch.get("encoded"), cache.history.edits
    is_edited = block is not None and (block.layer is not layer or block.edits != edits)
    if block is not None and not is_edited:
        passed = {start - first for start, first in zip(step.starts, block.starts, strict=True)}
        if len(passed) == 1 and (place := passed.pop()) < len(block.rows):
            return block.rows[place]
    count = 1 if is_edited else min(_BLOCK, cast(int, step.plan.exact_window))
    rows = _encode_ahead(layer, [cache.parts[number] for number in layer.numbers], step, count)
    cache.scratch["encoded"] = _Encoded(layer, edits, step.starts, rows)
    return rows[0]


class _Slots(NamedTuple):
    """What the quantized stores with one window have in common."""

    pieces: list[slice]
    phases: list[torch.Tensor]  # of each piece: [phases, slots], or [batch, 1, phases, slots] if the rows differ
    is_empty: torch.Tensor | None  # [batch, 1, 1, slots], if the rows differ

    @classmethod
    def of(cls, late: Step, window: int | None, codec: CalibratedCodec) -> "_Slots":
        """`window` is a `Run`'s, so some row has outgrown it."""
        count, device = window or max(late.ends), codec.basis.device
        ends, slots = per_row(late.ends, device), torch.arange(count, device=device)[None]
        numbers = held_tokens(slots, ends - 1, window) if window else slots
        phases = codec.phases((numbers[0] if len(numbers) == 1 else numbers[:, None]) + codec.first).mT
        pieces = pieces_of(slice(0, count), times=max(_PIECES // len(late.ends), 1))
        is_empty = (slots >= ends)[:, None, None] if min(late.ends) < count else None
        return cls(pieces, [phases[..., piece] for piece in pieces], is_empty)


def _products(
    stores: Sequence[tuple[Codec, torch.Tensor]], piece: slice, factors: torch.Tensor, are_keys: bool
) -> torch.Tensor:
    """Of queries with some slots' keys, or of weights with their values. Neighbours of one width are read together."""
    runs = [
        (codec, joined([rows.narrow(2, piece.start, piece.stop - piece.start) for _, rows in alike], 1))
        for codec, alike in groupby(stores, key=itemgetter(0))
    ]
    words = [rows.narrow(3, -SCALE_BYTES, SCALE_BYTES) for _, rows in runs]
    is_aligned = len(runs) == 1 and runs[0][1].shape[3] % 2 == 0
    scales = (words[0] if is_aligned else torch.cat(words, 1)).view(torch.bfloat16).mT
    heads = [rows.shape[1] for _, rows in runs]
    pairs = zip(split_heads(factors if are_keys else factors * scales, heads), runs, strict=True)
    if are_keys:
        return joined([query @ codec.levels_of(rows).mT for query, (codec, rows) in pairs], 1) * scales
    return joined([weights @ codec.levels_of(rows) for weights, (codec, rows) in pairs], 1)


def _attend_to_rows(
    groups: Sequence[tuple[GroupCache, Codecs]],
    slots: _Slots,
    readers: torch.Tensor,
    exact: torch.Tensor,
    scoring: Scoring,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The quantized values' weighted sum, in their basis and less their mean, and the weights of `exact`."""
    keys, values = ([(codecs[i].codec, part.stores[1].states[i]) for part, codecs in groups] for i in (0, 1))
    size = keys[0][0].head_dim
    query, factors = readers.split_with_sizes([size, readers.shape[3] - size], dim=3)
    scores = [
        _products(keys, piece, query, are_keys=True).add_(factors @ phases)
        for piece, phases in zip(slots.pieces, slots.phases, strict=True)
    ]
    if scoring.softcap or slots.is_empty is not None:
        capped = scoring.capped(joined(scores, 3))
        scores = [capped if slots.is_empty is None else capped.masked_fill_(slots.is_empty, -torch.inf)]
    sizes = [*(piece.stop - piece.start for piece in slots.pieces), exact.shape[3]]
    *shares, rest = torch.cat([*scores, exact], dim=3).softmax(3).split_with_sizes(sizes, dim=3)
    sums = [_products(values, *pair, are_keys=False) for pair in zip(slots.pieces, shares, strict=True)]
    return sum(sums[1:], sums[0]), rest


def attend_to_cache(call: AttentionCall, layer: JoinedLayer, tensors: States) -> torch.Tensor:
    """For `attend_joined`."""
    step, cache, scoring = cast(Step, call.step), cast(StrataCacheLayer, call.cache), call.scoring or Scoring()
    query, keys, values, *sink_logits = tensors
    parts, late = [cache.parts[number] for number in layer.numbers], step.delayed(layer.groups[0])
    new = zip(split_heads(keys, layer.sizes), split_heads(values, layer.sizes), strict=True)
    for part, rows, states in zip(parts, _leaving_rows(layer, cache, step), new, strict=True):
        part.stores[1].write_token(late, rows)
        part.stores[0].write_token(step, list(states))

    # All values are taken less their mean, which is added to their weighted sum.
    keys, values = _exact_states(parts).to(layer.dtype).chunk(2, dim=1)
    query = query * layer.scale
    exact = scoring.capped(query @ keys.mT)
    if sink_logits:
        exact = torch.cat([exact, sink_logits[0].to(exact).expand(len(exact), -1, -1, 1)], dim=3)
        values = F.pad(values, (0, 0, 0, 1))
    found, codec, runs = [], layer.codecs[0][0], layer.by_window(max(late.ends))
    by_window = (split_heads(tensor, [run.heads for run in runs]) for tensor in (query @ layer.readers, exact))
    for (window, places, _), readers, scores in zip(runs, *by_window, strict=True):
        slots = late.remember((window, codec.positions), partial(_Slots.of, late, window, codec))
        groups = list(zip(parts[places], layer.codecs[places], strict=True))
        found.append(_attend_to_rows(groups, slots, readers, scores, scoring))

    sums, weights = (joined(tensors, 1) for tensors in zip(*found, strict=True))
    output = (sums @ layer.value_inverse).add_(weights @ values.sub_(layer.value_mean)).add_(layer.value_mean)
    return output.to(call.query.dtype)
