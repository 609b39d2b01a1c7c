"""The counts of a semantic confirmation, their intervals, and the verdict. Arrays in, numbers out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from strata.eval.semantic.controls import CONTROLS
from strata.eval.semantic.scoring import LOSS, RIGHT, TOP1
from strata.eval.statistics import ratio_of_sums, share_interval

MIN_TYPED = 0.99
MAX_WRONG = 0.01
_TYPED, _OFF = CONTROLS.index("typed"), CONTROLS.index("graph_off")


@dataclass(frozen=True, kw_only=True)
class Counts:
    """How many of `cases` were right under each control. `intervals` has each count's share, at 95%."""

    cases: int = 0
    typed: int = 0
    untyped: int = 0
    wrong_role: int = 0
    wrong_event: int = 0
    graph_off: int = 0
    top1: int = 0  # typed, and first in the whole vocabulary
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)

    @classmethod
    def of(cls, scores: Sequence[np.ndarray]) -> "Counts":
        """From each window's `score_pack`."""
        joined = np.concatenate(scores, axis=1)
        counts = {name: int(row[:, RIGHT].sum()) for name, row in zip(CONTROLS, joined, strict=True)}
        counts["top1"], cases = int(joined[_TYPED, :, TOP1].sum()), joined.shape[1]
        return cls(cases=cases, intervals={name: share_interval(n, cases) for name, n in counts.items()}, **counts)

    @property
    def failures(self) -> list[str]:
        reasons = []
        if self.typed < MIN_TYPED * self.cases:
            reasons.append(f"Only {self.typed} of {self.cases} typed cases are right, below {MIN_TYPED:.0%}.")
        return reasons + [
            f"{count} of {self.cases} cases stay right with the wrong {what}, above {MAX_WRONG:.0%}."
            for what, count in (("role", self.wrong_role), ("event", self.wrong_event))
            if count > MAX_WRONG * self.cases
        ]


@dataclass(frozen=True, kw_only=True)
class SemanticResult(Counts):
    """The counts are of one-step programs in trained wordings. They alone decide `passed`."""

    requested: int
    passed: bool | None = None
    not_run: str | None = None  # the reason, if there are no cases
    windows: int = 0
    distance: int | None = None  # the fewest tokens between a filler and its question's last token
    chance: float | None = None  # of guessing among the asked event's arguments
    coverage: float | None = None  # real graphs: the share of their edges that a one-step program reads
    nodes: int = 0  # in the largest window
    graph_bytes: int = 0  # of those nodes' states
    two_step: Counts | None = None
    new_wording: Counts | None = None


@dataclass(frozen=True)
class Effect:
    """What the graph gains on each model, and the candidate's gain minus H0's, with its 95% interval."""

    candidate: float
    dense: float
    difference: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class Attribution:
    """H0 has the same weights, programs and adapter training, and every head global."""

    dense: Counts
    windows: int
    accuracy: Effect  # typed minus graph off
    loss: Effect  # of the answer, in nats: graph off minus typed


def attribute(candidate: Sequence[np.ndarray], dense: Sequence[np.ndarray], seed: int = 0) -> Attribution:
    """From the two models' scores on the same windows, which are resampled whole and in pairs."""
    cases = [scores.shape[1] for scores in candidate]

    def effect(column: int, sign: int) -> Effect:
        ours, theirs = (
            sign * np.array([(row[_TYPED, :, column] - row[_OFF, :, column]).sum(dtype=np.float64) for row in scores])
            for scores in (candidate, dense)
        )
        difference, interval = ratio_of_sums(ours - theirs, cases, seed)
        return Effect(float(ours.sum() / sum(cases)), float(theirs.sum() / sum(cases)), difference, interval)

    return Attribution(Counts.of(dense), len(cases), effect(RIGHT, 1), effect(LOSS, -1))
