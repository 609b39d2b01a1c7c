"""What a row keeps of its graph between calls: the graph, its nodes' states, and the latest words of its scopes."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .configuration_strata import QUESTION_TOKENS, StrataConfig
from .errors_strata import StrataError
from .graph_strata import PredicateGraph


@dataclass(frozen=True, eq=False)
class TokenVectors:
    """One vector for each of some tokens, in their order."""

    tokens: tuple[int, ...] = ()
    values: torch.Tensor | None = None

    def count_before(self, token: int) -> int:
        return bisect_left(self.tokens, token)

    def joined(self, tokens: Sequence[int], values: torch.Tensor) -> "TokenVectors":
        return TokenVectors(
            (*self.tokens, *tokens), values if self.values is None else torch.cat([self.values, values])
        )

    def between(self, start: int, end: int) -> "TokenVectors":
        first, last = self.count_before(start), self.count_before(end)
        if self.values is None or last - first == len(self.tokens):
            return self
        return TokenVectors(self.tokens[first:last], self.values[first:last].clone() if first < last else None)


@dataclass(frozen=True, eq=False)
class GraphMemory:
    """One row's. It is never changed in place, so beams share it and a failed call leaves it whole."""

    graph: PredicateGraph
    anchors: list[int]  # sorted. A state depends only on its anchor, so nodes on one token share one
    starts: list[int]  # of `graph.scopes`, which are sorted
    states: TokenVectors  # of the anchors that have passed
    words: TokenVectors  # of the latest scoped tokens, for the gate

    @classmethod
    def of(cls, graph: PredicateGraph, held: "GraphMemory | None" = None) -> "GraphMemory":
        graph = replace(graph, scopes=sorted(graph.scopes, key=lambda scope: scope.first))
        kept = (held.states, held.words) if held else (TokenVectors(), TokenVectors())
        return cls(graph, sorted(set(graph.anchors.values())), [scope.first for scope in graph.scopes], *kept)

    def anchors_in(self, start: int, end: int) -> list[int]:
        return self.anchors[bisect_left(self.anchors, start) : bisect_left(self.anchors, end)]

    def readers_in(self, start: int, end: int) -> list[tuple[int, int, str]]:
        """Each scoped token from `start` up to `end`, with the start of its scope and its event."""
        readers = []
        for index in range(max(bisect_right(self.starts, start) - 1, 0), bisect_left(self.starts, end)):
            scope, following = self.graph.scopes[index], self.starts[index + 1 : index + 2]
            tokens = range(max(scope.first, start), min(scope.end or end, end, *following))
            readers += [(token, scope.first, scope.event) for token in tokens]
        return readers

    def reads(self, event: str, programs: Sequence[Sequence[str]]) -> list[tuple[int, int, int, float]]:
        """For each node that a program reaches: the program's number, the node's anchor, its state, and its share."""
        anchors = self.graph.anchors
        return [
            (number, anchors[node], self.states.count_before(anchors[node]), share)
            for number, program in enumerate(programs)
            for node, share in self.graph.follow(event, program).items()
        ]

    def with_states(self, tokens: Sequence[int], states: torch.Tensor) -> "GraphMemory":
        return replace(self, states=self.states.joined(tokens, states))

    def with_words(self, tokens: Sequence[int], words: torch.Tensor) -> "GraphMemory":
        return replace(self, words=self.words.joined(tokens, words))

    def at(self, tokens: int, rollback: int) -> "GraphMemory":
        """Only what a row of `tokens` real tokens needs, if it may take back the last `rollback`."""
        words = self.words.between(tokens - rollback - QUESTION_TOKENS + 1, tokens)
        return replace(self, states=self.states.between(0, tokens), words=words)


# One entry a row, None for a row with no graph. Empty when no row has one.
Memories = tuple[GraphMemory | None, ...]


def _extend(held: GraphMemory | None, given: Any, config: StrataConfig, cached: int, length: int | None) -> GraphMemory:
    graph = PredicateGraph.of(given)
    known = held.graph.anchors if held else {}
    graph = held.graph.extended(graph) if held else graph
    graph.check(config.graph_roles)
    for name, token in graph.anchors.items():
        if token != known.get(name) and min(token, known.get(name, token)) < cached:
            what = f"was anchored at token {known[name]} and now is at" if name in known else "is new, and anchored at"
            raise StrataError(
                f"Node {name!r} {what} token {token}, but the cache already holds {cached} tokens. A node's state is "
                "written as its anchor passes: give it with that text, or start a new cache."
            )
        if length is not None and token >= length:
            raise StrataError(
                f"Node {name!r} is anchored at token {token}, outside the text: the row has {length} real tokens, "
                "counted from 0. To feed a text in parts, pass `cache=model.new_cache()` to each forward call."
            )
        if config.position_embedding == "learned" and token >= config.max_position_embeddings:
            raise StrataError(
                f"Node {name!r} is anchored at token {token}, outside any text that this model can read "
                f"({config.max_position_embeddings} positions)."
            )
    memory = GraphMemory.of(graph, held)
    for _, first, event in memory.readers_in(cached, cached + 1):
        needed = range(max(first, cached - QUESTION_TOKENS + 1), cached)
        if len(memory.words.tokens) - memory.words.count_before(needed.start) < len(needed):
            raise StrataError(
                f"A scope of event {event!r} is new, and starts at token {first}, but the cache already holds "
                f"{cached} tokens. The gate reads a scope's words as they pass: give it with that text."
            )
    return memory


def as_rows(given: Any) -> list[Any]:
    """The argument `graph=` as a list: one graph stands for a batch of one."""
    return list(given) if isinstance(given, Sequence) and not isinstance(given, str | bytes) else [given]


def admit(
    given: Any, held: Memories, config: StrataConfig, cached: Sequence[int], lengths: Sequence[int] | None
) -> Memories:
    """Check the argument `graph=`, and add it to what each row holds.

    `cached` counts each row's real tokens in the cache. `lengths` counts those of its whole text, if that is known.
    """
    if held and len(held) != len(cached):
        raise StrataError(f"The cache holds graphs for {len(held)} rows, but the input has {len(cached)}. Reset it.")
    graphs = as_rows(given)
    if given is None or (graphs and all(graph is None for graph in graphs)):
        return held
    if not config.programs:
        raise StrataError("A graph was given, but this model has no graph adapter. `strata graph train` makes one.")
    if len(graphs) != len(cached):
        raise StrataError(
            f"graph= takes one graph for each row, or None for a row without: got {len(graphs)} for {len(cached)} rows."
        )
    memories = list(held or [None] * len(cached))
    for row, graph in enumerate(graphs):
        try:
            if graph is not None:
                memories[row] = _extend(memories[row], graph, config, cached[row], lengths[row] if lengths else None)
        except StrataError as error:
            raise StrataError(f"Graph of row {row}: {error}" if len(graphs) > 1 else str(error)) from None
    return tuple(memories)
