"""Sensitivities to every window and bit width at once, from a few tokens after a prefilled context.

A head's output is a mixture of what it would be under each window. On the way back, the gradient at that output meets
the head's attention weights, band by band. That gives what each window would change, and how much of a key's or a
value's rounding error would get through. Such errors are close to independent, so their costs add.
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
from strata.selection.masked_attention import Keys, Masks, masked_attention
from strata.selection.prefix_cache import PrefilledContext, margins_of, seen_by
from strata.selection.search_space import SearchSpace
from strata.stores_strata import States

# Neighbouring positions change the same predictions, so their gradients add. A longer block leaves fewer samples.
POSITION_BLOCK = 16

_SCORES_AT_ONCE = 2**20
_LEAST_QUERIES = 8  # at once
_DEEPEST = 40.0  # nats below a query's best score. Powers of anything lower are denormal, and slow.
_LEAST_WEIGHT = 1e-8  # likewise, for squares

Codecs = Callable[[int], Sequence[CalibratedCodec]]  # for all of a layer's keys, and its values


class Rows(NamedTuple):
    """Rows that each continue the first `shared` tokens of a context. A row's last inputs predict its labels."""

    shared: int
    inputs: Sequence[torch.Tensor]
    labels: Sequence[torch.Tensor]
    weights: np.ndarray | None = None  # of all labels. Without any, each row is an answer, which counts as a whole.
    is_copy: bool = False  # a label then counts if it is the likeliest, and not by its probability
    reference: float = 1.0  # the dense model's score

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
    score: float


class _WindowMasks(NamedTuple):
    """What a continuation's queries see under each window."""

    first_window: torch.Tensor  # [queries, keys], in bytes: the shortest that sees the key. Past the last if none does.
    is_exact: torch.Tensor  # likewise: whether the key is within the exact window


def probing_bytes(plan: Plan, context: int, queries: int) -> int:
    """About what probing a continuation of so many `queries` holds for each token of the context, beside its keys."""
    windows = len(SearchSpace.of(plan, context, itemsize=2).windows) + 1
    masks = 2 * queries * (windows + 1)  # as booleans, and as the kernels' tiles
    heads = max(layer.heads for layer in plan.layers)
    channels = max(layer.kv_heads * layer.head_dim for layer in plan.layers)
    floats = _LEAST_QUERIES * (4 * heads + windows) + 6 * channels  # a block's scores, and one layer's keys and values
    return masks + 4 * floats


