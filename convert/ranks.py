"""How tensor parallelism shares out the KV heads, and what a plan costs whose ranks hold unequal shares.

Each rank has a contiguous run of every layer's KV heads. With fewer heads than ranks, each has a copy of one head. An
engine gives all ranks the same cache, so for each kind of head, the rank with the most over all layers sets the size.
"""

from collections import Counter
from typing import NamedTuple

from strata.errors_strata import StrataError
from strata.plan_strata import AttentionLayer, HeadSpec, Plan, head_bytes

USUAL_RANKS = (2, 4, 8)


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


def _share(plan: Plan, rank: int, ranks: int) -> Counter[tuple[AttentionLayer, HeadSpec]]:
    """A rank's heads, counted by kind. Those of one kind can take each other's place in a cache."""
    return Counter(
        (AttentionLayer(head_dim=layer.head_dim, window=layer.window), heads[number]._replace(graph=False))
        for layer, heads in zip(plan.layers, plan.heads, strict=True)
        for number in heads_of_rank(layer.kv_heads, rank, ranks)
    )


class Balance(NamedTuple):
    global_heads: list[int]  # of each rank, over all layers
    cost: float  # the cache that a sequence takes, over what it would if all ranks had equal shares
    context: int

    @classmethod
    def of(cls, plan: Plan, ranks: int, context: int) -> "Balance":
        """For a sequence of `context` tokens, in 16 bits."""
        shares, needed, held = [_share(plan, rank, ranks) for rank in range(ranks)], 0, 0
        for kind in set().union(*shares):
            size = head_bytes(*kind, context, itemsize=2, sinks=plan.sinks, exact_window=plan.exact_window)
            counts = [share[kind] for share in shares]
            needed, held = needed + size * max(counts) * ranks, held + size * sum(counts)
        global_heads = [
            sum(count for (layer, head), count in share.items() if not (layer.window or head.window))
            for share in shares
        ]
        return cls(global_heads, needed / held, context)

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


def imbalance_notes(plan: Plan, context: int) -> list[str]:
    """For a user who has named no number of ranks: the cost at each usual one that the heads split over."""
    usual = [ranks for ranks in USUAL_RANKS if all(splits_over(layer.kv_heads, ranks) for layer in plan.layers)]
    costs = {ranks: Balance.of(plan, ranks, context).cost for ranks in usual}
    uneven = [f"{cost:.2f} times over {ranks} ranks" for ranks, cost in costs.items() if cost > 1]
    if not uneven:
        return []
    return [f"With tensor parallelism the plan takes more cache than a balanced one: {', '.join(uneven)}. See --ranks."]
