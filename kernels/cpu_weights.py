"""The addresses of a model's weights, for the CPU kernels, once it is clear that every module is as it was built.

Anything may have changed since the last token, and by then the weights have pushed all else out of the processor's
caches. So what was found is remembered, and each token checks it in a few flat loops that `map` keeps out of the
interpreter.
"""

import weakref
from collections.abc import Callable
from itertools import chain
from operator import attrgetter, getitem, itemgetter
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._C._dynamo.guards import dict_version
from transformers.activations import ACT2FN

from strata.kernels.cpu.decoder import Shape
from strata.kernels.cpu.readiness import Needs

ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_ACTIVATION_CLASSES = {
    "silu": (type(ACT2FN["silu"]), type(ACT2FN["swish"])),
    "gelu_tanh": (type(ACT2FN["gelu_pytorch_tanh"]),),
}
_PLAIN_TENSORS = {torch.Tensor, nn.Parameter}
_SIZE, _FOLLOW, _INT8_PARTS = attrgetter("dtype", "nbytes"), weakref.ref.__call__, itemgetter("qdata", "scale")

Row = tuple[int, ...]  # addresses, with 0 where a module has no such tensor
Held = list[Any]  # the storages behind the addresses, which another thread could otherwise free during the step
Modules = dict[str, Any]  # by name

LAYERS: Needs = frozenset({"layers"})


class LayerClasses(NamedTuple):
    """The modules whose work the kernels know. Remote code has its own copies of these classes."""

    layer: type[nn.Module]
    attention: type[nn.Module]
    router: type[nn.Module]
    mlp: type[nn.Module]
    rms_norm: type[nn.Module]


class UnsupportedError(Exception):
    """A part of the model is not what the kernels take it for. The message says which."""


