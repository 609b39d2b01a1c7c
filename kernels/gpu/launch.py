"""The GPU kernels' launches, and what they support."""

import torch
import triton

from strata.kernels.gpu.decode import decode, decode_kernel, decode_operator
from strata.kernels.gpu.prefill import MOST_TOKENS, prefill
from strata.kernels.gpu.stores import write

__all__ = ["IS_INTERPRETED", "decode", "decode_operator", "prefill", "runs_on", "why_not", "write"]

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


def why_not(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, tokens: int) -> str | None:
    """The reason, if the kernels do not take these tensors in rows of at most so many tokens."""
    batch, heads, _, head_dim = query.shape
    if not runs_on(query.device):
        return f"the layer is on {query.device}"
    if not (query.dtype == keys.dtype == values.dtype and query.dtype in _DTYPES):
        return f"attention is in {query.dtype}, or in several dtypes"
    if head_dim > MOST_CHANNELS:
        return f"a head has more than {MOST_CHANNELS} channels"
    if heads > MOST_REPEATS[query.dtype.itemsize] * keys.shape[1]:
        return f"a KV head has more than {MOST_REPEATS[query.dtype.itemsize]} query heads"
    if batch > _MOST_ROWS or tokens >= MOST_TOKENS:
        return f"the step has more than {_MOST_ROWS} rows, or a row has {MOST_TOKENS} tokens"
    return None
