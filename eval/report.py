"""report.json: the one shape that every command's result has."""

import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from strata import __version__
from strata.convert.formats import build_record, check_format, read_json
from strata.convert.proof import Agreement
from strata.convert.release.importer import ImportResult
from strata.errors_strata import StrataError
from strata.eval.checks.base import FAILED, PASSED, Result
from strata.eval.checks.perplexity import PerplexityResult
from strata.eval.checks.recall import RecallResult
from strata.eval.checks.release import ReleaseResult
from strata.eval.checks.semantic import Attribution, SemanticResult
from strata.eval.kv_size import KVResult
from strata.eval.sparse_v import SparseVResult
from strata.eval.tasks.result import TasksResult
from strata.plan_strata import GLOBAL, LOCAL, LOCAL_GRAPH, PLAIN, Selection

REPORT_FORMAT = "strata-report"
REPORT_VERSION = 2


def _check(words: str, text: str = "confirmation") -> Any:
    """A section that the verdict is taken over. `words` name it in a sentence, and `text` is the key under which the
    provenance describes what it read.
    """
    return field(default=None, metadata={"check": words, "text": text})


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
    answers: float | None = None  # retained, by a smoothed count. None likewise, or with no questions.


@dataclass(frozen=True)
class FrontierResult:
    max_ratio: float
    documents: int
    points: list[FrontierPoint]  # in the order in which they were measured


@dataclass(frozen=True)
class SizePoint:
    """One plan of `strata shrink`, on calibration text. A check that it has no figure for is None."""

    bytes: int  # of one sequence's cache, at the context
    times: float  # smaller than the source's cache in 16 bits
    measured: bool  # or else estimated from the audit
    chosen: bool
    ratio: float | None
    recall: float | None
    tasks: float | None
    passed: bool | None


@dataclass(frozen=True)
class ShrinkResult:
    goal: float | None  # the times smaller that were asked for. None asks for the smallest cache that passes.
    times: float
    bytes: int
    source_bytes: int  # in 16 bits
    weight_bytes: int
    memory: int
    sequences: int  # of the context, that fit beside the weights in `memory` bytes
    source_sequences: int
    frontier: list[SizePoint]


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


@dataclass(frozen=True)
class Verdict:
    passed: bool  # for the outcome "passed" alone
    reasons: list[str]  # why it did not pass
    advice: list[str]  # what to try then
    outcome: str
    reach: int  # the longest length, in tokens, that it speaks for
    not_run: list[str] = field(default_factory=list)  # the CHECKS that it says nothing of
    # The advice's command with the user's own folders. Reports get published, so it is not stored.
    command: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class AdapterRecord:
    """How the graph adapter was trained. A semantic confirmation must not use the text with these hashes."""

    programs: list[list[str]]
    parameters: int
    cases: int
    steps: int
    seed: int
    data: str
    coverage: float | None  # real graphs: the share of their edges that a one-step program reads
    document_hashes: list[str]


@dataclass(frozen=True)
class Report:
    """A command fills the sections that it ran. `notes` say how far the figures reach."""

    kv: KVResult
    provenance: dict[str, Any]
    conversion: Agreement | None = None
    perplexity: PerplexityResult | None = _check("perplexity")
    retrieval: RecallResult | None = _check("recall")
    tasks: TasksResult | None = _check("answers", text="tasks")
    release: ReleaseResult | None = _check("the import")
    semantic: SemanticResult | None = _check("semantic cases", text="semantic")
    verdict: Verdict | None = None
    notes: list[str] = field(default_factory=list)
    imported: ImportResult | None = None
    adapter: AdapterRecord | None = None
    attribution: Attribution | None = None
    selection: Selection | None = None
    frontier: FrontierResult | None = None
    replication: ReplicationResult | None = None
    sparse_v: list[SparseVResult] | None = None
    shrink: ShrinkResult | None = None
    private_notes: list[str] = field(default_factory=list)  # those of `notes` that may name the user's files

    @property
    def check_sections(self) -> dict[str, Result]:
        """Also one that only says why it was not run."""
        return {name: getattr(self, name) for name in CHECKS if getattr(self, name)}

    @property
    def results(self) -> dict[str, Result]:
        """Of the checks that were run, by their sections."""
        return {name: result for name, result in self.check_sections.items() if result.outcome}

    def text_of(self, section: str) -> dict[str, Any]:
        """What the provenance says of the text that a check read."""
        return {"name": ""} | self.provenance.get("data", {}).get(CHECK_TEXTS[section], {})

    @property
    def outcomes(self) -> dict[str, str | None]:
        return {name: result.outcome for name, result in self.results.items()}

    @property
    def context(self) -> int:
        """The length that the plan was made or confirmed for. The text may not reach it."""
        return int(self.provenance.get("context", self.kv.context))

    @property
    def reach(self) -> int:
        """The length up to which the results speak: the documents', or without any the probes' or the questions'."""
        if self.perplexity:
            return self.perplexity.reach or self.context
        if self.retrieval:
            return self.retrieval.reach or self.context
        if self.tasks and not self.tasks.built_in:
            return self.tasks.reach or self.context
        return self.context

    def noting(self, notes: Sequence[str], private_notes: Sequence[str] = ()) -> "Report":
        """With these too, each once."""
        return replace(
            self,
            notes=list(dict.fromkeys([*self.notes, *private_notes, *notes])),
            private_notes=list(dict.fromkeys([*self.private_notes, *private_notes])),
        )

    def __repr__(self) -> str:
        kv, local = self.kv, self.kv.local_heads + self.kv.graph_heads
        parts = [f"{local} of {local + kv.global_heads} heads local", f"{1 - kv.ratio:.1%} of KV saved"]
        if self.shrink:
            parts.append(f"{self.shrink.times:.2f} times smaller")
        if self.perplexity:
            parts.append(f"perplexity ratio {self.perplexity.ratio:.4f}")
        if self.retrieval and self.retrieval.retained is not None:
            parts.append(f"recall {self.retrieval.retained:.3f}")
        verdict = "no verdict" if self.verdict is None else self.verdict.outcome.upper()
        return f"<Report: {verdict}, {', '.join(parts)}>"

    def _repr_html_(self) -> str:
        from strata.model_card.notebook import report_html

        return report_html(self)

    def to_dict(self) -> dict[str, Any]:
        sections = {name: section for name, section in asdict(self).items() if section is not None}
        sections.get("verdict", {}).pop("command", None)
        for name, outcome in self.outcomes.items():
            sections[name]["outcome"] = outcome
        if not self.private_notes:
            del sections["private_notes"]
        return {"format": REPORT_FORMAT, "version": REPORT_VERSION, **sections}


