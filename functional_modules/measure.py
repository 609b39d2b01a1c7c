"""Each document's Gram matrix of the atoms, around the all-global model.

An atom is a unit that writes `z = c v` to the residual stream, with a gate that takes it away. `l2` is
`E[<z_i, z_j>]`. `fisher` is `E[a_i a_j]`, with `a` the gradient of sampled labels' log-likelihood with respect to an
atom's gate. For heads under the audit's gate, that is the audit's own `F`.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from strata.corpus import Window, tokens_sha256
from strata.functional_modules.atoms import HEADS, LOCAL_GATE, NEURONS, Atoms
from strata.functional_modules.cluster import Grams, Resampler
from strata.runtime.passes import (
    Backward,
    around_layers,
    final_states,
    flipped,
    matrix_of,
    no_weight_grad,
    sample_labels,
)
from strata.runtime.runner import Runner, naming
from strata.runtime.scoring import StrataScorer
from strata.runtime.store import ResultCache, digest
from strata.selection.headquotient.fisher import audit_key, audit_length, estimate_fisher
from strata.selection.shape import HeadIndex
from strata.step_strata import at_least_float32

L2, FISHER = "l2", "fisher"
_POSITIONS_AT_ONCE = 64  # of heads' outputs, each as wide as the residual stream

Coefficients = dict[int, torch.Tensor]  # for each layer in which atoms write, [tokens, its writer's inputs]


class _SeenEnoughError(Exception):
    """Ends a pass, or one layer's part of it."""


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

    def _slices(self, seen: Coefficients) -> dict[int, torch.Tensor]:
        """For each layer in which atoms write, `[positions, atoms, width]`."""
        rows = {layer: seen[layer][self.atoms.first :].to(self.dense.model.device) for layer in self.atoms.owners}
        return {layer: self.atoms.by_atom(layer, at_least_float32(row.detach())) for layer, row in rows.items()}

    def _by_owner(self, values: dict[int, torch.Tensor]) -> list[list[torch.Tensor]]:
        """For each layer that has atoms, the values of the layers in which they write."""
        owners = self.atoms.owners
        return [[values[layer] for layer in owners if owners[layer] == owner] for owner in self.atoms.counts]

    def _gated(self, tokens: torch.Tensor) -> Coefficients:
        """The part of the coefficients that closing a gate takes away."""
        model, atoms, seen, local = self.dense.model, self.atoms, Coefficients(), Coefficients()

        def as_local(router: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
            return *args[:2], flipped(args[2], router.layer_idx), *args[3:]

        def note(layer: int, coefficients: torch.Tensor) -> None:
            if atoms.gate == LOCAL_GATE and layer not in local:
                local[layer] = coefficients
                raise _SeenEnoughError
            seen[layer] = at_least_float32(coefficients) - local.pop(layer, 0)
            if len(seen) == len(atoms.owners):
                raise _SeenEnoughError

        def call(layer: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            """First as far as the writer with local heads, since a family may gate their output on the way there."""
            if atoms.gate == LOCAL_GATE and layer in atoms.owners:
                with model.strata_model.routers[layer].register_forward_pre_hook(as_local), suppress(_SeenEnoughError):
                    forward(*args, **kwargs)
            return forward(*args, **kwargs)

        with (
            model.using_plain_torch(),
            around_layers(model, call),
            atoms.hooked(model, note),
            suppress(_SeenEnoughError),
        ):
            final_states(model, self.dense.plan, tokens)
        return seen

    def _directions(self, layer: int) -> torch.Tensor:
        return at_least_float32(matrix_of(self.atoms.writer(self.dense.model, layer), self.dense.model.dtype))

    @cached_property
    def _overlaps(self) -> np.ndarray:
        """`<v_i, v_j>` of neurons."""
        columns = self._directions(self.atoms.layers[0])
        return (columns.T @ columns).cpu().numpy()

    @torch.no_grad()
    def _l2(self, tokens: torch.Tensor) -> np.ndarray:
        slices, positions = self._slices(self._gated(tokens)), len(tokens) - self.atoms.first
        if self.atoms.kind == NEURONS:  # one direction each, so the products factor
            return _gram(slices[self.atoms.layers[0]][..., 0]) * self._overlaps
        # Each is [hidden, atoms, width].
        directions = {
            at: self.atoms.by_atom(at, self._directions(at).to(coefficients)) for at, coefficients in slices.items()
        }
        total = torch.zeros(len(self.atoms), len(self.atoms), dtype=torch.float64)
        for start in range(0, positions, _POSITIONS_AT_ONCE):
            block = slice(start, start + _POSITIONS_AT_ONCE)
            written = {
                at: torch.einsum("taw,haw->ath", coefficients[block], directions[at])
                for at, coefficients in slices.items()
            }
            stacked = torch.cat([sum(others, first).flatten(1) for first, *others in self._by_owner(written)])
            total += (stacked @ stacked.T).cpu()
        return (total / positions).numpy()

    def _output_fisher(self, tokens: torch.Tensor) -> np.ndarray:
        backward, name, products = Backward(self.dense.model), tokens_sha256(tokens), Coefficients()
        generator = torch.Generator().manual_seed(int(digest(self.seed, name)[:15], 16))

        def labels(log_probs: torch.Tensor, start: int) -> torch.Tensor:
            if (name, start) not in self.labels:
                self.labels[name, start] = sample_labels(log_probs, generator)
            return self.labels[name, start]

        def receive(layer: int, gradient: torch.Tensor, coefficients: torch.Tensor) -> None:
            products[layer] = at_least_float32(coefficients.detach()) * gradient

        with self.atoms.hooked(self.dense.model, lambda layer, tensor: backward.tap(partial(receive, layer), tensor)):
            backward.run(self.dense.plan, tokens, labels)
        sums = [torch.cat(parts, dim=-1).sum(-1) for parts in self._by_owner(self._slices(products))]
        return _gram(torch.cat(sums, dim=1))

    def gram(self, window: Window, store: ResultCache) -> np.ndarray:
        if self.metric == FISHER and self.atoms.gate == LOCAL_GATE:
            places = HeadIndex.of(self.dense.plan, len(window.tokens)).places
            heads = [place.layer in self.atoms.counts for place in places]
            return estimate_fisher(self.dense, [window], Runner(store), self.seed)[np.ix_(heads, heads)]
        tokens = window.tokens[: audit_length(self.dense.plan, len(window.tokens))]
        measure = self._l2 if self.metric == L2 else self._output_fisher
        with naming(window.origin), no_weight_grad(self.dense.model):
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
                grams.add(fresh.gram(self.windows[index], ResultCache()))
            joined = [torch.cat(parts, dim=-1) for parts in self._by_owner(self._slices(seen))]
            sizes = [
                coefficients.norm(dim=-1) if self.atoms.kind == HEADS else coefficients[..., 0]
                for coefficients in joined
            ]
            raw.add(_gram(torch.cat(sizes, dim=1)))

        Runner(progress=progress).map(job, len(self.windows), description)
        return grams.finish(), raw.finish()
