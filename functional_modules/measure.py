"""Atoms, and each document's Gram matrix of them, around the all-global model.

An atom is a unit that writes `z = c v` to the residual stream, with a gate that takes it away. `l2` is
`E[<z_i, z_j>]`. `fisher` is `E[a_i a_j]`, with `a` the gradient of sampled labels' log-likelihood with respect to an
atom's gate. For heads under the audit's gate, that is the audit's own `F`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from strata.configuration_strata import StrataConfig
from strata.corpus import Window, tokens_sha256
from strata.errors_strata import StrataError
from strata.eval.runner import Runner, ScoreStore, digest, naming
from strata.eval.scoring import LOGIT_BLOCK, StrataScorer, log_probabilities
from strata.functional_modules.cluster import Grams, Resampler
from strata.selection.estimate import audit_key, audit_length, estimate_fisher, frozen, layer_calls, sample_labels
from strata.step_strata import Step, at_least_float32

HEADS, NEURONS = "heads", "neurons"
# The audit's gate makes a head local, so the atom is what it reads beyond the window. The other takes all of it.
LOCAL_GATE, OUTPUT_GATE = "local", "output"

L2, FISHER = "l2", "fisher"
_POSITIONS_AT_ONCE = 64  # of heads' outputs, each as wide as the residual stream

Coefficients = dict[int, torch.Tensor]  # for each layer, [1, tokens, its writer's inputs]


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


class _SeenEnoughError(Exception):
    """Ends a pass after the last layer of atoms."""


def _stop(*_: object) -> None:
    raise _SeenEnoughError


def _gram(values: torch.Tensor) -> np.ndarray:
    """Of `[positions, atoms]`."""
    values = at_least_float32(values)
    return (values.T @ values / len(values)).cpu().numpy()


@dataclass(frozen=True, eq=False)
class Meter:
    """Each `measure` takes the model as it is at the time of the call, so also under a change of its weights."""

    dense: StrataScorer
    atoms: Atoms
    metric: str
    windows: Sequence[Window]
    bootstraps: int
    seed: int
    # Drawn once. Rounding can tip a draw to the next token, and would then pass for an effect of a change.
    labels: dict[tuple[str, int], torch.Tensor] = field(default_factory=dict)

    def _slices(self, seen: Coefficients) -> list[torch.Tensor]:
        """For each layer, `[positions, atoms, width]`."""
        rows = (seen[layer][0, self.atoms.first :].to(self.dense.model.device) for layer in self.atoms.layers)
        return [self.atoms.by_atom(at_least_float32(own.detach())) for own in rows]

    def _gated(self, tokens: torch.Tensor) -> Coefficients:
        """The part of the coefficients that closing a gate takes away."""
        model, seen = self.dense.model, Coefficients()
        everywhere = np.ones((model.config.num_hidden_layers, model.config.kv_heads), bool)

        def beyond_window(router: Any, args: tuple[Any, ...], output: torch.Tensor) -> None:
            local = router.forward(args[0], args[1], localized(args[2], everywhere), None)
            seen[router.layer_idx] = (at_least_float32(output) - local).transpose(1, 2).flatten(2)

        with ExitStack() as hooks, suppress(_SeenEnoughError):
            hooks.enter_context(model.model.layers[self.atoms.layers[-1]].register_forward_hook(_stop))
            if self.atoms.gate == LOCAL_GATE:
                for layer in self.atoms.layers:
                    hooks.enter_context(model.model.layers[layer].self_attn.router.register_forward_hook(beyond_window))
            else:
                hooks.enter_context(self.atoms.hooked(model, seen.__setitem__))
            layer_calls(model, tokens)
        return seen

    @cached_property
    def _overlaps(self) -> np.ndarray:
        """`<v_i, v_j>` of neurons."""
        columns = at_least_float32(self.atoms.writer(self.dense.model, self.atoms.layers[0]).weight)
        return (columns.T @ columns).cpu().numpy()

    @torch.no_grad()
    def _l2(self, tokens: torch.Tensor) -> np.ndarray:
        slices = self._slices(self._gated(tokens))
        if self.atoms.kind == NEURONS:  # one direction each, so the products factor
            return _gram(slices[0][..., 0]) * self._overlaps
        weights = (self.atoms.writer(self.dense.model, layer).weight for layer in self.atoms.layers)
        directions = [self.atoms.by_atom(weight.to(slices[0])) for weight in weights]  # [hidden, atoms, width]
        total = torch.zeros(len(self.atoms), len(self.atoms), dtype=torch.float64)
        for blocks in zip(*(own.split(_POSITIONS_AT_ONCE) for own in slices), strict=True):
            outputs = [torch.einsum("taw,haw->ath", c, v).flatten(1) for c, v in zip(blocks, directions, strict=True)]
            stacked = torch.cat(outputs)
            total += (stacked @ stacked.T).cpu()
        return (total / len(slices[0])).numpy()

    def _label_gradient(self, tokens: torch.Tensor, final: torch.Tensor) -> torch.Tensor:
        model, name, gradients = self.dense.model, tokens_sha256(tokens), []
        generator = torch.Generator().manual_seed(int(digest(self.seed, name)[:15], 16))
        for index, rows in enumerate(final[0].split(LOGIT_BLOCK)):
            block = rows.detach().requires_grad_()
            (log_probs,) = log_probabilities(model.lm_head, model.model.norm(block))
            if (name, index) not in self.labels:
                self.labels[name, index] = sample_labels(log_probs, generator)
            gradients += torch.autograd.grad(log_probs.gather(1, self.labels[name, index]).sum(), block)
        return torch.cat(gradients)[None]

    def _output_fisher(self, tokens: torch.Tensor) -> np.ndarray:
        """As in the audit, each layer runs again on the way back, so memory holds one layer's activations."""
        model, seen, products = self.dense.model, Coefficients(), Coefficients()
        calls, final = layer_calls(model, tokens)
        with torch.enable_grad(), self.atoms.hooked(model, seen.__setitem__):
            gradient = self._label_gradient(tokens, final)
            for layer in reversed(range(self.atoms.layers[0], len(calls))):
                hidden_states = calls[layer][0].detach().requires_grad_()
                output = model.model.layers[layer](hidden_states, **calls[layer][1])
                own = [seen.pop(layer)] if layer in seen else []
                gradient, *at_own = torch.autograd.grad(output, [hidden_states, *own], gradient.to(output.device))
                if own:
                    products[layer] = at_least_float32(own[0].detach()) * at_own[0]
        return _gram(torch.cat([own.sum(-1) for own in self._slices(products)], dim=1))

    def gram(self, window: Window, store: ScoreStore) -> np.ndarray:
        if self.metric == FISHER and self.atoms.gate == LOCAL_GATE:
            heads = self.atoms.mask(range(len(self.atoms)), self.dense.model.config.num_hidden_layers).ravel()
            return estimate_fisher(self.dense, [window], Runner(store), self.seed)[np.ix_(heads, heads)]
        tokens = window.tokens[: audit_length(self.dense.model.config, len(window.tokens))]
        measure = self._l2 if self.metric == L2 else self._output_fisher
        with naming(window.origin), frozen(self.dense.model):
            if self.atoms.kind == NEURONS:  # tens of megabytes a document, too many to keep
                return measure(tokens)
            key = audit_key("gram", self.dense, tokens, self.atoms, self.metric, self.seed)
            return store.remember(key, lambda: measure(tokens))

    def _resampler(self) -> Resampler:
        return Resampler(len(self.windows), self.bootstraps, self.seed)

    def measure(self, runner: Runner, description: str) -> Grams:
        grams, fresh = self._resampler(), replace(self)  # a copy has no overlaps of earlier weights
        runner.map(lambda i: grams.add(fresh.gram(self.windows[i], runner.store)), len(self.windows), description)
        return grams.finish()

    def measure_with_raw(self, progress: bool, description: str) -> tuple[Grams, Grams]:
        """Without a store, and from the same passes the raw co-activation `E[c_i c_j]`. A head's `c` is a length."""
        grams, raw, fresh = self._resampler(), self._resampler(), replace(self)

        def job(index: int) -> None:
            seen = Coefficients()
            with self.atoms.hooked(self.dense.model, lambda layer, values: seen.update({layer: values.detach()})):
                grams.add(fresh.gram(self.windows[index], ScoreStore()))
            sizes = [own.norm(dim=-1) if self.atoms.kind == HEADS else own[..., 0] for own in self._slices(seen)]
            raw.add(_gram(torch.cat(sizes, dim=1)))

        Runner(progress=progress).map(job, len(self.windows), description)
        return grams.finish(), raw.finish()