CHECKS = {section.name: section.metadata["check"] for section in fields(Report) if section.metadata}
CHECK_TEXTS = {section.name: section.metadata["text"] for section in fields(Report) if section.metadata}


def environment(device: torch.device, processes: int = 1) -> dict[str, Any]:
    """The versions and hardware behind a report's figures."""
    libraries = {name: metadata.version(name) for name in ("torch", "transformers", "numpy", "scipy")}
    return {
        "versions": {"strata": __version__, "python": platform.python_version(), **libraries},
        "hardware": {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "system": f"{platform.system()} {platform.machine()}",
            "cpus": os.cpu_count(),
            "threads": torch.get_num_threads(),
            "processes": processes,
        },
    }


def _kv_from_version_1(kv: dict[str, Any]) -> dict[str, Any]:
    """At first it named no code, and only counted the heads. They were all alike, so one layer can stand for them."""
    if kv.get("exact_window") is not None:
        kv = kv | {"code": kv.get("code") or PLAIN}
    if kv.get("layers") is not None:
        return kv
    modes = [GLOBAL] * kv["global_heads"] + [LOCAL] * kv["local_heads"] + [LOCAL_GRAPH] * kv["graph_heads"]
    windows = [None if mode == GLOBAL else kv["local_window"] for mode in modes]
    head_dim = kv["dense_bytes"] // (2 * len(modes) * kv["context"] * getattr(torch, kv["dtype"]).itemsize)
    return kv | {"layers": [{"modes": modes, "windows": windows, "head_dim": head_dim}]}


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """Its verdict had two outcomes, and any of its notes may name a file."""
    upgraded = content | {"private_notes": content.get("notes", [])}
    # `build_record` names the damage.
    with suppress(KeyError, TypeError, AttributeError, ArithmeticError):
        upgraded["kv"] = _kv_from_version_1(content["kv"])
    with suppress(KeyError, TypeError, AttributeError):  # it has no verdict, or `build_record` names the damage
        verdict, reach = content["verdict"], (content.get("perplexity") or {}).get("reach")
        outcome = PASSED if verdict["passed"] else FAILED
        upgraded["verdict"] = verdict | {"outcome": outcome, "reach": reach or content["kv"]["context"]}
    return upgraded


def read_report(path: Path) -> Report:
    """`path` is the file, or the folder that holds it."""
    path = path / "report.json" if path.is_dir() else path
    content = read_json(path, noun="a report")
    try:
        check_format(content if isinstance(content, dict) else {}, REPORT_FORMAT, REPORT_VERSION, "report")
        if isinstance(content, dict) and content.get("version", 1) == 1:
            content = _from_version_1(content)
        return build_record(Report, content, "report")
    except StrataError as error:
        raise StrataError(f"{path}: {error}") from error


def read_confirmation(path: Path) -> Report:
    """A report with a verdict, and with the names that a card gives beside it."""
    report = read_report(path)
    try:
        names = [
            report.provenance["data"]["confirmation"]["name"],
            report.provenance.get("reference", {"name": ""})["name"],
        ]
    except (KeyError, TypeError):
        names = [None]
    if report.verdict is None or not all(isinstance(name, str) for name in names):
        raise StrataError(f"{path} holds no confirmation. Give the --out folder of `strata confirm`.")
    return report
