"""Atoms: the units that write `z = c v` to the residual stream, each with a gate that takes it away."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from strata.configuration_strata import StrataConfig
from strata.errors_strata import StrataError
from strata.step_strata import Step

HEADS, NEURONS = "heads", "neurons"
# The audit's gate makes a head local, so the atom is what it reads beyond the window. The other takes all of it.
LOCAL_GATE, OUTPUT_GATE = "local", "output"


@dataclass(frozen=True)
class Atoms:
    """KV heads or feed-forward neurons, numbered layer by layer.

    An atom's coefficients `c` are its slice of what enters a layer's writer, `o_proj` or `down_proj`, and its
    directions `v` are that writer's columns.
    """

    kind: str
    gate: str
    layers: range
    per_layer: int
    first: int  # the position from which gates act

    @classmethod
    def of(cls, config: StrataConfig, kind: str, gate: str, layer: int | None) -> "Atoms":
        """With no `layer`, the heads of all layers or the neurons of the middle one."""
        depth = config.num_hidden_layers
        if layer is None and kind == NEURONS:
            layer = depth // 2
        if layer is not None and not 0 <= layer < depth:
            raise StrataError(f"--layer {layer} is out of range: this model has {depth} layers (0-{depth - 1}).")
        layers = range(depth) if layer is None else range(layer, layer + 1)
        # The first tokens' activations can be a hundred times the others', and would be all that a mean sees.
        first = config.layout.local_slots if gate == LOCAL_GATE else max(config.sink_tokens, 1)
        return cls(kind, gate, layers, config.kv_heads if kind == HEADS else config.intermediate_size, first)

    def __len__(self) -> int:
        return len(self.layers) * self.per_layer

    def place(self, atom: int) -> tuple[int, int]:
        """Its layer, and its index there."""
        return self.layers[atom // self.per_layer], int(atom % self.per_layer)

    def names(self, atoms: Sequence[int] | np.ndarray) -> list[str | int]:
        """A head is `LAYER.HEAD`, and a neuron its index."""
        return ["{}.{}".format(*self.place(atom)) if self.kind == HEADS else int(atom) for atom in atoms]

    def writer(self, model: Any, layer: int) -> nn.Linear:
        block = model.model.layers[layer]
        return block.self_attn.o_proj if self.kind == HEADS else block.mlp.down_proj

    def by_atom(self, columns: torch.Tensor) -> torch.Tensor:
        """`[..., a writer's inputs]` as `[..., atoms of the layer, width]`."""
        return columns.unflatten(-1, (self.per_layer, -1)) if self.kind == HEADS else columns[..., None]

    @contextmanager
    def hooked(self, model: Any, hook: Callable[[int, torch.Tensor], torch.Tensor | None]) -> Iterator[None]:
        """Call `hook(layer, coefficients)` before each writer. What it returns takes their place."""

        def call(layer: int, _: nn.Module, args: tuple[torch.Tensor, ...]) -> torch.Tensor | None:
            return hook(layer, args[0])

        with ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(self.writer(model, layer).register_forward_pre_hook(partial(call, layer)))
            yield

    def mask(self, chosen: Sequence[int] | np.ndarray, depth: int) -> np.ndarray:
        """`[all layers, atoms of a layer]`, true for the chosen atoms."""
        mask = np.zeros((depth, self.per_layer), bool)
        mask[self.layers] = np.isin(np.arange(len(self)), chosen).reshape(-1, self.per_layer)
        return mask


def localized(step: Step, heads: np.ndarray) -> Step:
    """The step with these heads local: `[layers, kv_heads]`."""
    return replace(step, layout=step.layout._replace(local=tuple(map(tuple, heads.tolist()))))
