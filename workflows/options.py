"""The defaults that jobs share, and the checks of their options."""

import torch

from strata.convert.source import Source
from strata.errors_strata import StrataError
from strata.eval.kv import dtype_name

MAX_DEFAULT_CONTEXT = 8192
# Pretrained heads park spare attention on the first tokens, and go wrong when those are taken away.
DEFAULT_SINKS = 4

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


def check_at_least(flag: str, value: int | None, least: int) -> None:
    if value is not None and (type(value) is not int or value < least):
        raise StrataError(f"{flag} must be a whole number of at least {least}; got {value!r}.")


def choose_context(source: Source, context: int | None) -> int:
    limit = source.config.max_position_embeddings
    if context is not None and context > limit:
        raise StrataError(
            f"--context {context} is past the {limit} positions of {source.location} (max_position_embeddings). "
            f"Use at most {limit}."
        )
    return context or min(limit, MAX_DEFAULT_CONTEXT)


def set_default_window(source: Source, context: int | None = None) -> None:
    """Put the default window and sinks in the source's config. A Strata source has its own, for its own context."""
    if not source.is_strata or context is not None:
        source.config.local_window = max(choose_context(source, context) // 8, 1)
    if not source.is_strata:
        source.config.sink_tokens = DEFAULT_SINKS
