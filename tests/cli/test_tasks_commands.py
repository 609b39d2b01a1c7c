"""`strata eval tasks`, and tasks in the verdicts of `confirm` and `localize`, on a model that can answer."""

import json
from pathlib import Path

import pytest

import strata
from strata.corpus import Data
from strata.eval.checks import answers
from strata.eval.checks.base import Comparison
from strata.eval.pair import Pair
from strata.eval.tasks.answering import Answerer
from strata.eval.tasks.reading import TasksFile
from strata.eval.tasks.result import TasksResult

from helpers.answering import (
    ALL_LOCAL,
    KEEPS_COPYING,
    filler_texts,
    fillers,
    records,
    save_answering,
    word_tokenizer,
    write_plan,
    write_records,
)
from helpers.commands import load, report_of, small_samples  # noqa: F401

SECRET = "<b>payroll|2031"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_answering(tmp_path_factory.mktemp("answering") / "model")


def test_an_all_local_plan_fails_and_the_page_shows_what_was_lost(command, model, tmp_path):
    rows = [row | {"task": SECRET} for row in records()]
    asked = ["--tasks", write_records(tmp_path / "q.jsonl", rows), "--reply-tokens", 0]
    status, out, _ = command("eval", "tasks", model, *asked, "--plan", write_plan("p", ALL_LOCAL), "--out", "out")
    tasks, page = load("out/report.json")["tasks"], Path("out/summary.md").read_text()
    expected = {"questions": 16, "reference": 1, "candidate": 0, "retained": 0, "interval": [0, 0], "lost": 16}
    assert tasks | expected | {"gained": 0, "passed": False, "changed": 16} == tasks
    assert (status, "FAILED: Only 0.000 of the right answers" in out) == (1, True)
    assert "| q.jsonl, line 1 |" in page
    assert f"| {rows[0]['answer']} | {rows[0]['answer']} | {tasks['changes'][0]['candidate']} |" in page
    assert ("## Answers by distance" in page, "<b>" in page, str(tmp_path) in page) == (True, False, False)
    assert Path("out/answers_by_distance.png").is_file()

    kept = report_of(command, "eval", "tasks", model, *asked, "--plan", write_plan("p", KEEPS_COPYING))
    assert (kept["tasks"]["retained"], kept["tasks"]["changed"], kept["verdict"]["passed"]) == (1, 0, True)


def test_a_plan_that_forgets_its_system_prompt_fails(model, tmp_path):
    def turns(words):
        return [
            {"role": "system", "content": f"Your name is {words[0]}"},
            {"role": "user", "content": " ".join(words[1:]) + " is"},
        ]

    rows = [{"messages": turns(words), "answer": words[0]} for words in fillers(16, 60)]
    for sinks, retained in ((4, 0), (8, 1)):
        plan = write_plan(tmp_path / "plan.json", ALL_LOCAL, sinks)
        report = strata.evaluate_tasks(model, tasks=rows, plan=plan, reply_tokens=0)
        assert (report.tasks.retained, report.verdict.passed) == (retained, bool(retained))


def test_the_built_in_tasks_join_the_verdict_where_the_reference_can_do_them(model, tmp_path):
    options = {"data": filler_texts(8), "plan": write_plan(tmp_path / "plan.json", ALL_LOCAL), "questions": 60}
    report = strata.confirm(model, **options, kl_documents=0)
    by_task = {row.task: row for row in report.tasks.by_task}
    assert (report.tasks.passed, report.tasks.candidate) == (False, 0)
    assert by_task["instruction"].lost > 0
    assert "of the right answers are retained" in report.verdict.reasons[-1]


@pytest.mark.parametrize(("modes", "first", "asked"), [(KEEPS_COPYING, 8, 10), (ALL_LOCAL, 8, 8), (ALL_LOCAL, 4, 10)])
def test_a_trial_drops_what_the_reference_fails_and_only_an_open_result_gets_more_questions(
    model, monkeypatch, modes, first, asked
):
    rows = [row | {"answer": "Lisbon", "task": "hard"} if i % 2 else row for i, row in enumerate(records(10))]
    contexts = TasksFile(Data(rows), word_tokenizer(), 36, 256, 0).read()
    pair = Pair.of(strata.StrataForCausalLM.from_pretrained(model).set_head_modes(modes))
    monkeypatch.setattr(answers, "MIN_DOCUMENTS", first)
    monkeypatch.setattr(answers, "MOST_QUESTIONS", 0)
    monkeypatch.setattr(answers.AnswersCheck, "_plant", lambda *_: contexts)
    check = answers.AnswersCheck(tokenizer=word_tokenizer(), until_settled=True)
    result = check._ask_built_in(Comparison(pair=pair, windows=[], context=256, vocabulary=None)).sections["tasks"]
    assert (result.not_asked, result.reference, result.questions) == (["hard"], 1, asked)


def test_localize_plants_more_questions_while_its_verdict_is_open(model, tmp_path, monkeypatch):
    monkeypatch.setattr(answers, "DEFAULT_QUESTIONS", 60)
    monkeypatch.setattr(answers, "MOST_QUESTIONS", 180)
    given = {"data": filler_texts(8), "documents": 8, "plan": write_plan(tmp_path / "plan.json", KEEPS_COPYING)}

    def asked(**options):
        return strata.localize(model, tmp_path / "out", **given | options, overwrite=True).tasks

    # The tiny model has many near ties, so with this plan its interval always spans 0.95.
    assert asked() == strata.confirm(model, **given, questions=180).tasks
    assert 40 <= asked(questions=60).questions == strata.confirm(model, **given).tasks.questions <= 60
    assert asked(plan=write_plan(tmp_path / "local.json", ALL_LOCAL)).contexts == 8
    monkeypatch.setattr(TasksResult, "is_settled", property(lambda result: result.questions > 60))
    assert 60 < asked().questions <= 120


def test_a_reference_that_cannot_copy_is_asked_nothing(localized, fresh, monkeypatch):
    monkeypatch.delattr(Answerer, "replies")
    assert strata.confirm(localized, data=fresh, documents=8).tasks is None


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
    report = strata.localize(model, out, data=filler_texts(8), documents=8, plan=plan, tasks=rows, reply_tokens=0)
    assert (report.tasks.lost, report.verdict.passed, report.tasks.changes[1].task) == (16, False, SECRET)
    card, stored = (out / "README.md").read_text(), json.dumps(load(out / "report.json"))
    assert ("16 answers lost" in card, "answers_retained" in card) == (True, True)
    for text in ("payroll", rows[0]["prompt"][-20:]):
        assert text not in card + stored