class SensitivityProbe:
    def __init__(self, reading: PrefilledContext, rows: Rows, space: SearchSpace, codecs: Codecs | None) -> None:
        self.reading, self.rows, self.space, self.codecs = reading, rows, space, codecs
        self._masks: Masks = cache(partial(seen_by, *rows[:2]))
        self._masks_by_slide: dict[tuple[int | None, torch.device], _WindowMasks] = {}

    def _rules(self, layer: int) -> list[tuple[int | None, int]]:
        """The window and the sinks under each choice of window. Each sees all that those before it see."""
        slides = self.space.rows[layer].window
        return [(slides, 0) if slides else (window, self.space.sinks) for window in (*self.space.windows, None)]

    def _window_masks(self, layer: int, device: torch.device) -> _WindowMasks:
        if (key := (self.space.rows[layer].window, device)) not in self._masks_by_slide:
            rules = self._rules(layer)
            is_exact = self._masks(self.space.windows[0], rules[0][1]).visible
            first_window = torch.zeros_like(is_exact, dtype=torch.uint8)
            for rule, count in Counter(rules).items():
                first_window.add_(~seen_by(*self.rows[:2], *rule).visible, alpha=count)
            self._masks_by_slide[key] = _WindowMasks(first_window.to(device), is_exact.to(device))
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

    def _sizes(self, layer: int, readers: States, states: States) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """In the code's bases: the squared length of each query or gradient, and the mean square of each row."""
        assert self.codecs is not None
        shared, width = self.rows.shared, max(map(len, self.rows.inputs))
        index = torch.cat([torch.arange(shared), shared + torch.arange(width).repeat(len(self.rows.inputs))])
        return [
            (
                (reader @ codec.inverse.float().mT[:, None]).square().sum(-1),
                codec.residual(state[None], index[None].to(state.device))[0].square().mean(-1).float(),
            )
            for codec, reader, state in zip(self.codecs(layer), readers, states, strict=True)
        ]

    def _attribute(
        self, layer: int, scoring: Scoring | None, with_variances: bool, *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The gradient's product with each window's output, `[kv_heads, windows, queries]`, and the variances."""
        gradient, query, keys, values = (tensor[0].float() for tensor in tensors)
        gradient, query = (
            tensor.unflatten(0, (len(keys), -1)) for tensor in (gradient, query * query.shape[-1] ** -0.5)
        )
        masks, (softcap, sink_logits) = self._window_masks(layer, query.device), scoring or Scoring()
        sizes = self._sizes(layer, [query, gradient], [keys, values]) if with_variances else []
        windows = torch.arange(len(self.space.windows) + 1, dtype=torch.uint8, device=query.device)[:, None]
        products, variances = [], query.new_zeros(len(keys), len(windows), 2)
        step = max(_SCORES_AT_ONCE // (query.shape[0] * query.shape[1] * keys.shape[1]), _LEAST_QUERIES)

        def dot(rows: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
            return (rows.flatten(1, 2) @ states.mT).unflatten(1, rows.shape[1:3])

        def by_window(weights: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
            """From `[kv_heads, group, queries, keys]` to windows in place of keys."""
            return (weights.flatten(0, 1).transpose(0, 1) @ masks).transpose(0, 1).unflatten(0, weights.shape[:2])

        for block in (slice(first, first + step) for first in range(0, query.shape[2], step)):
            scores, first_window = dot(query[:, :, block], keys), masks.first_window[block]
            seen = (first_window[:, None] <= windows).view(torch.uint8).float().mT  # [queries, keys, windows]
            scores = (scores / softcap).tanh() * softcap if softcap else scores
            top = scores.masked_fill_(first_window == len(windows), -torch.inf).amax(-1, keepdim=True)
            weights, reads = scores.sub_(top).clamp_(min=-_DEEPEST).exp_(), dot(gradient[:, :, block], values)
            mass = by_window(weights, seen)
            if sink_logits is not None:
                mass = mass + (sink_logits.float().view(*top.shape[:2], 1, 1) - top).clamp(max=_DEEPEST).exp()
            product = by_window(weights * reads, seen) / mass
            products.append(product)
            if sizes:
                squares = weights.div_(mass[..., -1:]).clamp_(min=_LEAST_WEIGHT).square_()
                squares.masked_fill_(masks.is_exact[block], 0)
                through = reads.sub_(product[..., -1:]).square_().mul_(squares), squares
                for which, (terms, (readers, rows)) in enumerate(zip(through, sizes, strict=True)):
                    passed = by_window(terms.mul_(rows[:, None, None]), seen)
                    variances[..., which] += (passed * readers[:, :, block, None]).sum((1, 2))
        return torch.cat(products, dim=2).sum(1).mT, variances

    def _gradients(
        self, mixture: np.ndarray, function: Callable[[torch.Tensor], torch.Tensor], with_variances: bool
    ) -> Gradients:
        (shared, rows, labels, *_), model = self.rows, self.reading.model
        backward, variances = Backward(model), np.zeros((*mixture.shape[-2:], 2))
        products = np.zeros((*mixture.shape[-2:], len(rows) * max(map(len, rows))))

        def attend(layer: int, query: torch.Tensor, keys: Keys, scoring: Scoring | None) -> torch.Tensor:
            def receive(gradient: torch.Tensor, _: torch.Tensor, query: torch.Tensor, *states: torch.Tensor) -> None:
                joined = Keys([*states[:2]], [*states[2:]]).joined()
                found = self._attribute(layer, scoring, with_variances, gradient, query, *joined)
                for total, added in zip((products, variances), found, strict=True):
                    total[self.space.layers[layer]] += added.cpu().numpy()

            return backward.tap(
                receive, self._mixed(mixture, layer, query, keys, scoring), query, *keys.context, *keys.continuation
            )

        with torch.enable_grad():
            logits = self.reading.logits(shared, rows, [*map(len, labels)], attend)
            backward.start_at(function(logits))
        score = float(self.rows.score(logits.detach()))
        return Gradients(check_finite(products - products[:, -1:], model), check_finite(variances, model), score)

    def of_score(self, mixture: np.ndarray) -> np.ndarray:
        """What each window would add to the score: `[heads, windows]`. So is `mixture`, or one for each row."""
        return self._gradients(mixture, self.rows.score, False).changes.sum(2)

    def of_predictions(self, mixture: np.ndarray, generator: torch.Generator) -> Gradients:
        """For a random direction of the logits, so drawn that a change's mean square is twice its KL."""

        def direction(logits: torch.Tensor) -> torch.Tensor:
            signs = torch.randint(2, logits.shape, generator=generator, dtype=torch.int8).to(logits) * 2 - 1
            each = (logits.detach().softmax(-1).sqrt() * signs * logits.log_softmax(-1)).sum(-1)
            return each.sum() if self.rows.weights is None else each @ each.new_tensor(self.rows.weights).sqrt()

        return self._gradients(mixture, direction, self.codecs is not None)
