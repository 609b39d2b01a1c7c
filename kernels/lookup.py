"""The CPU kernels for code outside the model, which must not import Numba before it needs them."""

from typing import Any

import torch

from strata.backend_strata import cpu_backends


def find_kernels(
    device: torch.device, dtype: torch.dtype, tokens: int, needs: frozenset[Any] = frozenset({"layers"})
) -> Any:
    """`cpu.interface`, if the kernels are switched on and take a step of so many `tokens`. Otherwise None."""
    found = cpu_backends(device, dtype)
    if isinstance(found, str) or found.kernels.why_not(dtype, tokens, needs):
        return None
    return found.kernels
