"""A verdict never passes on less than it seems to cover."""

import json
from pathlib import Path

import pytest

import strata
from strata import StrataError
from strata.eval.checks import recall
from strata.eval.report import read_report
from strata.graph import training
from strata.selection import estimator
from strata.selection.estimator import Estimator
from strata.selection.search import Search

from helpers.answering import (
    ALL_LOCAL,
    KEEPS_COPYING,
    enough_records,
    filler_texts,
    fillers,
    records,
    save_answering,
    write_plan,
)
from helpers.commands import load, small_samples  # noqa: F401
from helpers.sources import save_source, stock_model, texts, tiny_tokenizer

QUIET = {"replies": False, "generation": False, "fp8": False}
QUICK = {"documents": 8, "calibration_documents": 2, "recall_probes": 1} | QUIET


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_answering(tmp_path_factory.mktemp("answering") / "model")


@pytest.fixture
def copying(tmp_path):
    return write_plan(tmp_path / "copying.json", KEEPS_COPYING)


def cut(lengths, seed=0):
    return [" ".join(words[:length]) for words, length in zip(fillers(len(lengths), seed=seed), lengths, strict=True)]


def test_questions_with_no_verdict_leave_it_undecided(command, model, copying):
    Path("text.txt").write_text("\n".join(filler_texts(8)))
    Path("q.jsonl").write_text("\n".join(json.dumps(row | {"answer": "Lisbon"}) for row in records()))
    flags = ["--plan", copying, "--data", "text.txt", "--documents", 8, "--tasks", "q.jsonl", "--reply-tokens", 0]
    flags += ["--no-replies", "--no-generation", "--no-fp8"]
    status, out, _ = command("localize", model, *flags, "--out", "out", "--margin", 9)
    report = load("out/report.json")
    assert (status, report["verdict"]["passed"], report["verdict"]["outcome"]) == (1, False, "undecided")
    assert [report[name]["outcome"] for name in ("perplexity", "retrieval", "tasks")] == ["passed"] * 2 + ["undecided"]
    assert "UNDECIDED: The reference gave too little to judge" in out
    assert "**This plan is UNDECIDED" in Path("out/README.md").read_text()


def test_a_task_whose_questions_are_all_skipped_stays_in_the_verdict(model, copying):
    rows = [row | {"task": "short"} for row in records(length=30)] + [
        row | {"task": "long"} for row in enough_records()
    ]
    report = strata.evaluate_tasks(model, tasks=rows, plan=copying, reply_tokens=0)
    assert [(row.task, row.questions, row.passed) for row in report.tasks.by_task] == [
        ("short", 0, None),
        ("long", 96, True),
    ]
    assert report.verdict.outcome == "undecided"


def test_checks_that_were_not_run_are_named(localized, fresh):
    whole, alone = (run(localized, data=fresh, documents=8) for run in (strata.confirm, strata.evaluate_retrieval))
    assert (whole.verdict.outcome, whole.verdict.not_run) == ("passed", ["retrieval", "tasks", "replies", "generation"])
    assert any(note.endswith("no question was asked.") for note in whole.notes)
    assert (alone.verdict.outcome, alone.verdict.not_run) == ("undecided", ["perplexity", *whole.verdict.not_run])


def test_the_size_is_given_at_the_length_that_the_verdict_reaches(model, copying):
    asked = strata.evaluate_tasks(model, tasks=records(), plan=copying, reply_tokens=0)
    read = strata.evaluate_perplexity(model, data=cut([200, *range(99, 107)]), plan=copying, margin=9)
    assert [(report.verdict.reach, report.kv.context) for report in (asked, read)] == [(83, 83), (101, 101)]
    assert read.kv.ratio == pytest.approx((1 + 7 * 36 / 101) / 8)


