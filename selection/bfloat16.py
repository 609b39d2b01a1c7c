"""Gradient passes of a bfloat16 model on a CPU, where torch takes several times as long as it does for float32."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from strata.cache_strata import States
from strata.kernels_strata import find_kernels

_MANY_TOKENS = 1024


def _linear(kernels: Any, module: nn.Linear, forward: Callable[..., Any], inputs: torch.Tensor) -> torch.Tensor:
    weights = [own for own in (module.weight, module.bias) if own is not None]
    is_fixed = all(type(own) is nn.Parameter and own.is_contiguous() and not own.requires_grad for own in weights)
    is_alike = all(own.is_cpu and own.dtype == torch.bfloat16 for own in (inputs, *weights))
    if is_fixed and is_alike and inputs.numel() and inputs.shape[-1] == module.weight.shape[1]:
        return kernels.frozen_linear(inputs, module.weight, module.bias)
    return forward(inputs)


def _attention(forward: Callable[..., Any], query: torch.Tensor, states: States, *args: Any, **kwargs: Any) -> Any:
    """Only its way back is slow."""
    if not (query.requires_grad and torch.is_grad_enabled()):
        return forward(query, states, *args, **kwargs)
    return forward(query.float(), [own.float() for own in states], *args, **kwargs).to(query.dtype)


@contextmanager
def quicker(model: Any) -> Iterator[None]:
    """Linear layers go through the kernels both ways, and attention through float32. For passes with no cache."""
    kernels = find_kernels(model.device, model.dtype, _MANY_TOKENS) if model.dtype == torch.bfloat16 else None
    with ExitStack() as restore:
        if kernels is not None:
            calls: dict[Any, Callable[..., Any]]
            calls = {own: partial(_linear, kernels, own) for own in model.modules() if type(own) is nn.Linear}
            calls |= dict.fromkeys(filter(None, model.strata_model.routers), _attention)
            for module, call in calls.items():
                if "forward" not in vars(module):  # or it is a device map's, or already ours
                    module.forward = partial(call, module.forward)
                    restore.callback(delattr, module, "forward")
        yield
