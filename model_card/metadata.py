"""A card's YAML. `huggingface_hub` writes it, so names are quoted wherever YAML needs that."""

from huggingface_hub import EvalResult, ModelCardData

from strata.convert.credit import Credit
from strata.eval.report import Report
from strata.eval.semantic.scoring import CONTROLS
from strata.model_card.escaping import one_line
from strata.model_card.graph_summary import COUNT_NAMES
from strata.model_card.summary import semantic_text


def _results(report: Report) -> list[EvalResult]:
    """Only what the report measured. A conversion alone measures nothing, and the release's figures are not ours."""
    values = {}
    if ppl := report.perplexity:
        values["perplexity", f"Perplexity at {report.kv.context} tokens"] = ppl.candidate
        values["perplexity_ratio", "Perplexity over the reference's"] = ppl.ratio
        values["perplexity_ratio_upper", "Upper end of that ratio's 95% interval"] = ppl.interval[1]
    if report.retrieval and report.retrieval.retained is not None:
        values["recall_retained", "Recall beyond the window, over the reference's"] = report.retrieval.retained
    rows = [(report.provenance["data"]["confirmation"], *metric, value) for metric, value in values.items()]
    if (semantic := report.semantic) and semantic.cases:
        for name in CONTROLS:
            share, words = getattr(semantic, name) / semantic.cases, f"Semantic cases right, {COUNT_NAMES[name]}"
            rows.append((semantic_text(report), f"semantic_{name}", words, share))
    return [
        EvalResult(
            task_type="text-generation",
            dataset_type=one_line(text.get("hub_id") or "custom"),  # the Hub links any other value to a dataset
            dataset_name=one_line(text["name"]),
            metric_type=kind,
            metric_name=name,
            metric_value=round(value, 6),
        )
        for text, kind, name, value in rows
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
