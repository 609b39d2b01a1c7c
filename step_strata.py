"""Where the tokens of one forward call stand in their rows, and in their sequences.

Layers see the caller's columns. Attention compacts them: it moves each row's real tokens to the front, and its output
back. All padding is then right padding, which causal attention ignores without a mask and the cache never stores.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .errors_strata import StrataError
from .plan_strata import HeadGroup, Plan

_T = TypeVar("_T")

# Cosines and sines, each [batch or 1, 1, tokens, head_dim / 2].
Rotation = tuple[torch.Tensor, torch.Tensor]

# Beside position_ids, the keywords by which a collator says where the sequences of a packed row begin.
BOUNDARY_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")


if TYPE_CHECKING:
    from functools import cached_property
else:

    def cached_property(compute: Any) -> property:
        """functools' own takes a lock before Python 3.12, which `torch.compile` cannot follow."""

        def get(step: "Step") -> Any:
            if compute.__name__ not in step._computed:
                step._computed[compute.__name__] = compute(step)
            return step._computed[compute.__name__]

        return property(get, doc=compute.__doc__)


def at_least_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def is_captured() -> bool:
    """Whether torch records this call, to replay it without the Python. `torch.compile` can still return to Python."""
    if torch.compiler.is_dynamo_compiling():
        # In torch 2.11 `is_exporting` is always true here, and the newest versions no longer have the flag behind it.
        return getattr(torch.compiler, "_is_exporting_flag", True) and torch.compiler.is_exporting()
    return (
        torch.compiler.is_exporting()
        or torch.jit.is_tracing()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def is_eager_inference() -> bool:
    """Whether the operators only run: no gradient is taken, and nothing compiles or records them."""
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling() or is_captured())


@contextmanager
def making_constants() -> Iterator[None]:
    """For tensors that outlive the call. A later one may need them under autograd, and outside this one's capture."""
    if torch.compiler.is_dynamo_compiling():
        yield
        return
    is_fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    with torch.inference_mode(False), _disable_current_modes() if is_fake or is_captured() else nullcontext():
        yield


def per_row(counts: Sequence[int], device: torch.device) -> torch.Tensor:
    """Counts as a column, `[batch, 1]`, or `[1, 1]` when all rows agree, so that they share one mask."""
    if len(set(counts)) == 1:
        return torch.full((1, 1), counts[0], device=device)
    return torch.tensor(counts, device=device)[:, None]


def check_inputs(
    attention_mask: torch.Tensor | None, position_ids: torch.Tensor | None, batch: int, seen: int, width: int
) -> None:
    """Refuse shapes that do not fit `batch` rows of `seen` cached and `width` new columns."""
    if position_ids is not None and position_ids.shape not in ((batch, width), (1, width)):
        raise StrataError(f"position_ids has shape {tuple(position_ids.shape)}, but the input has {(batch, width)}.")
    if attention_mask is None:
        return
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


