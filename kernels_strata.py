"""Hands a step to the compiled CPU kernels of the `strata` package, if it is installed and nobody could tell.

The kernels run whole layers from raw addresses. So they step aside for whatever would watch or change the operators
in between (autograd, hooks, modes, autocast, tracing), for any module or tensor that is not as the model built it, and
for any field of the config that they do not know.

Anything may have changed since the last token, so all this is checked for each, and with cold processor caches. Hence
the checks take one part of all layers at a time, in loops that `map` keeps out of the interpreter.
"""

import dataclasses
import importlib
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from itertools import repeat
from operator import attrgetter, contains, is_, itemgetter
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN

from .attention_strata import HeadRouter, add_states
from .cache_strata import Form, StrataCache, StrataCacheLayer, store_forms
from .configuration_strata import HeadGroup, HeadLayout, StrataConfig
from .quantization_strata import Coder, find_coder
from .step_strata import Rotation, Step

KERNEL_INTERFACE = 1
KERNEL_EXTENSIONS = frozenset({"codecs"})
_KERNELS = "strata.kernels.interface"

# The config's fields that the kernels implement, or step aside for by looking at the modules.
IMPLEMENTED_FIELDS = frozenset({
    "head_modes", "head_windows", "local_window", "sink_tokens",
    "key_bits", "value_bits", "exact_window", "key_centers", "sparse_v_threshold", "head_bits", "calibration",
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim",
    "position_embedding", "rope_parameters", "norm_type", "norm_eps", "hidden_act", "gated_mlp", "qk_norm",
    "qkv_bias", "output_bias", "mlp_bias", "attention_dropout", "residual_dropout",
})  # fmt: skip
# And those that act outside the layers. Any other field must have its default.
OUTSIDE_FIELDS = frozenset({
    "graph_programs", "graph_state_size", "graph_gate_size", "strata_format", "vocab_size", "max_position_embeddings",
    "tie_word_embeddings", "embedding_dropout", "initializer_range", "use_cache",
    "pad_token_id", "bos_token_id", "eos_token_id",
})  # fmt: skip

_ACTIVATIONS = {
    type(ACT2FN["silu"]): "silu",
    type(ACT2FN["swish"]): "silu",
    type(ACT2FN["gelu_pytorch_tanh"]): "gelu_tanh",
}
_PLAIN_TENSORS = {torch.Tensor, nn.Parameter}
_FORM = attrgetter("dtype", "shape", "is_cpu", "layout")

Column = Sequence[int]  # an address for each module, or 0 where it has no such tensor
Fields = list[dict[str, Any]]  # each module's attributes
Held = list[Any]  # the storages behind the addresses, which another thread could otherwise free during the step
Needs = frozenset[str | int]  # kits of kernels and widths of codes, which are compiled when a step first has them

_LAYERS: Needs = frozenset({"layers"})


class LayerClasses(NamedTuple):
    """The modules whose work the kernels know."""

    layer: type[nn.Module]
    attention: type[nn.Module]
    mlp: type[nn.Module]
    rms_norm: type[nn.Module]


class UnsuitedError(Exception):
    """A part of the model is not what the kernels take it for."""


def _require(condition: object) -> None:
    if not condition:
        raise UnsuitedError


def _each(name: str, mappings: Iterable[dict[str, Any]]) -> list[Any]:
    return list(map(dict.get, mappings, repeat(name)))


def _fields(modules: Sequence[Any], *kinds: type[nn.Module]) -> Fields:
    """Of modules that do just what one of these classes says."""
    _require(set(map(type, modules)).issubset(kinds))
    fields: list[Any] = list(map(vars, modules))
    _require(not any(map(itemgetter("_forward_hooks"), fields)))
    _require(not any(map(itemgetter("_forward_pre_hooks"), fields)))
    _require(not any(map(contains, fields, repeat("forward"))))
    return fields


def _parts(modules: Sequence[Any], kind: type[nn.Module]) -> Fields:
    return _each("_modules", _fields(modules, kind))


