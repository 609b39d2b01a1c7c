"""The gradient audit: what localizing any set of heads costs, from one backward pass per window.

Each KV head `h` gets a gate at each position `t`: `output = global + g[h, t] * (local - global)`. With labels
sampled from the model itself, `a[h, t]` is the gradient of their log-likelihood at `g = 0`, and `F` is the mean of
`a aᵀ` over the positions beyond the window. Localizing the set `x` then costs about `½ xᵀ F x` of KL per token.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from strata.attention_strata import local_attention
from strata.configuration_strata import StrataConfig
from strata.errors_strata import StrataError
from strata.eval.progress import track
from strata.eval.scoring import LOGIT_BLOCK, log_probabilities
from strata.layers_strata import at_least_float32
from strata.modeling_strata import StrataForCausalLM

# The audit's cost grows with the square of its length, and a few windows' worth already shows who reads far back.
_AUDIT_CONTEXT = 4096
_AUDIT_WINDOWS = 4


@dataclass(frozen=True, eq=False)
class Audit:
    fisher: np.ndarray  # [heads, heads], where head `h` of layer `l` is `l * kv_heads + h`
    positions: int

    def estimated_kl(self, local: np.ndarray) -> float:
        """The cost per token beyond the window of localizing the heads that the booleans `local` mark."""
        return float(self.fisher[np.ix_(local, local)].sum() / 2)


def audit_length(config: StrataConfig, context: int) -> int:
    return min(context, max(_AUDIT_CONTEXT, _AUDIT_WINDOWS * config.local_window + config.sink_tokens))


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """No weight gradients and no dropout."""
    trained, was_training = [p for p in model.parameters() if p.requires_grad], model.training
    try:
        model.eval().requires_grad_(False)
        yield
    finally:
        model.train(was_training)
        for parameter in trained:
            parameter.requires_grad_(True)


def _sample(log_probs: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """One label a row, `[rows, 1]`. Faster than `multinomial`, and a seed draws the same numbers on any device."""
    cumulative = log_probs.detach().exp().cumsum(-1)
    draws = torch.rand(len(cumulative), 1, generator=generator).to(cumulative) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, draws).clamp(max=cumulative.shape[1] - 1)


def _output_gradient(model: StrataForCausalLM, hidden_states: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Gradient of the sampled labels' log-likelihood with respect to the last layer's output."""
    gradients = []
    for block in hidden_states[0].split(LOGIT_BLOCK):
        block = block.detach().requires_grad_()
        (log_probs,) = log_probabilities(model.lm_head, model.model.norm(block))
        gradients += torch.autograd.grad(log_probs.gather(1, _sample(log_probs, generator)).sum(), block)
    return torch.cat(gradients)[None]


def _back_through(
    layer: Any, hidden_states: torch.Tensor, kwargs: dict[str, Any], gradient: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run one layer again. Returns the gradient at its input, and its gates' gradients `[kv_heads, tokens]`."""
    seen: list[Any] = []
    hidden_states = hidden_states.detach().requires_grad_()
    with layer.self_attn.router.register_forward_hook(lambda _, args, output: seen.extend([*args[:3], output])):
        output = layer(hidden_states, **kwargs)
    query, states, step, attended = seen
    gradient, at_heads = torch.autograd.grad(output, [hidden_states, attended], gradient.to(output.device))
    with torch.no_grad():
        change = at_least_float32(local_attention(query, states, step)) - attended
        per_query_head = (change * at_heads).sum(-1)[0]
    return gradient, per_query_head.unflatten(0, (states[0].shape[1], -1)).sum(1)


def gate_gradients(model: StrataForCausalLM, tokens: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """`a[h, t]` for one window, around the all-global model: `[heads, tokens]`.

    Only the layers' inputs are kept. Each layer runs again on the way back, so memory holds one layer's activations.
    """
    layers = model.model.layers
    calls: list[tuple[torch.Tensor, dict[str, Any]]] = []
    final: list[torch.Tensor] = []
    with frozen(model), model.using_head_modes(None), torch.enable_grad():
        with ExitStack() as hooks, torch.no_grad():
            for layer in layers:
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda _, args, kw: calls.append((args[0], kw)), with_kwargs=True)
                )
            hooks.enter_context(model.model.norm.register_forward_pre_hook(lambda _, args: final.append(args[0])))
            model.model(tokens[None].to(model.device), use_cache=False)
        gradient = _output_gradient(model, final.pop(), generator)
        gates = []
        for layer in reversed(layers):
            gradient, layer_gates = _back_through(layer, *calls.pop(), gradient)
            gates.append(layer_gates.cpu())
    return torch.cat(gates[::-1])


def audit_heads(
    model: StrataForCausalLM, windows: Sequence[torch.Tensor], *, seed: int = 0, progress: bool = False
) -> Audit:
    """Estimate every head's and every pair's cost for the window and sinks in the model's config."""
    unaffected = model.config.layout.local_slots
    positions = sum(max(len(tokens) - unaffected, 0) for tokens in windows)
    if not positions:
        raise StrataError(f"The audit needs text longer than the window and sinks together, {unaffected} tokens.")
    generator = torch.Generator().manual_seed(seed)
    heads = model.config.num_hidden_layers * model.config.kv_heads
    fisher = torch.zeros(heads, heads, dtype=torch.float64)
    for tokens in track(windows, "Auditing heads", progress):
        gates = gate_gradients(model, tokens, generator)[:, unaffected:].double()
        fisher += gates @ gates.T
    if not fisher.isfinite().all():
        raise StrataError(f"The audit's gradients are not finite in {model.dtype}. Try --dtype float32.")
    return Audit((fisher / positions).numpy(), positions)
