"""The check that an imported release is right: its figures beside the frozen ones, and its absolute perplexity."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import entropy

from strata.convert.release.layout import FROZEN, Figures
from strata.corpus import Window
from strata.display.parts import Metric, Plot, Rows, Table, interval_text
from strata.eval.checks.base import Comparison, Findings
from strata.eval.checks.perplexity import PerplexityResult
from strata.eval.retention import FAILED, PASSED
from strata.runtime.forecast import Cost

# Of the loss of guessing each token by its frequency. Working models stay far below it, and misread ones above 1.
LOSS_SHARE = 0.8
RECORD_TOLERANCE = 1.02


@dataclass(frozen=True)
class Record:
    """What the release's files say about a run."""

    comparable: bool
    perplexity: float | None


@dataclass(frozen=True)
class ReleaseResult:
    """`frozen` are the authors' figures. They judge only a run of all their windows under their plan."""

    frozen: Figures
    comparable: bool
    matches_frozen: bool | None  # our ratio lies in the frozen interval
    unigram_perplexity: float
    recorded_perplexity: float | None  # the dense checkpoint's, if the release records it
    ceiling: float
    ceiling_from: str
    plausible: bool  # the reference is below the ceiling, and not clearly worse than the candidate
    passed: bool

    @property
    def outcome(self) -> str:
        return PASSED if self.passed else FAILED

    @property
    def reasons(self) -> list[str]:
        reasons = []
        if not self.plausible:
            reasons.append(
                f"The dense checkpoint's perplexity is not below {self.ceiling:.4g}, or is clearly worse than the "
                "export's, so its tensors or settings are probably misread."
            )
        if self.matches_frozen is False:
            reasons.append("The ratio lies outside the frozen interval.")
        return reasons

    @property
    def advice(self) -> list[str]:
        return [
            "Check each place and assumption that `strata convert --dry-run` prints, and correct it with --key-map."
        ]

    @property
    def _frozen_ratio(self) -> str:
        return f"ratio {self.frozen.ratio:.6f}, {interval_text(self.frozen.interval, '.6f')}"

    @property
    def _agreement(self) -> str:
        return {
            None: "not compared, since they are for all 470 whole windows under the Q25 plan",
            True: "our ratio lies in their interval",
            False: "our ratio lies OUTSIDE their interval",
        }[self.matches_frozen]

    @property
    def brief(self) -> str:
        return f"the authors' figures are {self._frozen_ratio}; {self._agreement}"

    def rows(self) -> Rows:
        ceiling = f"the reference's perplexity must be below {self.ceiling:.3f} ({self.ceiling_from})"
        recorded = f"; the release records {self.recorded_perplexity:.3f}" if self.recorded_perplexity else ""
        return [
            ("Frozen", f"{self._frozen_ratio}, second half {self.frozen.second_half_ratio:.6f}"),
            ("Agreement", f"the frozen figures are the release's authors'; {self._agreement}"),
            ("Absolute", ceiling + recorded),
        ]

    def tables(self) -> list[Table]:
        return []

    def plots(self) -> list[Plot]:
        return []

    def metrics(self) -> list[Metric]:
        """The frozen figures are not ours."""
        return []


def unigram_perplexity(windows: Sequence[Window]) -> float:
    """Of a model that knows how often each token occurs in these very windows, and nothing else."""
    counts = np.zeros(1)
    for window in windows:
        found = np.bincount(window.tokens[1:].numpy(), minlength=len(counts))
        counts = np.pad(counts, (0, len(found) - len(counts))) + found
    return float(np.exp(entropy(counts)))


def check_release(result: PerplexityResult, unigram: float, record: Record, ceiling: float | None) -> ReleaseResult:
    """A ratio cannot show a mistake that both checkpoints share. A `ceiling` replaces the one that is worked out."""
    comparable, recorded = record.comparable, record.perplexity
    if ceiling is not None:
        origin = "--max-perplexity"
    elif comparable and recorded is not None:
        ceiling, origin = RECORD_TOLERANCE * recorded, f"{RECORD_TOLERANCE} times the release's recorded figure"
    else:
        ceiling, origin = unigram**LOSS_SHARE, f"{LOSS_SHARE} of the loss that token frequencies alone give"
    plausible = result.reference < ceiling and result.interval[1] > 1 / result.margin
    matches = FROZEN.interval[0] <= result.ratio <= FROZEN.interval[1] if comparable else None
    passed = plausible and matches is not False
    return ReleaseResult(FROZEN, comparable, matches, unigram, recorded, ceiling, origin, plausible, passed)


@dataclass(frozen=True)
class ReleaseCheck:
    """It follows the check of perplexity."""

    record: Record
    ceiling: float | None

    def run(self, comparison: Comparison, earlier: Mapping[str, Any]) -> Findings:
        unigram = unigram_perplexity(comparison.windows)
        return Findings({"release": check_release(earlier["perplexity"], unigram, self.record, self.ceiling)})

    def costs(self, comparison: Comparison) -> list[Cost]:
        return []