def address_of(name: str, tensor: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    if type(tensor) not in _PLAIN_TENSORS:
        raise UnsupportedError(f"{name} holds a {type(tensor).__name__}, and not a plain tensor")
    is_alike = (tensor.dtype, tensor.shape, tensor.is_cpu, tensor.layout) == (dtype, shape, True, torch.strided)
    # Sharded training frees a weight's storage, and leaves its shape.
    if not (is_alike and tensor.is_contiguous() and tensor.data_ptr()):
        raise UnsupportedError(f"{name} holds no contiguous {dtype} tensor of shape {shape} on the CPU")
    return tensor.data_ptr()


def is_int8(weight: Any) -> bool:
    return type(weight).__name__ == "Int8Tensor" and type(weight).__module__.startswith("torchao.")


def int8_parts(name: str, weight: Any, outputs: int, inputs: int) -> list[tuple[Any, torch.dtype, tuple[int, int]]]:
    """Its integers and scales, each with the dtype and shape that it must have."""
    fields = vars(weight)
    if list(fields.get("block_size", ())) != [1, inputs]:
        raise UnsupportedError(f"{name} does not have one int8 scale for each row")
    if fields.get("act_quant_kwargs") is not None or fields.get("act_pre_scale") is not None:
        raise UnsupportedError(f"{name} quantizes or scales its inputs")
    return [(fields.get("qdata"), torch.int8, (outputs, inputs)), (fields.get("scale"), torch.float32, (outputs, 1))]


def _absent(parent: Modules, name: str) -> Row:
    if parent.get(name) is not None:
        raise UnsupportedError(f"it has a {name}, which the config does not")
    return 0, 0, 0


class Weights:
    """Finds the addresses of modules' tensors, and notes all that they rest on. It keeps no module or tensor alive.

    A module is given as its `name` among those of its `parent`.
    """

    def __init__(self, dtype: torch.dtype, on_loss: Callable[[Any], object]) -> None:
        self.dtype, self._on_loss = dtype, on_loss
        self.rows: list[Row] = []
        self.needs = LAYERS
        self._modules: list[Any] = []
        self._kinds: list[type] = []
        self._hooks: list[Any] = []
        self._dicts: list[dict[str, Any]] = []
        self._versions: list[int] = []
        self._owners: list[dict[str, Any]] = []  # each has a tensor under one of the keys
        self._keys: list[str] = []
        self._int8_owners: list[dict[str, Any]] = []  # each has a weight of torchao's, which has two tensors
        self._int8_marks: list[tuple[type, int]] = []
        # Of all those tensors, with torchao's last.
        self._sizes: list[tuple[torch.dtype, int]] = []
        self._addresses: list[int] = []

    def _watch(self, mapping: dict[str, Any]) -> dict[str, Any]:
        self._dicts.append(mapping)
        self._versions.append(dict_version(mapping))
        return mapping

    def fields(self, parent: Modules, name: str, *kinds: type[nn.Module]) -> dict[str, Any]:
        """Of a module that does just what one of these classes says."""
        module = parent.get(name)
        if type(module) not in kinds:
            raise UnsupportedError(f"{name} was replaced by a {type(module).__module__}.{type(module).__name__}")
        fields = self._watch(vars(module))
        hooks = [fields["_forward_hooks"], fields["_forward_pre_hooks"]]
        if any(hooks):
            raise UnsupportedError(f"{name} has a hook")
        if "forward" in fields:
            raise UnsupportedError(f"{name} has a patched forward")
        self._modules.append(weakref.ref(module, self._on_loss))
        self._kinds.append(type(module))
        self._hooks += hooks
        return fields

    def _children(self, parent: Modules, name: str, kind: type[nn.Module]) -> Modules:
        return self._watch(self.fields(parent, name, kind)["_modules"])

    def _note(self, place: int, name: str, tensor: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
        address = address_of(name, tensor, dtype, shape)
        self._sizes.insert(place, _SIZE(tensor))
        self._addresses.insert(place, address)
        return address

    def _address(self, name: str, owner: dict[str, Any], key: str, shape: tuple[int, ...]) -> int:
        self._owners.append(owner)
        self._keys.append(key)
        return self._note(len(self._owners) - 1, name, owner.get(key), self.dtype, shape)

    def _int8(self, name: str, owner: dict[str, Any], outputs: int, inputs: int) -> list[int]:
        """The addresses of the integers and of their scales."""
        weight = owner["weight"]
        self._int8_owners.append(owner)
        self._int8_marks.append((type(weight), dict_version(vars(weight))))
        self.needs |= {"int8"}
        return [self._note(len(self._sizes), name, *part) for part in int8_parts(name, weight, outputs, inputs)]

    def _bias(self, name: str, fields: dict[str, Any], size: int) -> int:
        owner = fields["_parameters"]
        if "bias" not in owner:  # it may have become a plain attribute, or a buffer
            owner = fields if "bias" in fields else self._watch(fields["_buffers"])
        return 0 if owner.get("bias") is None else self._address(name, owner, "bias", (size,))

    def linear(self, parent: Modules, name: str, outputs: int, inputs: int) -> Row:
        """Of the weight, the bias and any scales."""
        fields = self.fields(parent, name, nn.Linear)
        owner = self._watch(fields["_parameters"])
        if is_int8(owner.get("weight")):
            weight, scales = self._int8(name, owner, outputs, inputs)
        else:
            weight, scales = self._address(name, owner, "weight", (outputs, inputs)), 0
        return weight, self._bias(name, fields, outputs), scales

    def norm(self, parent: Modules, name: str, classes: LayerClasses, shape: Shape, size: int) -> Row:
        fields = self.fields(parent, name, nn.LayerNorm if shape.centers else classes.rms_norm)
        if fields.get("eps") != shape.eps:
            raise UnsupportedError(f"{name} has another eps than the config")
        weight = self._address(name, self._watch(fields["_parameters"]), "weight", (size,))
        return weight, self._bias(name, fields, size) if shape.centers else 0, 0

    def _layer(self, layer: Any, classes: LayerClasses, shape: Shape, hidden: int) -> Row:
        """In the order of a row of the kernels."""
        parts = self._children({"it": layer}, "it", classes.layer)
        attention = self._children(parts, "self_attn", classes.attention)
        mlp = self._children(parts, "mlp", classes.mlp)
        self.fields(mlp, "act_fn", *_ACTIVATION_CLASSES[shape.activation])
        for parent in (parts, self._children(attention, "router", classes.router)):
            dropout = self.fields(parent, "dropout", nn.Dropout)
            if dropout["training"] and dropout["p"]:
                raise UnsupportedError("dropout is active. Call model.eval()")
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        head_norms = [
            self.norm(attention, name, classes, shape, shape.head_dim) if shape.qk_norm else _absent(attention, name)
            for name in ("q_norm", "k_norm")
        ]
        found = [
            self.norm(parts, "input_layernorm", classes, shape, hidden),
            self.linear(attention, "q_proj", queries, hidden),
            self.linear(attention, "k_proj", keys, hidden),
            self.linear(attention, "v_proj", keys, hidden),
            *head_norms,
            self.linear(attention, "o_proj", hidden, queries),
            self.norm(parts, "post_attention_layernorm", classes, shape, hidden),
            self.linear(mlp, "gate_proj", shape.inner, hidden) if shape.is_gated else _absent(mlp, "gate_proj"),
            self.linear(mlp, "up_proj", shape.inner, hidden),
            self.linear(mlp, "down_proj", hidden, shape.inner),
        ]
        return *(address for part in found for address in part[:2]), *(part[2] for part in found)

    def layers(self, parent: Modules, name: str, classes: LayerClasses, shape: Shape, hidden: int) -> list[Row]:
        rows = []
        for number, layer in self._children(parent, name, nn.ModuleList).items():
            try:
                rows.append(self._layer(layer, classes, shape, hidden))
            except UnsupportedError as error:
                raise UnsupportedError(f"in layer {number}, {error}") from None
        return rows

    def hold(self) -> Held | None:
        """The storages behind the addresses, or None if anything has changed since those were found."""
        if list(map(dict_version, self._dicts)) != self._versions or any(self._hooks):
            return None
        if list(map(type, map(_FOLLOW, self._modules))) != self._kinds:
            return None
        try:
            tensors = list(map(getitem, self._owners, self._keys))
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


def find_weights(
    known: dict[str, Any], name: str, module: nn.Module, dtype: torch.dtype, form: Any, walk: Callable[..., list[Row]]
) -> tuple[Weights, Held]:
    """For a part of the model, whose rows `walk(weights, parent, name)` gives and which depend on `form`.

    `known` has what was last found under each `name`.
    """
    key = id(module), dtype, form
    last, weights = known.get(name, (None, None))
    held = weights.hold() if last == key else None
    if held is not None:
        return weights, held
    known.pop(name, None)
    weights = Weights(dtype, lambda module: known.pop(name, None))
    weights.rows = walk(weights, {name: module}, name)
    held = weights.hold()
    if held is None:
        raise UnsupportedError("another thread is changing the weights")
    known[name] = key, weights
    return weights, held
