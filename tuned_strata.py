"""Hands a step to the compiled CPU kernels of the `strata` package, if it is installed and nobody could tell.

The kernels run whole layers from raw addresses. So they step aside for whatever would watch or change the operators
in between (autograd, hooks, autocast, tracing), and for any module or tensor that is not as the model built it.
"""

import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from .addresses_strata import UnsuitedError, layer_addresses, linear_addresses
from .cache_strata import StrataCache, store_forms
from .codec_strata import find_coder
from .configuration_strata import StrataConfig
from .layers_strata import Rotation
from .lossy_strata import add_states
from .step_strata import Step
from .storage_strata import Form, States

KERNEL_INTERFACE = 1
_KERNELS = "strata.kernels.interface"


@cache
def _import_kernels() -> Any:
    try:
        kernels = importlib.import_module(_KERNELS)
    except Exception as error:  # whatever is wrong with them, the model can run without
        if getattr(error, "name", None) not in ("strata", "strata.kernels", _KERNELS):
            warnings.warn(f"Strata's CPU kernels cannot be loaded, so plain torch runs: {error}", stacklevel=2)
        return None
    return kernels if getattr(kernels, "INTERFACE", None) == KERNEL_INTERFACE else None


def find_kernels(device: torch.device, dtype: torch.dtype, tokens: int) -> Any:
    """The kernels, if they are installed, switched on, and suit a step of this many tokens. Otherwise None."""
    if device.type != "cpu" or dtype not in (torch.float32, torch.bfloat16) or os.environ.get("STRATA_KERNELS") == "0":
        return None
    kernels = _import_kernels()
    return kernels if kernels is not None and kernels.suits(dtype, tokens) else None


def _kernels_for(states: torch.Tensor) -> Any:
    is_watched = (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch.is_autocast_enabled("cpu")
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )
    if is_watched or type(states) is not torch.Tensor or not states.numel():
        return None
    return find_kernels(states.device, states.dtype, states.numel() // states.shape[-1])


def _shape(kernels: Any, config: StrataConfig, step: Step) -> Any:
    return kernels.Shape(
        inner=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_size,
        centers=config.norm_type == "layer",
        eps=config.norm_eps,
        qk_norm=config.qk_norm,
        is_gated=config.gated_mlp,
        activation="silu" if config.hidden_act in ("silu", "swish") else "gelu_tanh",
        window=step.layout.window,
        sinks=step.layout.sinks,
    )


def _reserve(
    cache: StrataCache | None, step: Step, hidden: torch.Tensor, head_dim: int
) -> Iterator[tuple[tuple[bool, ...], list[States]]]:
    """For each layer, its modes, and its stores in the kernels' order with room for the step."""
    layout, keeps_evicted = step.layout, cache is not None and cache.record_past
    tiers = [
        store_forms(layout, max(step.ends), Form(len(step.ends), heads, head_dim, hidden.dtype, hidden.device))
        for heads in range(len(layout.local[0]) + 1)
    ]
    for index, local in enumerate(layout.local):
        states: list[States] = [[], [], [], []]
        for is_local in (False, True):
            if cache is None or not (heads := local.count(is_local)):
                continue
            for tier, store in enumerate(cache.layers[index].stores(is_local)):
                states[2 * tier + is_local] = store.reserve(*tiers[heads][tier])
                if store.evicted and not keeps_evicted:
                    store.evicted = []
        yield local, states


def run_layers(
    layers: nn.ModuleList,
    config: StrataConfig,
    hidden_states: torch.Tensor,
    step: Step,
    rotation: Rotation | None,
    cache: StrataCache | None,
    on_input: Callable[[torch.Tensor], None] | None,
) -> torch.Tensor | None:
    """The last layer's output, with the cache written. None, with nothing changed, if plain torch must do it.

    `on_input` is shown each layer's input.
    """
    if (kernels := _kernels_for(hidden_states)) is None or len(layers) != len(step.layout.local):
        return None
    shape, hidden, dtype = _shape(kernels, config, step), hidden_states.shape[-1], hidden_states.dtype
    if rotation is not None and rotation[0].shape[-1] * 2 != shape.head_dim:
        return None
    try:
        weights = layer_addresses(list(layers), shape, hidden, dtype)
    except UnsuitedError:
        return None

    packing, coder, low_bit = step.layout.packing, None, None
    if packing is not None:
        if packing.shape != (len(layers), shape.kv_heads, shape.head_dim):
            return None
        coder = find_coder(packing, hidden_states.device, dtype)
        low_bit = kernels.LowBit(packing.exact_window, coder.rotation, [codec.levels for codec in coder.codecs])
    described = [
        kernels.Layer(weights[index], local, stores, coder.centers[index].data_ptr() if coder else 0)
        for index, (local, stores) in enumerate(_reserve(cache, step, hidden_states, shape.head_dim))
    ]
    # A ring that records keeps what it evicts, which only torch does.
    records = cache is not None and cache.record_past and step.layout.intact_tokens is not None
    writes = (cache is not None and not (records and coder), cache is not None and not records)
    sparse = kernels.Sparse(step.threshold, step.tally is not None) if step.threshold else None
    run = kernels.Pass(shape, hidden_states, rotation, step.starts, step.ends, *writes, low_bit, sparse)
    if not records and on_input is None:
        run.run(described)
    for index, layer in enumerate(described if records or on_input else []):
        if on_input is not None:
            on_input(run.hidden.to(dtype, copy=True))
        run.run([layer])
        for is_local in (False, True):
            if cache is not None and not writes[is_local] and is_local in layer.local:
                heads = [own == is_local for own in layer.local]
                new = [states[:, :, heads].transpose(1, 2).to(dtype) for states in (run.keys, run.values)]
                add_states(new, step, cache.layers[index], is_local, coder)
    if step.tally is not None and sparse is not None:
        step.tally.add(*run.attention.tally())
    return run.hidden.to(dtype)


def run_linear(module: nn.Module, states: torch.Tensor) -> torch.Tensor:
    """`module(states)`, by the kernels if they can."""
    if (kernels := _kernels_for(states)) is None or type(module) is not nn.Linear:
        return module(states)
    try:
        (weight,), (bias,) = linear_addresses([module], states.dtype, module.out_features, states.shape[-1])
    except UnsuitedError:
        return module(states)
    return kernels.linear(states, module.out_features, weight, bias)
