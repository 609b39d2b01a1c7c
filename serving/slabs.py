"""Where each KV head's pages are: the heads of all layers, packed into slabs of one width.

vLLM pads the pages of all layers to one size, so a layer's few local heads would take the room of all its heads. A
slab is a stand-in layer that owns pages for a fixed number of heads of one kind, whichever layers they belong to.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import ceil
from typing import NamedTuple

from strata.configuration_strata import StrataConfig
from strata.convert.ranks import heads_of_rank

_GROUP_COST = 0.002  # each of vLLM's cache groups has its own block tables: worth this share of the memory


class Kind(NamedTuple):
    """The tokens that a head keeps."""

    window: int | None  # None keeps every token
    sinks: int


class Part(NamedTuple):
    """The KV heads of one kind that a rank has of one layer."""

    layer: int
    kind: Kind
    heads: tuple[int, ...]  # counted from the rank's first


class Place(NamedTuple):
    slab: int  # among those of its kind
    offset: int  # of the part's first head


class Sizing(NamedTuple):
    """The engine's settings that decide how many blocks a request may need."""

    block_size: int
    context: int
    in_flight: int  # the most tokens that are scheduled and not yet computed

    def blocks(self, kind: Kind) -> int:
        """As vLLM reserves them. A window gets one more, since it need not start at a block's edge."""
        if kind.window is None:
            return ceil(self.context / self.block_size)
        tokens = min(kind.window - 1 + self.in_flight, self.context)
        return ceil(kind.sinks / self.block_size) + ceil(tokens / self.block_size) + 1


def parts_of(config: StrataConfig, rank: int, ranks: int, context: int) -> list[Part]:
    """A head that can drop nothing within the `context` counts as global."""
    plan, parts = config.plan, []
    for index, layer in enumerate(config.attention_layers):
        kinds = {
            head: Kind(group.window, group.sinks)
            for group in plan.groups(index)
            for head in group.heads
            if group.window and group.window + group.sinks < context
        }
        own = [kinds.get(head, Kind(None, 0)) for head in heads_of_rank(layer.kv_heads, rank, ranks)]
        for kind in dict.fromkeys(own):
            parts.append(Part(index, kind, tuple(head for head, other in enumerate(own) if other == kind)))
    return parts


def _pack(parts: Sequence[Part], width: int) -> tuple[dict[Part, Place], Counter[Kind]]:
    """First fit, the widest parts first."""
    filled: dict[Kind, list[int]] = {}
    places = {}
    for part in sorted(parts, key=lambda part: -len(part.heads)):
        slabs = filled.setdefault(part.kind, [])
        slab = next((slab for slab, heads in enumerate(slabs) if heads + len(part.heads) <= width), len(slabs))
        if slab == len(slabs):
            slabs.append(0)
        places[part] = Place(slab, slabs[slab])
        slabs[slab] += len(part.heads)
    return places, Counter({kind: len(slabs) for kind, slabs in filled.items()})


def _grouping(counts: Mapping[Kind, int]) -> tuple[int, dict[Kind, int]]:
    """vLLM's rule: how many slabs share a block table, and how many such groups each kind gets."""
    least, most = min(counts.values()), max(counts.values())
    size = most if most < 1.5 * least else least
    return size, {kind: ceil(count / size) for kind, count in counts.items()}


class Slabs(NamedTuple):
    width: int  # in KV heads
    counts: Mapping[Kind, int]  # alike on every rank, as the engine demands
    places: Sequence[Mapping[Part, Place]]  # for each rank

    @classmethod
    def of_width(cls, ranks: Sequence[Sequence[Part]], width: int) -> "Slabs":
        packed, counts = [_pack(parts, width) for parts in ranks], Counter[Kind]()
        for _, own in packed:
            counts |= own
        return cls(width, dict(counts), [places for places, _ in packed])

    @classmethod
    def of(cls, config: StrataConfig, ranks: int, sizing: Sizing) -> "Slabs":
        """The narrowest of those with which a request takes the least memory."""
        parts = [parts_of(config, rank, ranks, sizing.context) for rank in range(ranks)]
        widest = max(len(part.heads) for own in parts for part in own)
        total = sum(len(part.heads) for part in parts[0])

        def cost(slabs: Slabs) -> float:
            return slabs.request_size(sizing) * (1 + _GROUP_COST * sum(_grouping(slabs.counts)[1].values()))

        return min((cls.of_width(parts, width) for width in range(widest, total + 1)), key=cost)

    def request_size(self, sizing: Sizing) -> int:
        """What a rank reserves for a request of the whole context, in blocks of one head."""
        size, groups = _grouping(self.counts)
        return self.width * size * sum(count * sizing.blocks(kind) for kind, count in groups.items())
