"""Every job's result has the keys and attributes that the user docs of the released commit 86020ed show.

Their values are free. The inputs are the released files.
"""

import shutil
from unittest import mock

import pytest

import strata

from helpers.released import NAMES, among_the_files, as_json, assert_documented_keys, read_json, unpacked  # noqa: F401

TEXT = {"data": "86020ed/texts.jsonl", "documents": 8, "store": False, "device": "cpu"}
CALIBRATION = {"calibration_data": "86020ed/calibrate.jsonl", "calibration_documents": 2, "recall_probes": 2}
QUIET = {"questions": 0, "contexts": 8, "replies": False, "generation": False, "fp8": False}
COPYING = "86020ed/failed"  # a model that recalls and answers


def confirm_short_documents(out):
    texts = [" ".join(f"w{2 + start + place}" for place in range(90 + start)) for start in range(8)]
    records = [{"text": text, "lang": "kk"} for text in texts]
    questions = {"tasks": "86020ed/questions.jsonl", "reply_tokens": 0, "skip_selection_documents": True}
    return strata.confirm(COPYING, **TEXT | {"data": records}, **questions)


def search(out):
    budget = {"max_ratio": 1.1, "search_documents": 8, "replications": 1}
    return strata.localize(COPYING, out, **TEXT, **CALIBRATION, **budget, **QUIET)


def train_graph(out):
    cases = {"training_examples": 24, "semantic_examples": 100, "attribution": True}
    text = TEXT | {"data": "train.jsonl", "confirmation_data": "confirm.jsonl"}
    with mock.patch.multiple("strata.graph.training", GATE_STEPS=5, JOINT_STEPS=5):  # only to save time
        return strata.train_graph("graph", out, **text, **cases, **QUIET)


# Each job, with the sections of its report that are checked.
REPORTS = {
    "confirm": (confirm_short_documents, "kv perplexity retrieval tasks verdict notes provenance"),
    "localize": (search, "conversion selection frontier replication"),
    "shrink": (lambda out: strata.shrink(COPYING, out, **TEXT, **CALIBRATION, **QUIET, times=2), "shrink"),
    "import": (lambda out: strata.convert_model("published", out), "imported"),
    "release": (lambda out: strata.confirm("imported", release="published", documents=8, store=False), "release"),
    "graph": (train_graph, "semantic adapter attribution"),
    "sparse-v": (lambda out: strata.evaluate_sparse_v(COPYING, **TEXT, tau=[0.05]), "sparse_v"),
}


def test_some_job_gives_each_documented_section():
    documented = {place.partition(".")[0] for place in read_json(NAMES)["keys"]["report"]}
    assert {section for _, sections in REPORTS.values() for section in sections.split()} == documented


@pytest.mark.parametrize("name", REPORTS)
def test_a_report_has_its_documented_keys(name, tmp_path):
    job, sections = REPORTS[name]
    report = job(tmp_path / "out")
    content = as_json(report)
    assert_documented_keys("report", content, sections.split())
    if name == "confirm":
        assert report.verdict.passed is content["verdict"]["passed"] is False
        assert report.verdict.command.startswith("strata ")
        assert list(report.perplexity.interval) == content["perplexity"]["interval"]
    if name == "sparse-v":
        assert len(report.sparse_v) == 2


def test_an_audit_and_its_plan_have_their_documented_keys():
    audit = strata.audit("86020ed/hosted-sharing", **TEXT | {"documents": 2}, recall_probes=2, exact=True)
    assert_documented_keys("audit", as_json(audit))
    assert audit.costs().shape == (2, 2)
    plan = strata.select(audit, fraction=0.5)
    assert_documented_keys("plan", as_json(plan))
    assert plan.selection.solver.gap == as_json(plan)["selection"]["solver"]["gap"]


def test_a_verification_has_its_documented_keys(tmp_path):
    copy = shutil.copytree("rotary", tmp_path / "copy")
    (copy / "plan.json").unlink()
    assert_documented_keys("verification", as_json(strata.verify(copy)))


def test_modules_have_their_documented_keys():
    consensus = {"bootstraps": 3, "together": 0.3, "significance": 1, "max_share": 1}  # so lax that some module forms
    result = strata.find_modules(COPYING, **TEXT, **consensus, recall_probes=2, causal_documents=8, invariance=True)
    content = as_json(result)
    assert_documented_keys("modules", content)
    assert (result.modules, result.recall.best_module) == (content["modules"], content["recall"]["best_module"])


def test_a_profile_has_its_documented_keys():
    result = strata.profile("quantized", prefix=24, batch=1, new_tokens=2, repeats=1, device="cpu")
    assert_documented_keys("profile", as_json(result))
    assert result.cells[-1].decode.over_stock is not None
