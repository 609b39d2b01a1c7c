"""The gate of the graph adapter: which graph head a scoped token listens to, if any."""

import torch
from torch import nn
from torch.nn import functional as F

from .configuration_strata import QUESTION_TOKENS, StrataConfig
from .layers_strata import at_least_float32, unit_scale

# These sizes belong to the checkpoint format.
_WORD_SIZE = 32
_PHRASE_TOKENS = 3
_PHRASE_SIZE = 64
_RECENCY = (0.125, 0.25, 0.5, 2.0)  # for each pool, what one token of distance takes from a phrase's score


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