def test_built_in_questions_reach_no_further_than_their_contexts(tmp_path):
    source = save_source(tmp_path / "source", stock_model(max_position_embeddings=4096))
    plan = write_plan(tmp_path / "plan.json", [["LOCAL", "GLOBAL"]] * 3)
    report = strata.evaluate_tasks(source, plan=plan, data=texts(8, 170), contexts=8)
    assert (report.context, 500 < report.verdict.reach == report.kv.context <= 512) == (4096, True)
    with pytest.raises(StrataError, match="no room to ask anything"):
        strata.evaluate_tasks(source, plan=plan, data=texts(8), contexts=8, context=128)


def test_a_window_that_no_text_outruns_leaves_the_verdict_undecided(model, tmp_path):
    plan = {"head_modes": KEEPS_COPYING, "local_window": 32, "head_windows": [[32, 128, 32, 32], [None] * 4]}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    options = {"plan": tmp_path / "plan.json", "margin": 9, "data": cut([100] * 8)}
    verdict = strata.evaluate_perplexity(model, **options).verdict
    assert (verdict.outcome, "the heads with a window of 128" in verdict.reasons[0]) == ("undecided", True)
    assert strata.evaluate_perplexity(model, **options, context=verdict.reach).verdict.passed
    assert strata.evaluate_perplexity(model, **options | {"data": cut([140] * 8)}).verdict.passed


def test_shrink_makes_its_plan_for_the_length_of_its_text(tmp_path):
    source = save_source(tmp_path / "source", stock_model(max_position_embeddings=2048))
    data = [text[: 45 * number] for number, text in enumerate(texts(20), 1)]
    options = QUICK | {"documents": 32, "times": 1.2, "dtype": "bfloat16", "questions": 0}
    report = strata.shrink(source, tmp_path / "out", data=data, margin=9, **options)
    reach = report.verdict.reach
    assert 150 < reach == report.kv.context == report.context < 500
    assert (max(report.kv.windows) <= reach // 2, report.verdict.outcome) == (True, "passed")
    assert 1.2 <= report.shrink.times == pytest.approx(report.kv.times_smaller)
    assert report.shrink.vllm.gpu_bytes >= report.shrink.vllm.cpu_bytes >= report.shrink.bytes
    assert "times the requests on a CPU" in dict(report.shrink.rows())["In vLLM"]
    again = strata.confirm(tmp_path / "out", data=texts(8, seed=5), questions=0, **QUIET)
    assert (again.perplexity.margin, again.kv.context) == (9, reach)


def test_shrink_holds_questions_against_its_final_windows(model, tmp_path, monkeypatch):
    def longest_windows(search, _):
        return search.estimator.space.source - len(search.estimator.space.bits)

    monkeypatch.setattr(Search, "of_size", longest_windows)
    options = {"data": filler_texts(10), "tasks": records(), "reply_tokens": 0, "times": 0.6, "margin": 9}
    report = strata.shrink(model, tmp_path / "out", **options, **QUICK)
    assert (report.kv.windows, report.tasks.questions) == ([128], 0)
    assert report.verdict.passed is False


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"model_type": "mistral", "sliding_window": 7}, {}, "cannot be made smaller"),
        ({}, {"times": 30}, r"the very smallest is 5\.33 times"),
        ({}, {"questions": 16}, "no room for the built-in tasks"),
        (
            {"max_position_embeddings": 160},
            {"data": [tiny_tokenizer()(text).input_ids[:136] for text in texts(12)], "sinks": 124},
            "Give longer",
        ),
    ],
)
def test_shrink_refuses_before_the_search_what_could_not_work(tmp_path, monkeypatch, settings, options, message):
    monkeypatch.delattr(Estimator, "estimate_around")
    source = save_source(tmp_path / "source", stock_model(**settings))
    with pytest.raises(StrataError, match=message):
        strata.shrink(source, tmp_path / "out", **{"data": texts(12)} | QUICK | options)


@pytest.mark.parametrize("times", [0.1, 1e-320])
def test_a_share_of_the_size_is_not_taken_for_times(source, tmp_path, times):
    with pytest.raises(StrataError, match="A tenth of the size is --times 10"):
        strata.shrink(source, tmp_path / "out", data=texts(12), times=times, **QUICK)


