"""Hands a step to the compiled CPU kernels of the `strata` package, if it is installed and nobody could tell.

The kernels run whole layers from raw addresses, or else their attention and products. They step aside for whatever
would watch or change the operators in between (autograd, modes, autocast, tracing). Whole layers also do for hooks, for
any module or tensor that is not as the model built it, and for any field of the config that they do not know.

Anything may have changed since the last token, and by then the weights have pushed all else out of the processor's
caches. So what was found is remembered, and each token checks it in a few flat loops that `map` keeps out of the
interpreter.
"""

import dataclasses
import importlib
import os
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, lru_cache
from itertools import chain
from operator import attrgetter, getitem, is_, itemgetter
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch._C._dynamo.guards import dict_version
from torch.nn import functional as F
from torch.nn.modules import module as torch_module
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN

from .attention_strata import HeadRouter, Scoring, add_states
from .cache_strata import Form, States, StrataCache, StrataCacheLayer, by_fields, store_forms
from .configuration_strata import StrataConfig
from .plan_strata import HeadGroup, Plan
from .quantization_strata import Coder, find_coder
from .step_strata import Rotation, Step

KERNEL_INTERFACE = 2
_KERNELS = "strata.kernels.cpu.interface"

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
_SIZE, _STATES, _EVICTED = attrgetter("dtype", "nbytes"), attrgetter("states"), attrgetter("evicted")
_FOLLOW, _INT8_PARTS = weakref.ref.__call__, itemgetter("qdata", "scale")

Row = tuple[int, ...]  # addresses, with 0 where a module has no such tensor
Held = list[Any]  # the storages behind the addresses, which another thread could otherwise free during the step
Needs = frozenset[Any]  # kits of kernels and widths of codes, which are compiled when a step first has them

_LAYERS: Needs = frozenset({"layers"})
# A mode costs Python for every operator. One token is worth it from a size of 512 in float32, and 1024 in bfloat16.
_WORTH_A_MODE = 2**22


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


