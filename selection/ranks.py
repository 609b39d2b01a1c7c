"""How tensor parallelism shares out the KV heads, and what a plan costs whose ranks hold unequal shares.

Each rank has a contiguous run of every layer's KV heads. With fewer heads than ranks, each has a copy of one head. An
engine gives all ranks the same cache, so for each kind of head, the rank with the most over all layers sets the size.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from strata.configuration_strata import GLOBAL, HeadModes, StrataConfig
from strata.errors_strata import StrataError
from strata.selection.shape import Shape

USUAL_RANKS = (2, 4, 8)


class Head(NamedTuple):
    """What one KV head stores of a sequence. Heads that are equal in this can take each other's place in a cache."""

    slots: int | None  # its window and sinks. None keeps every token
    head_dim: int


Layers = Sequence[Sequence[Head]]


def splits_over(kv_heads: int, ranks: int) -> bool:
    return kv_heads % ranks == 0 or ranks % kv_heads == 0


def heads_of_rank(kv_heads: int, rank: int, ranks: int) -> range:
    """Of a layer with `kv_heads`."""
    if not splits_over(kv_heads, ranks):
        raise StrataError(
            f"A layer's {kv_heads} KV heads cannot be split over {ranks} ranks. The number of ranks must divide "
            f"{kv_heads}, or be a multiple of it."
        )
    first = rank * kv_heads // ranks
    return range(first, first + max(kv_heads // ranks, 1) if kv_heads else 0)


def head_ranks(shape: Shape, ranks: int) -> np.ndarray:
    """The rank of each head that can be local. Ranks that hold copies of the same heads count as one."""
    rows = [shape.row(layer) for layer in range(shape.layers)]
    for row in rows:
        heads_of_rank(row.kv_heads, 0, ranks)  # refuses a layer that does not split
    kinds = {(min(row.kv_heads, ranks), row.head_dim) for row in rows if row.localizable}
    if len(kinds) > 1 and ranks > 1:
        raise StrataError(
            f"--ranks {ranks} cannot balance this model: its layers' heads differ in width, or in how many ranks hold "
            "a copy of each. Leave it out."
        )
    counts = np.array([rows[place.layer].kv_heads for place in shape.places])
    return np.array([place.head for place in shape.places]) * np.minimum(counts, ranks) // counts


def stored_heads(config: StrataConfig) -> Layers:
    layout, layers = config.layout, []
    for index, layer in enumerate(config.attention_layers):
        slots = {head: own.window and own.window + own.sinks for own in layout.groups(index) for head in own.heads}
        layers.append([Head(slots[head], layer.head_dim) for head in range(layer.kv_heads)])
    return layers


def selected_heads(shape: Shape, head_modes: HeadModes) -> Layers:
    """The same of a plan that was selected from an audit, where there is no config."""
    rows, slots = map(shape.row, range(shape.layers)), shape.local_window + shape.sink_tokens
    return [
        [Head(row.window if mode == GLOBAL else slots, row.head_dim) for mode in modes]
        for row, modes in zip(rows, head_modes, strict=True)
    ]


class Balance(NamedTuple):
    global_heads: list[int]  # of each rank, over all layers
    cost: float  # the cache that a sequence takes, over what it would if all ranks had equal shares
    context: int

    @classmethod
    def of_layers(cls, layers: Layers, ranks: int, context: int) -> "Balance":
        shares = [Counter[Head]() for _ in range(ranks)]
        for heads in layers:
            for rank, share in enumerate(shares):
                share.update(heads[head] for head in heads_of_rank(len(heads), rank, ranks))
        needed = held = 0
        for kind in set().union(*shares):
            size, counts = kind.head_dim * min(kind.slots or context, context), [share[kind] for share in shares]
            needed, held = needed + size * max(counts) * ranks, held + size * sum(counts)
        global_heads = [sum(count for kind, count in share.items() if kind.slots is None) for share in shares]
        return cls(global_heads, needed / held, context)

    @classmethod
    def of(cls, config: StrataConfig, ranks: int, context: int) -> "Balance":
        """Of the config's plan, for a sequence of `context` tokens."""
        return cls.of_layers(stored_heads(config), ranks, context)

    @property
    def note(self) -> str | None:
        """None for a balanced plan."""
        if self.cost == 1:
            return None
        ranks, least, most = len(self.global_heads), min(self.global_heads), max(self.global_heads)
        held = f"{least} to {most} global heads" if least < most else "unequal numbers of heads with each window"
        return (
            f"The {ranks} ranks hold {held}, and each needs the room of the fullest. At {self.context} tokens that is "
            f"{self.cost:.2f} times the cache of a balanced plan. `strata localize --ranks {ranks}` chooses one."
        )


def imbalance_notes(layers: Layers, context: int) -> list[str]:
    """For a user who has named no number of ranks: the cost at each usual one that the heads split over."""
    usual = [ranks for ranks in USUAL_RANKS if all(splits_over(len(heads), ranks) for heads in layers)]
    costs = {ranks: Balance.of_layers(layers, ranks, context).cost for ranks in usual}
    if not (uneven := [f"{cost:.2f} times over {ranks} ranks" for ranks, cost in costs.items() if cost > 1]):
        return []
    return [f"With tensor parallelism the plan takes more cache than a balanced one: {', '.join(uneven)}. See --ranks."]
