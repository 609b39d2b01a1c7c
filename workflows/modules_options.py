"""The options of `strata modules`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from strata.corpus import DocumentSource
from strata.defaults import CAUSAL_DOCUMENTS, MAX_EXPONENT, MIN_DOCUMENTS, RANDOM_SETS, SPLIT_ATOMS
from strata.errors_strata import StrataError
from strata.functional_modules.cluster import NORMALIZATIONS, Settings
from strata.functional_modules.measure import FISHER, HEADS, L2, LOCAL_GATE, NEURONS, OUTPUT_GATE
from strata.workflows.confirmation_options import RunOptions
from strata.workflows.loading import check_at_least
from strata.workflows.selection_options import RECALL_PROBES

MODULE_DOCUMENTS = 32
# A neuron reads one position, so many short documents tell more about it than a few long ones.
NEURON_CONTEXT = 256
_LARGEST_EXPONENT = 16


def _check_choice(flag: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise StrataError(f"{flag} must be {' or '.join(choices)}; got {value!r}.")


def _check_share(flag: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1:
        raise StrataError(f"{flag} must be above 0 and at most 1; got {value!r}.")


@dataclass(frozen=True, kw_only=True, eq=False)
class ModulesOptions(RunOptions):
    """The keywords of `find_modules`. They are the command's flags."""

    atoms: str = HEADS
    layer: int | None = None
    metric: str = FISHER
    gate: str | None = None
    documents: int = MODULE_DOCUMENTS
    plan: str | Path | None = None
    window: int | None = None
    sinks: int | None = None
    recall_probes: int = RECALL_PROBES

    normalization: str | None = Settings.normalization
    collinear: float | None = Settings.collinear
    min_clusters: int = Settings.min_clusters
    max_clusters: int = Settings.max_clusters
    starts: int = Settings.starts
    bootstraps: int = Settings.bootstraps
    together: float = Settings.together
    min_size: int = Settings.min_size
    max_share: float = Settings.max_share
    significance: float = Settings.significance

    invariance: bool = False
    split_atoms: int | None = None
    max_exponent: int | None = None

    causal_data: DocumentSource = None
    causal_documents: int = CAUSAL_DOCUMENTS
    random_sets: int = RANDOM_SETS

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_choice("--atoms", self.atoms, (HEADS, NEURONS))
        _check_choice("--metric", self.metric, (L2, FISHER))
        _check_choice("--gate", self.chosen_gate, (LOCAL_GATE, OUTPUT_GATE))
        _check_choice("--normalization", self.normalization, NORMALIZATIONS)
        least = {"layer": 0, "window": 1, "sinks": 0, "recall_probes": 0, "min_clusters": 2, "starts": 1}
        least |= {"max_clusters": self.min_clusters, "bootstraps": 2, "min_size": 2, "split_atoms": 1}
        least |= {"max_exponent": 1, "documents": 0, "causal_documents": 0, "random_sets": 1}
        for name, value in least.items():
            check_at_least(f"--{name.replace('_', '-')}", getattr(self, name), value)
        for name in ("collinear", "together", "max_share", "significance"):
            _check_share(f"--{name.replace('_', '-')}", getattr(self, name))
        if self.documents < MIN_DOCUMENTS:
            raise StrataError(f"--documents {self.documents} is too few to resample: it takes {MIN_DOCUMENTS}.")
        if 0 < self.causal_documents < MIN_DOCUMENTS:
            raise StrataError(f"--causal-documents must be 0, or at least {MIN_DOCUMENTS} for an interval.")
        if self.causal_data is not None and not self.causal_documents:
            raise StrataError("--causal-data and --causal-documents 0 contradict each other. Pass one of them.")
        if self.atoms == NEURONS and (self.chosen_gate == LOCAL_GATE or (self.plan, self.window) != (None, None)):
            raise StrataError("--gate local, --plan and --window apply only with --atoms heads.")
        if not self.invariance and (self.split_atoms, self.max_exponent) != (None, None):
            raise StrataError("--split-atoms and --max-exponent apply only with --invariance.")
        if (self.max_exponent or 0) > _LARGEST_EXPONENT:
            raise StrataError(
                f"--max-exponent must be at most {_LARGEST_EXPONENT}, or float32 cannot hold the squares."
            )

    @property
    def chosen_gate(self) -> str:
        return (LOCAL_GATE if self.atoms == HEADS else OUTPUT_GATE) if self.gate is None else self.gate

    @property
    def settings(self) -> Settings:
        return Settings(**{field.name: getattr(self, field.name) for field in fields(Settings)})

    @property
    def changes(self) -> tuple[int, int]:
        """The atoms to split, and the largest power of two to rescale by."""
        return self.split_atoms or SPLIT_ATOMS, self.max_exponent or MAX_EXPONENT
