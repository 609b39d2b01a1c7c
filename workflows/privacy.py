"""What a model's folder may say. It gets published, so it names no local file, folder, column or task of the user's."""

import re
from dataclasses import replace
from typing import Any

from strata.corpus.documents import BUILT_IN_TEXT
from strata.eval.checks.perplexity import UNLABELLED, PerplexityResult
from strata.eval.report import Report
from strata.eval.tasks.catalogue import BUILT_IN

_NAMELESS = re.compile(rf"{re.escape(BUILT_IN_TEXT)}|{BUILT_IN}|(texts|questions|a dataset) given in Python")
_MODEL_CLASS = re.compile(r"[A-Za-z0-9]+(ForCausalLM|LMHeadModel|ForConditionalGeneration)")
_LANGUAGE_CODE = re.compile(r"[A-Za-z]{2}([-_][A-Za-z]{2,4})?|[a-z]{3}_[A-Z][a-z]{3}")


def public_model(facts: dict[str, Any]) -> dict[str, Any]:
    """Only a model of the Hub has a commit. One that was built in memory goes by its class."""
    if facts.get("commit") or (facts.get("in_memory") and _MODEL_CLASS.fullmatch(facts["name"])):
        return facts
    family = facts.get("model_type", "").replace("strata", "Strata")
    return facts | {"name": f"a local {family} model" if family else "a local model"}


def _public_text(facts: Any, noun: str = "text") -> Any:
    if not isinstance(facts, dict) or "name" not in facts or facts.get("hub_id") or _NAMELESS.fullmatch(facts["name"]):
        return facts
    return facts | {"name": f"local {noun}"}


def public_provenance(provenance: dict[str, Any]) -> dict[str, Any]:
    """Of a report, which describes several texts, or of an audit, which describes one."""
    models = {role: public_model(provenance[role]) for role in ("source", "reference") if role in provenance}
    if "data" not in provenance:
        return provenance | models
    texts = _public_text(provenance["data"]).items()
    data = {role: _public_text(text, "questions" if role == "tasks" else "text") for role, text in texts}
    return provenance | models | {"data": data}


def _public_labels(result: PerplexityResult) -> PerplexityResult:
    """--language-column may name any column, so only the codes of languages stay."""
    rows = [
        row
        if row.language == UNLABELLED or _LANGUAGE_CODE.fullmatch(row.language)
        else replace(row, language=f"group {number}")
        for number, row in enumerate(result.by_language, 1)
    ]
    return replace(result, by_language=rows)


def _with_text(report: Report) -> dict[str, Any]:
    """The results that quote prompts or replies."""
    return {name: result for name, result in report.check_sections.items() if hasattr(result, "without_text")}


def published(report: Report) -> Report:
    adapter = report.adapter
    if adapter and "/" not in adapter.data:  # which only a Hub id has
        adapter = replace(adapter, data=_public_text({"name": adapter.data})["name"])
    return replace(
        report,
        provenance=public_provenance(report.provenance),
        notes=[note for note in report.notes if note not in report.private_notes],
        private_notes=[],
        perplexity=report.perplexity and _public_labels(report.perplexity),
        adapter=adapter,
        **{name: result.without_text() for name, result in _with_text(report).items()},
    )


def for_its_author(stored: Report, report: Report) -> Report:
    """The published report with what only its author sees: the questions and replies, and how the input was read."""
    return replace(stored, **_with_text(report)).noting([], report.private_notes)