def test_confirm_takes_the_folders_margin_and_context(source, data, fresh, tmp_path):
    strata.localize(source, tmp_path / "out", data=data, context=96, margin=1.5, **QUICK)
    strata.convert_model(tmp_path / "out", tmp_path / "copy")
    for model, plan in (tmp_path / "out", None), (tmp_path / "copy", None), (source, tmp_path / "out/plan.json"):
        report = strata.confirm(model, plan=plan, data=fresh, **QUIET)
        assert (report.perplexity.margin, report.kv.context) == (1.5, 96)
    report = strata.confirm(tmp_path / "out", data=fresh, margin=1.2, context=128, **QUIET)
    assert (report.perplexity.margin, report.kv.context) == (1.2, 128)


@pytest.fixture(scope="module")
def failed(model, tmp_path_factory):
    """On its answers alone, which ask for what only a head that it makes local could copy."""
    folder = tmp_path_factory.mktemp("failed")
    options = {"data": filler_texts(8), "documents": 8, "margin": 9, "store": False, "reply_tokens": 0} | QUIET
    strata.localize(model, folder / "out", plan=write_plan(folder / "p", KEEPS_COPYING), tasks=records(), **options)
    report = load(folder / "out/report.json")
    report["tasks"] |= {"retained": 0.5, "interval": [0.4, 0.6], "passed": False, "outcome": "failed"}
    report["tasks"]["reasons"] = ["Only 0.500 of the right answers are retained."]
    report["verdict"] |= {"passed": False, "outcome": "failed"}
    (folder / "out/report.json").write_text(json.dumps(report))
    return folder / "out"


def test_no_command_turns_a_failed_verdict_into_a_passed_one(failed, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "GATE_STEPS", 2)
    monkeypatch.setattr(training, "JOINT_STEPS", 2)
    text, graph = (
        {"data": filler_texts(8, seed=3), "documents": 8} | QUIET,
        {"semantic_examples": 8, "training_examples": 8},
    )
    assert strata.evaluate_perplexity(failed, tmp_path / "results", **text).verdict.passed
    reports = {
        "confirm": strata.confirm(failed, **text, questions=0),
        "localize": strata.localize(failed, tmp_path / "again", plan=failed / "plan.json", questions=0, **text),
        "convert": strata.convert_model(failed, tmp_path / "copy"),
        "report": strata.convert_model(tmp_path / "copy", tmp_path / "card", report=tmp_path / "results"),
    }
    for heads in 3, 4:  # the second needs one more local head
        options = {
            "data": filler_texts(12, seed=3),
            "graph_heads": heads,
            "programs": "ARG0,ARG1",
            "questions": 0,
        } | QUIET
        reports[heads] = strata.train_graph(failed, tmp_path / f"graph{heads}", **options, **graph)
    for name, report in reports.items():
        assert (report.verdict.outcome, report.tasks.outcome) == ("failed", "failed"), name
    assert "Only 0.500 of the right answers" in read_report(tmp_path / "graph3").verdict.reasons[0]
    assert strata.confirm(failed, **text, tasks=enough_records(seed=9), reply_tokens=0).verdict.passed


def test_the_search_of_localize_keeps_the_answers(model, tmp_path, monkeypatch):
    monkeypatch.setattr(recall, "MIN_REFERENCE", 2)  # so that only the questions need the copying head
    monkeypatch.setattr(estimator, "LEAST_RECALL", 2)
    options = {"data": filler_texts(18), "search_documents": 8, "max_ratio": 9, "reply_tokens": 0, "window": 32}
    report = strata.localize(model, tmp_path / "out", tasks=records(24, 8), **options, **QUICK)
    assert (report.kv.local_heads, report.tasks.right_retained, report.verdict.passed) == (7, 1, True)
    assert all(point.passed == (point.answers > 0.5) for point in report.frontier.points)
    with pytest.raises(StrataError, match="was used to select this plan"):
        strata.evaluate_tasks(tmp_path / "out", tasks=records(24, 8))
    blind = strata.localize(model, tmp_path / "blind", calibration_questions=0, questions=0, **options, **QUICK)
    assert blind.kv.layers[1].modes == ALL_LOCAL[1]
