"""Sensitivities to every window and bit width at once, from a few tokens after a prefilled context.

A head's output is a mixture of what it would be under each window. On the way back, the gradient at that output meets
the head's attention weights, band by band. That gives what each window would change, and how much of a key's or a
value's rounding error would get through. Such errors are close to independent, so their costs add.

Rounding also has a bias. A row keeps its length, so an error of e leaves it 1 - e/2 of its own direction, and noise in
the scores spreads a softmax. Both weaken a head that copies, whatever the errors' signs.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch

from strata.attention_strata import Scoring
from strata.plan_strata import Plan
from strata.quantization_strata import CalibratedCodec
from strata.runtime.passes import Backward, check_finite
from strata.selection.attribution import LEAST_QUERIES, Rounding, WindowMasks, attribute
from strata.selection.masked_attention import Keys, Masks, masked_attention
from strata.selection.prefix_cache import PrefilledContext, margins_of, seen_by
from strata.selection.search_space import SearchSpace
from strata.stores_strata import States

# Neighbouring positions change the same predictions, so their gradients add. A longer block leaves fewer samples.
POSITION_BLOCK = 16

Codecs = Callable[[int], Sequence[CalibratedCodec]]  # for all of a layer's keys, and its values


class Rows(NamedTuple):
    """Rows that each continue the first `shared` tokens of a context. A row's last inputs predict its labels."""

    shared: int
    inputs: Sequence[torch.Tensor]
    labels: Sequence[torch.Tensor]
    weights: np.ndarray | None = None  # of all labels. Without any, each row is an answer, which counts as a whole.
    is_copy: bool = False  # a label then counts if it is the likeliest, and not by its probability
    reference: float = 1.0  # the dense model's score
    asks_system_prompt: bool = False

    def score(self, logits: torch.Tensor) -> torch.Tensor:
        """What a verdict sums for these rows, smoothed where that is a count."""
        labels = torch.cat([*self.labels]).to(logits.device)
        if self.is_copy:
            each = margins_of(logits, labels).sigmoid()
        else:
            each = logits.softmax(-1).gather(1, labels[:, None])[:, 0]
        if self.weights is not None:
            return each @ each.new_tensor(self.weights)
        return torch.stack([answer.prod() for answer in each.split([*map(len, self.labels)])]).sum()


class Gradients(NamedTuple):
    changes: np.ndarray  # [heads, windows, queries]: of the function, if the head took that window for the source's
    variances: np.ndarray  # [heads, windows, 2]: of the function, from its packed keys and values, at an error of 1
    shifts: np.ndarray  # likewise, of its mean
    score: float


def probing_bytes(plan: Plan, context: int, queries: int) -> int:
    """About what probing a continuation of so many `queries` holds for each token of the context, beside its keys."""
    windows = len(SearchSpace.of(plan, context, itemsize=2).windows) + 1
    masks = 2 * queries * (windows + 1)  # as booleans, and as the kernels' tiles
    heads = max(layer.heads for layer in plan.layers)
    channels = max(layer.kv_heads * layer.head_dim for layer in plan.layers)
    floats = LEAST_QUERIES * (12 * heads + windows) + 8 * channels  # a block's scores, and one layer's keys and values
    return masks + 4 * floats


