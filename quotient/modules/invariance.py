"""The invariance audit: a real module survives changes that leave the model's function alone."""

from dataclasses import dataclass, replace

import numpy as np

from strata.eval.progress import waiting
from strata.eval.runner import Runner
from strata.quotient.modules.agreement import Agreement, compare_partitions
from strata.quotient.modules.atoms import NEURONS
from strata.quotient.modules.consensus import Partition, Settings, find_partition
from strata.quotient.modules.grams import Grams
from strata.quotient.modules.measuring import Meter
from strata.quotient.modules.rewiring import GRAM, WEIGHTS, LogitCheck, rescaled, rescaling_target, split_neurons

SPLIT_ATOMS = 32
MAX_EXPONENT = 3
# Joined with the seed. The bootstraps' streams have two numbers, so these have three.
_SCALES, _SPLITS = (0, 1), (0, 2)


@dataclass(frozen=True)
class Invariance(Agreement):
    """The modules after a transformation, against those before. A split atom's halves both inherit its module."""

    transformation: str
    clusters: int
    applied_to: str | None = None  # "weights", "activations" or "gram"
    max_logit_difference: float | None = None  # None if the model was not changed
    split_pairs_together: float | None = None  # the share that were linked or merged


@dataclass(frozen=True, eq=False)
class InvarianceAudit:
    meter: Meter
    settings: Settings
    found: Partition
    progress: bool = False

    def _partition(self, grams: Grams, settings: Settings, clusters: int | None = None) -> Partition:
        with waiting("Clustering", self.progress):
            return find_partition(grams, settings, self.meter.seed, clusters)

    @staticmethod
    def _row(name: str, before: np.ndarray, after: Partition, change: tuple[str | None, float | None]) -> Invariance:
        agreement = vars(compare_partitions(before, after.labels))
        return Invariance(
            **agreement,
            transformation=name,
            clusters=after.clusters,
            applied_to=change[0],
            max_logit_difference=change[1],
        )

    def _again(self, meter: Meter, description: str) -> tuple[Partition, Partition]:
        """The modules of a new measurement, and those of its raw co-activation."""
        grams, raw = meter.measure_with_raw(self.progress, description)
        unnormalized = replace(self.settings, normalization=None, collinear=None)
        return self._partition(grams, self.settings), self._partition(raw, unnormalized)

    def _splits(self, grams: Grams, count: int, check: LogitCheck) -> list[Invariance]:
        """A layer cannot hold more heads than the others, so heads are split in their Gram matrices, which is exact."""
        meter, alive, atoms = self.meter, self.found.alive, len(self.found.labels)
        candidates = alive if len(alive) else np.arange(atoms)
        rng = np.random.default_rng([meter.seed, *_SPLITS])
        chosen = np.sort(rng.choice(candidates, min(count, len(candidates)), replace=False))
        parents = np.concatenate([np.arange(atoms), chosen])
        change: tuple[str, float | None]
        if meter.atoms.kind == NEURONS:
            with split_neurons(meter.dense.model, meter.atoms.layers[0], parents):
                change = WEIGHTS, check.difference("Splitting")
                grams = meter.measure(Runner(progress=self.progress), "Measuring split atoms")
        else:
            grams, change = grams.halved(parents), (GRAM, None)
        unmerged, held, rows = replace(self.settings, collinear=None), self.found.clusters, []
        for name, settings, clusters in (
            ("split_free", unmerged, None),
            ("split_matched", unmerged, held),
            ("split_merged", self.settings, held),
        ):
            after = self._partition(grams, settings, clusters)
            together = float(after.kept_together(chosen, np.arange(atoms, len(parents))).mean())
            row = self._row(name, self.found.labels[parents], after, change)
            rows.append(replace(row, split_pairs_together=together))
        return rows

    def run(self, grams: Grams, split_atoms: int = SPLIT_ATOMS, max_exponent: int = MAX_EXPONENT) -> list[Invariance]:
        """`grams` are those in which the modules were found. No measurement here comes from the store."""
        meter, model, labels = self.meter, self.meter.dense.model, self.found.labels
        check = LogitCheck(model, meter.windows[0].tokens)
        replayed, raw_before = self._again(replace(meter, labels={}), "Replaying")
        rng = np.random.default_rng([meter.seed, *_SCALES])
        with rescaled(model, meter.atoms, 2.0 ** rng.integers(-max_exponent, max_exponent + 1, len(labels))):
            change = rescaling_target(model, meter.atoms), check.difference("Rescaling")
            scaled, raw_after = self._again(meter, "Measuring rescaled atoms")
        return [
            self._row("replay", labels, replayed, (None, None)),
            self._row("rescale", labels, scaled, change),
            *self._splits(grams, split_atoms, check),
            self._row("raw_baseline", raw_before.labels, raw_after, change),
        ]
