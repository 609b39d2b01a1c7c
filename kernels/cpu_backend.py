"""The CPU kernels as backends: whole layers from raw addresses, or else attention and large linear layers.

They step aside for whatever would watch or change the operators in between: autograd, modes, autocast and tracing.
Whole layers also do for hooks, for any module or tensor that is not as the model built it, and for any field of the
config that they do not know. The model may be remote code, so nothing here asks whether an object is of our class.

This folder must have no `__init__.py`. With one, a Python that starts in the checkout would take it for Hugging Face's
`kernels` package, which transformers imports.
"""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial
from typing import Any, cast

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.modules import module as torch_module
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from transformers import PreTrainedConfig

from strata.attention_strata import AttentionCall, Scoring
from strata.backend_strata import CPU_ATTENTION, CPU_LAYERS, Backend, Request
from strata.configuration_strata import StrataConfig
from strata.kernels.cpu import interface as kernels
from strata.kernels.cpu.machine import HAS_BFLOAT16
from strata.kernels.cpu.readiness import Needs
from strata.kernels.cpu_tables import Tables, find_tables
from strata.kernels.cpu_weights import (
    ACTIVATIONS,
    LAYERS,
    LayerClasses,
    Modules,
    Row,
    UnsupportedError,
    Weights,
    address_of,
    find_weights,
    int8_parts,
    is_int8,
)
from strata.step_strata import Step

# The config's fields that the kernels implement, or step aside for by looking at the modules.
IMPLEMENTED_FIELDS = frozenset({
    "head_modes", "head_windows", "local_window", "sink_tokens",
    "key_bits", "value_bits", "exact_window", "key_centers", "sparse_v_threshold", "head_bits", "calibration",
    "cache_dtype",
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim",
    "position_embedding", "rope_parameters", "norm_type", "norm_eps", "hidden_act", "gated_mlp", "qk_norm",
    "qkv_bias", "output_bias", "mlp_bias", "attention_dropout", "residual_dropout",
})  # fmt: skip
# And those that act outside the layers. Any other field must have its default.
OUTSIDE_FIELDS = frozenset({
    "graph_programs", "graph_state_size", "graph_gate_size", "strata_format", "vocab_size", "max_position_embeddings",
    "tie_word_embeddings", "embedding_dropout", "initializer_range", "use_cache",
    "pad_token_id", "bos_token_id", "eos_token_id", "verdict_reach",
})  # fmt: skip

# A mode costs Python for every operator. One token is worth it from a size of 512. In bfloat16 it takes 1024,
# unless torch has to go through oneDNN, whose calls cost more.
_WORTH_A_MODE = 2**22


