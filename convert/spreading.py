"""A model whose layers lie on several devices. accelerate's hooks take the states from one to the next."""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate import dispatch_model
from accelerate.hooks import remove_hook_from_module
from torch import nn

# What belongs to a step or a cache moves itself, layer by layer.
_LEFT_ALONE = ["cache", "past_key_values", "layer_cache", "step", "graph", "memories", "plan"]


def devices_of(module: nn.Module) -> list[torch.device]:
    return list(dict.fromkeys(tensor.device for tensor in (*module.parameters(), *module.buffers())))


def layers_of(model: nn.Module) -> nn.ModuleList:
    """Of any model: its largest list of modules."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda module: sum(weight.numel() for weight in module.parameters()), default=nn.ModuleList())


def _blocks(module: nn.Module, name: str = "") -> Iterator[tuple[str, torch.device]]:
    """The largest modules that are called and lie on one device, with that."""
    devices = devices_of(module)
    if len(devices) == 1 and not isinstance(module, nn.ModuleList) and not hasattr(module, "base_model_prefix"):
        yield name, devices[0]
        return
    for child_name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        yield f"{name}.{child_name}".lstrip("."), tensor.device
    for child_name, child in module.named_children():
        yield from _blocks(child, f"{name}.{child_name}".lstrip("."))


def disconnect(model: Any) -> None:
    """Take the hooks away, so that the model can be moved."""
    if vars(model).pop("hf_device_map", None):
        remove_hook_from_module(model, recurse=True)


def connect(model: Any) -> Any:
    """`model`, with a device map of where its weights lie if that is on several devices. None is moved."""
    disconnect(model)
    if len(devices_of(model)) > 1:
        device_map: dict[str, Any] = {name: str(device) for name, device in _blocks(model)}
        # Beside a main device that is an accelerator, accelerate would take weights on the CPU for offloaded ones.
        main = "cpu" if "cpu" in device_map.values() else model.device
        dispatch_model(model, device_map, main_device=main, skip_keys=_LEFT_ALONE)
    return model
