"""What a report says of a search for the largest plan, and of replications."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FrontierPoint:
    """One plan that the search measured, on calibration text."""

    local_heads: int
    kv_saved: float
    estimated_kl: float
    estimated_recall: float | None
    ratio: float
    interval: tuple[float, float]
    forecast: float  # the confirmation's interval should end below this, nine times in ten
    retained: float | None  # None if the ratio already rules the plan out, or the model cannot recall
    retained_interval: tuple[float, float] | None
    passed: bool


@dataclass(frozen=True)
class FrontierResult:
    max_ratio: float
    documents: int
    points: list[FrontierPoint]  # in the order in which they were measured


@dataclass(frozen=True)
class CampaignResult:
    """One audit, selection and confirmation."""

    seed: int
    plan_sha256: str
    local_heads: int
    ratio: float
    interval: tuple[float, float]
    retained: float | None
    passed: bool
    reasons: list[str]


@dataclass(frozen=True)
class ReplicationResult:
    campaigns: list[CampaignResult]  # the first is the folder's own
    shared: list[list[int]]  # the local heads that each two plans have in common
    shared_by_all: int
