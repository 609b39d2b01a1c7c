"""The graph adapter, the only trained part of a Strata model, and what a row keeps of its graph between calls.

A row's memory holds the graph, its nodes' states and the latest words of its scopes. The adapter writes the states,
and its gate chooses which of them a token reads.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from .configuration_strata import QUESTION_TOKENS, StrataConfig
from .errors_strata import StrataError
from .graph_strata import PredicateGraph
from .step_strata import Step, at_least_float32


@dataclass(frozen=True, eq=False)
class TokenVectors:
    """One vector for each of some tokens, in their order."""

    tokens: tuple[int, ...] = ()
    values: torch.Tensor | None = None

    def count_before(self, token: int) -> int:
        return bisect_left(self.tokens, token)

    def joined(self, tokens: Sequence[int], values: torch.Tensor) -> "TokenVectors":
        return TokenVectors(
            (*self.tokens, *tokens), values if self.values is None else torch.cat([self.values.to(values), values])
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


# These sizes belong to the checkpoint format.
_WORD_SIZE = 32
_PHRASE_TOKENS = 3
_PHRASE_SIZE = 64
_RECENCY = (0.125, 0.25, 0.5, 2.0)  # for each pool, what one token of distance takes from a phrase's score


def unit_scale(states: torch.Tensor) -> torch.Tensor:
    """Only the direction: hidden states differ a hundredfold in size between models and tokens."""
    return F.rms_norm(at_least_float32(states), states.shape[-1:], eps=1e-12).to(states.dtype)


class GraphGate(nn.Module):
    """Weighs the programs from the reader's hidden state and the words of its scope.

    The hidden state alone shows that an answer is due, but often not for which role. So each word is joined with
    the two before it, and a few pools each pick the latest phrase that stands out.
    """

    def __init__(self, config: StrataConfig) -> None:
        super().__init__()
        self.word_proj = nn.Linear(config.hidden_size, _WORD_SIZE)
        self.phrase_proj = nn.Linear(_PHRASE_TOKENS * _WORD_SIZE, _PHRASE_SIZE)
        self.score_proj = nn.Linear(_PHRASE_SIZE, len(_RECENCY), bias=False)
        self.pool_proj = nn.Linear(len(_RECENCY) * _PHRASE_SIZE, config.graph_gate_size, bias=False)
        self.reader_proj = nn.Linear(config.hidden_size, config.graph_gate_size)
        self.choice_proj = nn.Linear(config.graph_gate_size, len(config.programs) + 1)

    def words(self, embeds: torch.Tensor) -> torch.Tensor:
        """What the gate keeps of each scoped token."""
        return self.word_proj(unit_scale(embeds))

    def forward(self, hidden_states: torch.Tensor, words: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        """Logits over the programs and, last, over reading nothing: `[readers, programs + 1]`.

        `words` is `[readers, QUESTION_TOKENS, word]`, the reader's own first. Only the first `lengths` count.
        """
        distance = torch.arange(QUESTION_TOKENS, device=words.device)[:, None]
        outside = distance >= lengths[:, None, None]
        padded = F.pad(words.masked_fill(outside, 0), (0, 0, 0, _PHRASE_TOKENS - 1))
        phrases = F.gelu(self.phrase_proj(padded.unfold(1, _PHRASE_TOKENS, 1).flatten(2)))
        scores = at_least_float32(self.score_proj(phrases)) - distance * torch.tensor(_RECENCY, device=words.device)
        pools = scores.masked_fill(outside, -torch.inf).softmax(1).to(phrases.dtype).mT @ phrases
        inner = self.pool_proj(pools.flatten(1)) + self.reader_proj(unit_scale(hidden_states))
        return at_least_float32(self.choice_proj(F.gelu(inner)))


_READER_BLOCK = 512


class GraphAdapter(nn.Module):
    """Writes nodes' states from the final layer's output, and adds to it what the graph heads read.

    It comes after the last attention, so no key or value depends on a graph, and no state on an earlier read.
    """

    def __init__(self, config: StrataConfig) -> None:
        super().__init__()
        self.programs = config.programs
        self.write_proj = nn.Linear(2 * config.hidden_size, config.graph_state_size)
        self.gate = GraphGate(config)
        self.out_proj = nn.Linear(config.graph_state_size, config.hidden_size, bias=False)

    def write(self, embeds: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
        """The states of nodes at these tokens. A final hidden state says more of the next token than of its own."""
        return self.write_proj(torch.cat([unit_scale(embeds), unit_scale(hidden_states)], dim=-1))

    def add(self, hidden_states: torch.Tensor, read: torch.Tensor) -> torch.Tensor:
        """`read` is the heads' weighted sum of states. Its effect is relative to the size of the residual stream."""
        size = at_least_float32(hidden_states).square().mean(-1, keepdim=True).sqrt()
        return (hidden_states + size * self.out_proj(read.to(hidden_states.dtype))).to(hidden_states.dtype)

    def _read(
        self, hidden_states: torch.Tensor, readers: list[tuple[int, int, str]], memory: GraphMemory
    ) -> torch.Tensor:
        """Each of `readers` is a token, the start of its scope and its event. `hidden_states` has a row for each."""
        reads = {event: memory.reads(event, self.programs) for event in {event for *_, event in readers}}
        edges = [
            (row, head, slot, share)
            for row, (token, _, event) in enumerate(readers)
            for head, anchor, slot, share in reads[event]
            if anchor <= token
        ]
        if not edges or memory.states.values is None or memory.words.values is None:
            return hidden_states
        device = hidden_states.device
        *indices, shares = zip(*edges, strict=True)
        row, head, slot = torch.tensor(indices, device=device)
        # A scope's tokens are neighbours among the kept words too.
        places = [(memory.words.count_before(token), token - first + 1) for token, first, _ in readers]
        word_places, lengths = torch.tensor(places, device=device).T
        words = memory.words.values[(word_places[:, None] - torch.arange(QUESTION_TOKENS, device=device)).clamp(min=0)]
        weights = self.gate(hidden_states, words, torch.minimum(lengths, word_places + 1)).softmax(-1)[row, head]
        weights = weights * torch.tensor(shares, dtype=weights.dtype, device=device)
        bags = torch.searchsorted(row, torch.arange(len(readers), device=device))
        # Autograd cannot keep states that were written in inference mode, so it gets a copy.
        states = memory.states.values.to(weights, copy=torch.is_grad_enabled())
        return self.add(hidden_states, F.embedding_bag(slot, states, bags, mode="sum", per_sample_weights=weights))

    def run(
        self, hidden_states: torch.Tensor, embeds: torch.Tensor, memory: GraphMemory, start: int = 0
    ) -> tuple[torch.Tensor, GraphMemory]:
        """One row's real tokens from token `start` on: `[tokens, hidden]`."""
        end, embeds = start + len(hidden_states), embeds.to(hidden_states)
        if anchors := memory.anchors_in(start, end):
            columns = [anchor - start for anchor in anchors]
            memory = memory.with_states(anchors, self.write(embeds[columns], hidden_states[columns]))
        if not (readers := memory.readers_in(start, end)):
            return hidden_states, memory
        tokens = [token for token, *_ in readers]
        scoped = torch.tensor(tokens, device=hidden_states.device) - start
        memory = memory.with_words(tokens, self.gate.words(embeds[scoped]))
        blocks = [
            self._read(block, readers[number * _READER_BLOCK : (number + 1) * _READER_BLOCK], memory)
            for number, block in enumerate(hidden_states[scoped].split(_READER_BLOCK))
        ]
        return hidden_states.index_copy(0, scoped, torch.cat(blocks)), memory

    def forward(
        self, hidden_states: torch.Tensor, embeds: torch.Tensor, step: Step, memories: Memories
    ) -> tuple[torch.Tensor, Memories]:
        """`hidden_states` and `embeds` are `[batch, width, hidden]`, in the caller's columns."""
        rows, embeds, updated = list(step.compact(hidden_states)), step.compact(embeds), list(memories)
        for row, (memory, start, end) in enumerate(zip(memories, step.starts, step.ends, strict=True)):
            if memory is not None:
                real, updated[row] = self.run(rows[row][: end - start], embeds[row], memory, start)
                rows[row] = torch.cat([real, rows[row][end - start :]])
        return step.restore(torch.stack(rows)), tuple(updated)
