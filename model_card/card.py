"""The Markdown that a job writes: a finished folder's card with its metadata, and a confirmation's page."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from strata.configuration_strata import StrataConfig
from strata.convert.release.layout import RELEASE_ID
from strata.convert.save import NOTICES, Credit
from strata.convert.tokenizer import FAST_FOLDER
from strata.errors_strata import StrataError
from strata.eval.kv_size import KVResult
from strata.eval.report import Report, Verdict
from strata.graph.wording import role_words
from strata.model_card.escaping import one_line, plain
from strata.model_card.plots import FRONTIER_PLOT, HEAD_MAP
from strata.model_card.summary import bits_text, own_reference, summarize, sweep_table
from strata.selection.headquotient.audit import AUDIT_FILE
from strata.selection.sensitivities import PRICES_FILE
from strata.serving.limits import check_servable
from strata.terminal import size


def _results(report: Report) -> list[EvalResult]:
    texts = {section: report.text_of(section) for section in report.results}
    return [
        EvalResult(
            task_type="text-generation",
            dataset_type=one_line(texts[section].get("hub_id") or "custom"),  # the Hub links any other to a dataset
            dataset_name=one_line(texts[section]["name"]),
            metric_type=metric.kind,
            metric_name=metric.name,
            metric_value=round(metric.value, 6),
        )
        for section, result in report.results.items()
        for metric in result.metrics()
    ]


def card_data(report: Report, credit: Credit) -> ModelCardData:
    results = _results(report)
    licences = credit.license[0] if len(credit.license) == 1 else credit.license
    return ModelCardData(
        library_name="transformers",
        pipeline_tag="text-generation",
        base_model=credit.base_model,
        license=licences or None,  # type: ignore[arg-type]
        license_name=credit.license_name,
        license_link=credit.license_link,
        language=credit.language or None,
        tags=["strata", "kv-cache"],
        model_name=one_line(f"{report.provenance['source']['name']} (Strata)") if results else None,
        eval_results=results or None,
    )


_TEMPLATE = Path(__file__).with_name("template.md")
_LENGTHS = 8


def _saved_by_length(kv: KVResult, positions: int, verdict: Verdict | None) -> list[tuple[str, str, str, str]]:
    """From the window up, doubling, and the lengths that the model was measured at and can reach."""
    doubled = [length for step in range(_LENGTHS) if (length := kv.plan.local_windows[0] << step) < positions]
    rows = []
    for length in sorted({*doubled, kv.context, positions}):
        there = kv.at(length)
        beyond = " (beyond the verdict)" if verdict and length > verdict.reach else ""
        rows.append(
            (f"{length:,}{beyond}", size(there.dense_bytes), size(there.needed_bytes), f"{1 - there.ratio:.1%}")
        )
    return rows


def _graph_example(config: StrataConfig) -> dict[str, str] | None:
    """For one of the model's own roles. They are the user's text, so here they become string literals."""
    if not (roles := [program[0] for program in config.programs if len(program) == 1]):
        return None
    word = role_words(config.graph_roles)[roles[0]]
    statement, question = f"Sale 7 had {word} Anna.", f"\nThe {word} of sale 7 was"
    values = {"roles": {roles[0]: "n1"}, "statement": statement, "question": question}
    return {name: json.dumps(value) for name, value in values.items()}


def _quantizer(config: StrataConfig) -> str | None:
    method = (config.to_dict().get("quantization_config") or {}).get("quant_method")
    return method and plain(str(getattr(method, "value", method)))


def _vllm_notes(config: StrataConfig) -> list[str] | None:
    """None if the plugin refuses the model."""
    try:
        return check_servable(config)
    except StrataError:
        return None


def _is_compared(report: Report) -> bool:
    """Semantic cases alone have no reference."""
    return bool(report.results.keys() - {"semantic"} or report.sparse_v)


def render_card(report: Report, config: StrataConfig, files: Collection[str]) -> ModelCard:
    """`files` are the names in the folder. Every text that a user or a source chose goes through `plain`."""
    credit, facts, kv = Credit.of(config), report.provenance, report.kv
    has_local_heads = kv.local_heads + kv.graph_heads > 0
    return ModelCard.from_template(
        card_data(report, credit),
        template_str=_TEMPLATE.read_text(encoding="utf-8"),
        source=plain(credit.base_model or facts["source"]["name"]),
        origin=plain(facts["source"]["name"]),
        from_strata=facts["source"].get("model_type") == StrataConfig.model_type,
        from_memory=facts["source"].get("in_memory", False),
        family=plain(str(config.backbone_config["model_type"])) if config.backbone_config else None,
        quantizer=_quantizer(config),
        is_credit_incomplete=credit.incomplete,
        is_release=credit.base_model == RELEASE_ID,
        licence=plain(credit.license_name or ", ".join(credit.license)),
        notices=[name for name in NOTICES if name in files],
        rows=[(label, plain(text)) for label, text in summarize(report)],
        verdict=report.verdict,
        reference=plain(facts["reference"]["name"]) if "reference" in facts else own_reference(report),
        data=plain(facts.get("data", {}).get("confirmation", {}).get("name", "")),
        is_compared=_is_compared(report),
        has_adapter=bool(config.programs),
        has_read_text=bool(report.selection or report.verdict or report.adapter or kv.calibration_bytes),
        estimates=[name for name in (AUDIT_FILE, PRICES_FILE) if name in files],
        example=_graph_example(config),
        kv=kv,
        dtype=plain(kv.dtype),
        positions=config.max_context,
        lengths=_saved_by_length(kv, config.max_context, report.verdict)
        if has_local_heads or kv.is_quantized or kv.cache_dtype
        else [],
        has_local_heads=has_local_heads,
        bits=bits_text(kv.plan) if kv.is_quantized else None,
        cache_dtype=kv.cache_dtype and plain(kv.cache_dtype),
        head_map=HEAD_MAP,
        frontier=FRONTIER_PLOT if FRONTIER_PLOT in files else None,
        has_tokenizer="tokenizer_config.json" in files,
        has_chat_template="chat_template.jinja" in files,
        vllm_notes=_vllm_notes(config),
        has_sentencepiece="tokenizer.model" in files and "tokenizer.json" not in files,
        fast_folder=FAST_FOLDER if FAST_FOLDER in files else None,
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([plain(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _provenance(report: Report) -> list[list[str]]:
    facts = report.provenance
    rows = [["Weights, SHA-256", facts["weights_sha256"]], ["Plan, SHA-256", facts["plan_sha256"]]]
    if reference := facts.get("reference"):
        rows.append(["Reference's weights, SHA-256", reference["weights_sha256"]])
    return [
        *rows,
        ["Measured in", f"{facts['dtype']}, seed {facts['seed']}"],
        ["Hardware", ", ".join(f"{name} {value}" for name, value in facts["hardware"].items())],
        ["Versions", ", ".join(f"{name} {value}" for name, value in facts["versions"].items())],
    ]


def render_page(report: Report, plots: dict[str, str]) -> str:
    """`plots` maps each picture's file name to its title."""
    facts = report.provenance
    reference = plain(facts["reference"]["name"]) if "reference" in facts else own_reference(report)
    compared = f"Reference: {reference}. " if _is_compared(report) else ""
    parts = [
        f"# Confirmation of {plain(facts['source']['name'])}",
        f"{compared}Text: {plain(facts['data']['confirmation']['name'])}.",
        _table(["", ""], summarize(replace(report, sparse_v=None))),
    ]
    for table in (table for result in report.results.values() for table in result.tables() if table.rows):
        parts += [f"## {table.title}", _table(table.header, table.rows)]
    if report.sparse_v:
        parts += ["## Sparse V", _table(*sweep_table(report.sparse_v))]
    if plots:
        parts += ["## Plots", *(f"![{title}]({name})" for name, title in plots.items())]
    parts += ["## Provenance", _table(["", ""], _provenance(report)), "`report.json` has each document's hashes."]
    return "\n\n".join(parts) + "\n"