def _why_watched() -> str | None:
    """What would miss the operators that the kernels stand for."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return "the step is being compiled, exported or traced"
    if torch.is_grad_enabled():
        return "gradients are enabled"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if torch._C._len_torch_dispatch_stack():
        return "a TorchDispatchMode is active"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "a torch.func transform or forward-mode autograd is active"
    for mode in _get_current_function_mode_stack() if torch._C._len_torch_function_stack() else ():
        if type(mode) not in (DeviceContext, _Products):  # a default device only places new tensors
            return f"the function mode {type(mode).__name__} is active"
    return None


def _check(reason: str | None) -> None:
    if reason:
        raise UnsupportedError(reason)


def _check_modules(states: torch.Tensor) -> None:
    """Refuse to stand in for whole modules, on this input, where anybody could tell."""
    _check(_why_watched())
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise UnsupportedError("a hook is registered for all modules")
    if type(states) is not torch.Tensor or not states.numel():
        raise UnsupportedError(f"the input is empty, or a {type(states).__name__}")


def _why_not_step(request: Request) -> str | None:
    """What neither backend supports."""
    if request.step.is_static:
        return "one token on a static cache is a step for torch.compile"
    if request.step.breaks:
        return "a row holds packed sequences"
    return "the cache is in FP8" if request.step.plan.cache_dtype else None


@cache
def _unknown_fields(kind: Any) -> list[tuple[str, Any]]:
    """The name and default of each field of this class of config that neither list has."""
    known = IMPLEMENTED_FIELDS | OUTSIDE_FIELDS | {field.name for field in dataclasses.fields(PreTrainedConfig)}
    return [(field.name, field.default) for field in dataclasses.fields(kind) if field.name not in known]


def _shape(config: StrataConfig) -> kernels.Shape:
    """What the weights are checked against. One set of them serves every plan, so it has no sinks."""
    fields = vars(config)  # this runs for every token, and a config's attributes are slow
    for name, default in _unknown_fields(cast(Any, type(config))):
        if fields.get(name, default) != default:
            raise UnsupportedError(f"the config sets {name}, which the kernels do not implement")
    heads = fields["num_attention_heads"]
    return kernels.Shape(
        inner=fields["intermediate_size"],
        heads=heads,
        kv_heads=fields["num_key_value_heads"] or heads,
        head_dim=fields["head_dim"] or config.head_size,
        centers=fields["norm_type"] == "layer",
        eps=fields["norm_eps"],
        qk_norm=fields["qk_norm"],
        is_gated=fields["gated_mlp"],
        activation=ACTIVATIONS.get(fields["hidden_act"], ""),
    )


def _count_sparse_v(step: Step, run: kernels.Pass | kernels.AttentionPass) -> None:
    if step.tally is not None and step.plan.sparse_v:
        step.tally.add(*run.attention.tally())


class LayersBackend(Backend):
    """All layers of our own decoder in one native call. It holds their weights for as long as it lives."""

    name = CPU_LAYERS

    def __init__(self, request: Request) -> None:
        super().__init__()
        decoder, step, _, states, dtype, rotation = request
        _check_modules(states)
        shape, (batch, width, hidden) = _shape(decoder.config), states.shape
        if not shape.activation:
            raise UnsupportedError(f"the activation is {decoder.config.hidden_act}, and not SiLU or GELU's tanh form")
        if rotation is not None and rotation[0].shape[-1] * 2 != shape.head_dim:
            raise UnsupportedError("the rotary positions do not cover whole heads")

        walk = partial(Weights.layers, classes=LayerClasses(*decoder.layer_classes), shape=shape, hidden=hidden)
        weights, self._held = find_weights(decoder.dispatcher, "layers", decoder.layers, dtype, (shape, hidden), walk)
        if len(weights.rows) != len(step.plan.layers):
            raise UnsupportedError("the model has another number of layers than its config")
        self._tables = find_tables(step.plan.without_sparse_v, shape.head_dim, dtype)
        _check(kernels.why_not(dtype, batch * width, weights.needs | self._tables.needs(cast(Step, step))))
        self._request, self._rows = request, weights.rows
        self._shape = shape._replace(sinks=step.plan.sinks, has_int8="int8" in weights.needs)

    @classmethod
    def for_step(cls, request: Request) -> Backend | str:
        if request.decoder.stock is not None:
            return "a hosted model runs its source's own layers"
        try:
            return _why_not_step(request) or cls(request)
        except UnsupportedError as error:
            return str(error)

    def run_layers(self, on_input: Callable[[torch.Tensor], None] | None) -> torch.Tensor:
        """All states are in the caller's columns, and compact only in the kernels."""
        _, _, cache, states, dtype, rotation = self._request
        step, tables, caches = cast(Step, self._request.step), self._tables, [] if cache is None else cache.layers
        table, first = tables.table(0, self._rows, caches, step), caches[0] if caches else None
        angles = rotation and [step.compact(part, dim=2) for part in rotation]
        run = kernels.Pass(self._shape, step.compact(states), angles, *tables.settings(step, first))
        if on_input is None and (first is None or all(tables.writes(first))):
            run.run(table)
        else:
            for index in range(len(self._rows)):
                if on_input is not None:
                    on_input(step.restore(run.hidden.to(dtype, copy=True)))
                run.run(table, index, 1)
                if caches:
                    tables.store_rest(
                        index, [run.keys.transpose(1, 2), run.values.transpose(1, 2)], step, caches[index]
                    )
        _count_sparse_v(step, run)
        return step.restore(run.hidden.to(dtype))

    def run_forks(self) -> torch.Tensor:
        """As `run_layers`, for rows with no padding that all continue the cache's only one. Nothing is stored."""
        _, _, cache, states, dtype, rotation = self._request
        assert cache is not None
        step, tables = cast(Step, self._request.step), self._tables
        table = tables.table(0, self._rows, cache.layers, dataclasses.replace(step, starts=step.starts[:1], width=0))
        settings: tuple[Any, ...] = (*tables.settings(step, None), True)
        run = kernels.Pass(self._shape, states, rotation, *settings)
        run.run(table)
        return run.hidden.to(dtype)


