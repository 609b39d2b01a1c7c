"""The gradient audit: what localizing any set of heads costs, and each head's part in recall.

Each KV head `h` gets a gate at each position `t`: `output = global + g[h, t] * (local - global)`. With labels
sampled from the model itself, `a[h, t]` is the gradient of their log-likelihood at `g = 0`, and `F` is the mean of
`a aᵀ` over the positions beyond the window, each block of them summed first. Localizing the set `x` then costs about
`½ xᵀ F x` of KL per token. That takes one backward pass per window.

At `g = 0` recall is saturated, so the gradient there says little of it. Instead all gates move together from 0, where
the model recalls, to 1, where it cannot. Each head's gradient is summed along the way (an integrated gradient), so the
parts add up to the whole loss.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from strata.attention_strata import fused_attention
from strata.cache_strata import States
from strata.configuration_strata import HeadModes, StrataConfig, is_visible
from strata.corpus import Window, tokens_sha256
from strata.errors_strata import StrataError
from strata.eval.recall import AUDITING, MIN_REFERENCE, Probe, ProbeGrid
from strata.eval.runner import Runner, digest, naming
from strata.eval.scoring import LOGIT_BLOCK, StrataScorer, log_probabilities
from strata.eval.texts import evaluating
from strata.modeling_strata import StrataForCausalLM
from strata.step_strata import at_least_float32

# The audit's cost grows with the square of its length, and a few windows' worth already shows who reads far back.
_AUDIT_CONTEXT = 4096
_AUDIT_WINDOWS = 4
# Neighbouring positions change the same predictions, so their gradients add. A longer block leaves fewer samples.
POSITION_BLOCK = 16

_STEPS = 3  # points on the path for each probe. The probes' points interleave.
# Well below what a verdict needs, since a confirmation may find the model a little better than these probes do.
_LEAST_REFERENCE = MIN_REFERENCE / 2


def audit_length(config: StrataConfig, context: int) -> int:
    return min(context, max(_AUDIT_CONTEXT, _AUDIT_WINDOWS * config.local_window + config.sink_tokens))


def audit_key(kind: str, dense: StrataScorer, tokens: torch.Tensor, *more: object) -> list[str]:
    """Names a result in the store. The dense model's own key leaves out the window, on which an audit depends."""
    config = dense.model.config
    return [kind, tokens_sha256(tokens), dense.key, digest(config.local_window, config.sink_tokens, *more)]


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


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """No weight gradients and no dropout."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        with evaluating(model.requires_grad_(False)):
            yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)


LayerCall = tuple[torch.Tensor, dict[str, Any]]
# From a block's log-probabilities and its first position to its labels, `[rows, 1]`.
Labels = Callable[[torch.Tensor, int], torch.Tensor]


@torch.no_grad()
def layer_calls(
    model: StrataForCausalLM, tokens: torch.Tensor, head_modes: HeadModes | None = None
) -> tuple[list[LayerCall], torch.Tensor]:
    """One lossless pass, by default all global. Returns each layer's input and keywords, and the last's output."""
    calls: list[LayerCall] = []
    final: list[torch.Tensor] = []
    with ExitStack() as hooks, model.using_head_modes(head_modes), model.using_compression():
        for layer in model.model.layers:
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda _, args, kw: calls.append((args[0], kw)), with_kwargs=True)
            )
        hooks.enter_context(model.model.norm.register_forward_pre_hook(lambda _, args: final.append(args[0])))
        model.model(tokens[None].to(model.device), use_cache=False)
    return calls, final[0]


def sample_labels(log_probs: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """One label a row, `[rows, 1]`. Faster than `multinomial`, and a seed draws the same numbers on any device."""
    cumulative = log_probs.detach().exp().cumsum(-1)
    draws = torch.rand(len(cumulative), 1, generator=generator).to(cumulative) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, draws).clamp(max=cumulative.shape[1] - 1)


def _output_gradient(model: StrataForCausalLM, hidden_states: torch.Tensor, labels: Labels) -> torch.Tensor:
    """Gradient of the labels' log-likelihood with respect to the last layer's output."""
    unaffected = model.config.layout.local_slots  # no gate that does anything comes before these positions' labels
    gradients = [torch.zeros_like(hidden_states[0, :unaffected])]
    for start in range(unaffected, hidden_states.shape[1], LOGIT_BLOCK):
        block = hidden_states[0, start : start + LOGIT_BLOCK].detach().requires_grad_()
        (log_probs,) = log_probabilities(model.lm_head, model.model.norm(block))
        gradients += torch.autograd.grad(log_probs.gather(1, labels(log_probs, start)).sum(), block)
    return torch.cat(gradients)[None]


def _back_through(
    layer: Any, hidden_states: torch.Tensor, kwargs: dict[str, Any], gradient: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run one layer again. Returns the gradient at its input, and its gates' gradients `[kv_heads, tokens]`."""
    seen: list[Any] = []
    hidden_states, router = hidden_states.detach().requires_grad_(), layer.self_attn.router
    with router.register_forward_hook(lambda _, args, output: seen.extend([*args[:3], output])):
        output = layer(hidden_states, **kwargs)
    query, states, step, attended = seen
    gradient, at_heads = torch.autograd.grad(output, [hidden_states, attended], gradient.to(output.device))
    flipped = step.layout._replace(local=tuple(tuple(not local for local in row) for row in step.layout.local))
    with torch.no_grad():
        change = at_least_float32(router(query, states, replace(step, layout=flipped), None)) - attended
        per_query_head = (change * at_heads).sum(-1)[0]
    return gradient, per_query_head.unflatten(0, (states[0].shape[1], -1)).sum(1)


