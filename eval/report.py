"""report.json: the one shape that every command's result has."""

import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from importlib import metadata
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from strata import __version__
from strata.convert.formats import build_record, check_format, read_json
from strata.convert.parity import Agreement
from strata.convert.release.importer import ImportResult
from strata.defaults import DEFAULT_MARGIN
from strata.display.head_map import head_map
from strata.display.notebook import as_html
from strata.display.parts import Plot, Rows, Table, aligned, ratio_text
from strata.errors_strata import StrataError
from strata.eval.checks.base import Result
from strata.eval.checks.fp8 import FP8Result
from strata.eval.checks.generation import GenerationResult
from strata.eval.checks.perplexity import PerplexityResult
from strata.eval.checks.recall import RecallResult
from strata.eval.checks.release import ReleaseResult
from strata.eval.checks.replies import RepliesResult
from strata.eval.checks.semantic import Attribution, SemanticResult
from strata.eval.frontier import Frontier, FrontierResult, ShrinkResult
from strata.eval.kv_size import KVResult
from strata.eval.plan_words import cache_rows, selection_rows
from strata.eval.retention import FAILED, MIN_RETAINED, PASSED, SKIPPED, UNDECIDED
from strata.eval.sparse_v import SparseVResult, sweep_plot, sweep_table
from strata.eval.tasks.result import TasksResult
from strata.plan_strata import GLOBAL, LOCAL, LOCAL_GRAPH, PLAIN, Selection
from strata.terminal import size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT_FORMAT = "strata-report"
REPORT_VERSION = 2


def _check(words: str, text: str = "confirmation") -> Any:
    """A section that the verdict is taken over. `words` name it in a sentence, and `text` is the key under which the
    provenance describes what it read.
    """
    return field(default=None, metadata={"check": words, "text": text})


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

    @property
    def brief(self) -> str:
        others = self.campaigns[1:]
        passed = sum(campaign.passed for campaign in others)
        return f"{passed} of {len(others)} passed; {self.shared_by_all} heads are local in every plan"

    def rows(self, heads: int) -> Rows:
        rows = []
        for campaign in self.campaigns[1:]:
            recall = "" if campaign.retained is None else f"; recall {campaign.retained:.3f}"
            figures = f"{campaign.local_heads} local heads, {ratio_text(campaign.ratio, campaign.interval)}{recall}"
            outcome = "PASSED" if campaign.passed else "FAILED"
            rows.append(("Replication", f"seed {campaign.seed}: {outcome}; {figures}"))
        shared = [
            f"seeds {one.seed} and {other.seed} share {self.shared[i][j]} "
            f"({one.local_heads * other.local_heads / heads:.0f} by chance)"
            for (i, one), (j, other) in combinations(enumerate(self.campaigns), 2)
        ]
        return [*rows, ("Overlap", f"{self.shared_by_all} heads are local in every plan; {', '.join(shared)}")]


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

    def __str__(self) -> str:
        return f"{self.outcome.upper()}: {' '.join(self.reasons)}" if self.reasons else self.outcome.upper()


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

    def rows(self) -> Rows:
        coverage = "" if self.coverage is None else f", of whose edges the programs cover {self.coverage:.1%}"
        return [
            ("Programs", ", ".join("/".join(program) for program in self.programs)),
            ("Adapter", f"{self.parameters:,} parameters, trained on {self.cases:,} cases from {self.data}{coverage}"),
        ]


