"""The two products of a long step's attention in 16-bit integers, for a bfloat16 model.

Each query, key, channel of a block's values and query's weights in a block has its own unit.
"""

from strata.kernels.compiling import helper
from strata.kernels.intrinsics import Pointer
from strata.kernels.machine import COLUMNS, ROWS
from strata.kernels.pairwise import integer_tile
from strata.kernels.prefill_quantized import BLOCK
from strata.kernels.prefill_softmax import PANEL
from strata.kernels.rounding import round_columns, round_row

_score, _weigh = (integer_tile(ROWS, COLUMNS, adds) for adds in (False, True))
_KEYS = BLOCK + ROWS  # that a tile may read


@helper
def rounded_size(head_dim: int) -> int:
    """Of a block's keys and values, and of a panel's weights, each with their units."""
    return -(-(_KEYS * (head_dim + 1) + head_dim + (_KEYS // 2 + 1) * PANEL) // 16) * 16


@helper
def _find_parts(rounded: Pointer, head_dim: int) -> tuple[Pointer, Pointer, Pointer, Pointer, Pointer, Pointer]:
    """The weights, the values and the keys, each followed by its units."""
    values = rounded + (_KEYS // 2 + 1) * PANEL
    keys = values + (_KEYS // 2 + 1) * head_dim
    return rounded, values + -PANEL, values, keys + -head_dim, keys, keys + _KEYS * head_dim // 2


@helper
def round_queries(queries: Pointer, head_dim: int, spare: Pointer) -> None:
    """A panel's, in place. Their units follow them."""
    round_columns(queries, spare, queries, head_dim, PANEL)
    for lane in range(PANEL):
        queries[head_dim // 2 * PANEL + lane] = spare[lane]


@helper
def round_block(rounded: Pointer, keys: Pointer, values: Pointer, count: int, head_dim: int) -> None:
    _, _, whole_values, value_units, whole_keys, key_units = _find_parts(rounded, head_dim)
    for key in range(count):
        key_units[key] = round_row(whole_keys + key * head_dim // 2, keys + key * head_dim, head_dim)
    round_columns(whole_values, value_units, values, count, head_dim)


@helper
def score_block(scores: Pointer, rounded: Pointer, queries: Pointer, first: int, count: int, head_dim: int) -> None:
    """For `count` keys from the block's `first` on, in whole tiles."""
    (keys, units), pairs = _find_parts(rounded, head_dim)[4:], head_dim // 2
    for key in range(first, first + count, ROWS):
        out = scores + (key - first) * PANEL
        _score(out, PANEL, ROWS, keys + key * pairs, pairs, 1, units + key, queries, queries + pairs * PANEL, pairs, 0)


@helper
def weigh_block(sums: Pointer, rounded: Pointer, scores: Pointer, first: int, count: int, head_dim: int) -> None:
    """Likewise for the values. `first` is even."""
    weights, weight_units, values, units, _, _ = _find_parts(rounded, head_dim)
    round_columns(weights, weight_units, scores, count, PANEL)
    for channel in range(0, head_dim, ROWS):
        out, lines = sums + channel * PANEL, values + (first // 2 * head_dim + channel)
        _weigh(out, PANEL, ROWS, lines, 1, head_dim, units + channel, weights, weight_units, -(-count // 2), 0)
