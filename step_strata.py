"""Where the tokens of one forward call stand in their rows.

The model moves each row's real tokens to the front before the first layer, and back after the last. Inside, all
padding is therefore right padding, which causal attention ignores without a mask and the cache never stores.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from .configuration_strata import HeadLayout
from .errors_strata import StrataError

# Cosines and sines, each [batch or 1, 1, tokens, head_dim / 2].
Rotation = tuple[torch.Tensor, torch.Tensor]


def at_least_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def per_row(counts: Sequence[int], device: torch.device) -> torch.Tensor:
    """Counts as a column, `[batch, 1]`, or `[1, 1]` when all rows agree, so that they share one mask."""
    if len(set(counts)) == 1:
        return torch.full((1, 1), counts[0], device=device)
    return torch.tensor(counts, device=device)[:, None]


def read_mask(attention_mask: torch.Tensor | None, batch: int, seen: int, width: int) -> torch.Tensor | None:
    """A checked `attention_mask` as booleans on the host: `[batch, seen + width]`."""
    if attention_mask is None:
        return None
    if not isinstance(attention_mask, torch.Tensor) or attention_mask.ndim != 2:
        raise StrataError(
            "attention_mask must be 2D, [batch, tokens], with 1 for real tokens. A custom 4D mask cannot be "
            "applied, since the head modes decide what each head sees."
        )
    if attention_mask.shape != (batch, seen + width):
        raise StrataError(
            f"attention_mask has shape {tuple(attention_mask.shape)}, but {batch} rows of {seen} cached and {width} "
            f"new tokens need {(batch, seen + width)}. Pass only tokens that the cache has not seen (at least one), "
            "with a mask that covers both."
        )
    return attention_mask.to("cpu", torch.bool)


@dataclass
class Tally:
    """What sparse V has left out."""

    rows: int = 0  # of values that were visible, counted for each token and KV head
    skipped_rows: int = 0  # those that no query of the KV head's group needed
    queries: int = 0  # counted for each token and query head
    dropped: float = 0.0  # attention mass, summed over the queries

    def add(self, rows: int, skipped_rows: int, dropped: float) -> None:
        self.rows, self.skipped_rows = self.rows + rows, self.skipped_rows + skipped_rows
        self.dropped += dropped

    @property
    def skipped(self) -> float:
        """The share of the rows."""
        return self.skipped_rows / max(self.rows, 1)

    @property
    def dropped_mass(self) -> float:
        """Of the mean query."""
        return self.dropped / max(self.queries, 1)


@dataclass(frozen=True)
class Step:
    """One forward call of `width` columns, of which `real` marks those that are not padding."""

    layout: HeadLayout
    starts: tuple[int, ...]  # real tokens that each row had before this call
    width: int
    real: torch.Tensor | None  # [batch, width] on the host; None without padding
    device: torch.device
    flex: bool = False  # whether FlexAttention is asked for
    threshold: float = 0.0  # of sparse V
    tally: Tally | None = None

    @cached_property
    def delayed(self) -> "Step":
        """The step that the packed stores take: the tokens that leave the exact window in this one. It may be empty."""
        starts, ends = (self.layout.quantized_counts(counts) for counts in (self.starts, self.ends))
        lengths = [end - start for start, end in zip(starts, ends, strict=True)]
        width = max(lengths)
        real = None if min(lengths) == width else torch.arange(width) < torch.tensor(lengths)[:, None]
        return Step(self.layout, starts, width, real, self.device)

    @cached_property
    def ends(self) -> tuple[int, ...]:
        """Real tokens that each row has after this call."""
        lengths = [self.width] * len(self.starts) if self.real is None else self.real.sum(1).tolist()
        return tuple(start + length for start, length in zip(self.starts, lengths, strict=True))

    @cached_property
    def is_first(self) -> bool:
        return max(self.starts) == 0

    @cached_property
    def is_aligned(self) -> bool:
        """Whether every row fills the same run of indices."""
        return self.real is None and len(set(self.starts)) == 1

    @cached_property
    def index(self) -> torch.Tensor:
        """Each packed column's index among its row's real tokens: `[batch or 1, width]`."""
        return per_row(self.starts, self.device) + torch.arange(self.width, device=self.device)

    @cached_property
    def is_real(self) -> torch.Tensor:
        """Which packed columns are real: `[batch or 1, width]`."""
        return self.index < per_row(self.ends, self.device)

    @cached_property
    def real_tokens(self) -> torch.Tensor:
        """The row, packed column and index of every real token: `[3, tokens]`."""
        starts = torch.tensor(self.starts)
        lengths = torch.tensor(self.ends) - starts
        rows, columns = (torch.arange(self.width) < lengths[:, None]).nonzero().T
        return torch.stack([rows, columns, starts[rows] + columns]).to(self.device)

    @cached_property
    def _order(self) -> torch.Tensor | None:
        if self.real is None or bool((self.real[:, :-1] >= self.real[:, 1:]).all()):
            return None
        return (~self.real).to(torch.uint8).argsort(dim=1, stable=True).to(self.device)

    def pack(self, states: torch.Tensor) -> torch.Tensor:
        """Move each row's real tokens to its front. `states` is `[batch, width, ...]`."""
        return states if self._order is None else _take_columns(states, self._order)

    def unpack(self, states: torch.Tensor) -> torch.Tensor:
        """Undo `pack`."""
        return states if self._order is None else _take_columns(states, self._order.argsort(dim=1))

    def positions(self, position_ids: torch.Tensor | None, limit: int | None) -> torch.Tensor:
        """Checked positions of the packed columns, `[batch or 1, width]`. `limit` counts the learned positions."""
        if position_ids is None:
            positions, needed = self.index, max(self.ends)
        else:
            positions, needed = self._given_positions(position_ids)
        if limit is None:
            return positions
        if needed > limit:
            raise StrataError(
                f"The sequence needs {needed} positions, but this model has learned only {limit} "
                "(max_position_embeddings). Shorten the input, or generate fewer tokens."
            )
        return positions if self.real is None else positions * self.is_real

    def _given_positions(self, position_ids: torch.Tensor) -> tuple[torch.Tensor, int]:
        batch = len(self.starts)
        if position_ids.shape not in ((batch, self.width), (1, self.width)):
            raise StrataError(
                f"position_ids has shape {tuple(position_ids.shape)}, but the input has {(batch, self.width)}."
            )
        positions = self.pack(position_ids.to(self.device).expand(batch, -1))
        host = positions.cpu()
        firsts = host[:, 0].tolist()
        if any(first < start < end for first, start, end in zip(firsts, self.starts, self.ends, strict=True)):
            raise StrataError(
                f"The input starts at position {min(firsts)}, but the cache already holds "
                f"{max(self.starts)} tokens. Pass only tokens that it has not seen; `generate` takes the whole "
                "text, which must be at least one token longer than the cache."
            )
        if self.width == 1 and self.real is None:
            return positions, max(firsts) + 1
        real = self.is_real.cpu()
        if (real[:, 1:] & (host.diff(dim=1) < 1)).any():
            raise StrataError(
                "position_ids do not rise along a row. Packed sequences are not supported: give each sequence its "
                "own row, and mark padding in attention_mask."
            )
        return positions, int((host * real).max()) + 1


@dataclass(frozen=True)
class StaticStep:
    """One token for each row of a StaticStrataCache. The host knows nothing of it but its shape."""

    layout: HeadLayout
    index: torch.Tensor  # [batch, 1]
    real: torch.Tensor  # [batch, 1]
    threshold: float = 0.0

    @property
    def delayed(self) -> "StaticStep":
        lag = self.layout.lag
        return StaticStep(self.layout, (self.index - lag).clamp(min=0), self.real & (self.index >= lag))

    def pack(self, states: torch.Tensor) -> torch.Tensor:
        return states

    unpack = pack

    def positions(self, position_ids: torch.Tensor | None, limit: int | None) -> torch.Tensor:
        positions = self.index if position_ids is None else position_ids
        if positions.shape not in (self.index.shape, (1, 1)):
            raise StrataError(f"position_ids has shape {positions.shape}, but the input has {self.index.shape}.")
        if limit is None:
            return positions
        positions = positions * self.real
        torch._assert_async((positions < limit).all(), "The sequence is longer than max_position_embeddings.")
        return positions.clamp(max=limit - 1)


def _take_columns(states: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    rows = torch.arange(len(columns), device=states.device)[:, None]
    return states[rows, columns.to(states.device)]
