"""The gradient audit: what localizing any set of heads costs, and each head's part in recall.

Each KV head `h` gets a gate at each position `t`: `output = global + g[h, t] * (local - global)`. With labels
sampled from the model itself, `a[h, t]` is the gradient of their log-likelihood at `g = 0`, and `F` is the mean of
`a aᵀ` over the positions beyond the window, each block of them summed first. Localizing the set `x` then costs about
`½ xᵀ F x` of KL per token. That takes one backward pass per window.

At `g = 0` recall is saturated, so the gradient there says little of it. Instead all gates move together from 0, where
the model recalls, to 1, where it cannot. Each head's gradient is summed along the way (an integrated gradient), so the
parts add up to the whole loss.
"""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from strata.cache_strata import States
from strata.configuration_strata import HeadModes, StrataConfig, is_visible
from strata.corpus import Window, tokens_sha256
from strata.errors_strata import StrataError
from strata.eval.checks.recall import AUDITING, MIN_REFERENCE, Probe, ProbeGrid
from strata.modeling_strata import StrataForCausalLM
from strata.runtime.passes import (
    Backward,
    Labels,
    final_states,
    flipped,
    frozen,
    lossless,
    recomputing,
)
from strata.runtime.runner import Runner, naming
from strata.runtime.scoring import StrataScorer, block_logits
from strata.runtime.store import digest
from strata.selection.headquotient.shape import Shape
from strata.selection.masked_attention import Keys, Mask, gated_attention
from strata.selection.prefix_cache import keeping_keys, margins_of, replacing_attention
from strata.step_strata import at_least_float32

# The audit's cost grows with the square of its length, and a few windows' worth already shows who reads far back.
_AUDIT_CONTEXT = 4096
_AUDIT_WINDOWS = 4
# Neighbouring positions change the same predictions, so their gradients add. A longer block leaves fewer samples.
POSITION_BLOCK = 16

PATH_STEPS = 3  # points on the path for each probe. The probes' points interleave.
# Well below what a verdict needs, since a confirmation may find the model a little better than these probes do.
_LEAST_REFERENCE = MIN_REFERENCE / 2


def first_gated(config: StrataConfig) -> int:
    """The first position that a gate can change. An audit gives every head `local_window`, whatever the plan has."""
    return config.local_window + config.sink_tokens


def audit_length(config: StrataConfig, context: int) -> int:
    return min(context, max(_AUDIT_CONTEXT, _AUDIT_WINDOWS * config.local_window + config.sink_tokens))


def audit_key(kind: str, dense: StrataScorer, tokens: torch.Tensor, *more: object) -> list[str]:
    """Names a result in the store. The dense model's own key leaves out the window, on which an audit depends."""
    config = dense.model.config
    return [kind, tokens_sha256(tokens), dense.key, digest(config.local_window, config.sink_tokens, *more)]


def rope_key(config: StrataConfig, context: int) -> list[str]:
    """What LongRoPE's long frequencies add to the key of a text that may be too short to take them by itself."""
    return ["past the rope switch"] if config.is_past_rope_switch(context) else []


def scored_key(window: Window) -> list[str]:
    """What a conversation adds to a key."""
    return [] if window.scored is None else [tokens_sha256(window.scored)]


def token_weights(windows: Sequence[Window], start: int, end: int | None = None) -> np.ndarray:
    """Each window's positions from `start` to `end` whose labels count, over the mean of that."""
    counts = np.array([int(window.predicting[start:end].sum()) for window in windows])
    if not counts.any():
        raise StrataError(f"No calibration chat has an answer between its tokens {start} and {end}. Give other chats.")
    return counts / counts.mean()


def check_finite(values: np.ndarray, model: StrataForCausalLM) -> np.ndarray:
    if not np.isfinite(values).all():
        raise StrataError(f"The audit's gradients are not finite in {model.dtype}. Try --dtype float32.")
    return values


def sample_labels(log_probs: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """One label a row, `[rows, 1]`. Faster than `multinomial`, and a seed draws the same numbers on any device."""
    cumulative = log_probs.detach().exp().cumsum(-1)
    draws = torch.rand(len(cumulative), 1, generator=generator).to(cumulative) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, draws).clamp(max=cumulative.shape[1] - 1)