def _address_of(tensor: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    _require(type(tensor) in _PLAIN_TENSORS)
    _require((tensor.dtype, tensor.shape, tensor.is_cpu, tensor.layout) == (dtype, shape, True, torch.strided))
    _require(address := tensor.data_ptr())  # sharded training frees a weight's storage, and leaves its shape
    _require(tensor.is_contiguous())
    return address


def _is_int8(weight: Any) -> bool:
    return type(weight).__name__ == "Int8Tensor" and type(weight).__module__.startswith("torchao.")


def _int8_parts(weight: Any, outputs: int, inputs: int) -> list[tuple[Any, torch.dtype, tuple[int, int]]]:
    """Its integers and scales, each with the form it must have, if a row has one scale and inputs stay as they are."""
    fields = vars(weight)
    _require(list(fields.get("block_size", ())) == [1, inputs])
    _require(fields.get("act_quant_kwargs") is None and fields.get("act_pre_scale") is None)
    return [(fields.get("qdata"), torch.int8, (outputs, inputs)), (fields.get("scale"), torch.float32, (outputs, 1))]


class _Weights:
    """Finds the addresses of modules' tensors, and notes all that they rest on. It keeps no module or tensor alive."""

    def __init__(self, dtype: torch.dtype, on_loss: Callable[[Any], object]) -> None:
        self.dtype, self._on_loss = dtype, on_loss
        self.rows: list[Row] = []
        self.needs = _LAYERS
        self._modules: list[Any] = []
        self._kinds: list[type] = []
        self._hooks: list[Any] = []
        self._dicts: list[dict[str, Any]] = []
        self._versions: list[int] = []
        self._owners: list[dict[str, Any]] = []  # each has a tensor under one of the names
        self._names: list[str] = []
        self._int8_owners: list[dict[str, Any]] = []  # each has a weight of torchao's, which has two tensors
        self._int8_marks: list[tuple[type, int]] = []
        # Of all those tensors, with torchao's last.
        self._sizes: list[tuple[torch.dtype, int]] = []
        self._addresses: list[int] = []

    def _watch(self, mapping: dict[str, Any]) -> dict[str, Any]:
        self._dicts.append(mapping)
        self._versions.append(dict_version(mapping))
        return mapping

    def fields(self, module: Any, *kinds: type[nn.Module]) -> dict[str, Any]:
        """Of a module that does just what one of these classes says."""
        _require(type(module) in kinds)
        fields = self._watch(vars(module))
        hooks = [fields["_forward_hooks"], fields["_forward_pre_hooks"]]
        _require(not any(hooks) and "forward" not in fields)
        self._modules.append(weakref.ref(module, self._on_loss))
        self._kinds.append(type(module))
        self._hooks += hooks
        return fields

    def parts(self, module: Any, kind: type[nn.Module]) -> dict[str, Any]:
        return self._watch(self.fields(module, kind)["_modules"])

    def _note(self, place: int, tensor: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
        address = _address_of(tensor, dtype, shape)
        self._sizes.insert(place, _SIZE(tensor))
        self._addresses.insert(place, address)
        return address

    def _address(self, owner: dict[str, Any], name: str, shape: tuple[int, ...]) -> int:
        self._owners.append(owner)
        self._names.append(name)
        return self._note(len(self._owners) - 1, owner.get(name), self.dtype, shape)

    def _int8(self, owner: dict[str, Any], outputs: int, inputs: int) -> list[int]:
        """The addresses of the integers and of their scales."""
        self._int8_owners.append(owner)
        self._int8_marks.append((type(weight := owner["weight"]), dict_version(vars(weight))))
        self.needs |= {"int8"}
        return [self._note(len(self._sizes), *part) for part in _int8_parts(weight, outputs, inputs)]

    def _bias(self, fields: dict[str, Any], size: int) -> int:
        if "bias" not in (owner := fields["_parameters"]):  # it may have become a plain attribute, or a buffer
            owner = fields if "bias" in fields else self._watch(fields["_buffers"])
        return 0 if owner.get("bias") is None else self._address(owner, "bias", (size,))

    def linear(self, module: Any, outputs: int, inputs: int) -> Row:
        """Of the weight, the bias and any scales."""
        fields = self.fields(module, nn.Linear)
        if _is_int8((owner := self._watch(fields["_parameters"])).get("weight")):
            weight, scales = self._int8(owner, outputs, inputs)
        else:
            weight, scales = self._address(owner, "weight", (outputs, inputs)), 0
        return weight, self._bias(fields, outputs), scales

    def norm(self, module: Any, classes: LayerClasses, shape: Any, size: int) -> Row:
        fields = self.fields(module, nn.LayerNorm if shape.centers else classes.rms_norm)
        _require(fields.get("eps") == shape.eps)
        weight = self._address(self._watch(fields["_parameters"]), "weight", (size,))
        return weight, self._bias(fields, size) if shape.centers else 0, 0

    def layer(self, module: Any, classes: LayerClasses, shape: Any, hidden: int) -> Row:
        """In the order of a row of the kernels. `shape` is their `Shape`."""

        def absent(part: Any) -> Row:
            _require(part is None)
            return 0, 0, 0

        parts = self.parts(module, classes.layer)
        attention, mlp = (
            self.parts(parts.get("self_attn"), classes.attention),
            self.parts(parts.get("mlp"), classes.mlp),
        )
        self.fields(mlp.get("act_fn"), *(kind for kind, name in _ACTIVATIONS.items() if name == shape.activation))
        for parent in (parts, self.parts(attention.get("router"), HeadRouter)):
            dropout = self.fields(parent.get("dropout"), nn.Dropout)
            _require(not (dropout["training"] and dropout["p"]))
        queries, keys, gate = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim, mlp.get("gate_proj")
        head_norms = [
            self.norm(own, classes, shape, shape.head_dim) if shape.qk_norm else absent(own)
            for own in map(attention.get, ("q_norm", "k_norm"))
        ]
        found = [
            self.norm(parts.get("input_layernorm"), classes, shape, hidden),
            self.linear(attention.get("q_proj"), queries, hidden),
            self.linear(attention.get("k_proj"), keys, hidden),
            self.linear(attention.get("v_proj"), keys, hidden),
            *head_norms,
            self.linear(attention.get("o_proj"), hidden, queries),
            self.norm(parts.get("post_attention_layernorm"), classes, shape, hidden),
            self.linear(gate, shape.inner, hidden) if shape.is_gated else absent(gate),
            self.linear(mlp.get("up_proj"), shape.inner, hidden),
            self.linear(mlp.get("down_proj"), hidden, shape.inner),
        ]
        return *(address for own in found for address in own[:2]), *(own[2] for own in found)

    def hold(self) -> Held | None:
        """The storages behind the addresses, or None if anything has changed since those were found."""
        if list(map(dict_version, self._dicts)) != self._versions or any(self._hooks):
            return None
        if list(map(type, map(_FOLLOW, self._modules))) != self._kinds:
            return None
        try:
            tensors = list(map(getitem, self._owners, self._names))
            if quantized := list(map(itemgetter("weight"), self._int8_owners)):
                fields: list[Any] = list(map(vars, quantized))
                if list(zip(map(type, quantized), map(dict_version, fields), strict=True)) != self._int8_marks:
                    return None
                tensors += chain(*map(_INT8_PARTS, fields))
            if not _PLAIN_TENSORS.issuperset(map(type, tensors)):
                return None
            held = list(map(torch.Tensor.untyped_storage, tensors))
        except (KeyError, RuntimeError):  # another thread has just removed one, or one has become sparse
            return None
        is_same = (
            list(map(torch.Tensor.data_ptr, tensors)) == self._addresses and list(map(_SIZE, tensors)) == self._sizes
        )
        return held if is_same and all(map(torch.Tensor.is_contiguous, tensors)) else None


class Addresses:
    """What a model remembers of its weights for the kernels. A copy of it remembers nothing."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[Any, _Weights]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Addresses, ()

    def find(
        self, name: str, module: nn.Module, dtype: torch.dtype, form: Any, walk: Callable[[_Weights], list[Row]]
    ) -> tuple[_Weights, Held] | None:
        """For a part of the model, whose rows `walk` gives and which depend on `form`. None if it does not suit."""
        known, key = self._known, (id(module), dtype, form)
        last, weights = known.get(name, (None, None))
        if weights is not None and last == key and (held := weights.hold()) is not None:
            return weights, held
        known.pop(name, None)
        weights = _Weights(dtype, lambda module: known.pop(name, None))
        try:
            weights.rows = walk(weights)
        except UnsuitedError:
            return None
        if (held := weights.hold()) is None:
            return None
        known[name] = key, weights
        return weights, held


@cache
def _import_kernels() -> Any:
    try:
        kernels = importlib.import_module(_KERNELS)
    except Exception as error:  # whatever is wrong with them, the model can run without
        if getattr(error, "name", None) not in ("strata", "strata.kernels", "strata.kernels.cpu", _KERNELS):
            warnings.warn(f"Strata's CPU kernels cannot be loaded, so plain torch runs: {error}", stacklevel=2)
        return None
    return kernels if kernels.INTERFACE == KERNEL_INTERFACE else None


def find_kernels(device: torch.device, dtype: torch.dtype, tokens: int, needs: Needs = _LAYERS) -> Any:
    """The kernels, if they are installed, switched on, and suit a step of this many tokens. Otherwise None."""
    if device.type != "cpu" or dtype not in (torch.float32, torch.bfloat16) or os.environ.get("STRATA_KERNELS") == "0":
        return None
    kernels = _import_kernels()
    return kernels if kernels is not None and kernels.takes(dtype, tokens, needs) else None


def _has_function_mode() -> bool:
    """But for our own. A default device is such a mode too, but it only places new tensors."""
    return any(type(mode) not in (DeviceContext, _Products) for mode in _get_current_function_mode_stack())


@cache
def _unknown_fields(kind: Any) -> list[tuple[str, Any]]:
    """The name and default of each field of this class of config that neither list has."""
    known = IMPLEMENTED_FIELDS | OUTSIDE_FIELDS | {field.name for field in dataclasses.fields(PreTrainedConfig)}
    return [(field.name, field.default) for field in dataclasses.fields(kind) if field.name not in known]


def _is_watched() -> bool:
    return bool(
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch.is_autocast_enabled("cpu")
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or (torch._C._len_torch_function_stack() and _has_function_mode())
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def _kernels_for(states: torch.Tensor) -> Any:
    """For whole modules. They have yet to say whether they take the step."""
    if _is_watched() or torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return None
    if type(states) is not torch.Tensor or not states.numel():
        return None
    return find_kernels(states.device, states.dtype, 1, frozenset())


@by_fields
def _shape(config: StrataConfig) -> Any:
    """The kernels' `Shape`, or None if the config sets a field that they do not know."""
    if any(getattr(config, name) != default for name, default in _unknown_fields(cast(Any, type(config)))):
        return None
    return _import_kernels().Shape(
        inner=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_size,
        centers=config.norm_type == "layer",
        eps=config.norm_eps,
        qk_norm=config.qk_norm,
        is_gated=config.gated_mlp,
        activation="silu" if config.hidden_act in ("silu", "swish") else "gelu_tanh",
        sinks=0,
    )


def _form(shape: Any, size: int) -> Any:
    """What the weights are checked against. One set of them serves every plan."""
    return shape._replace(sinks=0), size


def _zeros(batch: int, heads: int, slots: int, size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros(batch, heads, slots, size, dtype=dtype, device="cpu")


class _Room:
    """A table of the kernels for some layers of a cache. It serves until anything else replaces one of their stores."""

    def __init__(self, key: Any, caches: Sequence[StrataCacheLayer], table: Any) -> None:
        self.key, self.table = key, table
        self._stores = [store for layer in caches for part in layer.parts for store in part.stores]
        self._limits = [store.room for store in self._stores]
        self._note_stores()

    def _note_stores(self) -> None:
        self._tokens = min(self._limits)
        states = list(chain(*map(_STATES, self._stores)))
        self._states, self._addresses = list(map(weakref.ref, states)), list(map(torch.Tensor.data_ptr, states))

    def is_current(self) -> bool:
        states = list(chain(*map(_STATES, self._stores)))
        if any(map(_EVICTED, self._stores)):
            return False
        return (
            all(map(is_, states, map(_FOLLOW, self._states)))
            and list(map(torch.Tensor.data_ptr, states)) == self._addresses
        )

    def make_room(self, tokens: int) -> None:
        """Grow the stores if they are full. That takes a fraction of the time of a new table."""
        if tokens <= self._tokens:
            return
        zeros = cache(_zeros)
        for number, store in enumerate(self._stores):
            if tokens > self._limits[number]:
                store.grow(zeros)
                self._limits[number] = store.room
        self.table.move_stores(map(_STATES, self._stores))
        self._note_stores()


_rooms: weakref.WeakKeyDictionary[StrataCacheLayer, _Room] = weakref.WeakKeyDictionary()  # by their first layer


class _Plan:
    """A layout as the kernels take it, for heads of one size."""

    def __init__(self, layout: Plan, head_dim: int, dtype: torch.dtype) -> None:
        self.layout, self.head_dim, self.dtype = layout, head_dim, dtype
        self.groups = [layout.groups(index) for index in range(len(layout.heads))]
        self.coder: Coder | None = None
        self._needs: Needs = frozenset({"attention"})
        if layout.quantizer is not None:
            self.coder = find_coder(layout.quantizer, head_dim, torch.device("cpu"), dtype)
            self._centers = self.coder.centers.contiguous()
            widths = {bits for groups in self.groups for group in groups for bits in group.bits or ()}
            own = {(bits, head_dim) for bits in widths} if self.coder.is_calibrated else {"rotation", *widths}
            self._needs |= {"low-bit", *own}
        self._evicts = layout.intact_tokens is not None
        self._described: dict[int, Any] = {}

    def needs(self, step: Step) -> Needs:
        return self._needs | {"sparse"} if step.threshold else self._needs

    def writes(self, cache: StrataCacheLayer | None) -> tuple[bool, bool]:
        """Whether the kernels store global heads, and local ones. Only torch keeps what a recording ring evicts."""
        records = cache is not None and cache.record_past and self._evicts
        return cache is not None and not (records and self.coder), cache is not None and not records

    def settings(self, kernels: Any, step: Step, cache: StrataCacheLayer | None) -> tuple[Any, ...]:
        """The last arguments of a pass of either kind."""
        codes = self.coder and kernels.Codes(None if self.coder.is_calibrated else self.coder.rotation)
        sparse = kernels.Sparse(step.threshold, step.tally is not None) if step.threshold else None
        return step.starts, step.ends, *self.writes(cache), codes, sparse

    def _codecs(self, index: int, group: HeadGroup) -> Sequence[Any]:
        return self.coder.codecs(index, group) if self.coder else ()

    def _describe(self, kernels: Any, index: int) -> Any:
        """The kernels' `Layer`, with no weights and no stores."""

        def translate(codec: Any) -> Any:
            if not hasattr(codec, "basis"):
                return kernels.Codec(codec.levels)
            calibrated = kernels.Calibrated(codec.basis, codec.inverse, codec.means, codec.turns)
            return kernels.Codec(codec.codec.levels, calibrated)

        groups = self.groups[index]
        places = {head: place for place, group in enumerate(groups) for head in group.heads}
        heads = [
            kernels.Heads(group.window, (), (), group.exact, list(map(translate, self._codecs(index, group))))
            for group in groups
        ]
        centers = self._centers[index].data_ptr() if self.coder else 0
        return kernels.Layer((), [places[head] for head in sorted(places)], heads, centers)

    def _reserve(self, kernels: Any, index: int, weights: Row, cache: StrataCacheLayer | None, step: Step) -> Any:
        """The kernels' `Layer`, with room in its stores for the step."""
        layer = self._described.get(index) or self._described.setdefault(index, self._describe(kernels, index))
        if cache is None:
            return layer._replace(weights=weights)
        filled = []
        for heads, part in zip(layer.groups, cache.parts, strict=True):
            exact = Form(len(step.ends), len(part.group.heads), self.head_dim, self.dtype, torch.device("cpu"))
            tiers = zip(part.stores, store_forms(self.layout, part.group, max(step.ends), exact), strict=True)
            states, *rows = (store.reserve(*tier) for store, tier in tiers)
            filled.append(heads._replace(exact=states, quantized=rows[0] if rows else ()))
            for store in () if cache.record_past else part.stores:
                store.evicted = []
        return layer._replace(weights=weights, groups=filled)

    def table(self, kernels: Any, first: int, rows: list[Row], caches: Sequence[StrataCacheLayer], step: Step) -> Any:
        """For a layer with each of these `rows` of weights, from the `first` on. `caches` has theirs, or is empty."""
        key = self, rows, len(step.ends), torch.is_inference_mode_enabled()
        if caches and (room := _rooms.get(caches[0])) is not None and room.key == key and room.is_current():
            room.make_room(max(step.ends))
            return room.table
        each: Sequence[StrataCacheLayer | None] = caches or [None] * len(rows)
        pairs = enumerate(zip(rows, each, strict=True), first)
        table = kernels.tabulate([self._reserve(kernels, index, *pair, step) for index, pair in pairs])
        if caches:
            _rooms[caches[0]] = _Room(key, caches, table)
        return table

    def store_rest(self, index: int, states: States, step: Step, cache: StrataCacheLayer) -> None:
        """Store what the kernels did not, from the keys and values that they left."""
        writes = self.writes(cache)
        for part in cache.parts:
            if not writes[part.group.window is not None]:
                new = [own[:, part.group.heads].to(self.dtype) for own in states]
                add_states(new, step, part.group, part, self._codecs(index, part.group))


_find_plan = lru_cache(maxsize=8)(_Plan)


def run_layers(
    addresses: Addresses,
    layers: nn.ModuleList,
    classes: LayerClasses,
    config: StrataConfig,
    hidden_states: torch.Tensor,
    step: Step,
    rotation: Rotation | None,
    cache: StrataCache | None,
    on_input: Callable[[torch.Tensor], None] | None,
) -> torch.Tensor | None:
    """The last layer's output, with the cache written. None, with nothing changed, if torch must run the layers.

    `on_input` is shown each layer's input. All states are in the caller's columns, and compact only in the kernels.
    """
    if (kernels := _kernels_for(hidden_states)) is None or (shape := _shape(config)) is None:
        return None
    (batch, width, hidden), dtype, layout = hidden_states.shape, hidden_states.dtype, step.plan
    if step.breaks or layout.cache_dtype or (rotation is not None and rotation[0].shape[-1] * 2 != shape.head_dim):
        return None
    if layout.quantizer and layout.quantizer.shape != (len(layout.heads), shape.kv_heads, shape.head_dim):
        return None

    def walk(weights: _Weights) -> list[Row]:
        return [weights.layer(own, classes, shape, hidden) for own in weights.parts(layers, nn.ModuleList).values()]

    found = addresses.find("layers", layers, dtype, _form(shape, hidden), walk)
    if found is None or len(rows := found[0].rows) != len(layout.heads):
        return None
    shape = shape._replace(sinks=layout.sinks)
    plan, caches = _find_plan(layout, shape.head_dim, dtype), [] if cache is None else cache.layers
    if not kernels.takes(dtype, batch * width, found[0].needs | plan.needs(step)):
        return None
    shape = shape._replace(has_int8=True) if "int8" in found[0].needs else shape

    table, first = plan.table(kernels, 0, rows, caches, step), caches[0] if caches else None
    angles = rotation and [step.compact(part, dim=2) for part in rotation]
    run = kernels.Pass(shape, step.compact(hidden_states), angles, *plan.settings(kernels, step, first))
    if on_input is None and (first is None or all(plan.writes(first))):
        run.run(table)
    else:
        for index in range(len(rows)):
            if on_input is not None:
                on_input(step.restore(run.hidden.to(dtype, copy=True)))
            run.run(table, index, 1)
            if caches:
                plan.store_rest(index, [run.keys.transpose(1, 2), run.values.transpose(1, 2)], step, caches[index])
    if step.tally is not None and step.threshold:
        step.tally.add(*run.attention.tally())
    return step.restore(run.hidden.to(dtype))


def run_attention(
    query: torch.Tensor, states: States, step: Step, cache: StrataCacheLayer | None, index: int, scoring: Scoring | None
) -> torch.Tensor | None:
    """As `run_layers`, for the attention of a layer that is otherwise torch's. All columns are compact."""
    if _is_watched():
        return None
    with torch._C.DisableTorchFunction():  # or `_Products` would be asked about every shape and address
        return _run_attention(query, states, step, cache, index, scoring)


def _run_attention(
    query: torch.Tensor, states: States, step: Step, cache: StrataCacheLayer | None, index: int, scoring: Scoring | None
) -> torch.Tensor | None:
    (keys, values), layout, (softcap, sink_logits) = states, step.plan, scoring or Scoring()
    (batch, heads, width, head_dim), kv_heads = query.shape, len(layout.heads[index])
    if layout.cache_dtype or (cache is not None and any(part.is_shared for part in cache.parts)):
        return None
    for own, count in ((query, heads), (keys, kv_heads), (values, kv_heads)):
        form = torch.Tensor, query.dtype, True, (len(step.ends), count, step.width, head_dim)
        if (type(own), own.dtype, own.is_cpu, own.shape) != form:
            return None
    if heads % kv_heads or (scoring is not None and layout.quantizer and layout.quantizer.centers):
        return None  # only a plain softmax does not notice that centers were taken from the keys
    sinks = 0 if layout.layers[index].window else layout.sinks
    key = run_attention, query.shape, query.dtype, kv_heads, sinks, softcap, sink_logits is None, cache is None
    if key not in step.shared:
        step.shared[key], tokens = None, batch * width
        if (kernels := find_kernels(query.device, query.dtype, 1, frozenset())) is not None:
            plan = _find_plan(layout, head_dim, query.dtype)
            if kernels.takes(query.dtype, tokens, plan.needs(step) | ({"scores"} if scoring else set())):
                settings = kv_heads, sinks, softcap, sink_logits is not None, *plan.settings(kernels, step, cache)
                step.shared[key] = kernels, plan, kernels.AttentionPass(query, *settings)
    if step.shared[key] is None:
        return None
    kernels, plan, run = step.shared[key]
    output = run.run(query, keys, values, sink_logits, plan.table(kernels, index, [()], [cache] if cache else [], step))
    if cache is not None:
        plan.store_rest(index, [run.keys, run.values], step, cache)
    if step.tally is not None and step.threshold:
        step.tally.add(*run.attention.tally())
    return output


class _Products(TorchFunctionMode):
    """Takes `F.linear` from torch where the kernels are quicker. No module is changed, and no other thread notices."""

    def __init__(self, kernels: Any) -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs:
            with suppress(UnsuitedError):
                return self._linear(*args)
        return func(*args, **kwargs or {})

    def _linear(self, inputs: Any, weight: Any, bias: Any = None) -> torch.Tensor:
        _require(type(inputs) is torch.Tensor and inputs.is_cpu and inputs.layout == torch.strided)
        _require(inputs.numel() and inputs.ndim and weight.ndim == 2)
        dtype, shape, kernels = inputs.dtype, (weight.shape[0], inputs.shape[-1]), self._kernels
        if _is_int8(weight):
            (address, scales), needs = (_address_of(*own) for own in _int8_parts(weight, *shape)), _LAYERS | {"int8"}
        else:
            _require(kernels.outruns_torch(dtype, weight.numel()))
            address, scales, needs = _address_of(weight, dtype, shape), 0, _LAYERS
        offsets = 0 if bias is None else _address_of(bias, dtype, shape[:1])
        _require(not _is_watched() and kernels.takes(dtype, inputs.numel() // shape[1], needs))
        return kernels.linear(inputs, shape[0], address, offsets, scales)


def taking_products(like: torch.Tensor, dtype: torch.dtype, size: int) -> AbstractContextManager[Any]:
    """A block for layers that are otherwise torch's. `like` has a vector for each token, whose state has `size`."""
    if _is_watched() or like.shape[:-1].numel() * (size * dtype.itemsize) ** 2 < _WORTH_A_MODE:
        return nullcontext()
    kernels = find_kernels(like.device, dtype, 1, frozenset())
    return _Products(kernels) if kernels is not None and kernels.outruns_torch(dtype, size**2) else nullcontext()


def run_norm(
    addresses: Addresses, module: nn.Module, classes: LayerClasses, config: StrataConfig, states: torch.Tensor
) -> torch.Tensor:
    """`module(states)` for the final norm, by the kernels if they can."""
    if (kernels := _kernels_for(states)) is None or (shape := _shape(config)) is None:
        return module(states)
    size = states.shape[-1]
    found = addresses.find(
        "norm", module, states.dtype, _form(shape, size), lambda own: [own.norm(module, classes, shape, size)]
    )
    if found is None or not kernels.takes(states.dtype, states.numel() // size, _LAYERS):
        return module(states)
    return kernels.norm(states, *found[0].rows[0][:2], shape.centers, shape.eps)


def run_linear(addresses: Addresses, module: nn.Module, states: torch.Tensor) -> torch.Tensor:
    """Likewise for the output head."""
    if (kernels := _kernels_for(states)) is None or type(module) is not nn.Linear:
        return module(states)
    sizes = module.out_features, states.shape[-1]
    found = addresses.find("head", module, states.dtype, sizes, lambda own: [own.linear(module, *sizes)])
    if found is None or not kernels.takes(states.dtype, states.numel() // sizes[1], found[0].needs):
        return module(states)
    return kernels.linear(states, sizes[0], *found[0].rows[0])
