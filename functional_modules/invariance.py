"""The invariance audit: a real module survives changes that leave the model's function alone.

Each change is made on copies of a layer's linear parts, for one `with` block.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from strata.defaults import MAX_EXPONENT, SPLIT_ATOMS
from strata.errors_strata import StrataError, VerificationError
from strata.functional_modules.atoms import HEADS, LINEAR, NEURONS, Atoms
from strata.functional_modules.cluster import Grams, Partition, Settings, Similarity, compare_partitions, find_partition
from strata.functional_modules.measure import Meter
from strata.runtime.passes import final_states, is_plain, matrix_of, no_weight_grad
from strata.runtime.progress import waiting
from strata.runtime.runner import Runner
from strata.step_strata import at_least_float32

WEIGHTS, ACTIVATIONS, GRAM = "weights", "activations", "gram"
_PRODUCERS = {HEADS: "v_proj", NEURONS: "up_proj"}  # a writer's sibling, whose rows may scale the coefficients
_CHECKED_TOKENS = 128

# Joined with the seed. The bootstraps' streams have two numbers, so these have three.
_SCALES, _SPLITS = (0, 1), (0, 2)


def _part(model: Any, atoms: Atoms, layer: int) -> tuple[Any, str]:
    """The module that holds the layer's writer, and the writer's name in it."""
    path, _, name = atoms.writers[layer].rpartition(".")
    return model.strata_model.decoder_layers[layer].get_submodule(path), name


def check_changeable(model: Any, atoms: Atoms) -> None:
    """Refuse, before any measurement, a layer whose weights the changes cannot be made in."""
    for layer in atoms.owners:
        part, _ = _part(model, atoms, layer)
        linears = [child for child in part.children() if isinstance(child, LINEAR)]
        if not all(map(is_plain, linears)):
            raise StrataError(
                f"--invariance changes weights exactly, and those of layer {layer} are quantized. Leave it out, or use "
                "the model that they were quantized from."
            )
        others = set(part.parameters()) - {parameter for linear in linears for parameter in linear.parameters()}
        if atoms.kind == NEURONS and any(parameter.numel() > 1 for parameter in others):
            raise StrataError(
                f"--invariance splits neurons, but {type(part).__name__} has other weights than its linear layers', "
                "and a split would change what they do. Leave it out, or use --atoms heads."
            )


@contextmanager
def _replaced(part: nn.Module, name: str, weight: torch.Tensor, bias: torch.Tensor | None) -> Iterator[nn.Linear]:
    """Another linear layer in the place of `name`."""
    original, linear = getattr(part, name), nn.Linear(weight.shape[1], len(weight), bias is not None, "meta")
    linear.weight = nn.Parameter(weight.detach(), requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias.detach(), requires_grad=False)
    try:
        setattr(part, name, linear)
        yield linear
    finally:
        setattr(part, name, original)


def _per_column(scales: np.ndarray, count: int, like: torch.Tensor) -> torch.Tensor:
    return torch.tensor(scales).to(like).repeat_interleave(count // len(scales))


@torch.no_grad()
def rescaling_target(model: Any, atoms: Atoms) -> str:
    """WEIGHTS if doubling the output of `v_proj` or `up_proj` doubles the coefficients.

    No weight does behind a lone GELU or a norm, or in a fused projection. There the factor is put before the writer.
    """
    producers = [getattr(_part(model, atoms, layer)[0], _PRODUCERS[atoms.kind], None) for layer in atoms.owners]
    if not all(isinstance(producer, LINEAR) for producer in producers):
        return ACTIVATIONS
    tokens, before, errors = torch.arange(4), dict[int, torch.Tensor](), list[float]()

    def halve(layer: int, coefficients: torch.Tensor) -> torch.Tensor:
        expected = at_least_float32(before[layer])
        errors.append(float((coefficients / 2 - expected).norm() - 4 * torch.finfo(model.dtype).eps * expected.norm()))
        return before[layer]

    dense = model.config.plan.dense()
    with no_weight_grad(model), model.using_plain_torch(), ExitStack() as hooks:
        with atoms.hooked(model, before.__setitem__):
            final_states(model, dense, tokens)
        for producer in producers:
            hooks.enter_context(cast(nn.Module, producer).register_forward_hook(lambda _, __, output: 2 * output))
        with atoms.hooked(model, halve):
            final_states(model, dense, tokens)
    return WEIGHTS if max(errors) <= 0 else ACTIVATIONS


@contextmanager
def rescaled(model: Any, atoms: Atoms, scales: np.ndarray) -> Iterator[None]:
    """Each atom's coefficients times its scale, and its directions divided by it."""
    target, by_layer = rescaling_target(model, atoms), atoms.by_layer(scales)
    with ExitStack() as changes:
        for layer, owner in atoms.owners.items():
            (part, name), writer, layer_scales = _part(model, atoms, layer), atoms.writer(model, layer), by_layer[owner]
            weight = matrix_of(writer, model.dtype)
            factors = _per_column(layer_scales, weight.shape[1], weight)
            writer = changes.enter_context(_replaced(part, name, weight / factors, writer.bias))
            if target == ACTIVATIONS:
                writer.register_forward_pre_hook(lambda _, args, factors=factors: args[0] * factors)
                continue
            name = _PRODUCERS[atoms.kind]
            producer = getattr(part, name)
            weight = matrix_of(producer, model.dtype)
            factors = _per_column(layer_scales, len(weight), weight)
            bias = None if producer.bias is None else producer.bias * factors
            changes.enter_context(_replaced(part, name, weight * factors[:, None], bias))
        yield


