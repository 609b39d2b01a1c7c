"""Graph heads must be local. If more are needed, the plan changes and is confirmed again; if not, its figures hold."""

from dataclasses import replace
from typing import Any

import numpy as np

from strata.configuration_strata import LOCAL
from strata.convert.hashes import backbone_sha256, tensors_of
from strata.convert.plan import Plan, Selection
from strata.eval.kv_size import kv_size
from strata.eval.perplexity import confirm_perplexity
from strata.eval.recall import confirm_retrieval
from strata.eval.report import Report
from strata.eval.runner import Runner
from strata.eval.scoring import Pair, StrataScorer
from strata.eval.statistics import MIN_DOCUMENTS
from strata.selection.estimate import audit_length, estimate_fisher
from strata.selection.solve import add_heads, final_layer, joint_cost
from strata.workflows.graph_inputs import Texts
from strata.workflows.graph_options import GraphOptions
from strata.workflows.notes import describe_documents, recall_notes, text_notes
from strata.workflows.verdict import judge, judge_import

_AUDIT_DOCUMENTS = 2  # the choice is among a few heads of one layer


def _more_heads(count: int) -> str:
    return f"{count} more head{'s' * (count > 1)} of the final layer had to become local"


def localize_more(
    network: Any, count: int, earlier: Selection | None, texts: Texts, weights: str, runner: Runner, seed: int
) -> Selection:
    """Make the `count` cheapest of the final layer's global heads local. Returns the record of the whole plan."""
    runner.say(f"{_more_heads(count)}, so perplexity and recall are confirmed again.")
    config, windows = network.config, texts.training[:_AUDIT_DOCUMENTS]
    length, before = audit_length(config, texts.maker.context), np.ravel(config.layout.local)
    fisher = estimate_fisher(StrataScorer(network, weights, dense=True), windows, runner, seed)
    local = add_heads(fisher, before, final_layer(len(before), config.num_hidden_layers), count)
    *lower, final = config.resolve_modes(config.head_modes)
    added = (local & ~before)[-len(final) :]
    network.set_head_modes([*lower, [LOCAL if new else mode for mode, new in zip(final, added, strict=True)]])
    method = f"{earlier.method}; then " if earlier else "an unrecorded plan; then " if before.any() else ""
    used = (earlier.document_hashes if earlier else []) + [digest for window in windows for digest in window.hashes]
    cost, fraction = joint_cost(fisher, local), float(local.mean())
    backbone = backbone_sha256(tensors_of(network))
    return Selection(f"{method}graph heads by gradient audit", fraction, cost, seed, length, weights, used, backbone)


def confirm_again(
    report: Report,
    network: Any,
    count: int,
    texts: Texts,
    vocabulary: np.ndarray,
    weights: str,
    runner: Runner,
    options: GraphOptions,
) -> Report:
    """Before the adapter is added: no score without a graph depends on it, and stored dense ones then serve."""
    pair, windows, data = Pair.of(network, weights=weights), texts.confirmation, texts.confirmation_data
    perplexity = confirm_perplexity(pair, windows, runner, margin=options.margin, seed=options.seed)
    retrieval = confirm_retrieval(pair, windows, vocabulary, runner, documents=MIN_DOCUMENTS, seed=options.seed)
    read = {"confirmation": describe_documents(data, windows), "passed_over": dict(texts.maker.passed_over)}
    notes = [
        f"{_more_heads(count)} for the graph, so perplexity and recall were confirmed again, on {data.name}. "
        "`strata localize --graph-heads` reserves them within its budget.",
        *text_notes(data, texts.maker, {"confirm": (len(windows), options.documents)}),
        *recall_notes(retrieval),
    ]
    verdict = judge(kv_size(network.config, report.kv.context, network.dtype), perplexity, retrieval)
    return replace(
        report, provenance={"data": read}, perplexity=perplexity, retrieval=retrieval, verdict=verdict, notes=notes
    )


def carry_over(report: Report, earlier: Report | None, weights: str, plan: Plan) -> Report:
    """With the source's perplexity and recall, if they were measured on these weights, this plan and this context."""
    facts = earlier.provenance if earlier else {}
    is_same = (facts.get("weights_sha256"), facts.get("plan_sha256")) == (weights, plan.sha256)
    if earlier is None or not is_same or earlier.kv.context != report.kv.context or earlier.perplexity is None:
        return replace(report, notes=["No head had to become local. Perplexity and recall need `strata confirm`."])
    perplexity, retrieval, release = earlier.perplexity, earlier.retrieval, earlier.release
    verdict = judge(earlier.kv, perplexity, retrieval)
    note = (
        f"No head had to become local, so perplexity and recall are the source folder's, on "
        f"{facts['data']['confirmation']['name']}. Without a graph, the logits are the same."
    )
    return replace(
        report,
        provenance={key: facts[key] for key in ("data", "reference") if key in facts},
        perplexity=perplexity,
        retrieval=retrieval,
        release=release,
        verdict=judge_import(verdict, perplexity, release) if verdict and release else verdict,
        notes=[note, *recall_notes(retrieval)],
    )