def _moves(real: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each compact column the caller's, and for each of the caller's the compact one."""
    columns, before = torch.arange(real.shape[1], device=real.device), real.cumsum(1)
    places = torch.where(real, before - 1, before[:, -1:] + columns - before)
    return torch.zeros_like(places).scatter(1, places, columns.expand_as(places)), places


def _take_columns(states: torch.Tensor, columns: torch.Tensor, dim: int) -> torch.Tensor:
    (batch, width), device = columns.shape, states.device
    tokens = (columns.to(device) + torch.arange(batch, device=device)[:, None] * width).flatten()
    states = states.expand(batch, *states.shape[1:]).transpose(1, dim)
    # As whole rows of one table, which takes half the time of indexing two axes.
    return states.flatten(0, 1).index_select(0, tokens).view(states.shape).transpose(1, dim)


@dataclass(frozen=True)
class Step:
    """One forward call of `width` columns, of which `real` marks those that are not padding."""

    plan: Plan
    starts: tuple[int, ...]  # real tokens that each row had before this call
    width: int
    real: torch.Tensor | None  # [batch, width] on the host; None without padding
    device: torch.device
    tally: Tally | None = None
    breaks: tuple[tuple[int, ...], ...] = ()  # if any row is packed: the compact columns where a new sequence begins
    backend: Any = None  # once it is chosen
    _computed: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    is_static: ClassVar[Literal[False]] = False  # `isinstance` would miss remote code's copy of a class

    def on(self, backend: Any) -> "Step":
        step = replace(self, backend=backend)
        step._computed.update(self._computed)
        return step

    def remember(self, key: Hashable, compute: Callable[[], _T]) -> _T:
        """What the step's layers have in common is computed once."""
        if key not in self._computed:
            self._computed[key] = compute()
        return self._computed[key]

    def delayed(self, group: HeadGroup) -> "Step":
        """The step of a group's quantized store: the tokens that leave the exact window in this one, if any."""
        return self.remember(
            f"delayed by {group.lag}", lambda: self._between(*map(group.quantized_counts, (self.starts, self.ends)))
        )

    def _between(self, starts: tuple[int, ...], ends: tuple[int, ...]) -> "Step":
        lengths = [end - start for start, end in zip(starts, ends, strict=True)]
        width = max(lengths)
        real = None if min(lengths) == width else torch.arange(width) < torch.tensor(lengths)[:, None]
        return Step(self.plan, starts=starts, width=width, real=real, device=self.device)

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
        """Each compact column's index among its row's real tokens: `[batch or 1, width]`."""
        return per_row(self.starts, self.device) + torch.arange(self.width, device=self.device)

    @cached_property
    def is_real(self) -> torch.Tensor:
        """Which compact columns are real: `[batch or 1, width]`."""
        return self.index < per_row(self.ends, self.device)

    @cached_property
    def real_tokens(self) -> torch.Tensor:
        """The row, compact column and index of every real token: `[3, tokens]`."""
        starts = torch.tensor(self.starts)
        lengths = torch.tensor(self.ends) - starts
        rows, columns = (torch.arange(self.width) < lengths[:, None]).nonzero().T
        return torch.stack([rows, columns, starts[rows] + columns]).to(self.device)

    @cached_property
    def sequences(self) -> list[list["Step"]]:
        """For each packed row, a step for each of its sequences. The last one has the row's padding."""

        def sequence(width: int, tokens: int) -> Step:
            real = None if tokens >= width else torch.arange(width)[None] < tokens
            return Step(self.plan, starts=(0,), width=width, real=real, device=self.device, tally=self.tally)

        return [
            [sequence(last - first, end - first) for first, last in pairwise((0, *breaks, self.width))]
            for breaks, end in zip(self.breaks, self.ends, strict=True)
        ]

    @cached_property
    def moves(self) -> tuple[torch.Tensor, ...]:
        """The columns that `compact` and `restore` take. Empty where no token has to move."""
        if self.real is None or bool((self.real[:, :-1] >= self.real[:, 1:]).all()):
            return ()
        return tuple(columns.to(self.device) for columns in _moves(self.real))

    def compact(self, states: torch.Tensor, dim: int = 1) -> torch.Tensor:
        """Move each row's real tokens to its front. `states` has the rows first, and the columns at `dim`."""
        return _take_columns(states, self.moves[0], dim) if self.moves else states

    def restore(self, states: torch.Tensor, dim: int = 1) -> torch.Tensor:
        """Undo `compact`."""
        return _take_columns(states, self.moves[1], dim) if self.moves else states

    def with_sequences(self, position_ids: torch.Tensor | None, keywords: Mapping[str, Any]) -> "Step":
        """This step, with a new sequence wherever the positions restart or one of `BOUNDARY_KEYS` says so."""
        marks = []  # each [batch or 1, width - 1]: whether the next compact column begins a sequence
        if position_ids is not None:
            positions = self.compact(position_ids).cpu()
            self._check_continues(positions[:, 0].expand(len(self.starts)).tolist())
            marks += [positions.diff(dim=1) < 1] if self.width > 1 else []
        if (numbers := keywords.get("seq_idx")) is not None:
            if numbers.shape != (shape := (len(self.starts), self.width)):
                raise StrataError(f"seq_idx has shape {tuple(numbers.shape)}, but the input has {shape}.")
            marks.append(self.compact(numbers).cpu().diff(dim=1) != 0)
        if totals := [keywords[key] for key in BOUNDARY_KEYS[:2] if keywords.get(key) is not None]:
            marks.append(self._marks_at(totals))
        if not marks:
            return self
        begins = torch.stack(torch.broadcast_tensors(*marks)).any(0) & self.is_real.cpu()[:, 1:]
        if not begins.any():
            return self
        rows = begins.expand(len(self.starts), -1)
        return replace(self, breaks=tuple(tuple((row.nonzero()[:, 0] + 1).tolist()) for row in rows))

    def _check_continues(self, firsts: Sequence[int]) -> None:
        if any(first < start < end for first, start, end in zip(firsts, self.starts, self.ends, strict=True) if start):
            raise StrataError(
                f"position_ids start at {min(firsts)}, but the cache already holds "
                f"{max(self.starts)} tokens. Pass only tokens that it has not seen; `generate` takes the whole "
                "text, which must be at least one token longer than the cache."
            )

    def _marks_at(self, totals: Sequence[torch.Tensor]) -> torch.Tensor:
        """From running totals of the sequences' lengths, which count real tokens through all rows."""
        rows, columns, _ = self.real_tokens.cpu()
        bounds = totals[0].tolist()
        if bounds != totals[-1].tolist() or bounds != sorted(bounds) or bounds[:1] + bounds[-1:] != [0, len(rows)]:
            raise StrataError(
                f"cu_seq_lens_q and cu_seq_lens_k must be equal, and rise from 0 to the {len(rows)} real tokens."
            )
        firsts = [bound for bound in bounds if bound < len(rows)]
        marks = torch.zeros(len(self.starts), self.width, dtype=torch.bool)
        marks[rows[firsts], columns[firsts]] = True
        return marks[:, 1:]

    def positions(self, position_ids: torch.Tensor | None, limit: int | None) -> torch.Tensor:
        """Checked positions of the caller's columns, `[batch or 1, width]`. `limit` counts the learned positions."""
        if position_ids is not None:
            positions = position_ids.to(self.device)
        elif self.breaks:
            positions = self.restore(torch.cat([torch.cat([step.index for step in row], 1) for row in self.sequences]))
        else:
            positions = self.restore(self.index)
        if limit is None:
            return positions
        if self.real is not None:
            positions = positions * self.real.to(self.device)
        needed = max(self.ends) if position_ids is None and not self.breaks else int(positions.max()) + 1
        if needed > limit:
            raise StrataError(
                f"The sequence needs {needed} positions, but this model has learned only {limit} "
                "(max_position_embeddings). Shorten the input, or generate fewer tokens."
            )
        return positions


def _within(positions: torch.Tensor, real: torch.Tensor, limit: int | None) -> torch.Tensor:
    """`positions`, held to `limit` on the device."""
    if limit is None:
        return positions
    positions = positions * real
    torch._assert_async((positions < limit).all(), "The sequence is longer than max_position_embeddings.")
    return positions if torch.jit.is_tracing() else positions.clamp(max=limit - 1)  # a trace drops assertions


@dataclass(frozen=True)
class CapturedStep(Step):
    """A step without a cache, for a graph that will be given other masks. The host never reads this one's.

    Padding that stands last changes nothing before it, so once compact, every column may count as real.
    """

    mask: torch.Tensor | None = None  # [batch, width] on the device

    @cached_property
    def moves(self) -> tuple[torch.Tensor, ...]:
        return () if self.mask is None else _moves(self.mask)

    def positions(self, position_ids: torch.Tensor | None, limit: int | None) -> torch.Tensor:
        if position_ids is None and self.mask is None:
            return super().positions(None, limit)
        real = self.is_real if self.mask is None else self.mask
        if position_ids is None:
            return _within(self.restore(self.index), real, limit)
        restarts = (self.compact(position_ids).diff(dim=1) < 1) & self.compact(real)[:, 1:]
        torch._assert_async(~restarts.any(), "position_ids restart, but a captured graph takes no packed sequences.")
        return _within(position_ids, real, limit)


@dataclass(frozen=True)
class StaticStep:
    """One token for each row of a static cache. The host knows nothing of it but its shape."""

    plan: Plan
    index: torch.Tensor  # [batch, 1]
    real: torch.Tensor  # [batch, 1]
    backend: Any = None
    breaks: ClassVar[tuple[()]] = ()
    is_static: ClassVar[Literal[True]] = True

    def on(self, backend: Any) -> "StaticStep":
        return replace(self, backend=backend)

    def delayed(self, group: HeadGroup) -> "StaticStep":
        lag = group.lag
        return StaticStep(self.plan, (self.index - lag).clamp(min=0), self.real & (self.index >= lag))

    def positions(self, position_ids: torch.Tensor | None, limit: int | None) -> torch.Tensor:
        positions = self.index if position_ids is None else position_ids
        if positions.shape not in (self.index.shape, (1, 1)):
            raise StrataError(f"position_ids has shape {positions.shape}, but the input has {self.index.shape}.")
        return _within(positions, self.real, limit)
