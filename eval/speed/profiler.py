"""Times every variant in every cell of a grid, through plain `generate`. They take turns, to meet the same machine."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any, NamedTuple, TypeVar

import torch
from transformers import GenerationConfig
from transformers.generation import BaseStreamer

from strata.backend_strata import BackendReport
from strata.eval.speed.report import Cell, Grid, Skipped, Speed
from strata.eval.speed.variants import DENSE, PLAIN, STOCK, Variant, streamed_bytes, weight_bytes
from strata.generation_strata import CACHE_KEY
from strata.runtime import memory
from strata.runtime.progress import track
from strata.runtime.timing import Spread, turn_order

T = TypeVar("T")
_USABLE = 0.9  # of the free memory


class _Clock(BaseStreamer):
    """Notes when the prompt and each new token arrive. They arrive on the host, so a GPU has finished them."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


@dataclass(frozen=True)
class Prompted:
    """A cache, and its text with one more token."""

    ids: torch.Tensor
    cache: Any

    def repeated(self, batch: int) -> "Prompted":
        """A copy with its only row `batch` times."""
        cache = copy.deepcopy(self.cache)
        if batch > 1:
            # As for beams: every kind of cache can do that, a recurrent layer's too.
            cache.reorder_cache(self.ids.new_zeros(batch))
        return Prompted(self.ids.repeat(batch, 1), cache)

    @property
    def cache_bytes(self) -> int:
        if hasattr(self.cache, "nbytes"):
            return self.cache.nbytes
        states = [getattr(layer, name, None) for layer in self.cache.layers for name in ("keys", "values")]
        return sum(state.untyped_storage().nbytes() for state in states if state is not None)


def _generate(variant: Variant, ids: torch.Tensor, cache: Any, tokens: int) -> tuple[list[float], Prompted]:
    clock, model = _Clock(), variant.model
    saved, model.generation_config = model.generation_config, GenerationConfig()  # no end token, and no penalties
    try:
        with variant.active():
            output = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=tokens,
                use_cache=True,
                streamer=clock,
                return_dict_in_generate=True,
                **({} if cache is None else {CACHE_KEY: cache}),
                **variant.options,
            )
    finally:
        model.generation_config = saved
    assert len(clock.times) == tokens + 1
    return clock.times, Prompted(output.sequences, output[CACHE_KEY])


def time_prefill(variant: Variant, ids: torch.Tensor, room: int) -> tuple[float, Prompted]:
    """Tokens a second, until the first new token. `room` counts the tokens that the cache will take later."""
    cache = (
        variant.model.new_cache(ids.shape[1] + room, static=True, plan=variant.plan) if variant.is_compiled else None
    )
    (start, first), prompted = _generate(variant, ids, cache, 1)
    return ids.numel() / (first - start), prompted


def time_decode(variant: Variant, prompted: Prompted, tokens: int) -> float:
    """Tokens a second over all rows, from the first new token to the last, so without the set-up of `generate`."""
    _, first, *_, last = _generate(variant, prompted.ids, prompted.cache, tokens)[0]
    return len(prompted.ids) * (tokens - 1) / (last - first)


class _Place(NamedTuple):
    prefix: int
    batch: int
    variant: str


@dataclass
class _Runs:
    """One phase of one cell, round by round."""

    speeds: list[float] = field(default_factory=list)
    bandwidths: list[float] = field(default_factory=list)
    peak: int = 0
    kv_bytes: int = 0
    backend: BackendReport | None = None