def _column(tensors: Sequence[Any], held: Held, dtype: torch.dtype, shape: tuple[int, ...]) -> Column:
    _require(set(map(type, tensors)) <= _PLAIN_TENSORS)
    try:
        storages = list(map(torch.Tensor.untyped_storage, tensors))
    except RuntimeError:  # a sparse tensor has none
        raise UnsuitedError from None
    _require(list(map(_FORM, tensors)).count((dtype, shape, True, torch.strided)) == len(tensors))
    _require(all(map(torch.Tensor.is_contiguous, tensors)))
    addresses = list(map(torch.Tensor.data_ptr, tensors))
    _require(all(addresses))  # sharded training frees a weight's storage, and leaves its shape
    _require(all(map(is_, storages, map(torch.Tensor.untyped_storage, tensors))))  # no `.data` was set meanwhile
    held += storages
    return addresses


def _weights_and_biases(fields: Fields, held: Held, dtype: torch.dtype, *shape: int) -> tuple[Column, Column]:
    parameters = _each("_parameters", fields)
    weights, biases = _column(_each("weight", parameters), held, dtype, shape), _each("bias", parameters)
    if not all(map(contains, parameters, repeat("bias"))):  # it may have become a buffer, or a plain attribute
        biases = [
            own["_buffers"].get("bias", own.get("bias")) if bias is None else bias
            for own, bias in zip(fields, biases, strict=True)
        ]
    if not (present := [bias for bias in biases if bias is not None]):
        return weights, [0] * len(fields)
    addresses = iter(_column(present, held, dtype, shape[:1]))
    return weights, [0 if bias is None else next(addresses) for bias in biases]


def linear_addresses(
    modules: Sequence[Any], held: Held, dtype: torch.dtype, outputs: int, inputs: int
) -> tuple[Column, Column]:
    """Of the weights, and of the biases."""
    return _weights_and_biases(_fields(modules, nn.Linear), held, dtype, outputs, inputs)


def layer_addresses(
    layers: Sequence[Any], classes: LayerClasses, held: Held, shape: Any, hidden: int, dtype: torch.dtype
) -> list[tuple[int, ...]]:
    """For each layer, in the order of a row of the kernels. `shape` is their `Shape`."""

    def norm(name: str, parents: Fields, size: int) -> tuple[Column, Column]:
        fields = _fields(_each(name, parents), nn.LayerNorm if shape.centers else classes.rms_norm)
        _require(_each("eps", fields).count(shape.eps) == len(fields))
        return _weights_and_biases(fields, held, dtype, size)

    def linear(name: str, parents: Fields, outputs: int, inputs: int) -> tuple[Column, Column]:
        return linear_addresses(_each(name, parents), held, dtype, outputs, inputs)

    def absent(name: str, parents: Fields) -> tuple[Column, Column]:
        _require(_each(name, parents).count(None) == len(parents))
        return [0] * len(parents), [0] * len(parents)

    parts = _parts(layers, classes.layer)
    attention, mlp = _parts(_each("self_attn", parts), classes.attention), _parts(_each("mlp", parts), classes.mlp)
    _fields(_each("act_fn", mlp), *(kind for kind, name in _ACTIVATIONS.items() if name == shape.activation))
    dropouts = _each("dropout", parts + _parts(_each("router", attention), HeadRouter))
    _require(not any(own["training"] and own["p"] for own in _fields(dropouts, nn.Dropout)))
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    columns = (
        *norm("input_layernorm", parts, hidden),
        *linear("q_proj", attention, queries, hidden),
        *linear("k_proj", attention, keys, hidden),
        *linear("v_proj", attention, keys, hidden),
        *(norm("q_norm", attention, shape.head_dim) if shape.qk_norm else absent("q_norm", attention)),
        *(norm("k_norm", attention, shape.head_dim) if shape.qk_norm else absent("k_norm", attention)),
        *linear("o_proj", attention, hidden, queries),
        *norm("post_attention_layernorm", parts, hidden),
        *(linear("gate_proj", mlp, shape.inner, hidden) if shape.is_gated else absent("gate_proj", mlp)),
        *linear("up_proj", mlp, shape.inner, hidden),
        *linear("down_proj", mlp, hidden, shape.inner),
    )
    return list(zip(*columns, strict=True))


