"""A finished folder's card, with its metadata and its pictures."""

import json
from collections.abc import Collection
from pathlib import Path

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from strata.configuration_strata import StrataConfig
from strata.convert.release.layout import RELEASE_ID
from strata.convert.save import NOTICES, Credit
from strata.convert.tokenizer import FAST_FOLDER
from strata.display.escaping import one_line, plain
from strata.display.head_map import head_map
from strata.errors_strata import StrataError
from strata.eval.kv_size import KVResult
from strata.eval.plan_words import bits_text
from strata.eval.report import Report, Verdict
from strata.graph.wording import role_words
from strata.model_card.page import reference_text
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
_HEAD_MAP, _FRONTIER = "head_map.png", "frontier.png"


def _saved_by_length(kv: KVResult, positions: int, verdict: Verdict | None) -> list[tuple[str, str, str, str]]:
    """From the window up, doubling, and the lengths that the model was measured at and can reach."""
    doubled = [length for step in range(_LENGTHS) if (length := kv.windows[0] << step) < positions]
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


def render_card(report: Report, config: StrataConfig, files: Collection[str]) -> ModelCard:
    """`files` are the names in the folder. Every text that a user or a source chose goes through `plain`."""
    credit, facts, kv = Credit.of(config), report.provenance, report.kv
    saves_bytes = kv.plan.has_local_heads or kv.is_quantized or kv.cache_dtype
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
        rows=[(label, plain(text)) for label, text in report.rows()],
        verdict=report.verdict,
        reference=reference_text(report),
        data=plain(facts.get("data", {}).get("confirmation", {}).get("name", "")),
        has_adapter=bool(config.programs),
        has_read_text=bool(report.selection or report.verdict or report.adapter or kv.calibration_bytes),
        estimates=[name for name in (AUDIT_FILE, PRICES_FILE) if name in files],
        example=_graph_example(config),
        kv=kv,
        dtype=plain(kv.dtype),
        positions=config.max_context,
        lengths=_saved_by_length(kv, config.max_context, report.verdict) if saves_bytes else [],
        bits=bits_text(kv.plan) if kv.is_quantized else None,
        cache_dtype=kv.cache_dtype and plain(kv.cache_dtype),
        head_map=_HEAD_MAP,
        frontier=_FRONTIER if _FRONTIER in files else None,
        has_tokenizer="tokenizer_config.json" in files,
        has_chat_template="chat_template.jinja" in files,
        vllm_notes=_vllm_notes(config),
        has_sentencepiece="tokenizer.model" in files and "tokenizer.json" not in files,
        fast_folder=FAST_FOLDER if FAST_FOLDER in files else None,
    )


def write_card(report: Report, config: StrataConfig, folder: Path) -> None:
    """It describes the files that `folder` holds by now."""
    head_map(report.kv.plan).savefig(folder / _HEAD_MAP, dpi=110)
    if frontier := report.frontier_figure():
        frontier.savefig(folder / _FRONTIER, dpi=110)
    render_card(report, config, sorted(path.name for path in folder.iterdir())).save(folder / "README.md")