class SensitivityProbe:
    def __init__(self, reading: PrefilledContext, rows: Rows, space: SearchSpace, codecs: Codecs | None) -> None:
        self.reading, self.rows, self.space, self.codecs = reading, rows, space, codecs
        self._masks: Masks = cache(partial(seen_by, *rows[:2]))
        self._masks_by_slide: dict[tuple[int | None, torch.device], WindowMasks] = {}

    def _rules(self, layer: int) -> list[tuple[int | None, int]]:
        """The window and the sinks under each choice of window. Each sees all that those before it see."""
        slides = self.space.rows[layer].window
        return [(slides, 0) if slides else (window, self.space.sinks) for window in (*self.space.windows, None)]

    def _window_masks(self, layer: int, device: torch.device) -> WindowMasks:
        if (key := (self.space.rows[layer].window, device)) not in self._masks_by_slide:
            rules = self._rules(layer)
            is_exact = self._masks(self.space.windows[0], rules[0][1]).visible
            first_window = torch.zeros_like(is_exact, dtype=torch.uint8)
            for rule, count in Counter(rules).items():
                first_window.add_(~seen_by(*self.rows[:2], *rule).visible, alpha=count)
            self._masks_by_slide[key] = WindowMasks(first_window.to(device), is_exact.to(device), len(rules))
        return self._masks_by_slide[key]

    def _mixed(
        self, mixture: np.ndarray, layer: int, query: torch.Tensor, keys: Keys, scoring: Scoring | None
    ) -> torch.Tensor:
        shares, outputs = mixture.reshape(-1, *mixture.shape[-2:])[:, self.space.layers[layer]], []
        for window in np.flatnonzero(shares.any((0, 1))):
            mask = self._masks(*self._rules(layer)[window])
            weights = torch.tensor(shares[..., window].T).to(query)  # [kv_heads, rows]
            weights = weights.repeat_interleave(query.shape[1] // len(weights), 0)
            weights = weights.repeat_interleave(query.shape[2] // len(shares), 1)
            outputs.append(weights[..., None] * masked_attention(query, keys, mask, scoring))
        return sum(outputs[1:], outputs[0])

    def _rounding(self, codecs: Sequence[CalibratedCodec], states: States) -> Rounding:
        shared, width = self.rows.shared, max(map(len, self.rows.inputs))
        index = torch.cat([torch.arange(shared), shared + torch.arange(width).repeat(len(self.rows.inputs))])
        index = index[None].to(states[0].device)
        rows = [codec.residual(state, index)[0] for codec, state in zip(codecs, states, strict=True)]
        sizes = torch.stack([part.square().mean(-1) for part in rows], 1)
        return Rounding(sizes.float(), (rows[0] @ codecs[0].inverse).float())

    def _attribute(
        self, layer: int, gradient: torch.Tensor, query: torch.Tensor, keys: Keys, scoring: Scoring | None, rounds: bool
    ) -> list[torch.Tensor]:
        """The layer's products with each window's output, and if it `rounds` its variances and shifts."""
        shape, codecs = (keys.context[0].shape[1], -1), self.codecs(layer) if self.codecs and rounds else ()
        rounding = self._rounding(codecs, keys.joined()) if codecs else None
        found = attribute(gradient, query, keys, self._window_masks(layer, query.device), scoring, rounding)
        products, passed = (tensor.unflatten(0, shape) for tensor in found)
        if not codecs:
            return [products.sum(1).mT]
        query, gradient = (  # in the code's bases
            reader[0].unflatten(0, shape) @ codec.inverse.float().mT[:, None]
            for codec, reader in zip(codecs, (query.float() * query.shape[3] ** -0.5, gradient.float()), strict=True)
        )
        of_keys, of_values = (reader.square().sum(-1, keepdim=True) for reader in (query, gradient))
        of_mean = gradient @ codecs[1].means[:, None, :1].float().mT
        slopes, weights, bends, shrunk, read, mass = passed.unbind(-1)
        variances = torch.stack([slopes * of_keys, weights * of_values], -1)
        shifts = torch.stack([bends * of_keys - shrunk, mass * of_mean - read], -1) / 2
        return [products.sum(1).mT, variances.sum((1, 2)), shifts.sum((1, 2))]

    def _gradients(
        self, mixture: np.ndarray, function: Callable[[torch.Tensor], torch.Tensor], rounds: bool
    ) -> Gradients:
        (shared, rows, labels, *_), model = self.rows, self.reading.model
        backward, rounded = Backward(model), np.zeros((2, *mixture.shape[-2:], 2))
        products = np.zeros((*mixture.shape[-2:], len(rows) * max(map(len, rows))))

        def attend(layer: int, query: torch.Tensor, keys: Keys, scoring: Scoring | None) -> torch.Tensor:
            def receive(gradient: torch.Tensor, _: torch.Tensor, query: torch.Tensor, *states: torch.Tensor) -> None:
                found = self._attribute(layer, gradient, query, Keys([*states[:2]], [*states[2:]]), scoring, rounds)
                for total, added in zip((products, *rounded), found, strict=False):
                    total[self.space.layers[layer]] += added.cpu().numpy()

            return backward.tap(
                receive, self._mixed(mixture, layer, query, keys, scoring), query, *keys.context, *keys.continuation
            )

        with torch.enable_grad():
            logits = self.reading.logits(shared, rows, [*map(len, labels)], attend)
            backward.start_at(function(logits))
        (variances, shifts), score = check_finite(rounded, model), float(self.rows.score(logits.detach()))
        return Gradients(check_finite(products - products[:, -1:], model), variances, shifts, score)

    def of_score(self, mixture: np.ndarray, rounds: bool = False) -> Gradients:
        """`mixture` is `[heads, windows]`, or one such for each row."""
        return self._gradients(mixture, self.rows.score, rounds)

    def of_predictions(self, mixture: np.ndarray, generator: torch.Generator) -> Gradients:
        """For a random direction of the logits, so drawn that a change's mean square is twice its KL."""

        def direction(logits: torch.Tensor) -> torch.Tensor:
            signs = torch.randint(2, logits.shape, generator=generator, dtype=torch.int8).to(logits) * 2 - 1
            each = (logits.detach().softmax(-1).sqrt() * signs * logits.log_softmax(-1)).sum(-1)
            return each.sum() if self.rows.weights is None else each @ each.new_tensor(self.rows.weights).sqrt()

        return self._gradients(mixture, direction, rounds=True)
