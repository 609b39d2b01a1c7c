"""`strata eval tasks`, and tasks in the verdicts of `confirm` and `localize`, on a model that can answer."""

import json
from pathlib import Path

import pytest

import strata
from strata.eval.tasks import supply

from helpers.answering import (
    ALL_LOCAL,
    KEEPS_COPYING,
    enough_records,
    filler_texts,
    fillers,
    records,
    save_answering,
    write_plan,
    write_records,
)
from helpers.commands import load, report_of, small_samples  # noqa: F401

SECRET = "<b>payroll|2031"
QUIET = {"generation": False, "fp8": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_answering(tmp_path_factory.mktemp("answering") / "model")


def test_an_all_local_plan_fails_and_the_page_shows_what_was_lost(command, model, tmp_path):
    rows = [row | {"task": SECRET} for row in records()]
    asked = ["--tasks", write_records(tmp_path / "q.jsonl", rows), "--reply-tokens", 0]
    status, out, _ = command("eval", "tasks", model, *asked, "--plan", write_plan("p", ALL_LOCAL), "--out", "out")
    tasks, page = load("out/report.json")["tasks"], Path("out/summary.md").read_text()
    expected = {"questions": 16, "reference": 1, "candidate": 0, "right_retained": 0, "lost": 16}
    assert tasks | expected | {"gained": 0, "passed": False, "changed": 16} == tasks
    assert (status, "FAILED: Only 0.00" in out, tasks["retained"] < 0.01) == (1, True, True)
    assert "| q.jsonl, line 1 |" in page
    (first,) = [change for change in tasks["changes"] if change["origin"] == "q.jsonl, line 1"]
    assert f"| {rows[0]['answer']} | {rows[0]['answer']} | {first['candidate']} |" in page
    assert ("## Answers by distance" in page, "<b>" in page, str(tmp_path) in page) == (True, False, False)
    assert Path("out/answers_by_distance.png").is_file()

    write_records(tmp_path / "q.jsonl", enough_records())
    kept = report_of(command, "eval", "tasks", model, *asked, "--plan", write_plan("p", KEEPS_COPYING))
    assert (kept["tasks"]["right_retained"], kept["tasks"]["changed"], kept["verdict"]["passed"]) == (1, 0, True)


def test_a_plan_that_forgets_its_system_prompt_fails(model, tmp_path):
    def turns(words):
        return [
            {"role": "system", "content": f"Your name is {words[0]}"},
            {"role": "user", "content": " ".join(words[1:]) + " is"},
        ]

    rows = [{"messages": turns(words), "answer": words[0]} for words in fillers(16, 60)]
    for sinks, lost, outcome in (4, 16, "failed"), (8, 0, "undecided"):
        plan = write_plan(tmp_path / "plan.json", ALL_LOCAL, sinks)
        report = strata.evaluate_tasks(model, tasks=rows, plan=plan, reply_tokens=0)
        assert (report.tasks.lost, report.verdict.outcome) == (lost, outcome)


def test_the_built_in_tasks_join_the_verdict_where_the_reference_can_do_them(model, tmp_path):
    options = {"data": filler_texts(8), "plan": write_plan(tmp_path / "plan.json", ALL_LOCAL)}
    report = strata.confirm(model, **options, kl_documents=0, replies=False, generation=False, fp8=False)
    by_task = {row.task: row for row in report.tasks.by_task}
    assert (report.tasks.passed, report.tasks.candidate) == (False, 0)
    assert by_task["instruction"].lost > 0
    assert "of the right answers' probability is retained" in report.verdict.reasons[-1]


def test_only_an_open_verdict_gets_more_questions_up_to_its_limits(model, tmp_path):
    def asked(modes, **limits):
        plan = write_plan(tmp_path / "plan.json", modes)
        return strata.evaluate_tasks(model, data=filler_texts(8), plan=plan, **limits).tasks

    # The tiny model has many near ties, so with this plan its interval spans 0.95.
    lost, kept = asked(ALL_LOCAL, contexts=12), asked(KEEPS_COPYING, contexts=12)
    assert (lost.outcome, kept.passed, lost.questions < kept.questions) == ("failed", None, True)
    assert {"reworded", "chained"} <= set(kept.not_asked)
    assert asked(KEEPS_COPYING, contexts=12, questions=40).questions <= 40


def test_a_users_questions_are_asked_in_looks_until_they_decide(model, tmp_path, monkeypatch):
    monkeypatch.setattr(supply, "FIRST_QUESTIONS", 16)
    options = {"tasks": records(32, 8), "reply_tokens": 0}
    plans = [write_plan(tmp_path / name, modes) for name, modes in (("lost", ALL_LOCAL), ("kept", KEEPS_COPYING))]
    results = [strata.evaluate_tasks(model, plan=plan, **options).tasks for plan in plans]
    assert [(result.outcome, result.questions) for result in results] == [("failed", 64), ("passed", 128)]


def test_a_reference_that_gets_too_few_right_leaves_the_verdict_undecided(model, tmp_path):
    rows = [row | {"answer": "Lisbon"} for row in records()]
    report = strata.evaluate_tasks(model, tasks=rows, plan=write_plan(tmp_path / "p", ALL_LOCAL), reply_tokens=0)
    assert (report.tasks.questions, report.tasks.passed, report.verdict.outcome) == (16, None, "undecided")
    assert "The reference itself gets too few right" in report.notes[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["eval", "tasks", "--questions", 5], "from 16 to"),
        (["confirm", "--questions", 5], "at least 16"),
        (["confirm", "--questions", 0, "--tasks", "q.jsonl"], "contradict"),
        (["eval", "tasks", "--tasks", "q.jsonl"], "16 fit within the 36 tokens"),
        (["eval", "tasks", "--tasks", "absent.jsonl"], "does not exist"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(command, model, flags, message):
    write_records("q.jsonl", records(length=30))
    status, _, err = command(*flags, model, "--plan", write_plan("p", ALL_LOCAL), "--out", "out")
    assert (status, message in " ".join(err.split()), Path("out").exists()) == (2, True, False)


def test_localize_keeps_the_users_text_out_of_the_folder(model, tmp_path):
    rows = [row | {"task": SECRET if number % 2 else "other"} for number, row in enumerate(records())]
    plan, out = write_plan(tmp_path / "plan.json", ALL_LOCAL), tmp_path / "out"
    report = strata.localize(
        model, out, data=filler_texts(8), documents=8, plan=plan, tasks=rows, reply_tokens=0, **QUIET
    )
    assert (report.tasks.lost, report.verdict.passed, report.tasks.changes[1].task) == (16, False, SECRET)
    card, stored = (out / "README.md").read_text(), json.dumps(load(out / "report.json"))
    assert ("16 answers lost" in card, "answers_retained" in card) == (True, True)
    for text in ("payroll", rows[0]["prompt"][-20:]):
        assert text not in card + stored
