"""The graph adapter: the only trained part of a Strata model."""

import torch
from torch import nn
from torch.nn import functional as F

from .configuration_strata import QUESTION_TOKENS, StrataConfig
from .gate_strata import GraphGate
from .layers_strata import at_least_float32, unit_scale
from .memory_strata import GraphMemory, Memories
from .step_strata import Step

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
        own, lengths = torch.tensor(places, device=device).T
        words = memory.words.values[(own[:, None] - torch.arange(QUESTION_TOKENS, device=device)).clamp(min=0)]
        weights = self.gate(hidden_states, words, torch.minimum(lengths, own + 1)).softmax(-1)[row, head]
        weights = weights * torch.tensor(shares, dtype=weights.dtype, device=device)
        bags = torch.searchsorted(row, torch.arange(len(readers), device=device))
        # Autograd cannot keep states that were written in inference mode, so it gets a copy.
        states = memory.states.values.to(weights.dtype, copy=torch.is_grad_enabled())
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
        """`hidden_states` and `embeds` are packed: each row's real tokens stand at its front."""
        rows, updated = list(hidden_states), list(memories)
        for row, (memory, start, end) in enumerate(zip(memories, step.starts, step.ends, strict=True)):
            if memory is not None:
                real, updated[row] = self.run(rows[row][: end - start], embeds[row], memory, start)
                rows[row] = torch.cat([real, rows[row][end - start :]])
        return torch.stack(rows), tuple(updated)
