"""Where each KV head's rows lie in an engine's pages. It loads no vLLM.

All of vLLM's pages have one size, so a layer's few local heads would take the room of all its heads. A slab is a
stand-in layer that keeps one window of tokens for heads of any layers, side by side at byte offsets. A narrow slab has
more tokens in a page. A head with bits has two places: one for its latest tokens and sinks, and one for its codes.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from math import ceil
from typing import NamedTuple

from strata.convert.ranks import heads_of_rank
from strata.plan_strata import Plan, row_bytes
from strata.serving.limits import LARGEST_BLOCK, SMALLEST_BLOCK

CHUNKS = (256, 512, 1024, 2048)  # of one request's prompt in one step, to choose from
_KEPT_SAVING = 0.8  # a longer chunk must leave this share of the plan's own saving
_SLAB_COST = 0.002  # each slab has its own block table: worth this share of the memory
_ALIGNMENT_COST = 0.00005  # likewise each token of the largest block, since prefix hits are multiples of that
_MOST_SLABS = 32  # roughly
_PAGE_GROWTH = 1.03  # from one size of page that is tried to the next


class Kind(NamedTuple):
    """The tokens that a slab keeps."""

    window: int | None  # None keeps every token
    sinks: int = 0
    is_exact: bool = False  # a step has its own exact tokens at hand, so most of a long one's need no block

    def holds(self, other: "Kind") -> bool:
        if self.window is None or other.window is None:
            return self.window is None
        return self.window >= other.window and self.sinks >= other.sinks and self.is_exact <= other.is_exact


class Tenant(NamedTuple):
    """One head's exact keys and values, or its quantized ones."""

    layer: int
    head: int  # counted from the rank's first
    is_quantized: bool


class Place(NamedTuple):
    slab: int
    offset: int  # in the bytes of one token


class Slab(NamedTuple):
    kind: Kind
    block_size: int


class Sizing(NamedTuple):
    """The engine's settings that decide how many blocks a request may need."""

    context: int
    itemsize: int  # of an exact channel
    chunk: int = CHUNKS[0]  # the most tokens of one request in a step
    steps: int = 1  # that are in flight: 2 with asynchronous scheduling
    drafts: int = 0
    caches_prefixes: bool = True
    largest_block: int = LARGEST_BLOCK

    def blocks(self, slab: Slab, alignment: int) -> int:
        """The most that a request holds at once. Prefix hits end at multiples of `alignment`."""
        (window, sinks, is_exact), size = slab
        if window is None:
            return ceil(self.context / size)

        def spanned(tokens: int) -> int:
            return ceil((tokens - 1) / size) + 1

        held = spanned(window - 1 + self.steps * self.chunk)
        if is_exact:
            for_hits = self.caches_prefixes * ceil(self.chunk / alignment) * ceil((window - 1) / size)
            held = min(held, spanned(window - 1) + self.steps * (for_hits + spanned(window - 1 + self.drafts)))
        return min(ceil(sinks / size) + held, ceil(self.context / size))


def _kind(window: int | None, sinks: int, is_exact: bool, context: int) -> Kind:
    """A window that can drop nothing within the `context` counts as none. vLLM's prefix hits need one of 2 or more."""
    return Kind(None) if window is None or window + sinks >= context else Kind(max(window, 2), sinks, is_exact)


def tenants_of(plan: Plan, rank: int, ranks: int, sizing: Sizing) -> dict[Tenant, tuple[Kind, int]]:
    """Each with the tokens that it needs, and its bytes for one."""
    tenants = {}
    for index, layer in enumerate(plan.layers):
        groups = {head: group for group in plan.groups(index) for head in group.heads}
        for number, head in enumerate(heads_of_rank(layer.kv_heads, rank, ranks)):
            group = groups[head]
            exact = _kind(group.exact_window, group.sinks, True, sizing.context)
            tenants[Tenant(index, number, False)] = exact, 2 * layer.head_dim * sizing.itemsize
            if group.bits and group.quantized_window != 0:
                size = sum(row_bytes(layer.head_dim, bits) for bits in group.bits)
                tenants[Tenant(index, number, True)] = _kind(group.window, 0, False, sizing.context), size
    return tenants


_Needs = Mapping[Kind, Counter[int]]  # a rank's tenants, counted by their bytes
_Filling = list[tuple[Kind, int, int]]  # of a slab on one rank: so many tenants of this kind and size


def _total(sizes: Counter[int]) -> int:
    return sum(size * count for size, count in sizes.items())