def _why_not_layer(call: AttentionCall) -> str | None:
    query, (keys, values), step = call.query, call.states, cast(Step, call.step)
    (_, heads, _, head_dim), kv_heads = query.shape, len(step.plan.heads[call.layer_idx])
    if call.dropout:
        return "dropout is active. Call model.eval()"
    if call.cache is not None and any(part.is_shared for part in call.cache.parts):
        return "another layer shares the keys"
    for tensor, count in ((query, heads), (keys, kv_heads), (values, kv_heads)):
        form = torch.Tensor, query.dtype, True, (len(step.ends), count, step.width, head_dim)
        if (type(tensor), tensor.dtype, tensor.is_cpu, tensor.shape) != form or heads % kv_heads:
            return "queries, keys and values are not plain CPU tensors of one dtype and the plan's shape"
    return None


class AttentionBackend(Backend):
    """The attention of layers that are otherwise torch's. Those of one shape share a pass."""

    name = CPU_ATTENTION

    def __init__(self) -> None:
        super().__init__()
        self._passes: dict[Any, tuple[Tables, kernels.AttentionPass] | str] = {}

    @classmethod
    def for_step(cls, request: Request) -> Backend | str:
        return _why_watched() or _why_not_step(request) or cls()

    def attend(self, call: AttentionCall) -> torch.Tensor:
        found = _why_watched()  # a layer may have begun to
        with torch._C.DisableTorchFunction():  # or `_Products` would be asked about every shape and address
            output = found or _why_not_layer(call) or self._attend(call)
        return self.leave_to_torch(call, output) if isinstance(output, str) else output

    def _prepare(self, call: AttentionCall, sinks: int) -> tuple[Tables, kernels.AttentionPass] | str:
        query, step, (softcap, sink_logits) = call.query, cast(Step, call.step), call.scoring or Scoring()
        batch, _, width, head_dim = query.shape
        tables = find_tables(step.plan.without_sparse_v, head_dim, query.dtype)
        needs: Needs = tables.needs(step) | {"scores"} if call.scoring else tables.needs(step)
        if reason := kernels.why_not(query.dtype, batch * width, needs):
            return reason
        kv_heads, settings = call.states[0].shape[1], tables.settings(step, call.cache)
        return tables, kernels.AttentionPass(query, kv_heads, sinks, softcap, sink_logits is not None, *settings)

    def _attend(self, call: AttentionCall) -> torch.Tensor | str:
        query, (keys, values), _, cache, index, _, scoring = call
        step, sinks, (softcap, sink_logits) = cast(Step, call.step), call.groups[0].sinks, scoring or Scoring()
        key = step.plan, query.shape, query.dtype, keys.shape[1], sinks, softcap, sink_logits is None, cache is None
        prepared = self._passes.get(key) or self._passes.setdefault(key, self._prepare(call, sinks))
        if isinstance(prepared, str):
            return prepared
        tables, run = prepared
        output = run.run(query, keys, values, sink_logits, tables.table(index, [()], [cache] if cache else [], step))
        if cache is not None:
            tables.store_rest(index, [run.keys, run.values], step, cache)
        _count_sparse_v(step, run)
        return output


