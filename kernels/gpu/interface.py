"""What a model's code may call of the GPU kernels. That code can be older than this package."""

import torch
import triton

from strata.kernels.gpu.decode import decode, decode_kernel, decode_operator
from strata.kernels.gpu.prefill import MOST_TOKENS, prefill
from strata.kernels.gpu.stores import write

__all__ = ["INTERFACE", "IS_INTERPRETED", "decode", "decode_operator", "prefill", "runs_on", "suits", "write"]

INTERFACE = 1  # raised by any change of meaning
IS_INTERPRETED = not isinstance(decode_kernel, triton.JITFunction)  # by TRITON_INTERPRET=1
MOST_CHANNELS = 256
MOST_REPEATS = {2: 32, 4: 16}  # query heads of one KV head, by the bytes of a number
_MOST_ROWS = 65535  # CUDA's limit for a grid's second and third side
# The interpreter has no arithmetic for bfloat16.
_DTYPES = (torch.float32, torch.float16) if IS_INTERPRETED else (torch.float32, torch.float16, torch.bfloat16)


def runs_on(device: torch.device) -> bool:
    """On NVIDIA's GPUs from Ampere on, and in the interpreter."""
    if device.type != "cuda":
        return IS_INTERPRETED and device.type == "cpu"
    return torch.version.hip is None and torch.cuda.get_device_capability(device)[0] >= 8


def suits(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, sinks: int, tokens: int) -> bool:
    """Whether the kernels take these tensors, in rows of at most so many tokens."""
    batch, heads, _, head_dim = query.shape
    if not (query.dtype == keys.dtype == values.dtype and query.dtype in _DTYPES and runs_on(query.device)):
        return False
    fits = head_dim <= MOST_CHANNELS and heads <= MOST_REPEATS[query.dtype.itemsize] * keys.shape[1]
    return fits and batch <= _MOST_ROWS and max(sinks, tokens) < MOST_TOKENS
