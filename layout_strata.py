"""Head modes, and the one rule that says which keys a head sees."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .errors_strata import StrataError

GLOBAL = "GLOBAL"
LOCAL = "LOCAL"
LOCAL_GRAPH = "LOCAL_GRAPH"
MODES = (GLOBAL, LOCAL, LOCAL_GRAPH)

HeadModes = list[list[str]]


def is_visible(
    query_index: torch.Tensor,
    key_index: torch.Tensor,
    window: int | torch.Tensor | None = None,
    sinks: int | torch.Tensor = 0,
) -> torch.Tensor:
    """The visibility rule, for indices that count a row's real tokens from 0. A global head has no `window`."""
    causal = key_index <= query_index
    if window is None:
        return causal
    return causal & ((key_index > query_index - window) | (key_index < sinks))


class Packing(NamedTuple):
    """What attention and the cache need of the low-bit settings."""

    key_bits: int
    value_bits: int
    exact_window: int
    centers: str | None
    shape: tuple[int, int, int]  # layers, KV heads, head_dim


class HeadLayout(NamedTuple):
    """What attention and the cache need of a plan. A tuple, so that remote-code copies of the class compare equal."""

    local: tuple[tuple[bool, ...], ...]  # [layer][kv_head]
    window: int
    sinks: int
    packing: Packing | None = None

    @property
    def has_local_heads(self) -> bool:
        return any(map(any, self.local))

    @property
    def local_slots(self) -> int:
        return self.window + self.sinks

    @property
    def lag(self) -> int:
        """How many of a row's tokens are not packed, once any is: the sinks and the exact window."""
        return self.sinks + self.packing.exact_window if self.packing else 0

    @property
    def intact_tokens(self) -> int | None:
        """The most tokens that a row can have before a head drops or packs one. None if no head ever does."""
        window = self.exact_window(self.has_local_heads)
        return window and window + self.sinks

    def exact_window(self, is_local: bool) -> int | None:
        """The latest tokens that a head reads exact, beside the sinks. None is all of them."""
        if self.packing is None:
            return self.window if is_local else None
        return min(self.window, self.packing.exact_window) if is_local else self.packing.exact_window

    def packed_window(self, is_local: bool) -> int | None:
        """The tokens before those, which it reads packed. None is all of them."""
        if self.packing is None:
            return 0
        return max(self.window - self.packing.exact_window, 0) if is_local else None

    def packed_counts(self, counts: Sequence[int]) -> tuple[int, ...]:
        """For rows of so many tokens, how many have left the exact window."""
        return tuple(max(count - self.lag, 0) for count in counts)

    def packs(self, is_local: bool) -> bool:
        return self.packed_window(is_local) != 0


def check_window(window: Any, sinks: Any) -> None:
    """Refuse a window or a number of sinks that the visibility rule cannot use."""
    if type(window) is not int or window < 1:
        raise StrataError(
            f"local_window must be a whole number of at least 1, as it includes the current token; got {window!r}."
        )
    if type(sinks) is not int or sinks < 0:
        raise StrataError(f"sink_tokens must be a whole number of at least 0; got {sinks!r}.")


def check_head_modes(head_modes: Any, layers: int, kv_heads: int) -> None:
    """Refuse anything but a `layers` by `kv_heads` matrix of modes."""
    if not isinstance(head_modes, list | tuple) or not all(isinstance(row, list | tuple) for row in head_modes):
        raise StrataError("head_modes must hold one list per layer, with one mode per KV head.")
    if len(head_modes) != layers:
        raise StrataError(
            f"head_modes lists {len(head_modes)} layers, but this model has {layers}. "
            "Was the plan made for another model?"
        )
    for layer_idx, row in enumerate(head_modes):
        if len(row) != kv_heads:
            raise StrataError(
                f"head_modes: layer {layer_idx} lists {len(row)} heads, but this model has {kv_heads} KV heads. "
                "Was the plan made for another model?"
            )
        for head, mode in enumerate(row):
            if mode not in MODES:
                raise StrataError(
                    f"head_modes: layer {layer_idx}, head {head} has the unknown mode {mode!r}. "
                    f"Use one of {', '.join(MODES)}."
                )
            if mode == LOCAL_GRAPH and layer_idx != layers - 1:
                raise StrataError(
                    f"head_modes: layer {layer_idx}, head {head} is {LOCAL_GRAPH}, but only the final layer "
                    f"({layers - 1}) can read a graph. Use {LOCAL} there."
                )
