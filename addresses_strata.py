"""Where the weights of some modules lie, if every module and tensor is as the model built it.

Anything may have changed since the last token, so this runs for each, and with cold processor caches. Hence it takes
one part of all layers at a time, in loops that `map` keeps out of the interpreter.
"""

from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import attrgetter, contains, itemgetter
from typing import Any

import torch
from torch import nn
from transformers.activations import ACT2FN

from .attention_strata import HeadRouter
from .layers_strata import StrataAttention, StrataDecoderLayer, StrataMLP, StrataRMSNorm

_ACTIVATIONS = {
    type(ACT2FN["silu"]): "silu",
    type(ACT2FN["swish"]): "silu",
    type(ACT2FN["gelu_pytorch_tanh"]): "gelu_tanh",
}
_PLAIN_TENSORS = {torch.Tensor, nn.Parameter}
_FORM = attrgetter("dtype", "shape", "is_cpu", "layout")

Column = Sequence[int]  # an address for each module, or 0 where it has no such tensor
Fields = list[dict[str, Any]]  # each module's attributes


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


def _column(tensors: Sequence[Any], dtype: torch.dtype, shape: tuple[int, ...]) -> Column:
    _require(set(map(type, tensors)) <= _PLAIN_TENSORS)
    _require(list(map(_FORM, tensors)).count((dtype, shape, True, torch.strided)) == len(tensors))
    _require(all(map(torch.Tensor.is_contiguous, tensors)))
    addresses = list(map(torch.Tensor.data_ptr, tensors))
    _require(all(addresses))  # sharded training frees a weight's storage, and leaves its shape
    return addresses


def _weights_and_biases(fields: Fields, dtype: torch.dtype, *shape: int) -> tuple[Column, Column]:
    parameters = _each("_parameters", fields)
    weights, biases = _column(_each("weight", parameters), dtype, shape), _each("bias", parameters)
    if not all(map(contains, parameters, repeat("bias"))):  # it may have become a buffer, or a plain attribute
        biases = [
            own["_buffers"].get("bias", own.get("bias")) if bias is None else bias
            for own, bias in zip(fields, biases, strict=True)
        ]
    if not (present := [bias for bias in biases if bias is not None]):
        return weights, [0] * len(fields)
    addresses = iter(_column(present, dtype, shape[:1]))
    return weights, [0 if bias is None else next(addresses) for bias in biases]


def linear_addresses(modules: Sequence[Any], dtype: torch.dtype, outputs: int, inputs: int) -> tuple[Column, Column]:
    """Of the weights, and of the biases."""
    return _weights_and_biases(_fields(modules, nn.Linear), dtype, outputs, inputs)


def layer_addresses(layers: Sequence[Any], shape: Any, hidden: int, dtype: torch.dtype) -> list[tuple[int, ...]]:
    """For each layer, in the order of a row of the kernels. `shape` is their `Shape`."""

    def norm(name: str, parents: Fields, size: int) -> tuple[Column, Column]:
        fields = _fields(_each(name, parents), nn.LayerNorm if shape.centers else StrataRMSNorm)
        _require(_each("eps", fields).count(shape.eps) == len(fields))
        return _weights_and_biases(fields, dtype, size)

    def linear(name: str, parents: Fields, outputs: int, inputs: int) -> tuple[Column, Column]:
        return linear_addresses(_each(name, parents), dtype, outputs, inputs)

    def absent(name: str, parents: Fields) -> tuple[Column, Column]:
        _require(_each(name, parents).count(None) == len(parents))
        return [0] * len(parents), [0] * len(parents)

    parts = _parts(layers, StrataDecoderLayer)
    attention, mlp = _parts(_each("self_attn", parts), StrataAttention), _parts(_each("mlp", parts), StrataMLP)
    _fields(_each("act_fn", mlp), *(kind for kind, name in _ACTIVATIONS.items() if name == shape.activation))
    _require(not any(own["training"] and own["dropout"] for own in _fields(_each("router", attention), HeadRouter)))
    _require(not any(own["training"] and own["p"] for own in _fields(_each("dropout", parts), nn.Dropout)))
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
