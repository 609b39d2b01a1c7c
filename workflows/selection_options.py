"""The options of `strata audit`, `strata select` and `strata localize`."""

import math
from dataclasses import dataclass
from pathlib import Path

from strata.corpus import DocumentSource
from strata.defaults import DEFAULT_MARGIN, MIN_DOCUMENTS
from strata.errors_strata import StrataError
from strata.eval.statistics import check_margin
from strata.selection.audit import Audit
from strata.selection.select import Constraints
from strata.workflows.compression_options import CompressionFlags
from strata.workflows.confirmation_options import RunOptions
from strata.workflows.loading import check_at_least, check_seed

AUDIT_DOCUMENTS = 8
EXACT_DOCUMENTS = 2
RECALL_PROBES = 8
SEARCH_DOCUMENTS = 16


@dataclass(frozen=True, kw_only=True, eq=False)
class _AuditingOptions(RunOptions):
    window: int | None = None
    sinks: int | None = None
    recall_probes: int = RECALL_PROBES

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least("--window", self.window, 1)
        check_at_least("--sinks", self.sinks, 0)
        check_at_least("--recall-probes", self.recall_probes, 1)


@dataclass(frozen=True, kw_only=True, eq=False)
class AuditOptions(_AuditingOptions):
    """The keywords of `audit`. They are the command's flags."""

    documents: int = AUDIT_DOCUMENTS
    exact: bool = False
    exact_documents: int | None = None
    pool: int | None = None
    pool_around: float | None = None
    triples: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least("--documents", self.documents, 1)
        check_at_least("--exact-documents", self.exact_documents, 1)
        check_at_least("--pool", self.pool, 2)
        check_at_least("--triples", self.triples, 0)
        if not self.exact and {self.exact_documents, self.pool, self.pool_around, self.triples} != {None}:
            raise StrataError("--exact-documents, --pool, --pool-around and --triples apply only with --exact.")
        if (self.exact_documents or 0) > self.documents:
            raise StrataError(f"--exact-documents {self.exact_documents} is more than --documents {self.documents}.")


def _check_constraints(asked: Constraints, max_ratio: float | None = None) -> None:
    budgets = {"--fraction": asked.fraction, "--kv-saved": asked.kv_saved, "--max-ratio": max_ratio}
    if len(given := [flag for flag, value in budgets.items() if value is not None]) > 1:
        raise StrataError(f"{' and '.join(given)} each set the budget. Pass one of them.")
    check_at_least("--graph-heads", asked.graph_heads, 0)
    check_at_least("--pool", asked.pool, 2)
    if asked.min_recall is not None and not 0 <= asked.min_recall <= 1:
        raise StrataError(f"--min-recall must lie between 0 and 1, as in 0.97; got {asked.min_recall}.")
    if not asked.time_limit >= 0:
        raise StrataError(f"--time-limit must be a number of seconds, at least 0; got {asked.time_limit}.")


@dataclass(frozen=True, kw_only=True, eq=False)
class SelectOptions(Constraints):
    """The keywords of `select`. They are the command's flags."""

    exact: bool = True
    seed: int | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        _check_constraints(self)
        if self.seed is not None:
            check_seed(self.seed)


@dataclass(frozen=True, kw_only=True, eq=False)
class LocalizeOptions(_AuditingOptions, Constraints, CompressionFlags):
    """The keywords of `localize`. They are the command's flags."""

    max_ratio: float | None = None
    search_documents: int | None = None
    refine_documents: int | None = None
    replications: int = 0
    audit: Audit | str | Path | None = None
    plan: str | Path | None = None
    documents: int = 32
    calibration_data: DocumentSource = None
    calibration_documents: int = AUDIT_DOCUMENTS
    calibration_split: str | None = None
    calibration_config: str | None = None
    margin: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_constraints(self, self.max_ratio)
        check_at_least("--documents", self.documents, MIN_DOCUMENTS)
        check_at_least("--calibration-documents", self.calibration_documents, 1)
        check_at_least("--search-documents", self.search_documents, MIN_DOCUMENTS)
        check_at_least("--refine-documents", self.refine_documents, MIN_DOCUMENTS)
        check_at_least("--replications", self.replications, 0)
        if self.max_ratio is None and self.search_documents is not None:
            raise StrataError("--search-documents applies only with --max-ratio.")
        if self.max_ratio is not None and self.refine_documents is not None:
            raise StrataError(
                "--refine-documents needs a plan of one size: pass --fraction or --kv-saved, not --max-ratio."
            )
        if self.max_ratio is not None and self.margin is not None:
            raise StrataError("--max-ratio is also the confirmation's margin, so leave out --margin.")
        if self.max_ratio is not None and not 1 < self.max_ratio < math.inf:
            raise StrataError(f"--max-ratio must be a ratio above 1, as in 1.01 for 1%; got {self.max_ratio}.")
        check_margin(self.verdict_margin)
        if not self.chooses_heads:
            self._refuse_choosing()

    @property
    def chooses_heads(self) -> bool:
        """With a plan file, or with no head to be local, there is no audit."""
        return self.plan is None and (self.fraction != 0 or not self.compression_flags)

    def _refuse_choosing(self) -> None:
        names = ["kv_saved", "max_ratio", "refine_documents", "audit", "force_global", "force_local", "min_recall"]
        given = [name for name in names + ["fraction"] * (self.plan is not None) if getattr(self, name) is not None]
        if given := given + [name for name in ("replications", "graph_heads") if getattr(self, name)]:
            cause = "--fraction 0" if self.plan is None else "--plan"
            raise StrataError(f"{cause} settles which heads are local, so leave out --{given[0].replace('_', '-')}.")

    @property
    def verdict_margin(self) -> float:
        return self.max_ratio or (DEFAULT_MARGIN if self.margin is None else self.margin)

    @property
    def further_documents(self) -> int:
        """What a search or a refinement reads in each campaign, beyond the audit's documents."""
        return (self.refine_documents or 0) if self.max_ratio is None else self.search_documents or SEARCH_DOCUMENTS