def flip_gradients(
    model: StrataForCausalLM,
    tokens: torch.Tensor,
    labels: Labels,
    head_modes: HeadModes | None = None,
    counted: torch.Tensor | None = None,
) -> torch.Tensor:
    """How the labels' log-likelihood rises as each gate moves toward its head's other mode: `[heads, tokens]`.

    `counted` marks the positions whose labels count, by default all.
    Only the layers' inputs are kept. Each layer runs again on the way back, so memory holds one layer's activations.
    """
    with frozen(model), torch.enable_grad():
        calls, final = layer_calls(model, tokens, head_modes)
        gradient, gates = _output_gradient(model, final, labels), []
        if counted is not None:
            gradient = gradient * counted[: len(tokens), None].to(gradient)
        for layer in reversed(model.model.layers):
            gradient, layer_gates = _back_through(layer, *calls.pop(), gradient)
            gates.append(layer_gates.cpu())
    return torch.cat(gates[::-1])


def gate_gradients(
    model: StrataForCausalLM, tokens: torch.Tensor, generator: torch.Generator, counted: torch.Tensor | None = None
) -> torch.Tensor:
    """`a[h, t]` for one window, around the all-global model."""
    return flip_gradients(model, tokens, lambda log_probs, _: sample_labels(log_probs, generator), counted=counted)


