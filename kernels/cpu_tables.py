"""A plan and a cache as the CPU kernels take them: a table with a row of addresses for each layer."""

import weakref
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch

from strata.attention_strata import add_states
from strata.cache_strata import StrataCacheLayer
from strata.kernels.cpu import interface as kernels
from strata.kernels.cpu.kv_cache import CacheTable
from strata.kernels.cpu.readiness import Needs
from strata.kernels.cpu_weights import Row
from strata.plan_strata import HeadGroup, Plan
from strata.quantization_strata import CalibratedCodec, Coder, find_coder
from strata.step_strata import Step
from strata.stores_strata import Form, States, store_forms

_STATES, _EVICTED, _FOLLOW = attrgetter("states"), attrgetter("evicted"), weakref.ref.__call__
_CPU = torch.device("cpu")


def _zeros(batch: int, heads: int, slots: int, size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros(batch, heads, slots, size, dtype=dtype, device=_CPU)


def translate_codec(codec: CalibratedCodec) -> kernels.Codec:
    calibrated = kernels.Calibrated(codec.basis, codec.inverse, codec.means, codec.turns)
    return kernels.Codec(codec.codec.levels, calibrated, codec.codec.has_integer_levels)


class _KeptTable:
    """The table for some layers of a cache. It serves until anything else replaces one of their stores."""

    def __init__(self, key: Any, caches: Sequence[StrataCacheLayer], table: CacheTable) -> None:
        self.key, self.table = key, table
        self._stores = [store for layer in caches for part in layer.parts for store in part.stores]
        self._limits = [store.room for store in self._stores]
        self._note_stores()

    def _note_stores(self) -> None:
        self._tokens = min(self._limits)
        states = list(chain(*map(_STATES, self._stores)))
        self._states, self._addresses = list(map(weakref.ref, states)), list(map(torch.Tensor.data_ptr, states))

    def is_current(self) -> bool:
        states = list(chain(*map(_STATES, self._stores)))
        if any(map(_EVICTED, self._stores)):
            return False
        return (
            all(map(is_, states, map(_FOLLOW, self._states)))
            and list(map(torch.Tensor.data_ptr, states)) == self._addresses
        )

    def make_room(self, tokens: int) -> None:
        """Grow the stores if they are full. That takes a fraction of the time of a new table."""
        if tokens <= self._tokens:
            return
        zeros = cache(_zeros)
        for number, store in enumerate(self._stores):
            if tokens > self._limits[number]:
                store.grow(zeros)
                self._limits[number] = store.room
        self.table.move_stores(map(_STATES, self._stores))
        self._note_stores()


class Tables:
    """Makes the tables of one plan, for heads of one size."""

    def __init__(self, plan: Plan, head_dim: int, dtype: torch.dtype) -> None:
        self.plan, self.head_dim, self.dtype = plan, head_dim, dtype
        self.coder: Coder | None = None
        self._needs: Needs = frozenset({"attention"})
        if plan.quantizer is not None:
            self.coder = find_coder(plan.quantizer, plan.calibration, head_dim, _CPU, dtype)
            widths = {bits for pair in plan.packed_bits for bits in pair}
            self._needs |= {"low-bit"}
            self._needs |= {(bits, head_dim) for bits in widths} if self.coder.has_integer_levels else widths
        self._evicts = plan.intact_tokens is not None
        self._described: dict[int, kernels.Layer] = {}

    def needs(self, step: Step) -> Needs:
        return self._needs | {"sparse"} if step.plan.sparse_v else self._needs

    def writes(self, cache: StrataCacheLayer | None) -> tuple[bool, bool]:
        """Whether the kernels store global heads, and local ones. Only torch keeps what a recording ring evicts."""
        records = cache is not None and cache.record_past and self._evicts
        return cache is not None and not (records and self.coder), cache is not None and not records

    def settings(self, step: Step, cache: StrataCacheLayer | None) -> tuple[Any, ...]:
        """The last arguments of a pass of either kind."""
        sparse = kernels.Sparse(step.plan.sparse_v, step.tally is not None) if step.plan.sparse_v else None
        return step.starts, step.ends, *self.writes(cache), self.coder is not None, sparse

    def _codecs(self, index: int, group: HeadGroup) -> Sequence[CalibratedCodec]:
        return self.coder.codecs(index, group) if self.coder else ()

    def _describe(self, index: int) -> kernels.Layer:
        """With no weights and no stores."""
        groups = self.plan.groups(index)
        places = {head: place for place, group in enumerate(groups) for head in group.heads}
        heads = [
            kernels.Heads(group.window, (), (), group.exact, list(map(translate_codec, self._codecs(index, group))))
            for group in groups
        ]
        return kernels.Layer((), [places[head] for head in sorted(places)], heads)

    def _reserve(self, index: int, weights: Row, cache: StrataCacheLayer | None, step: Step) -> kernels.Layer:
        """With room in its stores for the step."""
        layer = self._described.get(index) or self._described.setdefault(index, self._describe(index))
        if cache is None:
            return layer._replace(weights=weights)
        filled = []
        for heads, part in zip(layer.groups, cache.parts, strict=True):
            exact = Form(len(step.ends), len(part.group.heads), self.head_dim, self.dtype, _CPU)
            tiers = zip(part.stores, store_forms(self.plan, part.group, max(step.ends), exact), strict=True)
            states, *rows = (store.reserve(*tier) for store, tier in tiers)
            filled.append(heads._replace(exact=states, quantized=rows[0] if rows else ()))
            for store in () if cache.record_past else part.stores:
                store.evicted = []
        return layer._replace(weights=weights, groups=filled)

    def table(self, first: int, rows: list[Row], caches: Sequence[StrataCacheLayer], step: Step) -> CacheTable:
        """For a layer with each of these `rows` of weights, from the `first` on. `caches` has theirs, or is empty."""
        key = self, rows, len(step.ends), torch.is_inference_mode_enabled()
        kept = caches[0].scratch.get("table") if caches else None
        if kept is not None and kept.key == key and kept.is_current():
            kept.make_room(max(step.ends))
            return kept.table
        each: Sequence[StrataCacheLayer | None] = caches or [None] * len(rows)
        pairs = enumerate(zip(rows, each, strict=True), first)
        table = kernels.tabulate([self._reserve(index, *pair, step) for index, pair in pairs])
        if caches:
            caches[0].scratch["table"] = _KeptTable(key, caches, table)
        return table

    def store_rest(self, index: int, states: States, step: Step, cache: StrataCacheLayer) -> None:
        """Store what the kernels did not, from the keys and values that they left."""
        writes = self.writes(cache)
        for part in cache.parts:
            if not writes[part.group.window is not None]:
                new = [state[:, part.group.heads].to(self.dtype) for state in states]
                add_states(new, step, part.group, part, self._codecs(index, part.group))


find_tables = lru_cache(maxsize=8)(Tables)
