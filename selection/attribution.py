"""Where a gradient at the heads' outputs meets their attention weights, under every window at once."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from strata.attention_strata import Scoring
from strata.runtime.cpu_autograd import attention_kernels
from strata.selection.masked_attention import Keys

LEAST_QUERIES = 8  # at once
_SCORES_AT_ONCE = 2**20
_DEEPEST = 40.0  # nats below a query's best score. Powers of anything lower are denormal, and slow.
_LEAST_WEIGHT = 1e-8  # likewise, for squares


@dataclass(eq=False)
class WindowMasks:
    """What a continuation's queries see under each window."""

    first_window: torch.Tensor  # [queries, keys], in bytes: the shortest that sees the key. Past the last if none does.
    is_exact: torch.Tensor  # likewise: whether the key is within the exact window
    windows: int
    bands: Any = None  # the same, once the kernels have asked


class Rounding(NamedTuple):
    sizes: torch.Tensor  # [kv_heads, 2, keys]: the mean square of what is rounded of each key and value, in its basis
    residuals: torch.Tensor  # [kv_heads, keys, head_dim]: what is rounded of each key, in the model's basis


def attribute(
    gradient: torch.Tensor,
    query: torch.Tensor,
    keys: Keys,
    masks: WindowMasks,
    scoring: Scoring | None,
    rounding: Rounding | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradient's product with each window's output, `[heads, queries, windows]`, and with a `rounding` six sums.

    Those lie along a last axis, and are over a window's packed tokens. With w for a weight, r for the gradient's
    product with the value, and s for its slope by the score, they are of: s² times the key's size, w² times the
    value's, s(1 - 2w) times the key's size, s times the residual's score, wr, and w.
    """
    states = [*keys.context, *keys.continuation]
    if scoring is not None or (kernels := attention_kernels(query, states)) is None:
        return _on_torch(masks, scoring or Scoring(), rounding, gradient, query, *keys.joined())
    context = states[0].shape[2]
    masks.bands = masks.bands or kernels.tile_bands(masks.first_window, masks.is_exact, masks.windows, context)
    return kernels.attribute(gradient[0], query[0], [state[0] for state in states], masks.bands, rounding)


def _on_torch(
    masks: WindowMasks, scoring: Scoring, rounding: Rounding | None, *tensors: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    gradient, query, keys, values = (tensor[0].float() for tensor in tensors)
    gradient, query = (tensor.unflatten(0, (len(keys), -1)) for tensor in (gradient, query * query.shape[-1] ** -0.5))
    windows = torch.arange(masks.windows, dtype=torch.uint8, device=query.device)[:, None]
    products, passed = [], query.new_zeros(*query.shape[:3], masks.windows, 6)
    step = max(_SCORES_AT_ONCE // (query.shape[0] * query.shape[1] * keys.shape[1]), LEAST_QUERIES)

    def dot(rows: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        return (rows.flatten(1, 2) @ states.mT).unflatten(1, rows.shape[1:3])

    def by_window(weights: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
        """From `[kv_heads, group, queries, keys]` to windows in place of keys."""
        return (weights.flatten(0, 1).transpose(0, 1) @ seen).transpose(0, 1).unflatten(0, weights.shape[:2])

    for block in (slice(first, first + step) for first in range(0, query.shape[2], step)):
        scores, first_window = scoring.capped(dot(query[:, :, block], keys)), masks.first_window[block]
        seen = (first_window[:, None] <= windows).view(torch.uint8).float().mT  # [queries, keys, windows]
        top = scores.masked_fill_(first_window == masks.windows, -torch.inf).amax(-1, keepdim=True)
        weights, reads = scores.sub_(top).clamp_(min=-_DEEPEST).exp_(), dot(gradient[:, :, block], values)
        mass = by_window(weights, seen)
        if scoring.sink_logits is not None:
            mass = mass + (scoring.sink_logits.float().view(*top.shape[:2], 1, 1) - top).clamp(max=_DEEPEST).exp()
        products.append(by_window(weights * reads, seen) / mass)
        if rounding is not None:
            weights.div_(mass[..., -1:]).clamp_(min=_LEAST_WEIGHT).masked_fill_(masks.is_exact[block], 0)
            slopes, sizes = weights * (reads - products[-1][..., -1:]), rounding.sizes[:, :, None, None].unbind(1)
            terms = [slopes.square() * sizes[0], weights.square() * sizes[1], slopes * (1 - 2 * weights) * sizes[0]]
            terms += [slopes * dot(query[:, :, block], rounding.residuals), weights * reads, weights]
            passed[:, :, block] = torch.stack([by_window(term, seen) for term in terms], -1)
    return torch.cat(products, dim=2).flatten(0, 1), passed.flatten(0, 1)
