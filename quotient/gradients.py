"""The gradient audit: what localizing any set of heads costs, from one backward pass per window.

Each KV head `h` gets a gate at each position `t`: `output = global + g[h, t] * (local - global)`. With labels
sampled from the model itself, `a[h, t]` is the gradient of their log-likelihood at `g = 0`, and `F` is the mean of
`a aᵀ` over the positions beyond the window, each block of them summed first. Localizing the set `x` then costs about
`½ xᵀ F x` of KL per token.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from strata.configuration_strata import HeadModes, StrataConfig
from strata.corpus import Window, tokens_sha256
from strata.errors_strata import StrataError
from strata.eval.runner import Runner, naming
from strata.eval.scoring import LOGIT_BLOCK, StrataScorer, log_probabilities
from strata.eval.store import digest
from strata.eval.texts import evaluating
from strata.modeling_strata import StrataForCausalLM
from strata.step_strata import at_least_float32

# The audit's cost grows with the square of its length, and a few windows' worth already shows who reads far back.
_AUDIT_CONTEXT = 4096
_AUDIT_WINDOWS = 4
# Neighbouring positions change the same predictions, so their gradients add. A longer block leaves fewer samples.
POSITION_BLOCK = 16


def audit_length(config: StrataConfig, context: int) -> int:
    return min(context, max(_AUDIT_CONTEXT, _AUDIT_WINDOWS * config.local_window + config.sink_tokens))


def audit_key(kind: str, dense: StrataScorer, tokens: torch.Tensor, *more: object) -> list[str]:
    """Names a result in the store. The dense model's own key leaves out the window, on which an audit depends."""
    config = dense.model.config
    return [kind, tokens_sha256(tokens), dense.key, digest(config.local_window, config.sink_tokens, *more)]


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
    model: StrataForCausalLM, tokens: torch.Tensor, labels: Labels, head_modes: HeadModes | None = None
) -> torch.Tensor:
    """How the labels' log-likelihood rises as each gate moves toward its head's other mode: `[heads, tokens]`.

    Only the layers' inputs are kept. Each layer runs again on the way back, so memory holds one layer's activations.
    """
    with frozen(model), torch.enable_grad():
        calls, final = layer_calls(model, tokens, head_modes)
        gradient, gates = _output_gradient(model, final, labels), []
        for layer in reversed(model.model.layers):
            gradient, layer_gates = _back_through(layer, *calls.pop(), gradient)
            gates.append(layer_gates.cpu())
    return torch.cat(gates[::-1])


def gate_gradients(model: StrataForCausalLM, tokens: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """`a[h, t]` for one window, around the all-global model."""
    return flip_gradients(model, tokens, lambda log_probs, _: sample_labels(log_probs, generator))


def estimate_fisher(dense: StrataScorer, windows: Sequence[Window], runner: Runner, seed: int = 0) -> np.ndarray:
    """`F` for the window and sinks in the model's config: `[heads, heads]`, a layer's heads side by side.

    Each window's labels depend on the seed and on that window alone, so any process can do it, in any order.
    """
    model, unaffected = dense.model, dense.model.config.layout.local_slots
    length = audit_length(model.config, len(windows[0].tokens))
    if length <= unaffected:
        raise StrataError(f"The audit needs text longer than the window and sinks together, {unaffected} tokens.")

    def measure(tokens: torch.Tensor) -> np.ndarray:
        generator = torch.Generator().manual_seed(int(digest(seed, tokens_sha256(tokens))[:15], 16))
        gates = gate_gradients(model, tokens, generator)[:, unaffected:].double()
        blocks = torch.stack([block.sum(1) for block in gates.split(POSITION_BLOCK, dim=1)], dim=1)
        return check_finite((blocks @ blocks.T / gates.shape[1]).numpy(), model)

    def job(index: int) -> np.ndarray:
        tokens = windows[index].tokens[:length]
        with naming(windows[index].origin):
            return runner.store.remember(audit_key("fisher", dense, tokens, seed), lambda: measure(tokens))

    return np.sum(runner.map(job, len(windows), "Auditing heads"), axis=0) / len(windows)