def _fill(filling: _Filling, width: int, kind: Kind, waiting: Counter[int]) -> None:
    """With as many of the `waiting` as fit, the largest first."""
    room = width - sum(size * count for _, size, count in filling)
    for size in sorted(waiting, reverse=True):
        if count := min(waiting[size], room // size):
            filling.append((kind, size, count))
            waiting[size] -= count
            room -= size * count


def _next_block_size(page: int, costs: Mapping[int, float], needed: int) -> int:
    """Of the widest among the cheapest slabs that have `needed` bytes a token together. `costs` is by block size."""
    unit = page / max(costs)

    @cache
    def cheapest(units: int) -> tuple[float, int]:
        if units <= 0:
            return 0, 0
        return min((cost + cheapest(units - max(costs) // size)[0], size) for size, cost in costs.items())

    return cheapest(min(ceil(needed / unit), 4 * max(costs) // min(costs)))[1]


class _Packing(NamedTuple):
    slabs: list[Slab]
    fillings: list[list[_Filling]]  # by slab and rank

    @classmethod
    def of(cls, needs: Sequence[_Needs], page: int, block_sizes: Sequence[int], sizing: Sizing) -> "_Packing":
        """The longest windows first, so that shorter ones can take the room that those leave."""
        packing, kinds = cls([], []), {kind for rank in needs for kind in rank}
        ideal = sum(_total(sizes) * (kind.window or sizing.context) for kind, sizes in needs[0].items())
        for kind in sorted(kinds, key=lambda kind: (-(kind.window or sizing.context), kind.is_exact, -kind.sinks)):
            waiting = [Counter(rank.get(kind, ())) for rank in needs]
            for number, slab in enumerate(packing.slabs):
                if slab.kind.holds(kind):
                    packing.fill(number, page, kind, waiting)
            while needed := max(map(_total, waiting)):
                widest = max(size for sizes in waiting for size in +sizes)
                costs = {
                    size: sizing.blocks(Slab(kind, size), max(block_sizes)) * page + _SLAB_COST * ideal
                    for size in block_sizes
                    if page // size >= widest
                }
                packing.slabs.append(Slab(kind, _next_block_size(page, costs, needed)))
                packing.fillings.append([[] for _ in needs])
                packing.fill(-1, page, kind, waiting)
        return packing

    def fill(self, number: int, page: int, kind: Kind, waiting: Sequence[Counter[int]]) -> None:
        for filling, sizes in zip(self.fillings[number], waiting, strict=True):
            _fill(filling, page // self.slabs[number].block_size, kind, sizes)

    @property
    def page_bytes(self) -> int:
        """The least that holds it, and that every block size divides."""
        used = max(
            slab.block_size * sum(size * count for _, size, count in filling)
            for slab, ranks in zip(self.slabs, self.fillings, strict=True)
            for filling in ranks
        )
        return used + -used % max(slab.block_size for slab in self.slabs)

    def places(self, rank: int, tenants: Mapping[Tenant, tuple[Kind, int]]) -> dict[Tenant, Place]:
        free: dict[tuple[Kind, int], list[Place]] = {}
        for number, ranks in enumerate(self.fillings):
            offset = 0
            for kind, size, count in ranks[rank]:
                free.setdefault((kind, size), []).extend(Place(number, offset + size * at) for at in range(count))
                offset += size * count
        return {tenant: free[need].pop(0) for tenant, need in tenants.items()}


def _packings(needs: Sequence[_Needs], sizing: Sizing) -> Iterator[_Packing]:
    block_sizes = [sizing.largest_block]
    while block_sizes[0] % (2 * SMALLEST_BLOCK) == 0:
        block_sizes.insert(0, block_sizes[0] // 2)
    total = max(sum(map(_total, rank.values())) for rank in needs)
    widest = max(size for rank in needs for sizes in rank.values() for size in sizes)
    width = max(widest, total // _MOST_SLABS)
    while width <= 2 * total:
        for count in range(1, len(block_sizes) + 1):
            yield _Packing.of(needs, width * block_sizes[0], block_sizes[:count], sizing)
        width = ceil(width * _PAGE_GROWTH)


class Layout(NamedTuple):
    page_bytes: int
    slabs: Sequence[Slab]  # alike on every rank, as the engine demands
    places: Sequence[Mapping[Tenant, Place]] = ()  # for each rank

    @property
    def alignment(self) -> int:
        """Prefix hits are multiples of this."""
        return max(slab.block_size for slab in self.slabs)

    def request_blocks(self, sizing: Sizing) -> int:
        """What a rank reserves for a request of the whole context."""
        return sum(sizing.blocks(slab, self.alignment) for slab in self.slabs)

    def request_bytes(self, sizing: Sizing) -> int:
        return self.page_bytes * self.request_blocks(sizing)


@lru_cache(maxsize=16)
def find_layout(plan: Plan, ranks: int, sizing: Sizing) -> Layout:
    """The one with which a request takes the least memory, among those that are tried."""
    tenants = [tenants_of(plan, rank, ranks, sizing) for rank in range(ranks)]
    needs: list[dict[Kind, Counter[int]]] = [{} for _ in tenants]
    for counted, of_rank in zip(needs, tenants, strict=True):
        for kind, size in of_rank.values():
            counted.setdefault(kind, Counter())[size] += 1

    def cost(packing: _Packing) -> float:
        layout = Layout(packing.page_bytes, packing.slabs)
        overhead = _SLAB_COST * len(layout.slabs) + _ALIGNMENT_COST * layout.alignment
        return layout.request_bytes(sizing) * (1 + overhead)

    best = min(_packings(needs, sizing), key=cost)
    return Layout(best.page_bytes, best.slabs, [best.places(*pair) for pair in enumerate(tenants)])


def choose_chunk(plan: Plan, ranks: int, sizing: Sizing) -> int:
    """The longest that keeps most of the plan's saving, or else the shortest. Windows also hold what is in flight."""
    needed = sum(
        size * min(sizing.context, (kind.window or sizing.context) + kind.sinks)
        for kind, size in tenants_of(plan, 0, ranks, sizing).values()
    )
    chosen = CHUNKS[0]
    for chunk in CHUNKS[1:]:
        longer = sizing._replace(chunk=chunk)
        if _KEPT_SAVING * find_layout(plan, ranks, longer).request_bytes(longer) > needed:
            break
        chosen = chunk
    return chosen


def reserved_bytes(plan: Plan, ranks: int, sizing: Sizing) -> int:
    """What all ranks reserve for a request of the whole context, with the chunk that the plugin would choose."""
    sizing = sizing._replace(chunk=choose_chunk(plan, ranks, sizing))
    return ranks * find_layout(plan, ranks, sizing).request_bytes(sizing)
