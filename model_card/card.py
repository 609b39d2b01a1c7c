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
from strata.defaults import MIN_DOCUMENTS
from strata.errors_strata import StrataError
from strata.eval.kv_size import KVResult
from strata.eval.report import Report, Verdict
from strata.eval.statistics import Perplexities
from strata.eval.tasks.comparison import TasksResult
from strata.graph.scoring import CONTROLS
from strata.graph.wording import role_words
from strata.model_card.escaping import one_line, plain
from strata.model_card.plots import FRONTIER_PLOT, HEAD_MAP
from strata.model_card.summary import (
    COUNT_NAMES,
    bits_text,
    count_text,
    own_reference,
    semantic_text,
    summarize,
    sweep_table,
    task_outcome,
    tasks_name,
)
from strata.selection.headquotient.audit import AUDIT_FILE
from strata.selection.sensitivities import PRICES_FILE
from strata.serving.limits import check_servable
from strata.terminal import size


def _results(report: Report) -> list[EvalResult]:
    """Only what the report measured. A conversion alone measures nothing, and the release's figures are not ours."""
    values = {}
    if ppl := report.perplexity:
        values["perplexity", f"Perplexity at {ppl.reach or report.kv.context} tokens"] = ppl.candidate
        values["perplexity_ratio", "Perplexity over the reference's"] = ppl.ratio
        values["perplexity_ratio_upper", "Upper end of that ratio's 95% interval"] = ppl.interval[1]
    if report.retrieval and report.retrieval.retained is not None:
        values["recall_retained", "Recall beyond the window, over the reference's"] = report.retrieval.retained
    rows = [(report.provenance["data"]["confirmation"], *metric, value) for metric, value in values.items()]
    if report.tasks and report.tasks.retained is not None:
        words = "Right answers, over the reference's"
        rows.append(({"name": tasks_name(report)}, "answers_retained", words, report.tasks.retained))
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
        is_compared=bool(report.perplexity or report.retrieval or report.tasks),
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


_COLUMNS = ["Documents", "Tokens", "Reference", "Candidate", "Ratio", "95% interval"]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([plain(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cells(row: Perplexities) -> list[str]:
    interval = "{:.5f} to {:.5f}".format(*row.interval) if row.interval else f"needs {MIN_DOCUMENTS} documents"
    perplexities = [f"{row.reference:.3f}", f"{row.candidate:.3f}"]
    return [str(row.documents), f"{row.tokens:,}", *perplexities, f"{row.ratio:.5f}", interval]


def _task_tables(result: TasksResult) -> list[str]:
    shares = ["Questions", "Reference", "Candidate"]
    tasks = [
        [row.task, str(row.questions), f"{row.reference:.3f}", f"{row.candidate:.3f}"]
        + (["{:.3f} ({:.3f} to {:.3f})".format(row.retained or 0, *row.interval)] if row.interval else ["none"])
        + [str(row.lost), str(row.gained), task_outcome(row)]
        for row in result.by_task
    ]
    parts = ["## Answers by task", _table(["Task", *shares, "Retained", "Lost", "Gained", "Verdict"], tasks)]
    if bands := [
        [f"{row.start} to {row.end}", str(row.questions), f"{row.reference:.3f}", f"{row.candidate:.3f}"]
        for row in result.by_distance
    ]:
        parts += ["## Answers by distance", _table(["Tokens back to the answer", *shares], bands)]
    for is_lost, word, count in ((True, "Lost", result.lost), (False, "Gained", result.gained)):
        if rows := [
            [own.task, own.origin, own.question, " or ".join(own.answers), own.reference, own.candidate]
            for own in result.changes
            if own.is_lost == is_lost
        ]:
            title = f"## {word} answers" + f": the first {len(rows)} of {count}" * (len(rows) < count)
            parts += [title, _table(["Task", "Where", "Question", "Answer", "Reference", "Candidate"], rows)]
    return parts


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
    compared = (
        f"Reference: {reference}. " if report.perplexity or report.retrieval or report.tasks or report.sparse_v else ""
    )
    parts = [
        f"# Confirmation of {plain(facts['source']['name'])}",
        f"{compared}Text: {plain(facts['data']['confirmation']['name'])}.",
        _table(["", ""], summarize(replace(report, sparse_v=None))),
    ]
    if ppl := report.perplexity:
        bands = [[f"{band.start} to {band.end - 1}", *_cells(band)] for band in ppl.by_position]
        parts += ["## Perplexity by position", _table(["Positions", *_COLUMNS], bands)]
        if lengths := [[f"{row.shortest} to {row.longest}", *_cells(row)] for row in ppl.by_length]:
            parts += ["## Perplexity by length", _table(["Length", *_COLUMNS], lengths)]
        if languages := [[row.language, *_cells(row)] for row in ppl.by_language]:
            parts += ["## Perplexity by language", _table(["Language", *_COLUMNS], languages)]
    if report.retrieval:
        distances = [
            [str(row.distance), f"{row.tokens:,}"]
            + ["none" if value is None else f"{value:.3f}" for value in (row.reference, row.candidate, row.retained)]
            for row in report.retrieval.by_distance
        ]
        parts += [
            "## Recall by distance",
            _table(["Distance", "Tokens", "Reference", "Candidate", "Retained"], distances),
        ]
    if report.tasks:
        parts += _task_tables(report.tasks)
    if (semantic := report.semantic) and semantic.cases:
        kinds = {"Cases": semantic, "Two steps": semantic.two_step, "New wording": semantic.new_wording}
        columns = {label: counts for label, counts in kinds.items() if counts}
        rows = [[words, *(count_text(c, name) for c in columns.values())] for name, words in COUNT_NAMES.items()]
        parts += ["## Semantic cases", _table(["Control", *columns], rows)]
    if report.sparse_v:
        parts += ["## Sparse V", _table(*sweep_table(report.sparse_v))]
    if plots:
        parts += ["## Plots", *(f"![{title}]({name})" for name, title in plots.items())]
    parts += ["## Provenance", _table(["", ""], _provenance(report)), "`report.json` has each document's hashes."]
    return "\n\n".join(parts) + "\n"
