"""Whether the kernels should take a step, and compiling what it needs before it begins.

A step that has begun to write the cache cannot go back to torch. Each user waits for the first compilation, so it
covers only the kits of kernels, and the widths of codes, that a caller names.
"""

import warnings
from functools import cache

import numba
import torch

from strata.kernels.cpu.codec import compile_readers
from strata.kernels.cpu.compiling import KERNELS, kernel_address
from strata.kernels.cpu.integer_linear import takes_integers
from strata.kernels.cpu.machine import FEATURES, FEW_TOKENS
from strata.kernels.cpu.schedule import prepare_threads

Needs = frozenset[str | int | tuple[int, int]]


def is_faster(dtype: torch.dtype, tokens: int, needs: Needs) -> bool:
    """They leave a long bfloat16 step to torch where that has matrix units, and can use them."""
    if tokens <= FEW_TOKENS:
        return True
    suits_units = ("layers" in needs and "int8" not in needs) or needs == {"attention"}
    return "avx2" in FEATURES and not (dtype == torch.bfloat16 and "amx-bf16" in FEATURES and suits_units)


@cache
def _failures(dtype: torch.dtype) -> list[Exception]:
    return []


@cache
def is_ready(dtype: torch.dtype, needs: Needs) -> bool:
    """Compiles these kits and widths. After one failure, nothing more is tried for that dtype."""
    if numba.config.DISABLE_JIT or _failures(dtype):  # type: ignore[attr-defined]
        return False
    try:
        for need in needs:
            if isinstance(need, str):
                for function in KERNELS.get(need, ()):
                    kernel_address(function, dtype)
            else:
                compile_readers(*need if isinstance(need, tuple) else (need,))
        prepare_threads()
    except Exception as error:
        _failures(dtype).append(error.with_traceback(None))
        cause = f"{type(error).__name__}: {error}"
        warnings.warn(
            f"Strata's CPU kernels cannot be compiled for {dtype}, so plain torch runs. Set STRATA_KERNELS=0 to skip "
            f"the attempt. {cause}",
            stacklevel=2,
        )
        return False
    return True


def why_not(dtype: torch.dtype, tokens: int, needs: Needs) -> str | None:
    """The reason to leave a step of so many `tokens` to torch. The first call that has none has compiled its `needs`.

    Those are widths, or for integer levels pairs of a width and a head size, and the kits "layers", "int8",
    "attention", "sparse", "low-bit", "paged" and "gradients". "scores" is no kit: it says that a softcap or learned
    sinks would keep torch from fusing attention.
    """
    if dtype not in (torch.float32, torch.bfloat16):
        return f"the kernels take float32 and bfloat16, and not {dtype}"
    if "layers" in needs and takes_integers(dtype, tokens):
        needs |= {"pairs"}
    if not is_faster(dtype, tokens, needs):
        return f"on this processor torch is faster for more than {FEW_TOKENS} tokens in {dtype}"
    return why_not_ready(dtype, needs)


def why_not_ready(dtype: torch.dtype, needs: Needs) -> str | None:
    if is_ready(dtype, needs):
        return None
    failures = _failures(dtype)
    return f"the kernels cannot be compiled ({failures[0]})" if failures else "NUMBA_DISABLE_JIT is set"
