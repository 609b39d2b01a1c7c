"""The invariance audit: a real module survives changes that leave the model's function alone.

Each change is made on a copy of a layer's part, for one `with` block.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from strata.defaults import MAX_EXPONENT, SPLIT_ATOMS
from strata.errors_strata import VerificationError
from strata.eval.runner import Runner, waiting
from strata.functional_modules.cluster import Grams, Partition, Settings, Similarity, compare_partitions, find_partition
from strata.functional_modules.measure import HEADS, NEURONS, Atoms, Meter
from strata.selection.estimate import frozen, layer_calls
from strata.step_strata import at_least_float32

WEIGHTS, ACTIVATIONS, GRAM = "weights", "activations", "gram"
_HOMOGENEOUS = {"relu", "leaky_relu", "linear"}  # f(s x) = s f(x) for s > 0
_CHECKED_TOKENS = 128

# Joined with the seed. The bootstraps' streams have two numbers, so these have three.
_SCALES, _SPLITS = (0, 1), (0, 2)


@contextmanager
def _copied(block: nn.Module, name: str) -> Iterator[Any]:
    original = getattr(block, name)
    try:
        setattr(block, name, copy.deepcopy(original).requires_grad_(False))
        yield getattr(block, name)
    finally:
        setattr(block, name, original)


def _per_column(scales: np.ndarray, count: int, like: torch.Tensor) -> torch.Tensor:
    return torch.tensor(scales).to(like).repeat_interleave(count // len(scales))


def _scale_outputs(linear: nn.Linear, scales: np.ndarray) -> None:
    factors = _per_column(scales, linear.out_features, linear.weight)
    linear.weight.mul_(factors[:, None])
    if linear.bias is not None:
        linear.bias.mul_(factors)


def rescaling_target(model: Any, atoms: Atoms) -> str:
    """No weight scales what comes out of a lone GELU or SiLU, so there the factor is put behind the activation."""
    is_linear = atoms.kind == HEADS or model.config.gated_mlp or model.config.hidden_act in _HOMOGENEOUS
    return WEIGHTS if is_linear else ACTIVATIONS


@contextmanager
def rescaled(model: Any, atoms: Atoms, scales: np.ndarray) -> Iterator[None]:
    """Each atom's coefficients times its scale, and its directions divided by it."""
    with ExitStack() as copies:
        for layer, own in zip(atoms.layers, scales.reshape(len(atoms.layers), -1), strict=True):
            part = copies.enter_context(
                _copied(model.model.layers[layer], "self_attn" if atoms.kind == HEADS else "mlp")
            )
            writer = atoms.writer(model, layer)
            factors = _per_column(own, writer.in_features, writer.weight)
            writer.weight.div_(factors)
            if rescaling_target(model, atoms) == WEIGHTS:
                _scale_outputs(part.v_proj if atoms.kind == HEADS else part.up_proj, own)
            else:
                part.act_fn.register_forward_hook(lambda _, __, output, factors=factors: output * factors)
        yield


@contextmanager
def split_neurons(model: Any, layer: int, parents: np.ndarray) -> Iterator[None]:
    """A wider layer of the neurons `parents`. One that is named twice gives each copy half of its direction."""
    with _copied(model.model.layers[layer], "mlp") as mlp:
        rows, down = torch.from_numpy(parents), mlp.down_proj
        for linear in filter(None, (mlp.gate_proj, mlp.up_proj)):
            for name, parameter in list(linear.named_parameters()):
                setattr(linear, name, nn.Parameter(parameter[rows], requires_grad=False))
            linear.out_features = len(rows)
        down.weight = nn.Parameter(down.weight[:, rows] / rows.bincount()[rows].to(down.weight), requires_grad=False)
        down.in_features = len(rows)
        yield


class LogitCheck:
    """The logits before any change, to hold the changed model against."""

    def __init__(self, model: Any, tokens: torch.Tensor) -> None:
        self.model, self.tokens = model, tokens[:_CHECKED_TOKENS]
        self.before = self._logits()
        self.tolerance = max(8 * torch.finfo(model.dtype).eps, 1e-4) * float(self.before.abs().max())

    @torch.no_grad()
    def _logits(self) -> torch.Tensor:
        with frozen(self.model):
            return at_least_float32(self.model.lm_head(self.model.model.norm(layer_calls(self.model, self.tokens)[1])))

    def difference(self, change: str) -> float:
        """The furthest that a logit has moved."""
        moved = float((self._logits() - self.before).abs().max())
        if not moved <= self.tolerance:
            raise VerificationError(
                f"{change} moved the logits by {moved:.3g}, and rounding explains only {self.tolerance:.3g}. It has "
                "changed the model, so it can test no module, and nothing was written. Try --dtype float32."
            )
        return moved


@dataclass(frozen=True)
class Invariance(Similarity):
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
        similarity = vars(compare_partitions(before, after.labels))
        return Invariance(
            **similarity,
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
