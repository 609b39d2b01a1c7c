"""What a model asks of its backbone, which is Strata's own decoder or a hosted one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .attention_strata import HeadRouter
from .backend_strata import Backend
from .cache_strata import StrataCache
from .step_strata import StaticStep, Step


class Inputs(NamedTuple):
    """The tokens of one forward call."""

    ids: torch.Tensor | None  # None if they came as embeddings
    embeds: torch.Tensor | None  # None if a hosted backbone has yet to embed them
    states: torch.Tensor  # [batch, tokens, ...]: the embeddings, or else the ids
    dtype: torch.dtype  # of the embeddings

    @classmethod
    def of_embeds(cls, embeds: torch.Tensor, ids: torch.Tensor | None = None) -> "Inputs":
        return cls(ids, embeds, embeds, embeds.dtype)


class Pass(NamedTuple):
    """One forward call, checked and ready for the layers."""

    inputs: Inputs
    positions: torch.Tensor  # [batch or 1, tokens]
    step: Step | StaticStep
    cache: StrataCache | None
    backend: Backend | None  # in place of the fastest one
    on_input: Callable[[torch.Tensor], None] | None  # is shown each layer's input
    is_tied: bool  # whether the last of the hidden states is the final, normalized one
    rope_context: int  # LongRoPE takes the frequencies of so long a text, or of the positions if they go further


class Backbone(ABC):
    """A view of a `StrataModel`'s modules. The model does not keep it, so the two form no cycle."""

    def __init__(self, decoder: Any) -> None:
        self.decoder = decoder

    @property
    @abstractmethod
    def layers(self) -> Sequence[nn.Module]: ...

    @property
    @abstractmethod
    def routers(self) -> Sequence[HeadRouter | None]:
        """For each layer, None if it has no attention."""

    @property
    def norm(self) -> nn.Module | None:
        """The one between the graph adapter and the head. A hosted backbone applies its own before the adapter."""
        return None

    @abstractmethod
    def rotary_frequencies(self) -> list[torch.Tensor]:
        """Every table that some layer may turn its keys by, in radians a token."""

    @abstractmethod
    def embed(self, input_ids: torch.Tensor) -> Inputs: ...

    def check(self, step: Step | StaticStep, cache: StrataCache | None, keywords: Mapping[str, Any]) -> None:  # noqa: B027
        """Refuse a step that these layers would get wrong, before the cache is touched."""

    @abstractmethod
    def run(self, call: Pass) -> tuple[torch.Tensor, torch.Tensor]:
        """The states that a graph adapter takes, and the last of the hidden ones: each `[batch, tokens, hidden]`."""

    def final_norm(self, states: torch.Tensor) -> torch.Tensor:
        """Apply `norm`, if there is one."""
        return states

    @abstractmethod
    def logits(self, model: Any, states: torch.Tensor) -> torch.Tensor:
        """Those of the causal LM `model`, from final hidden states."""
