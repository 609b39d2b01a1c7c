"""Points that a cache can go back to, although its rings have overwritten tokens since.

A point saves the slots that later tokens will overwrite, a little before they do, and only until the next point. So
it costs at most one row of each ring for each token of its turn. Going back undoes the points from the newest on.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from .stores_strata import GroupCache, History, RingStore, SavedSlots

_AHEAD = 64  # tokens that are saved for at once


def recurrent_states(layer: Any) -> list[torch.Tensor]:
    """Of a layer of a stock cache."""
    if not isinstance(layer, LinearAttentionCacheLayerMixin):
        return []
    held: list[Any] = [layer.conv_states, layer.recurrent_states]
    states = [state for entry in held for state in (entry.values() if isinstance(entry, dict) else [entry])]
    return [state for state in states if state is not None]


@dataclass
class _Saved:
    rings: list[SavedSlots | None]
    origins: torch.Tensor  # for each row of the cache, the one that it was then


@dataclass
class RestorePoint:
    seen: int
    counts: tuple[int, ...]
    recurrent: Any
    covered: int = 0  # the later tokens of a row that can be undone
    saved: list[_Saved] = field(default_factory=list)
    nbytes: int = 0

    def tokens_until(self, counts: Sequence[int]) -> int:
        return max(later - count for later, count in zip(counts, self.counts, strict=True))

    def forget_saved(self) -> None:
        layers = () if self.recurrent is None else self.recurrent.layers
        self.covered, self.saved = 0, []
        self.nbytes = sum(state.nbytes for layer in layers for state in recurrent_states(layer))


class RestorePoints:
    """Those of one cache, oldest first."""

    def __init__(self, history: History, groups: Sequence[GroupCache]) -> None:
        self._history, self._groups = history, groups
        self.points: list[RestorePoint] = []

    @property
    def nbytes(self) -> int:
        return sum(point.nbytes for point in self.points)

    def _rings(self, counts: Sequence[int]) -> Iterator[tuple[RingStore, Sequence[int]]]:
        """Each with the tokens that have reached it, in rows of `counts`."""
        for group in self._groups:
            for store, reached in zip(group.stores, group.tier_counts(counts), strict=True):
                if isinstance(store, RingStore):
                    yield store, reached

    def _drop_if_outrun(self) -> None:
        """Static steps tell the host nothing, so they may have overwritten more than was saved."""
        if self.points and self.points[-1].tokens_until(self._history.counts) > self.points[-1].covered:
            self.points = []

    def add(self, recurrent: Any) -> None:
        """A point at the cache's present length."""
        self._drop_if_outrun()
        if not self.points or self.points[-1].seen < self._history.seen:
            self.points.append(RestorePoint(self._history.seen, self._history.counts, copy.deepcopy(recurrent)))
            self.points[-1].forget_saved()

    def save_until(self, counts: Sequence[int]) -> bool:
        """Before rows grow to `counts` tokens. Returns whether it saved more."""
        self._drop_if_outrun()
        if not self.points or (needed := self.points[-1].tokens_until(counts)) <= self.points[-1].covered:
            return False
        point = self.points[-1]
        covered = max(needed, point.covered + point.covered // 4 + _AHEAD)
        rings = [ring.save_ahead(reached, point.covered, covered) for ring, reached in self._rings(point.counts)]
        point.saved.append(_Saved(rings, torch.arange(len(counts))))
        point.nbytes += sum(state.nbytes for saved in rings if saved for state in saved.states)
        point.covered = covered
        return True

    def limit(self, count: int, nbytes: int) -> None:
        """Drop the oldest points. The newest may take any bytes."""
        while len(self.points) > count or (len(self.points) > 1 and self.nbytes > nbytes):
            del self.points[0]

    def drop_after(self, seen: int) -> None:
        """Before the cache is cut to so many columns."""
        self._drop_if_outrun()
        self.points = [point for point in self.points if point.seen <= seen]

    def select_rows(self, rows: torch.Tensor) -> None:
        for point in self.points:
            point.counts = tuple(point.counts[row] for row in rows.tolist())
            for saved in point.saved:
                saved.origins = saved.origins[rows]
            if point.recurrent is not None:
                point.recurrent.reorder_cache(rows)

    def latest(self, seen: int) -> RestorePoint | None:
        """Of those within the first `seen` columns."""
        self._drop_if_outrun()
        return next((point for point in reversed(self.points) if point.seen <= seen), None)

    def undo_until(self, point: RestorePoint) -> None:
        """Give the rings what they held at `point`, and drop the later points."""
        rings = [ring for ring, _ in self._rings(point.counts)]
        for ring in rings:
            ring.evicted = []
        undone = [later for later in self.points if later.seen >= point.seen]
        for saved in reversed([saved for later in undone for saved in later.saved]):
            for ring, slots in zip(rings, saved.rings, strict=True):
                if slots is not None:
                    ring.put_back(slots, saved.origins)
        self.points = [earlier for earlier in self.points if earlier.seen <= point.seen]
        point.forget_saved()
