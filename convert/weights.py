"""Weights that are not plain files of floats: those of a model in memory, and quantized ones."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate import init_empty_weights
from accelerate.hooks import remove_hook_from_module
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from strata.configuration_strata import StrataConfig
from strata.convert.spreading import connect
from strata.errors_strata import StrataError
from strata.modeling_strata import StrataForCausalLM
from strata.quantization_strata import Calibration

MERGE_FIRST = "Merge a PEFT adapter first: `model.merge_and_unload().save_pretrained(NEW_FOLDER)`."
# What running a model leaves on its modules. It is bound to those very modules, so a copy makes its own.
_LEFT_BY_RUNS = (
    *("_cache", "_compiled_call", "_compiled_call_impl", "_last_compile_config", "hf_device_map"),
    *("_output_capturing_hooks_installed", "_require_grads_hook", "_require_grads_hooks"),
)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """torchao's weights pose as floats, and hold their integers and scales as attributes."""
    return hasattr(tensor, "__tensor_flatten__")


def is_quantized(model: nn.Module) -> bool:
    """torchao's `quantize_` leaves no mark on the model, so the weights are asked too."""
    marked = any(getattr(module, "hf_quantizer", None) is not None for module in model.modules())
    return marked or any(
        _is_wrapper(parameter) or not parameter.is_floating_point() for parameter in model.parameters()
    )


def plain_tensors(tensors: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """A state dict with each quantized weight taken apart into the tensors that hold its bytes."""
    for name, tensor in tensors.items():
        if _is_wrapper(tensor):
            yield from plain_tensors(
                {f"{name}.{part}": getattr(tensor, part) for part in tensor.__tensor_flatten__()[0]}
            )
        elif isinstance(tensor, torch.Tensor):
            yield name, tensor


def keep_unpacked(model: nn.Module) -> None:
    """On some CPUs bitsandbytes repacks 4-bit weights as it runs, which rounds their scales and has no gradient."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            vars(module)["support_avx512bf16_for_cpu"] = False
            module.state_dict()  # which undoes an earlier repacking


def on_installed_code(model: Any) -> Any:
    """`model`, or if its folder's own code is too old to take a plan, the package's model on the same weights."""
    if model.config.model_type != StrataConfig.model_type or hasattr(model.config, "plan"):
        return model
    if getattr(model, "stock", None) is None and is_quantized(model):
        raise StrataError("This quantized model runs its folder's older code. Run `import strata` before loading it.")
    twin, config = shallow_copy(model), StrataConfig.from_dict(model.config.to_dict())
    config.name_or_path = model.name_or_path
    if data := getattr(getattr(model.config, "calibration", None), "data", None):
        config.calibration = Calibration.from_bytes(data)
    if config.is_hosted:
        rebuilt = StrataForCausalLM(config, twin.stock)
    else:
        with torch.device("meta"):
            rebuilt = StrataForCausalLM(config)
        rebuilt.load_state_dict(twin.state_dict(), assign=True)
        rebuilt.tie_weights()
    rebuilt.generation_config = twin.generation_config
    return connect(rebuilt).eval()


def check_in_memory(model: Any) -> PreTrainedModel:
    """The transformers model that `model` is, or that `torch.compile` wrapped in it."""
    model = getattr(model, "_orig_mod", model)
    if getattr(model, "peft_config", None) and any(hasattr(module, "base_layer") for module in model.modules()):
        raise StrataError(f"This model has an adapter that is not part of its weights. {MERGE_FIRST}")
    if not isinstance(model, PreTrainedModel) or model.get_output_embeddings() is None:
        raise StrataError(
            f"A model is a folder, a Hub id, or a causal language model of transformers; got a {type(model).__name__}. "
            "Load it with `AutoModelForCausalLM`."
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise StrataError("Some of this model's weights are offloaded, or were never loaded. Give its folder instead.")
    return on_installed_code(model)


class _SharingTensors(TorchFunctionMode):
    """Under this, a deep copy of a tensor is another view of its storage."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach() if func is torch.Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def _alias(parameter: nn.Parameter) -> torch.Tensor:
    if _is_wrapper(parameter):
        return nn.Parameter(parameter.detach(), parameter.requires_grad)
    return torch.Tensor._make_subclass(type(parameter), parameter.data, parameter.requires_grad)


def _derive_buffers(model: Any) -> None:
    """`model.to(bfloat16)` rounds the rotary frequencies. No file holds them, so a loaded model has them exact."""
    derived = [
        (name, buffer_name)
        for name, module in model.named_modules()
        for buffer_name in module._non_persistent_buffers_set
    ]
    buffers = [getattr(model.get_submodule(name), buffer_name, None) for name, buffer_name in derived]
    if any(buffer is not None and buffer.dtype in (torch.bfloat16, torch.float16) for buffer in buffers):
        with init_empty_weights(include_buffers=False):
            fresh = type(model)._from_config(copy.deepcopy(model.config), dtype=model.dtype)
        exact = dict(fresh.named_buffers(remove_duplicate=False))
        for (name, buffer_name), buffer in zip(derived, buffers, strict=True):
            if buffer is not None and (path := f"{name}.{buffer_name}".lstrip(".")) in exact:
                setattr(model.get_submodule(name), buffer_name, exact[path].to(buffer.device))


def _modules(model: nn.Module) -> list[nn.Module]:
    """With the stock model inside a hosted one, which is not among its modules."""
    return [*model.modules(), *filter(None, [getattr(model, "stock", None)])]


def shallow_copy(model: PreTrainedModel) -> Any:
    """Another model on the same weights, in eval mode and without the caller's hooks. It can be taken apart."""
    memo: dict[int, Any] = {id(parameter): _alias(parameter) for parameter in model.parameters()}
    for fields in map(vars, _modules(model)):
        memo |= {id(fields[name]): type(fields[name])() for name in _HOOKS}
    left = {id(fields[name]) for fields in map(vars, _modules(model)) for name in _LEFT_BY_RUNS if name in fields}
    memo |= dict.fromkeys(left - {id(True), id(False)})
    with _SharingTensors():
        twin = copy.deepcopy(model, memo)
        for parameter in model.parameters():  # bitsandbytes keeps a weight's scales on the parameter
            if not _is_wrapper(parameter):
                vars(memo[id(parameter)]).update(copy.deepcopy(vars(parameter), memo))
    for module in _modules(twin):
        remove_hook_from_module(module)
        for name in _LEFT_BY_RUNS:
            vars(module).pop(name, None)
        if getattr(module, "gradient_checkpointing", False):
            module.gradient_checkpointing = False  # type: ignore[assignment]
    _derive_buffers(twin)
    return connect(twin).eval()