@cache
def _import_kernels() -> Any:
    try:
        kernels = importlib.import_module(_KERNELS)
    except Exception as error:  # whatever is wrong with them, the model can run without
        if getattr(error, "name", None) not in ("strata", "strata.kernels", _KERNELS):
            warnings.warn(f"Strata's CPU kernels cannot be loaded, so plain torch runs: {error}", stacklevel=2)
        return None
    fits = getattr(kernels, "INTERFACE", None) == KERNEL_INTERFACE
    return kernels if fits and KERNEL_EXTENSIONS.issubset(getattr(kernels, "EXTENSIONS", ())) else None


def find_kernels(device: torch.device, dtype: torch.dtype, tokens: int, needs: Needs = _LAYERS) -> Any:
    """The kernels, if they are installed, switched on, and suit a step of this many tokens. Otherwise None."""
    if device.type != "cpu" or dtype not in (torch.float32, torch.bfloat16) or os.environ.get("STRATA_KERNELS") == "0":
        return None
    kernels = _import_kernels()
    return kernels if kernels is not None and kernels.takes(dtype, tokens, needs) else None


def _has_function_mode() -> bool:
    """A default device is such a mode too, but it only places new tensors."""
    return any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())


@cache
def _unknown_fields(kind: Any) -> list[tuple[str, Any]]:
    """The name and default of each field of this class of config that neither list has."""
    known = IMPLEMENTED_FIELDS | OUTSIDE_FIELDS | {field.name for field in dataclasses.fields(PreTrainedConfig)}
    return [(field.name, field.default) for field in dataclasses.fields(kind) if field.name not in known]