def flip_gradients(
    model: StrataForCausalLM,
    tokens: torch.Tensor,
    labels: Labels,
    head_modes: HeadModes | None = None,
    counted: torch.Tensor | None = None,
) -> torch.Tensor:
    """How the labels' log-likelihood rises as each gate moves toward its head's other mode: `[heads, tokens]`.

    `counted` marks the positions whose labels count, by default all.
    """
    backward, gates = Backward(model), dict[int, torch.Tensor]()

    def tap(router: Any, args: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor:
        # `receive` outlives the layer's activations, so it must hold none of them.
        step, others, layer = args[2], args[3:], router.layer_idx

        def receive(gradient: torch.Tensor, attended: torch.Tensor, query: torch.Tensor, *states: torch.Tensor) -> None:
            change = at_least_float32(router.forward(query, list(states), flipped(step, layer), *others)) - attended
            by_head = (change * gradient).sum(-1)[0].unflatten(0, (states[0].shape[1], -1)).sum(1)
            gates[layer] = gates.get(layer, 0) + by_head.cpu()

        return backward.tap(receive, output, args[0], *args[1])

    localizable = model.config.localizable
    with ExitStack() as hooks:
        for router in filter(None, model.strata_model.routers):
            if any(localizable[router.layer_idx]):  # a layer that reads another's keys has that layer's gates
                hooks.enter_context(router.register_forward_hook(tap))
        # No gate that does anything comes before the labels of these first positions.
        backward.run(tokens, labels, first_gated(model.config), head_modes, counted)
    return torch.cat([gates[layer] for layer in sorted(gates)])


def gate_gradients(
    model: StrataForCausalLM, tokens: torch.Tensor, generator: torch.Generator, counted: torch.Tensor | None = None
) -> torch.Tensor:
    """`a[h, t]` for one window, around the all-global model."""
    return flip_gradients(model, tokens, lambda log_probs, _: sample_labels(log_probs, generator), counted=counted)


def estimate_fisher(dense: StrataScorer, windows: Sequence[Window], runner: Runner, seed: int = 0) -> np.ndarray:
    """`F` for the window and sinks in the model's config: `[heads, heads]`, a layer's heads side by side.

    Each window's labels depend on the seed and on that window alone, so any process can do it, in any order.
    """
    model, unaffected = dense.model, first_gated(dense.model.config)
    context = max(len(window.tokens) for window in windows)
    length = audit_length(model.config, context)
    if length <= unaffected:
        raise StrataError(f"The audit needs text longer than the window and sinks together, {unaffected} tokens.")

    weights = token_weights(windows, unaffected, length)

    def measure(tokens: torch.Tensor, counted: torch.Tensor) -> np.ndarray:
        generator = torch.Generator().manual_seed(int(digest(seed, tokens_sha256(tokens))[:15], 16))
        gates = gate_gradients(model, tokens, generator, counted)[:, unaffected:].double()
        blocks = torch.stack([block.sum(1) for block in gates.split(POSITION_BLOCK, dim=1)], dim=1)
        return check_finite((blocks @ blocks.T / max(int(counted[unaffected:].sum()), 1)).numpy(), model)

    def job(index: int) -> np.ndarray:
        window = windows[index]
        tokens = window.tokens[:length]
        key = audit_key("fisher", dense, tokens, seed, *scored_key(window), *rope_key(model.config, context))
        with naming(window.origin), model.using_rope_context(context):
            return weights[index] * runner.store.remember(key, lambda: measure(tokens, window.predicting[:length]))

    return np.sum(runner.map(job, len(windows), "Auditing heads"), axis=0) / len(windows)


@dataclass(frozen=True)
class RecallAudit:
    probes: int
    tokens: int
    reference: float  # the dense model's accuracy
    parts: list[float] | None  # one for each head, with a sum of 1. None if the model has no recall to lose.


class Replay:
    """A probe's repeats, run again with gates. All other tokens keep their keys and values from one dense pass.

    The repeats are a small part of a long context, so a point on the path costs far less than a pass. A recurrent
    layer's state cannot skip tokens, so a model with such layers reads them all, and only its repeats are gated.
    """

    def __init__(self, dense: StrataScorer, probe: Probe) -> None:
        self.model, self.probe, self.kept = dense.model, probe, dict[nn.Module, States]()
        self.shape = Shape.of(self.model.config, len(probe.tokens))
        self.is_whole, self._repeats = self.model.config.has_recurrent_layers, probe.repeats.flatten()
        self._positions = torch.arange(int(self._repeats[-1]) + 1) if self.is_whole else self._repeats
        self._masks = cache(
            partial(self._mask, 0 if self.is_whole else len(probe.tokens), self._repeats, self._positions)
        )
        with nullcontext() if self.is_whole else keeping_keys(self.model, self.kept):
            self.hits = dense.predictions(probe.tokens, probe.scored) == probe.tokens[probe.scored].numpy()

    @staticmethod
    def _mask(kept: int, repeats: torch.Tensor, positions: torch.Tensor, window: int | None, sinks: int) -> Mask:
        """Over so many `kept` tokens, and then the `positions` that are run again in their place."""
        visible = is_visible(repeats[:, None], torch.cat([torch.arange(kept), positions]), window, sinks)
        visible[:, positions[positions < kept]] = False
        return Mask(visible, kept)

    def margins(self, gates: torch.Tensor) -> torch.Tensor:
        """For each scored token in turn, its logit less the best other one. `gates` has one for each head."""
        model, probe, positions = self.model, self.probe, self._positions
        gated = partial(gated_attention, self.shape, self._masks, gates.flatten())

        def attend(router: Any, args: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor:
            (query, own, _, _, scoring), columns = args, self._repeats.to(output.device)
            if self.is_whole:
                keys = Keys([state[:, :, :0] for state in own], own)
                return output.index_copy(2, columns, gated(router.layer_idx, query[:, :, columns], keys, scoring))
            return gated(router.layer_idx, query, Keys(self.kept[router], own), scoring)

        with (
            lossless(model),
            model.using_rope_context(len(probe.tokens)),
            replacing_attention(model, attend),
            recomputing(model) if self.is_whole else nullcontext(),
        ):
            states = final_states(model, probe.tokens[positions], position_ids=positions[None].to(model.device))
        logits = at_least_float32(
            block_logits(model, states[torch.isin(positions + 1, probe.scored).to(states.device)])
        )
        return margins_of(logits, probe.tokens[probe.scored.sort().values])

    def lost(self, point: float) -> np.ndarray:
        """What each head takes from the smoothed count of hits, where every gate stands at `point`."""
        # In the model's dtype, since their gradient comes from its device, and MPS has no float64.
        gates = torch.full((self.shape.heads,), point, dtype=self.model.dtype, requires_grad=True)
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(self.margins(gates).sigmoid().sum(), gates)
        return -gradient.double().numpy()


def audit_recall(
    dense: StrataScorer, windows: Sequence[Window], vocabulary: np.ndarray, runner: Runner, probes: int, seed: int = 0
) -> RecallAudit:
    model = dense.model
    grid = ProbeGrid.over(windows, model.config.local_window, model.config.sink_tokens)
    rope = rope_key(model.config, grid.context)

    def measure(probe: Probe, points: list[float]) -> np.ndarray:
        with frozen(model):
            replay = Replay(dense, probe)
            lost = np.mean([replay.lost(point) for point in points], axis=0)
        return check_finite(np.array([replay.hits.sum(), len(replay.hits), *lost]), model)

    def job(index: int) -> np.ndarray:
        probe = grid.probe(windows, index, vocabulary, seed, AUDITING)
        points = [(step + (index + 0.5) / probes) / PATH_STEPS for step in range(PATH_STEPS)]
        key = audit_key("recall", dense, probe.tokens, probe.scored.tolist(), points, *rope)
        with naming(windows[index % len(windows)].origin):
            return runner.store.remember(key, lambda: measure(probe, points))

    hits, tokens, *lost = np.sum(runner.map(job, probes, "Auditing recall"), axis=0).tolist()
    total = sum(lost)
    can_lose = hits / tokens >= _LEAST_REFERENCE and total > 0
    return RecallAudit(probes, int(tokens), hits / tokens, [part / total for part in lost] if can_lose else None)
