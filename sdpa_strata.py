"""Scaled dot-product attention of grouped queries over plain keys and values, by the quickest of torch's operators."""

import threading
from contextlib import AbstractContextManager

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from .step_strata import is_eager_inference
from .stores_strata import States

_MAX_SCORES = 2**22  # that products form at once, if a head has no more. They then stay in the processor's cache.

# Without AMX, torch's fused attention multiplies bfloat16 as slowly as float32. oneDNN's products are twice as fast.
_CAPABILITIES = torch.cpu.get_capabilities()
PREFERS_PRODUCTS = bool(_CAPABILITIES.get("avx512_bf16") and not _CAPABILITIES.get("amx_bf16"))


class _CudnnOff:
    """torch has one switch for all threads. So the first to come turns it off, and the last to leave sets it back."""

    def __init__(self) -> None:
        self._lock, self._callers, self._was_on = threading.Lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._callers:
                self._was_on = torch.backends.cuda.cudnn_sdp_enabled()
                torch.backends.cuda.enable_cudnn_sdp(False)
            self._callers += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._callers -= 1
            if not self._callers:
                torch.backends.cuda.enable_cudnn_sdp(self._was_on)


_cudnn_off = _CudnnOff()


@torch.compiler.assume_constant_result
def _other_backends() -> tuple[str, ...]:
    """The names of SDPA's backends that the user has left on, but for cuDNN."""
    enabled = torch.nn.attention._cur_sdpa_kernel_backends()
    return tuple(backend.name for backend in enabled if backend != SDPBackend.CUDNN_ATTENTION)


def without_cudnn() -> AbstractContextManager[None]:
    """A block in which SDPA does not take cuDNN, which builds a plan for each new shape, and so for every token."""
    if torch.compiler.is_dynamo_compiling():  # which follows only this way of choosing
        return sdpa_kernel([getattr(SDPBackend, name) for name in _other_backends()])
    return _cudnn_off


def fused_attention(
    query: torch.Tensor, states: States, dropout: float, mask: torch.Tensor | None = None, causal: bool = False
) -> torch.Tensor:
    """One fused attention call. `mask` is `[batch or 1, tokens, keys]`.

    Grouped queries share their keys through views: `enable_gqa` copies them on backends that lack it.
    """
    batch, heads, tokens, head_dim = query.shape
    kv_heads = states[0].shape[1]
    group = heads // kv_heads
    mask = None if mask is None else mask[:, None]
    if tokens == 1:
        # A group's heads pose as the queries of one head, so that its keys are read once.
        query, causal = query.reshape(batch, kv_heads, group, head_dim), False
    elif group > 1:
        query = query.reshape(batch * kv_heads, group, tokens, head_dim)
        states = [state.flatten(0, 1)[:, None].expand(-1, group, -1, -1) for state in states]
        if mask is not None and len(mask) > 1:
            mask = mask.repeat_interleave(kv_heads, dim=0)
    keys, values = states
    with without_cudnn():
        output = F.scaled_dot_product_attention(query, keys, values, mask, dropout_p=dropout, is_causal=causal)
    return output.reshape(batch, heads, tokens, head_dim)


def products_are_faster(query: torch.Tensor) -> bool:
    """Whether `attention_by_products` can serve these queries, and in less time than `fused_attention`."""
    if not (PREFERS_PRODUCTS and query.is_cpu and query.dtype == torch.bfloat16 and is_eager_inference()):
        return False
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def attention_by_products(
    query: torch.Tensor, states: States, mask: torch.Tensor, baseline: torch.Tensor
) -> torch.Tensor:
    """`mask` is added, and `[batch or 1, tokens, keys]`. `baseline` has a high score of each query, as a column.

    A score is rounded to bfloat16, but only once the baseline is off it. So those that count lose little.
    """
    (batch, heads, tokens, head_dim), (_, kv_heads, length, _) = query.shape, states[0].shape
    group = heads // kv_heads
    count = min(max(_MAX_SCORES // (group * tokens * length), 1), kv_heads)
    query, baseline = query.reshape(batch, kv_heads, -1, head_dim), baseline.unflatten(1, (kv_heads, group))
    memory, output = query.new_empty(count, group, tokens, length), query.new_empty(query.shape)
    for row, row_mask in enumerate(mask.expand(batch, -1, -1)):
        for first in range(0, kv_heads, count):
            some = row, slice(first, first + count)
            scores = torch.sub(row_mask, baseline[some], out=memory[: kv_heads - first]).flatten(1, 2)
            scores.baddbmm_(query[some], states[0][some].mT, alpha=head_dim**-0.5)
            torch.bmm(torch.softmax(scores, 2, out=scores), states[1][some], out=output[some])
    return output.view(batch, heads, tokens, head_dim)
