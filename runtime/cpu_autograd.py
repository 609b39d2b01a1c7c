"""Gradient passes on a CPU, through the kernels wherever those are quicker than torch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from strata.attention_strata import HeadRouter
from strata.cache_strata import States
from strata.kernels_strata import find_kernels, run_attention
from strata.step_strata import Step

_MANY_TOKENS = 1024
_LONG_STEP = 256  # tokens. With fewer, preparing the kernels for one layer takes longer than torch does


def _linear(kernels: Any, module: nn.Linear, forward: Callable[..., Any], inputs: torch.Tensor) -> torch.Tensor:
    weights = [own for own in (module.weight, module.bias) if own is not None]
    is_fixed = all(type(own) is nn.Parameter and own.is_contiguous() and not own.requires_grad for own in weights)
    is_alike = all(own.is_cpu and own.dtype == inputs.dtype for own in (inputs, *weights))
    fits = is_fixed and is_alike and inputs.numel() and inputs.shape[-1] == module.weight.shape[1]
    if fits and kernels.outruns_torch(inputs.dtype, module.weight.numel()):
        return kernels.frozen_linear(inputs, module.weight, module.bias)
    return forward(inputs)


def attention_kernels(query: torch.Tensor, states: Sequence[torch.Tensor]) -> Any:
    """The kernels, if they can take these both ways. Otherwise None."""
    form = torch.Tensor, query.dtype, True, 1, query.shape[3]
    if any((type(own), own.dtype, own.is_cpu, len(own), own.shape[3]) != form for own in (query, *states)):
        return None
    kernels = find_kernels(query.device, query.dtype, _MANY_TOKENS, frozenset({"gradients"}))
    return kernels if kernels is not None and kernels.suits_gradients(query.shape[3]) else None


def _attention(
    router: HeadRouter,
    forward: Callable[..., Any],
    query: torch.Tensor,
    states: States,
    step: Step,
    *others: Any,
    **named: Any,
) -> Any:
    """The other arguments are a cache, a scoring and a rate of dropout."""
    if step.attend is None and not torch.is_grad_enabled() and step.width >= _LONG_STEP:
        step = replace(step, attend=run_attention)
    if not (query.requires_grad and torch.is_grad_enabled()):
        return forward(query, states, step, *others, **named)
    plan, groups = step.plan, step.plan.groups(router.layer_idx)
    is_lossless = not (step.threshold or plan.quantizer or plan.cache_dtype or groups[-1].window)
    is_causal = is_lossless and step.real is None and not step.breaks and not any((*others, *named.values()))
    if is_causal and (kernels := attention_kernels(query, states)) is not None:
        return kernels.frozen_attention(query, [own.detach()[:, :, :0] for own in states], states, None)
    # In bfloat16, torch's way back takes several times as long.
    return forward(query.float(), [own.float() for own in states], step, *others, **named).to(query.dtype)


@contextmanager
def quicker(model: Any) -> Iterator[None]:
    """For passes with no cache, of a model that takes no gradient."""
    kernels = find_kernels(model.device, model.dtype, _MANY_TOKENS)
    with ExitStack() as restore:
        if kernels is not None:
            calls: dict[Any, Callable[..., Any]]
            calls = {own: partial(_linear, kernels, own) for own in model.modules() if type(own) is nn.Linear}
            calls |= {own: partial(_attention, own) for own in model.strata_model.routers if own is not None}
            for module, call in calls.items():
                if "forward" not in vars(module):  # or it is a device map's, or already ours
                    module.forward = partial(call, module.forward)
                    restore.callback(delattr, module, "forward")
        yield
