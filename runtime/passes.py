"""Passes that measure a model from inside: gradients at any point of it, and a window run again from some layer on.

Each is a whole call of the model, so whatever its layers hand one another stays as the model has it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from strata.backend_strata import Backend
from strata.configuration_strata import StrataConfig
from strata.errors_strata import StrataError
from strata.plan_strata import GLOBAL, LOCAL, Plan
from strata.runtime.cpu_autograd import AutogradBackend, frozen_linear_layers
from strata.runtime.scoring import LOGIT_BLOCK, evaluating, log_probabilities
from strata.step_strata import Step

# From a block's log-probabilities and its first position to its labels, `[rows, 1]`.
Labels = Callable[[torch.Tensor, int], torch.Tensor]

_GRADIENT_TOLERANCE = 0.1  # far above the rounding of half precision


@contextmanager
def no_weight_grad(model: nn.Module) -> Iterator[None]:
    """No weight gradients and no dropout."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        with evaluating(model.requires_grad_(False)), frozen_linear_layers(model):
            yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)


def final_states(
    model: Any, plan: Plan, tokens: torch.Tensor, backend: Backend | None = None, **inputs: torch.Tensor
) -> torch.Tensor:
    """What `logits_of` takes: `[tokens, hidden]`."""
    ids, backend = tokens[None].to(model.device), backend or AutogradBackend()
    return model.strata_model(ids, use_cache=False, plan=plan, backend=backend, **inputs).last_hidden_state[0]


def flipped(step: Step, layer: int) -> Step:
    """The step with each head of `layer` in its other mode."""
    modes = step.plan.head_modes
    modes[layer] = [LOCAL if mode == GLOBAL else GLOBAL for mode in modes[layer]]
    return replace(step, plan=step.plan.with_modes(modes))


def is_plain(linear: nn.Module) -> bool:
    """Whether its weight is an ordinary tensor, and not a quantized one."""
    return type(linear.weight) is nn.Parameter and linear.weight.is_floating_point()


@torch.no_grad()
def matrix_of(linear: Any, dtype: torch.dtype) -> torch.Tensor:
    """`[outputs, inputs]`, however a linear layer stores it. `dtype` is that of its inputs."""
    if is_plain(linear):
        return linear.weight if isinstance(linear, nn.Linear) else linear.weight.T  # transformers' Conv1D
    basis = torch.eye(linear.in_features + 1, linear.in_features, dtype=dtype, device=linear.weight.device)
    outputs = linear.forward(basis)  # the last row gives the bias
    return (outputs[:-1] - outputs[-1]).T


def check_differentiable(model: Any) -> None:
    """A quantized layer that also rounds its inputs may pass on no gradient, or a wrong one. Tries each kind."""
    layers = model.strata_model.decoder_layers
    linears = (
        module
        for layer in layers
        for module in layer.modules()
        if isinstance(module, nn.Linear) and not is_plain(module)
    )
    for linear in {(type(module), type(module.weight)): module for module in linears}.values():
        generator, device = torch.Generator().manual_seed(0), linear.weight.device
        inputs, slopes = (
            torch.randn(1, size, generator=generator).to(device, model.dtype)
            for size in (linear.in_features, linear.out_features)
        )
        expected = slopes.float() @ matrix_of(linear, model.dtype).float()
        try:
            with torch.enable_grad():
                (found,) = torch.autograd.grad(linear.forward(inputs.requires_grad_()), inputs, slopes)
            if (found - expected).norm() <= _GRADIENT_TOLERANCE * expected.norm():
                continue
        except RuntimeError:
            pass
        raise StrataError(
            f"No true gradient passes through this model's quantized layers ({type(linear.weight).__name__}), so its "
            "heads cannot be audited. Quantize only the weights, or select on the model that they came from and pass "
            'that --plan without its "selection".'
        )


@contextmanager
def around_layers(model: Any, call: Callable[..., Any]) -> Iterator[None]:
    """Each layer runs as `call(index, forward, *args, **kwargs)`."""
    with ExitStack() as restore:
        for index, layer in enumerate(model.strata_model.decoder_layers):
            if "forward" in vars(layer):  # as under a device map
                restore.callback(setattr, layer, "forward", layer.forward)
            else:
                restore.callback(delattr, layer, "forward")
            layer.forward = partial(call, index, layer.forward)
        yield


