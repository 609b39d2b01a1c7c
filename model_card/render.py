"""Rendering README.md for a finished folder."""

import re
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData

from strata.eval.report import Report
from strata.model_card.summary import summarize

_TEMPLATE = Path(__file__).with_name("template.md")


def _plain(text: str) -> str:
    """Text on one line that Markdown, HTML and the Hub's maths all leave as it is."""
    return re.sub(r"[\\`*_\[\]<>|&#~$!@]|:(?=//)|(?<=www)\.", lambda m: f"&#{ord(m[0])};", " ".join(text.split()))


def render_card(report: Report) -> ModelCard:
    source = report.provenance["source"]
    data = ModelCardData(
        library_name="transformers",
        pipeline_tag="text-generation",
        base_model=source["name"] if source["commit"] else None,
        tags=["strata", "kv-cache"],
    )
    return ModelCard.from_template(
        data,
        template_str=_TEMPLATE.read_text(encoding="utf-8"),
        source=_plain(source["name"]),
        rows=[(label, _plain(text)) for label, text in summarize(report)],
        verdict=report.verdict,
        data=_plain(report.provenance.get("data", {}).get("confirmation", {}).get("name", "")),
    )