@dataclass(frozen=True)
class Report:
    """A command fills the sections that it ran. `notes` say how far the figures reach."""

    kv: KVResult
    provenance: dict[str, Any]
    conversion: Agreement | None = None
    perplexity: PerplexityResult | None = _check("perplexity")
    retrieval: RecallResult | None = _check("recall")
    tasks: TasksResult | None = _check("answers", text="tasks")
    replies: RepliesResult | None = _check("replies", text="tasks")
    generation: GenerationResult | None = _check("free generation", text="tasks")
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
    fp8: FP8Result | None = None  # for scale, and never part of the verdict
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
        reaches = [result.reach for result in (self.tasks, self.replies) if result and result.reach]
        return reaches[0] if reaches else self.context

    def noting(self, notes: Sequence[str], private_notes: Sequence[str] = ()) -> "Report":
        """With these too, each once."""
        return replace(
            self,
            notes=list(dict.fromkeys([*self.notes, *private_notes, *notes])),
            private_notes=list(dict.fromkeys([*self.private_notes, *private_notes])),
        )

    @property
    def _baseline(self) -> tuple[int, str]:
        """The source's bytes, and their dtype. Bits count against 16, since nobody would serve a float32 cache."""
        kv = self.kv
        if (self.shrink or kv.is_quantized or kv.cache_dtype) and kv.ratio_16bit and kv.ratio_16bit < 1:
            return round(kv.needed_bytes / kv.ratio_16bit), "16 bits"
        return kv.dense_bytes, kv.dtype

    @property
    def size_text(self) -> str:
        (source, dtype), needed, length = self._baseline, self.kv.needed_bytes, f"at {self.kv.context} tokens"
        if source == needed:
            return f"the source's in {dtype}: {size(source)} {length}"
        smaller = f"{source / needed:.2f} times smaller than the source's in {dtype}"
        return f"{smaller}: {size(source)} to {size(needed)} {length}"

    @property
    def reach_text(self) -> str:
        """The length and the texts that the results speak for."""
        texts = map(self.text_of, self.results)
        names = [f"{t['documents']} documents of {t['name']}" if t.get("documents") else t["name"] for t in texts]
        short = f", not the whole context of {self.context}" if self.reach < self.context else ""
        return f"{self.reach} tokens{short}, on {', and '.join(dict.fromkeys(names))}"

    @property
    def _searched(self) -> Frontier:
        if self.frontier:
            return self.frontier.by_size(self.kv)
        return Frontier(self.shrink.frontier if self.shrink else [], "times smaller than the source's cache in 16 bits")

    def _plan_rows(self) -> Rows:
        """What the model is, and how it came about."""
        kv, rows = self.kv, [("KV cache", self.size_text)]
        rows += self.shrink.rows() if self.shrink else []
        rows += cache_rows(kv)
        if kv.graph_node_bytes:
            state, cases = f"{kv.graph_node_bytes:,} bytes a node", self.semantic
            if cases and cases.nodes:
                state += f"; {size(cases.graph_bytes)} for the {cases.nodes} nodes of the fullest window"
            rows.append(("Graph state", state))
        rows += self.adapter.rows() if self.adapter else []
        if check := self.conversion:
            rows.append(("Conversion", f"all-global logits within {check.max_logit_difference:.1e} of the source's"))
        rows += self.imported.rows() if self.imported else []
        rows += selection_rows(self.selection) if self.selection else []
        return rows + self._searched.rows()

    def rows(self) -> Rows:
        """All that it says, but for its tables."""
        rows = self._plan_rows()
        if reference := self.provenance.get("reference"):
            rows.append(("Reference", reference["name"]))
        rows += [row for result in self.check_sections.values() for row in result.rows()]
        rows += self.fp8.rows() if self.fp8 else []
        rows += self.attribution.rows() if self.attribution else []
        rows += self.replication.rows(sum(map(len, self.kv.plan.heads))) if self.replication else []
        if verdict := self.verdict:
            if verdict.not_run:
                rows.append(("Not checked", ", ".join(CHECKS.get(name, name) for name in verdict.not_run)))
            rows += [("Reach", self.reach_text), ("Verdict", str(verdict))]
            rows += [("Try", advice) for advice in verdict.advice]
        return rows + [("Note", note) for note in self.notes]

    def tables(self) -> list[Table]:
        tables = [table for result in self.results.values() for table in result.tables() if table.rows]
        tables += self.fp8.tables() if self.fp8 else []
        return [*tables, sweep_table(self.sparse_v)] if self.sparse_v else tables

    def plots(self) -> list[Plot]:
        plots = [plot for result in self.results.values() for plot in result.plots()]
        return [*plots, sweep_plot(self.sparse_v)] if self.sparse_v else plots

    def sweep_lines(self) -> list[str]:
        return aligned(sweep_table(self.sparse_v)) if self.sparse_v else []

    def frontier_figure(self) -> "Figure | None":
        if not self._searched.points:
            return None
        ppl, recall, tasks = self.perplexity, self.retrieval, self.tasks
        limits = {"ratio": ppl.margin if ppl else DEFAULT_MARGIN, "recall": MIN_RETAINED, "tasks": MIN_RETAINED}
        confirmed = {
            "ratio": ppl.ratio if ppl else None,
            "recall": recall.retained if recall else None,
            "tasks": tasks.retained if tasks else None,
        }
        return self._searched.figure(limits, confirmed)

    def __repr__(self) -> str:
        plan, times = self.kv.plan, self._baseline[0] / self.kv.needed_bytes
        parts = [f"{plan.local_heads} of {sum(map(len, plan.heads))} heads local", f"{times:.2f} times smaller"]
        if self.perplexity:
            parts.append(f"perplexity ratio {self.perplexity.ratio:.4f}")
        if self.retrieval and self.retrieval.retained is not None:
            parts.append(f"recall {self.retrieval.retained:.3f}")
        verdict = "no verdict" if self.verdict is None else self.verdict.outcome.upper()
        return f"<Report: {verdict}, {', '.join(parts)}>"

    def _repr_html_(self) -> str:
        figures = {"The head map": head_map(self.kv.plan)}
        if frontier := self.frontier_figure():
            figures["Quality against size"] = frontier
        return as_html(self.rows(), figures, self.sweep_lines())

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
    for name in ("retrieval", "tasks"):
        with suppress(KeyError, TypeError, AttributeError):
            is_given = content[name].get("built_in") is False
            outcome = {True: PASSED, False: FAILED, None: UNDECIDED if is_given else SKIPPED}[content[name]["passed"]]
            reasons = [f"An earlier verdict failed on {CHECKS[name]}."] if outcome == FAILED else []
            upgraded[name] = content[name] | {"outcome": outcome, "reasons": reasons}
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
