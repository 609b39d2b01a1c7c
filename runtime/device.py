"""The devices and the dtype that a model is measured in."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from strata.convert.spreading import connect, devices_of, disconnect, layers_of
from strata.convert.weights import is_quantized
from strata.errors_strata import StrataError
from strata.kernels.lookup import find_kernels
from strata.runtime import memory
from strata.terminal import size

_LONG_STEP = 1024  # tokens
_FOR_WEIGHTS = 0.6  # of a device's free memory. Caches and activations take the rest.


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


_DTYPES = {dtype_name(dtype): dtype for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64)}


def parse_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    """None stands for the dtype that the source is stored in."""
    if dtype is None or dtype == "auto":
        return None
    name = dtype if isinstance(dtype, str) else dtype_name(dtype)
    if name not in _DTYPES:
        raise StrataError(f"--dtype {name} is not supported. Use auto, {', '.join(_DTYPES)}.")
    return _DTYPES[name]


def parse_device(device: str | torch.device | None) -> torch.device:
    """None stands for the accelerator if there is one, and otherwise the CPU."""
    if device is None or device == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise StrataError(f"--device {device} cannot be used ({str(error).splitlines()[0]}). Try cpu.") from error
    return torch.device(device)


def _has_float64(device: torch.device) -> bool:
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def measuring_dtype(
    stored: torch.dtype, device: torch.device, chosen: torch.dtype | None, keeps_bfloat16: bool = True
) -> torch.dtype:
    """On a CPU only the kernels are quick in half precision, and they take only bfloat16."""
    if chosen is not None or device.type != "cpu" or stored.itemsize >= 4:
        return chosen or stored
    is_quick = keeps_bfloat16 and stored == torch.bfloat16 and find_kernels(device, stored, _LONG_STEP) is not None
    return stored if is_quick else torch.float32


def accelerators(first: torch.device) -> list[torch.device]:
    """All devices of its kind."""
    count = 1 if first.type == "cpu" else torch.get_device_module(first).device_count()
    return [first] if count < 2 else [torch.device(first.type, index) for index in range(count)]


def _bytes(module: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.parameters())


def _spread(model: Any, devices: Sequence[torch.device]) -> None:
    """Over the fewest of `devices` that leave room to work, each with a run of layers in proportion to its memory.

    All else lies on the first, so the model takes and returns its tensors there.
    """
    held = Counter[torch.device]()
    for tensor in model.parameters():
        held[tensor.device] += tensor.nbytes
    free, needed = np.array([memory.free_bytes(device) + held[device] for device in devices]), _bytes(model)
    if needed > free.sum():
        raise StrataError(
            f"The weights take {size(needed)}, and {len(devices)} {devices[0].type} devices have "
            f"{size(int(free.sum()))} free. Use --dtype bfloat16, quantized weights, or --device cpu."
        )
    ends = np.cumsum(free[: np.searchsorted(_FOR_WEIGHTS * np.cumsum(free), needed) + 1], dtype=float)
    layers = layers_of(model)
    sizes = np.array(list(map(_bytes, layers)))
    middles = needed - sizes.sum() + np.cumsum(sizes) - sizes / 2
    numbers = np.searchsorted(ends / ends[-1] * needed, middles)
    for index, attention in enumerate(getattr(model.config, "attention_layers", ())):
        if attention.shares is not None:  # it reads that layer's cache
            numbers[index] = numbers[attention.shares]
    for layer, number in zip(layers, numbers, strict=True):
        layer.to(devices[number])
    placed = {id(module) for module in layers.modules()}
    for module in model.modules():
        if id(module) not in placed:
            module._apply(lambda tensor: tensor.to(devices[0]), recurse=False)
    connect(model)


def place(
    model: Any,
    device: torch.device,
    chosen_dtype: torch.dtype | None,
    keeps_bfloat16: bool = False,
    may_spread: bool = False,
) -> None:
    """Most CPUs are many times slower in half precision, so there it is widened, unless the user chose it.

    Args:
        keeps_bfloat16: For a Strata model in a job that needs neither torch's speed nor differences of tiny losses.
        may_spread: Whether other devices may take layers. A model that lies on several then stays as it is.
    """
    stored = next(model.parameters()).dtype
    if stored == torch.float64 and not _has_float64(device):
        raise StrataError(f"The model is in float64, which {device.type} lacks. Pass --dtype float32, or --device cpu.")
    if may_spread and len(devices_of(model)) > 1:
        return
    disconnect(model)
    if may_spread and len(devices := accelerators(device)) > 1 and not is_quantized(model):
        _spread(model, devices)
        return
    model.to(device)
    dtype = measuring_dtype(stored, device, chosen_dtype, keeps_bfloat16)
    if chosen_dtype is None and dtype != stored and not is_quantized(model):
        model.to(dtype)
