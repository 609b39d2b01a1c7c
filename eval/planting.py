"""Recall probes: runs of random tokens, planted twice in real text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from strata.corpus import Window
from strata.errors_strata import StrataError

DISTANCES = 5
_SHORTEST_RUN, _LONGEST_RUN = 4, 32
# Joined with the seed, so that a confirmation never plants the runs that chose its plan.
CONFIRMING, AUDITING, SEARCHING = 1, 2, 3


@dataclass(frozen=True, eq=False)
class Probe:
    tokens: torch.Tensor  # [context]
    scored: torch.Tensor  # positions of the repeats' tokens that can be recalled
    distances: torch.Tensor  # for each of those, how far back its first copy stands
    repeats: torch.Tensor  # [runs, run] the positions of each repeat, its cue included, in rising order


class ProbeGrid:
    """Where runs can stand. The context is cut into cells of one run each, and distances are whole cells."""

    def __init__(self, context: int, window: int, sinks: int) -> None:
        self.run = min(max(context // 32, _SHORTEST_RUN), _LONGEST_RUN)
        self.cue = max(self.run // 8, 2)  # unscored: only these first tokens tell the model that a repeat has begun
        self._first = max(sinks, 1) // self.run + 1  # a run among the sinks would stay visible
        self._cells = context // self.run
        # The whole first copy has left the window when the repeat begins.
        nearest, furthest = -(-window // self.run) + 1, self._cells - 1 - self._first
        if furthest < nearest:
            raise StrataError(
                f"A context of {context} leaves no room to test recall beyond a window of {window} and {sinks} "
                "sinks. Raise --context, or use a shorter window."
            )
        self._gaps = sorted({round(gap) for gap in np.linspace(nearest, furthest, DISTANCES)}, reverse=True)

    def plant(self, tokens: torch.Tensor, vocabulary: np.ndarray, rng: np.random.Generator) -> Probe:
        """A copy of `tokens` with one repeated run at each distance, as far as they fit."""
        tokens, free = tokens.clone(), set(range(self._first, self._cells))
        repeats: list[range] = []
        distances: list[int] = []
        for gap in self._gaps:
            if not (places := sorted(cell for cell in free if cell + gap in free)):
                continue
            cell = int(rng.choice(places))
            free -= {cell, cell + gap}
            first, second = cell * self.run, (cell + gap) * self.run
            run = torch.from_numpy(rng.choice(vocabulary, self.run, replace=len(vocabulary) < self.run))
            tokens[first : first + self.run] = tokens[second : second + self.run] = run
            repeats.append(range(second, second + self.run))
            distances += [second - first] * (self.run - self.cue)
        positions = torch.tensor(repeats)
        return Probe(tokens, positions[:, self.cue :].flatten(), torch.tensor(distances), positions.sort(0).values)

    def probe(self, windows: Sequence[Window], index: int, vocabulary: np.ndarray, seed: int, purpose: int) -> Probe:
        """Probes go through the windows, and start over at their end.

        None depends on another, so any process can make one, and a longer run extends a shorter one.
        """
        rng = np.random.default_rng([seed, purpose, index])
        return self.plant(windows[index % len(windows)].tokens, vocabulary, rng)
