"""The rank of each head under tensor parallelism, for a selection that gives all ranks equal shares."""

import numpy as np

from strata.convert.ranks import heads_of_rank
from strata.errors_strata import StrataError
from strata.selection.shape import HeadIndex


def head_ranks(shape: HeadIndex, ranks: int) -> np.ndarray:
    """The rank of each head that can be local. Ranks that hold copies of the same heads count as one."""
    rows = [shape.row(layer) for layer in range(shape.layers)]
    for row in rows:
        heads_of_rank(row.kv_heads, 0, ranks)  # refuses a layer that does not split
    kinds = {(min(row.kv_heads, ranks), row.head_dim) for row in rows if row.localizable}
    if len(kinds) > 1 and ranks > 1:
        raise StrataError(
            f"--ranks {ranks} cannot balance this model: its layers' heads differ in width, or in how many ranks hold "
            "a copy of each. Leave it out."
        )
    counts = np.array([rows[place.layer].kv_heads for place in shape.places])
    return np.array([place.head for place in shape.places]) * np.minimum(counts, ranks) // counts