def estimate_fisher(dense: StrataScorer, windows: Sequence[Window], runner: Runner, seed: int = 0) -> np.ndarray:
    """`F` for the window and sinks in the model's config: `[heads, heads]`, a layer's heads side by side.

    Each window's labels depend on the seed and on that window alone, so any process can do it, in any order.
    """
    model, unaffected = dense.model, dense.model.config.layout.local_slots
    length = audit_length(model.config, max(len(window.tokens) for window in windows))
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
        key = audit_key("fisher", dense, tokens := window.tokens[:length], seed, *scored_key(window))
        with naming(window.origin):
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

    The repeats are a small part of a long context, so a point on the path costs far less than a pass.
    """

    def __init__(self, dense: StrataScorer, probe: Probe) -> None:
        self.model, self.probe, self.kept = dense.model, probe, list[States]()
        self.routers = [layer.self_attn.router for layer in self.model.model.layers]
        with ExitStack() as hooks:
            for router in self.routers:
                hooks.enter_context(router.register_forward_pre_hook(lambda _, args: self.kept.append(args[1])))
            self.hits = dense.predictions(probe.tokens, probe.scored) == probe.tokens[probe.scored].numpy()

    def _attend(self, layer: int, query: torch.Tensor, own: States, gates: torch.Tensor) -> torch.Tensor:
        repeats, layout = self.probe.repeats.to(query.device), self.model.config.layout
        states = [kept.index_copy(2, repeats.flatten(), new) for kept, new in zip(self.kept[layer], own, strict=True)]
        gates = gates.to(query).repeat_interleave(query.shape[1] // len(gates))[:, None, None]
        outputs = []
        for rows, queries in zip(repeats[:, :, None], query.split(repeats.shape[1], dim=2), strict=True):
            keys = torch.arange(int(rows[-1]) + 1, device=query.device)
            near = is_visible(rows, keys, layout.window, layout.sinks)
            band = near.any(0)
            whole = fused_attention(queries, [s[:, :, : len(keys)] for s in states], 0.0, is_visible(rows, keys)[None])
            local = fused_attention(queries, [s[:, :, keys[band]] for s in states], 0.0, near[None, :, band])
            outputs.append(whole + gates * (local - whole))
        return torch.cat(outputs, dim=2)

    def margins(self, gates: torch.Tensor) -> torch.Tensor:
        """For each scored token in turn, its logit less the best other one. `gates` is `[layers, kv_heads]`."""
        model, probe, positions = self.model, self.probe, self.probe.repeats.flatten()

        def gated(router: Any, args: tuple[Any, ...], _: torch.Tensor) -> torch.Tensor:
            return self._attend(router.layer_idx, args[0], args[1], gates[router.layer_idx])

        with ExitStack() as hooks, model.using_head_modes(None), model.using_compression():
            for router in self.routers:
                hooks.enter_context(router.register_forward_hook(gated))
            ids, position_ids = (row[None].to(model.device) for row in (probe.tokens[positions], positions))
            states = model.model(ids, position_ids=position_ids, use_cache=False).last_hidden_state[0]
        logits = at_least_float32(model.lm_head(states[torch.isin(positions + 1, probe.scored).to(states.device)]))
        labels = probe.tokens[probe.scored.sort().values, None].to(logits.device)
        return logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).max(1).values

    def lost(self, point: float) -> np.ndarray:
        """What each head takes from the smoothed count of hits, where every gate stands at `point`."""
        config = self.model.config
        # In the model's dtype, since their gradient comes from its device, and MPS has no float64.
        gates = torch.full((config.num_hidden_layers, config.kv_heads), point, dtype=self.model.dtype)
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(self.margins(gates.requires_grad_()).sigmoid().sum(), gates)
        return -gradient.flatten().double().numpy()


def audit_recall(
    dense: StrataScorer, windows: Sequence[Window], vocabulary: np.ndarray, runner: Runner, probes: int, seed: int = 0
) -> RecallAudit:
    model = dense.model
    grid = ProbeGrid.over(windows, model.config.local_window, model.config.sink_tokens)

    def measure(probe: Probe, points: list[float]) -> np.ndarray:
        with frozen(model):
            replay = Replay(dense, probe)
            lost = np.mean([replay.lost(point) for point in points], axis=0)
        return check_finite(np.array([replay.hits.sum(), len(replay.hits), *lost]), model)

    def job(index: int) -> np.ndarray:
        probe = grid.probe(windows, index, vocabulary, seed, AUDITING)
        points = [(step + (index + 0.5) / probes) / _STEPS for step in range(_STEPS)]
        key = audit_key("recall", dense, probe.tokens, probe.scored.tolist(), points)
        with naming(windows[index % len(windows)].origin):
            return runner.store.remember(key, lambda: measure(probe, points))

    hits, tokens, *lost = np.sum(runner.map(job, probes, "Auditing recall"), axis=0).tolist()
    total = sum(lost)
    can_lose = hits / tokens >= _LEAST_REFERENCE and total > 0
    return RecallAudit(probes, int(tokens), hits / tokens, [part / total for part in lost] if can_lose else None)
