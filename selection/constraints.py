"""What a user may ask of the heads of any plan, whichever solver chooses it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strata.errors_strata import StrataError
from strata.plan_strata import LOCAL, LOCAL_GRAPH, HeadModes
from strata.selection.shape import HeadIndex, Place

Heads = str | Sequence[str | Sequence[int]] | None


def parse_heads(flag: str, heads: Heads, shape: HeadIndex, to_localize: bool = False) -> np.ndarray:
    """From text such as "5.1,6.9,0.*", or from a list of such names or of (layer, head) pairs."""
    marked = set[Place]()
    for item in heads.replace(",", " ").split() if isinstance(heads, str) else heads or ():
        name = ".".join(map(str, item)) if isinstance(item, list | tuple) else item
        if not (isinstance(name, str) and (found := re.fullmatch(r"([0-9]+)\.([0-9]+|\*)", name.strip()))):
            raise StrataError(f"{flag} lists heads as LAYER.HEAD, as in 5.1,6.9 or 0.* for a layer; got {item!r}.")
        layer, head = int(found[1]), None if found[2] == "*" else int(found[2])
        if layer >= shape.layers or (head or 0) >= shape.kv_heads:
            raise StrataError(
                f"{flag} names {name}, but the model has the layers 0 to {shape.layers - 1}, each with "
                f"{'the' if shape.rows is None else 'at most the'} KV heads 0 to {shape.kv_heads - 1}."
            )
        row = shape.row(layer)
        if not row.kv_heads or (head or 0) >= row.kv_heads:
            raise StrataError(f"{flag} names {name}, but layer {layer} has {row.kv_heads or 'no'} KV heads of its own.")
        if to_localize and not row.localizable:
            raise StrataError(
                f"{flag} names {name}, but layer {layer} already slides in the source, with a window of {row.window}. "
                "Leave it out."
            )
        marked |= {Place(layer, index) for index in range(row.kv_heads) if head in (None, index)}
    return np.array([place in marked for place in shape.places], dtype=bool)


@dataclass(frozen=True, kw_only=True, eq=False)
class Constraints:
    graph_heads: int = 0
    force_global: Heads = None
    force_local: Heads = None
    ranks: int = 1

    def forced(self, shape: HeadIndex) -> tuple[np.ndarray, np.ndarray]:
        """The heads that must stay global, and those that must be local."""
        kept = parse_heads("--force-global", self.force_global, shape)
        local = parse_heads("--force-local", self.force_local, shape, to_localize=True)
        if (both := np.flatnonzero(kept & local)).size:
            raise StrataError(f"--force-global and --force-local both name head {shape.name(both[0])}.")
        if self.graph_heads > (room := int((shape.final & ~kept).sum())):
            left = " that --force-global leaves" if room < shape.final.sum() else ""
            raise StrataError(
                f"--graph-heads {self.graph_heads} is more than the {room} KV heads of the final layer{left}."
            )
        return kept, local


def with_graph_heads(head_modes: HeadModes, count: int, layer: int) -> HeadModes:
    """Exactly `count` of the layer's local heads as LOCAL_GRAPH. Those that are so already come first."""
    modes = [list(row) for row in head_modes]
    final = modes[layer]
    chosen = [head for wanted in (LOCAL_GRAPH, LOCAL) for head, mode in enumerate(final) if mode == wanted][:count]
    modes[layer] = [LOCAL_GRAPH if i in chosen else mode.replace(LOCAL_GRAPH, LOCAL) for i, mode in enumerate(final)]
    return modes