class Profiler:
    """The last of `variants` is a Strata model."""

    def __init__(self, variants: Sequence[Variant], grid: Grid, seed: int) -> None:
        self.variants, self.grid, self.model = variants, grid, variants[-1].model
        self.device, generator = self.model.device, torch.Generator().manual_seed(seed)
        shape = (max(grid.batches), max(grid.prefixes))
        self.ids = torch.randint(self.model.config.vocab_size, shape, generator=generator).to(self.device)
        self.meter = memory.Bandwidth(self.device)
        self.skipped: dict[_Place, str] = {}
        self.runs: dict[str, dict[_Place, _Runs]] = {"prefill": defaultdict(_Runs), "decode": defaultdict(_Runs)}

    def run(self, progress: bool) -> None:
        grid = self.grid
        # An accelerator and a compiler prepare for each new shape, so there a whole round is thrown away.
        rehearses = self.device.type != "cpu" or self.variants[-1].is_compiled
        for variant in () if rehearses else self.variants:
            time_decode(variant, time_prefill(variant, self.ids[:1, :64], 2)[1], 2)
        self.meter.measure()
        for turn in range(-rehearses, grid.repeats):
            if turn == 0:
                for runs in self.runs.values():
                    runs.clear()
            order = turn_order(self.variants, turn)
            work = [task for prefix in grid.prefixes for task in self._tasks(prefix, order)]
            for task in track(work, "Warming up" if turn < 0 else f"Round {turn + 1} of {grid.repeats}", progress):
                task()

    def _tasks(self, prefix: int, order: Sequence[Variant]) -> list[Callable[[], None]]:
        rows: dict[str, Prompted] = {}

        def prefill_row(variant: Variant) -> None:
            if prompted := self._prefill(variant, prefix, 1):
                rows[variant.name] = prompted

        def decode_copies(variant: Variant, batch: int) -> None:
            if (row := rows.get(variant.name)) is not None:
                self._decode(variant, prefix, batch, partial(row.repeated, batch))
            else:
                self.skipped[_Place(prefix, batch, variant.name)] = self.skipped[_Place(prefix, 1, variant.name)]

        def prefill_and_decode(variant: Variant, batch: int) -> None:
            if prompted := self._prefill(variant, prefix, batch):
                self._decode(variant, prefix, batch, lambda: prompted, held=prompted.cache_bytes)

        cells = [(variant, batch) for batch in self.grid.batches for variant in order]
        if self.device.type != "cpu":
            return [partial(prefill_and_decode, *cell) for cell in cells]
        prefills = [partial(prefill_row, variant) for variant in order]
        return [*prefills, *(partial(decode_copies, *cell) for cell in cells), rows.clear]

    def _attempt(self, place: _Place, needed: int, work: Callable[[int], T]) -> T | None:
        """`work` gets the memory in use before it. A cell that has once not fitted is not tried again."""
        if place in self.skipped:
            return None
        before = memory.settled_bytes(self.device)
        if needed > (usable := _USABLE * memory.free_bytes(self.device)):
            self.skipped[place] = f"it needs about {needed / 2**30:.1f} GiB more, and {usable / 2**30:.1f} can be had"
            return None
        try:
            return work(before)
        except (torch.OutOfMemoryError, MemoryError):
            self.skipped[place] = "it ran out of memory"
            return None

    def _needed(self, variant: Variant, batch: int, prefix: int, width: int) -> int:
        """A cache, a copy of one layer of it while that grows, and the states and logits of a step of `width`."""
        config, tokens = self.model.config, prefix + self.grid.new_tokens
        growing = 4 * batch * config.kv_heads * config.head_size * tokens * self.model.dtype.itemsize
        inner = (config.backbone_config or {}).get("intermediate_size")
        inner = inner if isinstance(inner, int) else config.intermediate_size
        states = width * (8 * config.hidden_size + 3 * inner) + 4 * config.vocab_size
        return variant.kv_bytes(batch + 1, tokens) + growing + 4 * batch * states

    def _prefill(self, variant: Variant, prefix: int, batch: int) -> Prompted | None:
        place = _Place(prefix, batch, variant.name)

        def work(before: int) -> Prompted:
            with memory.watching_peak(self.device) as peak:
                speed, prompted = time_prefill(variant, self.ids[:batch, :prefix], self.grid.new_tokens)
                runs = self.runs["prefill"][place]
                runs.peak = max(runs.peak, peak() - before)
            runs.speeds.append(speed)
            runs.backend = variant.last_backend
            return prompted

        return self._attempt(place, self._needed(variant, batch, prefix, prefix), work)

    def _decode(self, variant: Variant, prefix: int, batch: int, make: Callable[[], Prompted], held: int = 0) -> None:
        """`held` counts the bytes of the cache if it exists already."""
        place = _Place(prefix, batch, variant.name)

        def work(before: int) -> None:
            prompted = make()
            memory.settled_bytes(self.device)
            bandwidth = self.meter.measure()
            with memory.watching_peak(self.device) as peak:
                speed = time_decode(variant, prompted, self.grid.new_tokens)
                runs = self.runs["decode"][place]
                runs.peak, runs.kv_bytes = max(runs.peak, peak() - before + held), prompted.cache_bytes
            runs.speeds.append(speed)
            runs.backend = variant.last_backend
            runs.bandwidths.append((bandwidth + self.meter.measure()) / 2)

        self._attempt(place, self._needed(variant, batch, prefix, 1) - held, work)

    def _speed(self, phase: str, place: _Place) -> Speed | None:
        def runs_of(variant: str) -> _Runs | None:
            beside = place._replace(variant=variant)
            return None if beside in self.skipped else self.runs[phase].get(beside)

        if (runs := runs_of(place.variant)) is None:
            return None

        def over(baseline: str, applies: bool) -> Spread | None:
            return Spread.of_ratios(runs.speeds, other.speeds) if applies and (other := runs_of(baseline)) else None

        uncompressed = next(variant.uncompressed for variant in self.variants if variant.name == place.variant)
        return Speed(
            tokens_per_second=Spread.of(runs.speeds),
            over_stock=over(STOCK, place.variant != STOCK),
            kernel_gain=over(PLAIN, place.variant == DENSE),
            plan_gain=over(DENSE, place.variant not in (STOCK, PLAIN, DENSE)),
            compression_gain=over(uncompressed or "", uncompressed is not None),
            peak_bytes=weight_bytes(self.model) + runs.peak,
            backend=None if runs.backend is None else runs.backend._asdict(),
        )

    def results(self) -> tuple[list[Cell], list[Skipped], Spread]:
        """The cells that ran, those that did not, and the bandwidth."""
        cells, skipped, bandwidths = [], [], []
        for prefix, batch, variant in product(self.grid.prefixes, self.grid.batches, self.variants):
            place = _Place(prefix, batch, variant.name)
            if (decode := self._speed("decode", place)) is None:
                skipped.append(Skipped(*place, self.skipped[place]))
                continue
            runs = self.runs["decode"][place]
            step = streamed_bytes(self.model) + variant.kv_bytes(batch, prefix + self.grid.new_tokens // 2 + 1)
            share = Spread.of_ratios([speed / batch * step for speed in runs.speeds], runs.bandwidths)
            cells.append(Cell(*place, self._speed("prefill", place), decode, runs.kv_bytes, step, share))
            bandwidths += runs.bandwidths
        return cells, skipped, Spread.of(bandwidths or [self.meter.measure()])
