"""Rendering README.md for a finished folder."""

import json
from collections.abc import Collection
from pathlib import Path

from huggingface_hub import ModelCard

from strata.configuration_strata import StrataConfig
from strata.convert.credit import NOTICES, Credit
from strata.convert.fast_tokenizer import FAST_FOLDER
from strata.convert.release.layout import RELEASE_ID
from strata.eval.kv_size import KVResult
from strata.eval.report import Report
from strata.eval.semantic.wording import role_words
from strata.model_card.compression_summary import bits_text
from strata.model_card.escaping import plain
from strata.model_card.frontier_plot import FRONTIER_PLOT
from strata.model_card.head_map import HEAD_MAP
from strata.model_card.metadata import card_data
from strata.model_card.summary import own_reference, size, summarize

_TEMPLATE = Path(__file__).with_name("template.md")
_LENGTHS = 8


def _saved_by_length(kv: KVResult, positions: int) -> list[tuple[str, str, str, str]]:
    """From the window up, doubling, and the lengths that the model was measured at and can reach."""
    doubled = [length for step in range(_LENGTHS) if (length := kv.local_window << step) < positions]
    rows = []
    for length in sorted({*doubled, kv.context, positions}):
        dense, needed = kv.bytes_at(length)
        rows.append((f"{length:,}", size(dense), size(needed), f"{1 - needed / dense:.1%}"))
    return rows


def _graph_example(config: StrataConfig) -> dict[str, str] | None:
    """For one of the model's own roles. They are the user's text, so here they become string literals."""
    if not (roles := [program[0] for program in config.programs if len(program) == 1]):
        return None
    word = role_words(config.graph_roles)[roles[0]]
    statement, question = f"Sale 7 had {word} Anna.", f"\nThe {word} of sale 7 was"
    values = {"roles": {roles[0]: "n1"}, "statement": statement, "question": question}
    return {name: json.dumps(value) for name, value in values.items()}


def render_card(report: Report, config: StrataConfig, files: Collection[str]) -> ModelCard:
    """`files` are the names in the folder. Every text that a user or a source chose goes through `plain`."""
    credit, facts, kv = Credit.of(config), report.provenance, report.kv
    has_local_heads = kv.local_heads + kv.graph_heads > 0
    return ModelCard.from_template(
        card_data(report, credit),
        template_str=_TEMPLATE.read_text(encoding="utf-8"),
        source=plain(credit.base_model or facts["source"]["name"]),
        is_release=credit.base_model == RELEASE_ID,
        licence=plain(credit.license_name or ", ".join(credit.license)),
        notices=[name for name in NOTICES if name in files],
        rows=[(label, plain(text)) for label, text in summarize(report)],
        verdict=report.verdict,
        reference=plain(facts["reference"]["name"]) if "reference" in facts else own_reference(report),
        data=plain(facts.get("data", {}).get("confirmation", {}).get("name", "")),
        is_compared=bool(report.perplexity or report.retrieval),
        has_adapter=bool(config.programs),
        example=_graph_example(config),
        kv=kv,
        dtype=plain(kv.dtype),
        positions=config.max_position_embeddings,
        lengths=_saved_by_length(kv, config.max_position_embeddings) if has_local_heads or kv.key_bits else [],
        has_local_heads=has_local_heads,
        bits=bits_text(kv) if kv.key_bits else None,
        head_map=HEAD_MAP,
        frontier=FRONTIER_PLOT if FRONTIER_PLOT in files else None,
        has_tokenizer="tokenizer_config.json" in files,
        has_sentencepiece="tokenizer.model" in files and "tokenizer.json" not in files,
        fast_folder=FAST_FOLDER if FAST_FOLDER in files else None,
    )
