"""modules.json."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from strata.functional_modules.ablate import CausalResult
from strata.functional_modules.atoms import Atoms
from strata.functional_modules.cluster import REST, Partition, Settings, jaccard
from strata.functional_modules.invariance import Invariance
from strata.selection.headquotient.fisher import RecallAudit
from strata.selection.shape import HeadIndex, Place

MODULES_FILE = "modules.json"
MODULES_FORMAT = "strata-modules"
MODULES_VERSION = 1
RECALL_SHARE = 0.8

Name = str | int  # a head's LAYER.HEAD, or a neuron's index


@dataclass(frozen=True)
class Cohesion:
    """A module's mean absolute coupling."""

    within: float
    outside: float  # of its members with all other atoms


def cohesion(coupling: np.ndarray, module: np.ndarray) -> Cohesion:
    rows, size = np.abs(coupling[module]), len(module)
    within, outside = rows[:, module].sum(dtype=float), np.delete(rows, module, axis=1).sum(dtype=float)
    return Cohesion(float(within / (size * (size - 1))), float(outside / max(size * (len(coupling) - size), 1)))


@dataclass(frozen=True)
class RecallOverlap:
    """Where the heads that recall depends on lie among the modules."""

    reference: float  # the dense model's accuracy
    heads: list[Name]  # the fewest that hold RECALL_SHARE of the audit's parts, the largest part first
    parts: list[float]
    modules: list[int | None]  # each one's module. None is the rest.
    best_module: int | None  # the one most like them, if any holds one
    jaccard: float
    share_by_module: list[float]  # the parts of all of a module's heads


def recall_overlap(audit: RecallAudit, shape: HeadIndex, atoms: Atoms, found: Partition) -> RecallOverlap | None:
    """None if the model has no recall to lose."""
    if audit.parts is None:
        return None
    by_place = dict(zip(shape.places, audit.parts, strict=True))  # a head that slides in the source has no part
    parts = np.array([by_place.get(Place(*atoms.place(atom)), 0.0) for atom in range(len(atoms))])
    order = np.argsort(-parts, kind="stable")
    heads = order[: (parts[order].cumsum() >= RECALL_SHARE).argmax() + 1]
    overlaps = [jaccard(heads, module) for module in found.modules]
    return RecallOverlap(
        reference=audit.reference,
        heads=atoms.names(heads),
        parts=parts[heads].tolist(),
        modules=[None if label == REST else label for label in found.labels[heads].tolist()],
        best_module=int(np.argmax(overlaps)) if any(overlaps) else None,
        jaccard=max(overlaps, default=0.0),
        share_by_module=[float(parts[module].sum()) for module in found.modules],
    )


@dataclass(frozen=True)
class Modules:
    """A module's number is its place in `modules`. Every atom that is in none of them belongs to the rest."""

    atoms: str
    layer: int | None  # None for the heads of all layers
    gate: str
    metric: str
    settings: Settings
    atom_count: int
    documents: int
    context: int
    clusters: int
    eigenvalues: list[float]  # the normalized Laplacian's smallest
    modules: list[list[Name]]  # the largest first
    cohesion: list[Cohesion]
    coverage: float  # the share of atoms in any module
    rest: int
    dead: list[Name]
    merged: list[list[Name]]
    noise: list[Name]  # in a module by consensus, but coupled to none of its members beyond noise
    notes: list[str]
    provenance: dict[str, Any]
    head_modes: list[list[str]] | None = None  # the plan on the head map
    recall: RecallOverlap | None = None
    causal: CausalResult | None = None
    invariance: list[Invariance] | None = None

    def to_dict(self) -> dict[str, Any]:
        sections = {name: value for name, value in asdict(self).items() if value is not None or name == "layer"}
        if self.invariance:
            rows = sections["invariance"]
            sections["invariance"] = [{"transformation": row["transformation"]} | row for row in rows]
        return {"format": MODULES_FORMAT, "version": MODULES_VERSION, **sections}
