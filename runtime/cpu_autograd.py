"""Gradient passes on a CPU, through the kernels wherever those are quicker than torch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from strata.attention_strata import AttentionCall, torch_attention
from strata.backend_strata import Backend, cpu_backends
from strata.kernels.lookup import find_kernels
from strata.step_strata import Step

_MANY_TOKENS = 1024
_LONG_STEP = 256  # tokens. With fewer, preparing the kernels for one layer takes longer than torch does


def _linear(kernels: Any, module: nn.Linear, forward: Callable[..., Any], inputs: torch.Tensor) -> torch.Tensor:
    weights = [tensor for tensor in (module.weight, module.bias) if tensor is not None]
    is_fixed = all(
        type(tensor) is nn.Parameter and tensor.is_contiguous() and not tensor.requires_grad for tensor in weights
    )
    is_alike = all(tensor.is_cpu and tensor.dtype == inputs.dtype for tensor in (inputs, *weights))
    fits = is_fixed and is_alike and inputs.numel() and inputs.shape[-1] == module.weight.shape[1]
    if fits and kernels.is_faster_than_torch(inputs.dtype, module.weight.numel(), inputs.shape[:-1].numel()):
        return kernels.frozen_linear(inputs, module.weight, module.bias)
    return forward(inputs)


def attention_kernels(query: torch.Tensor, states: Sequence[torch.Tensor]) -> Any:
    """The kernels, if they can take these both ways. Otherwise None."""
    form = torch.Tensor, query.dtype, True, 1, query.shape[3]
    if any(
        (type(tensor), tensor.dtype, tensor.is_cpu, len(tensor), tensor.shape[3]) != form for tensor in (query, *states)
    ):
        return None
    kernels = find_kernels(query.device, query.dtype, _MANY_TOKENS, frozenset({"gradients"}))
    return kernels if kernels is not None and kernels.suits_gradients(query.shape[3]) else None


class AutogradBackend(Backend):
    """Attention in a pass with no cache, which may be differentiated. Without the CPU kernels it is plain torch."""

    name = "cpu_autograd"

    def attend(self, call: AttentionCall) -> torch.Tensor:
        query, states, step = call.query, call.states, cast(Step, call.step)
        if step.plan.is_compressed or find_kernels(query.device, query.dtype, _MANY_TOKENS) is None:
            return torch_attention(call)
        if not torch.is_grad_enabled() and step.width >= _LONG_STEP:
            return cpu_backends(query.device, query.dtype).AttentionBackend().attend(call)
        if not (query.requires_grad and torch.is_grad_enabled()):
            return torch_attention(call)
        is_causal = not (call.groups[-1].window or call.dropout or call.scoring) and step.real is None
        if is_causal and (kernels := attention_kernels(query, states)) is not None:
            return kernels.frozen_attention(query, [state.detach()[:, :, :0] for state in states], states, None)
        # In bfloat16, torch's way back takes several times as long.
        widened = call._replace(query=query.float(), states=[state.float() for state in states])
        return torch_attention(widened).to(query.dtype)


@contextmanager
def frozen_linear_layers(model: Any) -> Iterator[None]:
    """For weights that take no gradient. A function mode would miss the layers that run again on the way back."""
    kernels = find_kernels(model.device, model.dtype, _MANY_TOKENS)
    with ExitStack() as restore:
        for module in model.modules() if kernels is not None else ():
            if type(module) is nn.Linear and "forward" not in vars(module):  # or it is a device map's, or already ours
                module.forward = partial(_linear, kernels, module, module.forward)  # type: ignore[method-assign]
                restore.callback(delattr, module, "forward")
        yield
