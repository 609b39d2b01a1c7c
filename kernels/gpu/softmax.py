"""The online softmax that all kernels share, as in FlashAttention (Dao and others, arXiv 2205.14135).

Its state is, for each query, the top score so far, the total of the weights relative to that, and the weighted sum of
the values. Scores are in units of log 2.
"""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
FLOOR = tl.constexpr(-1e30)  # the top score of no keys: finite, so that a hidden key's weight is 0 and never NaN


@triton.jit
def product(left: tl.tensor, right: tl.tensor, start: tl.tensor = None) -> tl.tensor:
    """In float32. Operands in float32 are not rounded to the tensor cores' 10 bits."""
    return tl.dot(left, right, start, input_precision="tf32x3" if left.dtype == tl.float32 else None)


@triton.jit
def to_scores(products: tl.tensor, softcap: tl.tensor, head_dim: tl.constexpr) -> tl.tensor:
    """From products of queries and keys. `softcap` may be None."""
    if softcap is None:
        scores = products * (LOG2_E * head_dim**-0.5)
    else:
        ratio = products * (head_dim**-0.5 / softcap)
        decay = tl.exp(-2 * tl.abs(ratio))
        scores = (1 - decay) / (1 + decay) * tl.where(ratio < 0, -LOG2_E * softcap, LOG2_E * softcap)
    return scores


@triton.jit
def begin(queries: tl.constexpr, channels: tl.constexpr) -> tl.tuple:
    top = tl.full([queries], FLOOR, tl.float32)
    return top, tl.zeros([queries], tl.float32), tl.zeros([queries, channels], tl.float32)


@triton.jit
def absorb(state: tl.tuple, scores: tl.tensor, values: tl.tensor) -> tl.tuple:
    """The state after one more block of keys."""
    top, total, sums = state
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    return new_top, total * decay + tl.sum(weights, 1), product(weights.to(values.dtype), values, sums * decay[:, None])


@triton.jit
def absorb_one(state: tl.tuple, score: tl.tensor, value: tl.tensor) -> tl.tuple:
    """The state after one more score for each query. A learned sink has the `value` 0."""
    top, total, sums = state
    new_top = tl.maximum(top, score)
    weight, decay = tl.exp2(score - new_top), tl.exp2(top - new_top)
    return new_top, total * decay + weight, sums * decay[:, None] + weight[:, None] * value


@triton.jit
def merge_parts(
    output: tl.tensor,
    coded_output: tl.tensor,
    sums: tl.tensor,
    stats: tl.tensor,
    exact_parts: tl.tensor,
    parts: tl.tensor,
    head_dim: tl.constexpr,
    channels: tl.constexpr,
    most_parts: tl.constexpr,
) -> None:
    """One query's parts. With a `coded_output`, the quantized parts' share goes there, as it has another basis."""
    part, channel = tl.arange(0, most_parts), tl.arange(0, channels)
    # Past this processor's own cache, which knows nothing of the others' writes.
    tops = tl.load(stats + 2 * part, part < parts, FLOOR, cache_modifier=".cg")
    totals = tl.load(stats + 2 * part + 1, part < parts, 0, cache_modifier=".cg")
    shares = tl.load(sums + part[:, None] * channels + channel[None, :], part[:, None] < parts, 0, cache_modifier=".cg")
    weights = tl.exp2(tops - tl.max(tops, 0))
    shares *= (weights / tl.sum(weights * totals, 0))[:, None]
    if coded_output is not None:
        is_exact = part[:, None] < exact_parts
        tl.store(coded_output + channel, tl.sum(tl.where(is_exact, 0, shares), 0), channel < head_dim)
        shares = tl.where(is_exact, shares, 0)
    tl.store(output + channel, tl.sum(shares, 0), channel < head_dim)
