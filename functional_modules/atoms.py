"""Atoms: a model's KV heads or one layer's neurons, and the linear layers through which they write."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from strata.configuration_strata import StrataConfig
from strata.errors_strata import StrataError
from strata.plan_strata import Plan
from strata.runtime.passes import final_states, no_weight_grad

HEADS, NEURONS = "heads", "neurons"
# The audit's gate makes a head local, so the atom is what it reads beyond the window. "output" takes all of it.
LOCAL_GATE = "local"

LINEAR = (nn.Linear, Conv1D)
_FEED_FORWARDS = ("mlp", "feed_forward", "ffn")


@dataclass(frozen=True)
class Atoms:
    """KV heads or feed-forward neurons, numbered layer by layer.

    An atom's coefficients `c` are its slice of what enters a writer, such as `o_proj` or `down_proj`, and its
    directions `v` are that writer's columns. A head also writes in each layer that reads its keys.
    """

    kind: str
    gate: str
    layers: range
    per_layer: int  # the most of any layer
    first: int  # the position from which gates act
    # The repr names stored results, beside the model. These follow from the two.
    counts: dict[int, int] = field(repr=False)  # of each layer that has atoms
    owners: dict[int, int] = field(repr=False)  # for each layer in which atoms write, the layer that has them
    writers: dict[int, str] = field(repr=False, default_factory=dict)  # the writer's path in each of those layers

    @classmethod
    def of(cls, config: StrataConfig, plan: Plan, kind: str, gate: str, layer: int | None) -> "Atoms":
        """With no `layer`, the heads of all layers or the neurons of the middle one. `located` completes them."""
        depth, attention = config.num_hidden_layers, config.attention_layers
        if layer is None and kind == NEURONS:
            layer = depth // 2
        if layer is not None and not 0 <= layer < depth:
            raise StrataError(f"--layer {layer} is out of range: this model has {depth} layers (0-{depth - 1}).")
        layers = range(depth) if layer is None else range(layer, layer + 1)
        # The first tokens' activations can be a hundred times the others', and would be all that a mean sees.
        first = plan.local_window + plan.sinks if gate == LOCAL_GATE else max(plan.sinks, 1)
        if kind == NEURONS:
            size = config.to_dict().get("intermediate_size", 0)  # not every config states it
            return cls(kind, gate, layers, size, first, {layers[0]: size}, {layers[0]: layers[0]})
        sizes = [sum(row) if gate == LOCAL_GATE else len(row) for row in config.localizable]
        if not (counts := {index: sizes[index] for index in layers if sizes[index]}):
            where = "This model" if layer is None else f"Layer {layer}"
            if any(attention[index].kv_heads for index in layers):
                raise StrataError(f"{where} has no head that can be local, since the source slides. Use --gate output.")
            raise StrataError(f"{where} has no KV heads of its own. Choose another --layer.")
        owners = {index: index if layer.shares is None else layer.shares for index, layer in enumerate(attention)}
        owners = {index: owner for index, owner in owners.items() if owner in counts}
        return cls(kind, gate, layers, max(counts.values()), first, counts, owners)

    def located(self, model: Any) -> "Atoms":
        """With their writers in this model. The writer also says how many neurons a layer really has."""
        if self.kind == HEADS:
            return replace(self, writers=_head_writers(model, list(self.owners)))
        layer = self.layers[0]
        path, size = _neuron_writer(model, layer)
        return replace(self, per_layer=size, counts={layer: size}, writers={layer: path})

    def __len__(self) -> int:
        return sum(self.counts.values())

    def by_layer(self, values: np.ndarray) -> dict[int, np.ndarray]:
        """One value for each atom, shared out among the layers that have them."""
        return dict(zip(self.counts, np.split(values, np.cumsum(list(self.counts.values()))[:-1]), strict=True))

    def place(self, atom: int) -> tuple[int, int]:
        """Its layer, and its index there."""
        for layer, count in self.counts.items():
            if atom < count:
                return layer, int(atom)
            atom -= count
        raise IndexError(atom)

    def names(self, atoms: Sequence[int] | np.ndarray) -> list[str | int]:
        """A head is `LAYER.HEAD`, and a neuron its index."""
        return ["{}.{}".format(*self.place(atom)) if self.kind == HEADS else int(atom) for atom in atoms]

    def writer(self, model: Any, layer: int) -> Any:
        return model.strata_model.decoder_layers[layer].get_submodule(self.writers[layer])

    def by_atom(self, layer: int, columns: torch.Tensor) -> torch.Tensor:
        """`[..., the inputs of this layer's writer]` as `[..., atoms, width]`."""
        if self.kind == NEURONS:
            return columns[..., None]
        return columns.unflatten(-1, (self.counts[self.owners[layer]], -1))

    @contextmanager
    def hooked(self, model: Any, hook: Callable[[int, torch.Tensor], torch.Tensor | None]) -> Iterator[None]:
        """Call `hook(layer, coefficients)` before each writer, with `[tokens, inputs]`. A result replaces them."""

        def call(layer: int, _: nn.Module, args: tuple[torch.Tensor, ...]) -> torch.Tensor | None:
            changed = hook(layer, args[0].flatten(0, -2))
            return None if changed is None else changed.view_as(args[0])

        with ExitStack() as hooks:
            for layer in self.owners:
                hooks.enter_context(self.writer(model, layer).register_forward_pre_hook(partial(call, layer)))
            yield


def _trial_pass(model: Any) -> None:
    with no_weight_grad(model), model.using_plain_torch(), torch.enable_grad():
        final_states(model, model.config.plan.dense(), torch.zeros(2, dtype=torch.long))


def _head_writers(model: Any, layers: list[int]) -> dict[int, str]:
    """In each layer, the first linear layer that the attention's output reaches."""
    decoder, found = model.strata_model, dict[int, tuple[str, int]]()

    def note(layer: int, path: str, _: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        if args[0].requires_grad:
            found.setdefault(layer, (path, args[0].shape[-1]))

    def traced(_: nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor:
        return output.detach().requires_grad_().clone()

    def untraced(_: nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor:
        return output.detach()

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(decoder.routers[layer].register_forward_hook(traced))
        for layer, block in enumerate(decoder.decoder_layers):
            for path, module in block.named_modules():
                if isinstance(module, LINEAR):
                    hooks.enter_context(module.register_forward_pre_hook(partial(note, layer, path)))
                    hooks.enter_context(module.register_forward_hook(untraced))
        _trial_pass(model)
    for layer in layers:
        attention = model.config.attention_layers[layer]
        if found.get(layer, ("", 0))[1] != attention.heads * attention.head_dim:
            raise StrataError(
                f"The heads of layer {layer} ({type(decoder.decoder_layers[layer]).__name__}) do not write through one "
                "linear layer, so they have no directions of their own. Use --atoms neurons, or `strata audit`."
            )
    return {layer: found[layer][0] for layer in layers}


def _neuron_writer(model: Any, layer: int) -> tuple[str, int]:
    """The linear layer that the feed-forward block calls last, and the number of its inputs."""
    block, calls = model.strata_model.decoder_layers[layer], list[tuple[str, int]]()
    name, described = next((n for n in _FEED_FORWARDS if hasattr(block, n)), None), type(block).__name__
    if any("expert" in path for path, _ in block.named_modules()):
        raise StrataError(
            f"Layer {layer} ({described}) is a mixture of experts. Each token reaches other neurons, so they have no "
            "common Gram matrix. Use --atoms heads."
        )
    with ExitStack() as hooks:
        for path, module in getattr(block, name).named_modules(prefix=name) if name else ():
            if isinstance(module, LINEAR):
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda _, args, path=path: calls.append((path, args[0].shape[-1])))
                )
        _trial_pass(model)
    if len(calls) not in (2, 3):
        raise StrataError(
            f"Layer {layer} ({described}) has no feed-forward block of two or three linear layers, so its neurons are "
            "not defined. Use --atoms heads, or another --layer."
        )
    return calls[-1]
