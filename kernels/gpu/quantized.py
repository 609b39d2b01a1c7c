"""The inner loop of attention over codes, wherever their rows lie."""

import math

import triton
import triton.language as tl

from strata.kernels.gpu.dequantize import read_rows
from strata.kernels.gpu.softmax import absorb, product, to_scores

TURN = tl.constexpr(2**32)  # a frequency counts these parts of a full circle, so that a late token's angle is exact
_RADIANS = tl.constexpr(math.tau / TURN.value)


@triton.jit
def phases(frequencies: tl.tensor, token: tl.tensor) -> tl.tuple:
    angle = (frequencies * token % TURN).to(tl.float32) * _RADIANS
    return tl.cos(angle), tl.sin(angle)


@triton.jit
def with_tables(
    frequencies: tl.tensor, of_cos: tl.tensor, of_sin: tl.tensor, query: tl.tensor, block: tl.constexpr
) -> tl.tuple:
    """The waves of the keys' mean: for each frequency, the queries' weights of the cosine and the sine of an angle.

    The weights are turned to a block's first token, so that all blocks share the one table of angles that this adds.
    """
    cos_table, sin_table = phases(frequencies[:, None], tl.arange(0, block)[None, :])
    return frequencies, of_cos, of_sin, cos_table.to(query.dtype), sin_table.to(query.dtype)


@triton.jit
def absorb_codes(
    state: tl.tuple,
    query: tl.tensor,
    rows: tl.tuple,
    visible: tl.tensor,
    code: tl.tuple,
    waves: tl.tuple,
    first: tl.tensor,
    softcap: tl.tensor,
    head_dim: tl.constexpr,
) -> tl.tuple:
    """The state after a block of quantized tokens, from the position `first` on. `query` is in their keys' basis.

    `rows` has the addresses of their keys and of their values, and which of them to read. `code` has the levels of
    both, and then their bits.
    """
    keys, values, wanted = rows
    key_levels, value_levels, key_bits, value_bits = code
    frequencies, of_cos, of_sin, cos_table, sin_table = waves
    key = read_rows(keys, wanted, key_levels, key_bits, head_dim, query.shape[1])
    products = product(query, tl.trans(key.to(query.dtype)))
    cos, sin = phases(frequencies[None, :], first)
    products = product((of_cos * cos + of_sin * sin).to(query.dtype), cos_table, products)
    products = product((of_sin * cos - of_cos * sin).to(query.dtype), sin_table, products)
    scores = tl.where(visible, to_scores(products, softcap, head_dim), -float("inf"))
    value = read_rows(values, wanted, value_levels, value_bits, head_dim, query.shape[1])
    return absorb(state, scores, value.to(query.dtype))