def _kernels_for(states: torch.Tensor, needs: Needs = _LAYERS) -> Any:
    is_watched = (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch.is_autocast_enabled("cpu")
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or (torch._C._len_torch_function_stack() and _has_function_mode())
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )
    if is_watched or type(states) is not torch.Tensor or not states.numel():
        return None
    return find_kernels(states.device, states.dtype, states.numel() // states.shape[-1], needs)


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


class _Plan:
    """A layout as the kernels take it, for heads of one size."""

    def __init__(self, layout: HeadLayout, head_dim: int, dtype: torch.dtype) -> None:
        self.layout, self.head_dim, self.dtype = layout, head_dim, dtype
        self.groups = [layout.groups(index) for index in range(len(layout.local))]
        self.coder: Coder | None = None
        self.needs: Needs = frozenset({"attention"})
        if layout.quantization is not None:
            self.coder = find_coder(layout.quantization, head_dim, torch.device("cpu"), dtype)
            self.needs |= {"low-bit"} if self.coder.is_calibrated else {"low-bit", "rotation"}
            self.needs |= {bits for groups in self.groups for group in groups for bits in group.bits or ()}
        self.evicts = layout.intact_tokens is not None
        self._layers: dict[int, tuple[list[int], list[Any], int]] = {}

    def needs_of(self, step: Step) -> Needs:
        return self.needs | {"sparse"} if step.threshold else self.needs

    def codes(self, kernels: Any) -> Any:
        return self.coder and kernels.Codes(None if self.coder.is_calibrated else self.coder.rotation)

    def codecs(self, index: int, group: HeadGroup) -> Sequence[Any]:
        return self.coder.codecs(index, group) if self.coder else ()

    def _describe(self, kernels: Any, index: int) -> tuple[list[int], list[Any], int]:
        def translate(codec: Any) -> Any:
            if not hasattr(codec, "basis"):
                return kernels.Codec(codec.levels)
            calibrated = kernels.Calibrated(codec.basis, codec.inverse, codec.means, codec.turns)
            return kernels.Codec(codec.codec.levels, calibrated)

        groups = self.groups[index]
        places = {head: place for place, group in enumerate(groups) for head in group.heads}
        heads = [
            kernels.Heads(group.window, (), (), group.exact, list(map(translate, self.codecs(index, group))))
            for group in groups
        ]
        return (
            [places[head] for head in sorted(places)],
            heads,
            self.coder.centers[index].data_ptr() if self.coder else 0,
        )

    def reserve(
        self, kernels: Any, index: int, cache: StrataCacheLayer | None, step: Step
    ) -> tuple[list[int], list[Any], int]:
        """A layer's group for each head, its groups with room for the step, and the address of its keys' centers."""
        if index not in self._layers:
            self._layers[index] = self._describe(kernels, index)
        numbers, groups, centers = self._layers[index]
        if cache is None:
            return numbers, groups, centers
        filled = []
        for heads, part in zip(groups, cache.parts, strict=True):
            exact = Form(len(step.ends), len(part.group.heads), self.head_dim, self.dtype, step.device)
            tiers = zip(part.stores, store_forms(self.layout, part.group, max(step.ends), exact), strict=True)
            stores = [store.reserve(*tier) for store, tier in tiers]
            filled.append(kernels.Heads(heads.window, *[*stores, ()][:2], heads.exact_window, heads.codecs))
            for store in () if cache.record_past else part.stores:
                store.evicted = []
        return numbers, filled, centers


_find_plan = lru_cache(maxsize=8)(_Plan)


def run_layers(
    layers: nn.ModuleList,
    classes: LayerClasses,
    config: StrataConfig,
    hidden_states: torch.Tensor,
    step: Step,
    rotation: Rotation | None,
    cache: StrataCache | None,
    on_input: Callable[[torch.Tensor], None] | None,
) -> torch.Tensor | None:
    """The last layer's output, with the cache written. None, with nothing changed, if plain torch must do it.

    `on_input` is shown each layer's input. All states are in the caller's columns, and compact only in the kernels.
    """
    if _kernels_for(hidden_states) is None or len(layers) != len(step.layout.local) or step.breaks:
        return None
    if any(getattr(config, name) != default for name, default in _unknown_fields(cast(Any, type(config)))):
        return None
    hidden, dtype, quantization = hidden_states.shape[-1], hidden_states.dtype, step.layout.quantization
    if step.layout.cache_dtype or (
        quantization and quantization.shape != (len(layers), config.kv_heads, config.head_size)
    ):
        return None
    plan = _find_plan(step.layout, config.head_size, dtype)
    if (kernels := _kernels_for(hidden_states, _LAYERS | plan.needs_of(step))) is None:
        return None
    shape = _shape(kernels, config, step)
    if rotation is not None and rotation[0].shape[-1] * 2 != shape.head_dim:
        return None
    held: Held = []
    try:
        weights = layer_addresses(list(layers), classes, held, shape, hidden, dtype)
    except UnsuitedError:
        return None

    described = []
    for index, row in enumerate(weights):
        numbers, heads, centers = plan.reserve(kernels, index, None if cache is None else cache.layers[index], step)
        described.append(kernels.Layer(row, numbers, (), centers, (), heads))
    # A ring that records keeps what it evicts, which only torch does.
    records = cache is not None and cache.record_past and plan.evicts
    writes = (cache is not None and not (records and plan.coder), cache is not None and not records)
    sparse = kernels.Sparse(step.threshold, step.tally is not None) if step.threshold else None
    angles = rotation and [step.compact(part, dim=2) for part in rotation]
    run = kernels.Pass(
        shape, step.compact(hidden_states), angles, step.starts, step.ends, *writes, plan.codes(kernels), sparse
    )
    if not records and on_input is None:
        run.run(described)
    for index, layer in enumerate(described if records or on_input else []):
        if on_input is not None:
            on_input(step.restore(run.hidden.to(dtype, copy=True)))
        run.run([layer])
        for part in () if cache is None else cache.layers[index].parts:
            if not writes[part.group.window is not None]:
                new = [states[:, :, part.group.heads].transpose(1, 2).to(dtype) for states in (run.keys, run.values)]
                add_states(new, step, part.group, part, plan.codecs(index, part.group))
    if step.tally is not None and sparse is not None:
        step.tally.add(*run.attention.tally())
    return step.restore(run.hidden.to(dtype))


def run_linear(module: nn.Module, states: torch.Tensor) -> torch.Tensor:
    """`module(states)`, by the kernels if they can."""
    if (kernels := _kernels_for(states)) is None or type(module) is not nn.Linear:
        return module(states)
    held: Held = []
    try:
        (weight,), (bias,) = linear_addresses([module], held, states.dtype, module.out_features, states.shape[-1])
    except UnsuitedError:
        return module(states)
    return kernels.linear(states, module.out_features, weight, bias)