@contextmanager
def split_neurons(model: Any, atoms: Atoms, parents: np.ndarray) -> Iterator[None]:
    """A wider layer of the neurons `parents`. One that is named twice gives each copy half of its direction."""
    (part, writer), chosen = _part(model, atoms, atoms.layers[0]), torch.from_numpy(parents)
    with ExitStack() as changes:
        for name, linear in list(part.named_children()):
            if not isinstance(linear, LINEAR):
                continue
            weight, bias = matrix_of(linear, model.dtype), linear.bias
            if name == writer:
                weight = weight[:, chosen] / chosen.bincount()[chosen].to(weight)
            else:  # a fused projection holds the gate's rows and the others' one after the other
                rows = torch.cat([chosen + start for start in range(0, len(weight), len(atoms))])
                weight, bias = weight[rows], None if bias is None else bias[rows]
            changes.enter_context(_replaced(part, name, weight, bias))
        yield


class LogitCheck:
    """The logits before any change, to hold the changed model against."""

    def __init__(self, model: Any, tokens: torch.Tensor) -> None:
        self.model, self.tokens = model, tokens[:_CHECKED_TOKENS]
        self.before = self._logits()
        self.tolerance = max(8 * torch.finfo(model.dtype).eps, 1e-4) * float(self.before.abs().max())

    @torch.no_grad()
    def _logits(self) -> torch.Tensor:
        with no_weight_grad(self.model), self.model.using_plain_torch():
            states = final_states(self.model, self.model.config.plan.dense(), self.tokens)
            return at_least_float32(self.model.logits_of(states))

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
            with split_neurons(meter.dense.model, meter.atoms, parents):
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
        target = rescaling_target(model, meter.atoms)
        with rescaled(model, meter.atoms, 2.0 ** rng.integers(-max_exponent, max_exponent + 1, len(labels))):
            change = target, check.difference("Rescaling")
            scaled, raw_after = self._again(meter, "Measuring rescaled atoms")
        return [
            self._row("replay", labels, replayed, (None, None)),
            self._row("rescale", labels, scaled, change),
            *self._splits(grams, split_atoms, check),
            self._row("raw_baseline", raw_before.labels, raw_after, change),
        ]