BACKENDS = {CPU_LAYERS: LayersBackend, CPU_ATTENTION: AttentionBackend}


class _Products(TorchFunctionMode):
    """Takes `F.linear` from torch where the kernels are quicker. No module is changed, and no other thread notices."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs:
            with suppress(UnsupportedError):
                return self._linear(*args)
        return func(*args, **kwargs or {})

    def _linear(self, inputs: Any, weight: Any, bias: Any = None) -> torch.Tensor:
        is_plain = type(inputs) is torch.Tensor and inputs.is_cpu and inputs.layout == torch.strided
        if not (is_plain and inputs.numel() and inputs.ndim and weight.ndim == 2):
            raise UnsupportedError
        dtype, shape, tokens = inputs.dtype, (weight.shape[0], inputs.shape[-1]), inputs.shape[:-1].numel()
        if is_int8(weight):
            address, scales = (address_of("weight", *part) for part in int8_parts("weight", weight, *shape))
        elif kernels.is_faster_than_torch(dtype, weight.numel(), tokens):
            address, scales = address_of("weight", weight, dtype, shape), 0
        else:
            raise UnsupportedError
        offsets = 0 if bias is None else address_of("bias", bias, dtype, shape[:1])
        needs = LAYERS | {"int8"} if scales else LAYERS
        _check(_why_watched() or kernels.why_not(dtype, tokens, needs))
        return kernels.linear(inputs, shape[0], address, offsets, scales)


def patch_linear(like: torch.Tensor, dtype: torch.dtype, size: int) -> AbstractContextManager[Any]:
    """A block for layers that are otherwise torch's. `like` has a vector for each token, whose state has `size`."""
    tokens, itemsize = like.shape[:-1].numel(), 4 if HAS_BFLOAT16 else dtype.itemsize
    if _why_watched() or tokens * (size * itemsize) ** 2 < _WORTH_A_MODE:
        return nullcontext()
    is_faster = kernels.is_faster_than_torch(dtype, size**2, tokens) and not kernels.why_not(dtype, 1, frozenset())
    return _Products() if is_faster else nullcontext()


def run_norm(decoder: Any, states: torch.Tensor) -> torch.Tensor:
    """`decoder.norm(states)`, by the kernels if they can."""
    try:
        _check_modules(states)
        shape, size, classes = _shape(decoder.config), states.shape[-1], LayerClasses(*decoder.layer_classes)

        def walk(weights: Weights, parent: Modules, name: str) -> list[Row]:
            return [weights.norm(parent, name, classes, shape, size)]

        weights, _held = find_weights(decoder.dispatcher, "norm", decoder.norm, states.dtype, (shape, size), walk)
        _check(kernels.why_not(states.dtype, states.numel() // size, LAYERS))
    except UnsupportedError:
        return decoder.norm(states)
    weight, bias, _ = weights.rows[0]
    return kernels.norm(states, weight, bias, shape.centers, shape.eps)


def run_head(decoder: Any, head: nn.Module, states: torch.Tensor) -> torch.Tensor:
    """Likewise `head(states)`."""
    if type(head) is not nn.Linear:
        return head(states)
    try:
        _check_modules(states)
        sizes = outputs, inputs = head.out_features, states.shape[-1]

        def walk(weights: Weights, parent: Modules, name: str) -> list[Row]:
            return [weights.linear(parent, name, outputs, inputs)]

        weights, _held = find_weights(decoder.dispatcher, "lm_head", head, states.dtype, sizes, walk)
        _check(kernels.why_not(states.dtype, states.numel() // inputs, weights.needs))
    except UnsupportedError:
        return head(states)
    return kernels.linear(states, outputs, *weights.rows[0])
