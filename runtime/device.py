"""The device and the dtype that a model is measured in."""

import torch

from strata.convert.weights import is_quantized
from strata.errors_strata import StrataError
from strata.kernels.lookup import find_kernels

_LONG_STEP = 1024  # tokens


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


def measuring_dtype(stored: torch.dtype, device: torch.device, chosen: torch.dtype | None) -> torch.dtype:
    """For a Strata model. On a CPU only the kernels are quick in half precision, and they take only bfloat16."""
    if chosen is not None or device.type != "cpu" or stored.itemsize >= 4:
        return chosen or stored
    is_quick = stored == torch.bfloat16 and find_kernels(device, stored, _LONG_STEP) is not None
    return stored if is_quick else torch.float32


def place(
    model: torch.nn.Module, device: torch.device, chosen_dtype: torch.dtype | None, keeps_bfloat16: bool = False
) -> None:
    """Most CPUs are many times slower in half precision, so there it is widened, unless the user chose it.

    `keeps_bfloat16` is for a Strata model in a job that needs neither torch's speed nor differences of tiny losses.
    """
    stored = next(model.parameters()).dtype
    if stored == torch.float64 and not _has_float64(device):
        raise StrataError(f"The model is in float64, which {device.type} lacks. Pass --dtype float32, or --device cpu.")
    model.to(device)
    is_kept = keeps_bfloat16 and measuring_dtype(stored, device, chosen_dtype) == stored
    if chosen_dtype is None and device.type == "cpu" and stored.itemsize < 4 and not (is_kept or is_quantized(model)):
        model.to(torch.float32)