def recomputing(model: Any) -> Any:
    """Only the layers' inputs are kept. Each runs again on the way back, so memory holds one layer's activations."""

    def call(_: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)

    return around_layers(model, call)


def check_finite(values: np.ndarray, model: Any) -> np.ndarray:
    if not np.isfinite(values).all():
        raise StrataError(f"The model's gradients are not finite in {model.dtype}. Try --dtype float32.")
    return values


def sample_labels(log_probs: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """One label a row, `[rows, 1]`. Faster than `multinomial`, and a seed draws the same numbers on any device."""
    cumulative = log_probs.detach().exp().cumsum(-1)
    draws = torch.rand(len(cumulative), 1, generator=generator).to(cumulative) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, draws).clamp(max=cumulative.shape[1] - 1)


def rope_key(config: StrataConfig, context: int) -> list[str]:
    """What LongRoPE's long frequencies add to the key of a text that may be too short to take them by itself."""
    return ["past the rope switch"] if config.is_past_rope_switch(context) else []


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor, receive: Callable[..., None], values: torch.Tensor, *more: torch.Tensor
    ) -> torch.Tensor:
        ctx.receive = receive
        ctx.save_for_backward(values, *more)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        values, *more = ctx.saved_tensors
        ctx.receive(gradient, values, *more)
        return torch.zeros(()), None, gradient, *[None] * len(more)


class Backward:
    """The gradient of some labels' log-likelihood, at the tensors that the caller's hooks `tap`."""

    def __init__(self, model: Any) -> None:
        check_differentiable(model)
        self.model, self._anchor = model, torch.zeros((), requires_grad=True)

    def tap(self, receive: Callable[..., None], values: torch.Tensor, *more: torch.Tensor) -> torch.Tensor:
        """Use the result in place of `values`. `receive(gradient, values, *more)` is called on the way back."""
        return _Tap.apply(self._anchor, receive, values, *more)

    def start_at(self, value: torch.Tensor) -> None:
        """For a number of the caller's own, in place of `run`."""
        torch.autograd.grad(value, self._anchor)

    def run(
        self, plan: Plan, tokens: torch.Tensor, labels: Labels, first: int = 0, counted: torch.Tensor | None = None
    ) -> None:
        """Only the predictions made from position `first` on count, and of those only any that `counted` marks."""
        model = self.model
        with no_weight_grad(model), model.using_plain_torch(), recomputing(model), torch.enable_grad():
            states = final_states(model, plan, tokens)
            gradients = [torch.zeros_like(states[:first])]
            for start in range(first, len(states), LOGIT_BLOCK):
                block = states[start : start + LOGIT_BLOCK].detach().requires_grad_()
                (log_probs,) = log_probabilities(model.logits_of, block)
                gradients += torch.autograd.grad(log_probs.gather(1, labels(log_probs, start)).sum(), block)
            gradient = torch.cat(gradients)
            if counted is not None:
                gradient = gradient * counted[: len(tokens), None].to(gradient)
            torch.autograd.grad(states, self._anchor, gradient)


class Rerun:
    """One window, run many times. The layers below a change give what they gave before."""

    def __init__(self, model: Any, tokens: torch.Tensor) -> None:
        self.model, self.tokens, self._outputs = model, tokens, dict[int, Any]()
        # These hand their keys to later layers on the side, so they always run.
        self._lenders = {layer.shares for layer in model.config.attention_layers}

    @torch.no_grad()
    def states(self, plan: Plan, lowest: int = 0, remember: bool = True) -> torch.Tensor:
        """Nothing below the layer `lowest` may differ from the last call that was remembered."""

        def call(index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            # Copies, since a layer may change its input in place.
            if index < lowest and index not in self._lenders:
                return tree_map_only(torch.Tensor, torch.clone, self._outputs[index])
            output = forward(*args, **kwargs)
            if remember:
                self._outputs[index] = tree_map_only(torch.Tensor, torch.clone, output)
            return output

        with self.model.using_plain_torch(), around_layers(self.model, call):
            return final_states(self.model, plan, self.tokens)
