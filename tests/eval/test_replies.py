"""Replies, free generation, prose and FP8, on a model with two heads that copy."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import GenerationConfig

import strata
from strata import StrataError
from strata.eval.checks.generation import Sampler, sampling_settings
from strata.eval.report import read_report
from strata.eval.tasks import supply
from strata.eval.tasks.faults import has_call, is_loop
from strata.runtime.scoring import Scorer, StrataScorer

from helpers.answering import (
    ALL_LOCAL,
    FILLERS,
    KEEPS_COPYING,
    filler_texts,
    fillers,
    prompts,
    records,
    save_copying,
    write_plan,
    write_records,
)
from helpers.commands import load, report_of, small_samples  # noqa: F401

CALL, CALLED, SECRET = '{"name":"find","arguments":{"q":"', '"}}', "<b>pay|roll"
CHAT = "<s>{% for m in messages %} {{ m.role }} {{ m.content }}{% endfor %}{% if add_generation_prompt %} assistant{% endif %}"  # noqa: E501
QUIET = {"generation": False, "fp8": False, "kl_documents": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Under `kept` it copies all but the end of a tool call."""
    return save_copying(tmp_path_factory.mktemp("copying"), [CALLED], [CALL, SECRET], CHAT)


@pytest.fixture(scope="module")
def wordless(tmp_path_factory):
    """Under `kept` it copies random tokens and numbers, and no word of `filler_texts`."""
    return save_copying(tmp_path_factory.mktemp("wordless"), [f"w{number}" for number in range(FILLERS)])


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    return write_plan(tmp_path_factory.mktemp("kept") / "plan.json", KEEPS_COPYING)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return write_plan(tmp_path_factory.mktemp("local") / "plan.json", ALL_LOCAL)


def numbers(count):
    return [" ".join(str(int(word[1:]) + 200) for word in words) for words in fillers(count)]


def test_prompts_with_no_answers_get_a_verdict_and_give_the_text(command, model, kept, monkeypatch):
    read, continued = Counter(), Scorer.continued

    def counted(scorer, ids, cache):
        if ids.shape[1] > 128:
            read[scorer.key, tuple(ids[0].tolist())] += 1
        return continued(scorer, ids, cache)

    strata.convert_model(model, "small", plan=kept)
    monkeypatch.setattr(Scorer, "continued", counted)
    tasks = write_records("prompts.jsonl", prompts(8, 10))
    report = report_of(command, "confirm", "small", "--tasks", tasks, "--no-store", "--out", "out")
    replies, verdict = report["replies"], report["verdict"]
    assert set(replies) >= {"prompts", "tokens", "key_tokens", "retained", "interval", "kl", "outcome"}
    assert (replies["prompts"], replies["tokens"], 700 < replies["key_tokens"] <= 800) == (80, 800, True)
    assert 0.95 < replies["interval"][0] < replies["retained"] == pytest.approx(1, abs=0.005)
    assert (verdict["outcome"], verdict["not_run"], verdict["reach"]) == ("passed", ["tasks"], 245)
    assert {report[name]["outcome"] for name in ("perplexity", "retrieval", "replies", "generation")} == {"passed"}
    assert (report["perplexity"]["documents"], report["provenance"]["data"]["confirmation"]["name"]) == (8, tasks)
    assert report["fp8"]["replies"] == pytest.approx(report["fp8"]["plan"]["replies"], abs=0.01)
    assert read_report(Path("out")).to_dict() == read_report(Path("out/report.json")).to_dict()
    assert "| FP8 | for scale" in Path("out/summary.md").read_text()

    reference, candidate, fp8 = Counter(key for key, _ in read).values()
    assert (set(read.values()), reference == candidate > fp8) == ({1}, True)


def test_too_few_prompts_leave_it_undecided_and_it_says_how_many_would_do(command, model, kept):
    tasks = write_records("prompts.jsonl", prompts())
    status, out, _ = command("eval", "replies", model, "--plan", kept, "--tasks", tasks, "--no-generation")
    said = " ".join(out.split())
    assert (status, "Verdict UNDECIDED: 1.000 (" in said) == (1, True)
    assert 73 <= int(re.search(r"Try About (\d+) prompts would decide it, in place of 16", said)[1]) <= 100


@pytest.mark.full_samples
def test_replies_fail_a_plan_that_loses_only_what_the_prompts_need(wordless, kept):
    report = strata.confirm(wordless, plan=kept, data=numbers(8), tasks=prompts(), **QUIET)
    assert report.outcomes == {"perplexity": "passed", "retrieval": "passed", "replies": "failed"}
    assert (report.replies.retained < 0.01, report.replies.same_top_token, report.replies.kl > 5) == (True, 0, True)


def test_prose_fails_a_plan_that_keeps_perplexity_and_random_tokens(wordless, kept):
    report = strata.confirm(wordless, plan=kept, data=filler_texts(8), questions=0, replies=False, **QUIET)
    recall = report.retrieval
    assert report.outcomes == {"perplexity": "passed", "retrieval": "failed"}
    assert (recall.retained, recall.prose.retained < 0.05) == (1, True)
    assert [reason.partition(" of the ")[2] for reason in recall.reasons] == [
        "recall of prose is retained, below 0.95."
    ]


def test_every_task_must_pass_by_its_answers_or_by_its_replies(model, kept):
    unanswered = [row | {"task": "open"} for row in prompts(2, 8)]
    answered = [row | {"task": "asked"} for row in records(10, 8, length=248, seed=2)]
    options = {"plan": kept, "tasks": unanswered + answered, "reply_tokens": 0}
    report = strata.confirm(model, **options, **QUIET, contexts=8)
    assert (report.tasks.outcome, report.replies.interval[0] > 0.95) == ("passed", True)
    assert (report.verdict.outcome, "in task 2 1.000" in report.replies.reasons[0]) == ("undecided", True)
    assert report.replies.brief.endswith("task 2 is open")
    for run in strata.evaluate_tasks, lambda *args, **given: strata.confirm(*args, **given, replies=False):
        with pytest.raises(StrataError, match="no `answer` in the task 'open'"):
            run(model, **options)


def test_the_later_turns_of_chats_are_asked_again(model, local, monkeypatch):
    monkeypatch.setattr(supply, "PROMPT_REPLY_TOKENS", 6)

    def chat(words):
        said = [words[:4], words[4:24], words[24:124], words[4:24], words[124:218], words[4:8]]
        return [{"role": ("user", "assistant")[n % 2], "content": " ".join(part)} for n, part in enumerate(said)]

    chats = [{"messages": chat(words)} for words in fillers(16)]
    as_text = strata.evaluate_replies(model, plan=local, data=chats[:8], generation=False, contexts=8).replies
    as_logs = strata.evaluate_replies(model, plan=local, tasks=chats, generation=False).replies
    (turns,) = [row for row in as_text.by_task if row.task == "chat turns"]
    assert (turns.prompts, turns.outcome, as_logs.prompts, as_logs.outcome) == (16, "failed", 16, "failed")
    assert as_logs.changes[0].reference.split()[:4] in [words[4:8] for words in fillers(16)]


def test_the_most_changed_replies_stand_in_the_summary_and_in_no_folder(model, local, tmp_path):
    texts = [[*words[:12], SECRET, *words[12:240]] for words in fillers(16)]
    tasks = [{"prompt": " ".join([*words, words[10]]), "task": "mine"} for words in texts]
    options = {"tasks": tasks, "fp8": False, "contexts": 8}
    shown = strata.confirm(model, tmp_path / "results", plan=local, **options)
    page, change = (tmp_path / "results/summary.md").read_text(), shown.replies.changes[0]
    assert (len(shown.replies.changes), change.reference.split()[1], change.candidate[:6]) == (8, SECRET, "Answer")
    assert ("## The most changed replies" in page, "&#60;b&#62;pay&#124;roll" in page, "<b>" in page) == (
        True,
        True,
        False,
    )
    strata.convert_model(model, tmp_path / "planned", plan=local)
    strata.convert_model(tmp_path / "planned", tmp_path / "carded", report=tmp_path / "results")
    report = strata.localize(model, tmp_path / "made", plan=local, **options)
    assert report.replies.changes == shown.replies.changes
    for folder in tmp_path / "carded", tmp_path / "made":
        card, stored = (folder / "README.md").read_text(), load(folder / "report.json")
        assert ("| Replies |" in card, "replies_retained" in card, stored["replies"]["changes"]) == (True, True, [])
        assert not any(text in card + json.dumps(stored) for text in ("pay|", "pay&", '"mine"', change.prompt[-20:]))


def test_the_evaluate_module_gives_the_commands_figures(model, kept, local):
    module, texts = strata.eval.load("retained_replies"), [row["prompt"] for row in prompts()]
    result = module.compute(predictions=texts, model=model, plan=kept)
    expected = strata.evaluate_replies(model, plan=kept, tasks=prompts(), generation=False).replies
    assert (result["retained"], result["interval"]) == (expected.retained, expected.interval)
    assert (result["outcome"], result["passed"], result["advice"]) == ("undecided", False, expected.advice)
    chats = [[{"role": "user", "content": " ".join(["assistant", *words[:240]])}] for words in fillers(16)]
    loaded = strata.StrataForCausalLM.from_pretrained(model).set_head_modes(ALL_LOCAL)
    result = module.compute(predictions=chats, model=loaded, tasks=["a", "b"] * 8)
    assert (result["outcome"], [row["task"] for row in result["by_task"]]) == ("failed", ["a", "b"])


def with_a_late_fault(fault, contexts, each):
    """The reference copies a passage that ends in a word which the plan loses. Then the plan goes on after "Answer"."""
    rows = []
    for words in fillers(contexts):
        passage, other = words[:76], words[76:121]
        text = {
            "loops": [*passage, CALLED],
            "runs on": [*passage, CALLED, "</s>", "Answer", *other],
            "breaks a tool call": [*passage[:12], CALL, *passage[12:], CALLED, "</s>", "Answer", "</s>"],
        }[fault]
        rows += [{"prompt": " ".join(["Question"] * 4 + [*text, cue])} for cue in passage[:each]]
    return rows


@pytest.mark.parametrize("fault", ["loops", "runs on", "breaks a tool call"])
def test_free_generation_fails_a_plan_with_a_fault_that_comes_late(model, kept, fault):
    report = strata.evaluate_replies(model, plan=kept, tasks=with_a_late_fault(fault, 2, 8), replies=False)
    assert (report.verdict.outcome, report.verdict.reasons) == (
        "failed",
        [f"Of 8 free replies, the plan alone {fault} in 8."],
    )
    assert report.generation.examples[0].faults == [fault]
    assert report.generation.without_text().examples == []


@pytest.mark.full_samples
def test_the_other_checks_let_a_plan_that_runs_on_through(model, kept):
    options = {"tasks": with_a_late_fault("runs on", 8, 10), "reply_tokens": 0, "data": numbers(8), "fp8": False}
    outcomes = strata.confirm(model, plan=kept, **options).outcomes
    assert outcomes == {"perplexity": "passed", "retrieval": "passed", "replies": "passed", "generation": "failed"}


@pytest.mark.parametrize(
    ("answer", "parses"),
    [
        ('<tool_call>{"name": "find", "arguments": {"q": 1}}</tool_call>', True),
        ('{"function": {"name": "find", "arguments": "{}"}}', True),
        ('{"name": "find", "arguments": {"q": 1}', False),
        ('{"name": "lose", "arguments": {}}', False),
        ("<function=find><parameter=q>1</parameter></function>", True),
        ("<function=find><parameter=q>1", False),
        ("[find(q=1)]", True),
        ("[find(q=)]", False),
        ("I will find it.", False),
    ],
)
def test_a_tool_call_must_parse_and_name_a_tool_of_the_prompt(answer, parses):
    assert has_call(answer, "You may call find.") is parses


def test_a_loop_is_a_long_reply_that_ends_in_repeats():
    replies = [[1, 2, 3] * 5, [1, 2, 3] * 20, [1, 2, 3] * 50 + list(range(128)), list(range(99)) + [1, 2, 3] * 50]
    assert list(map(is_loop, replies)) == [False, True, False, True]


def test_both_models_sample_by_the_generation_config_with_the_same_random_numbers():
    settings = sampling_settings(GenerationConfig(do_sample=True, temperature=0.5, top_k=2))
    assert settings == {"do_sample": True, "temperature": 0.5, "top_k": 2}
    assert sampling_settings(GenerationConfig(repetition_penalty=1.1)) == {
        "do_sample": False,
        "repetition_penalty": 1.1,
    }
    rows, logits = range(400), torch.tensor([[2.0, 1, 0.9]]).log().repeat(400, 1)
    one, other = (Sampler(settings, "seed")(rows, torch.zeros(400, 1).long(), logits.clone()) for _ in range(2))
    assert torch.equal(one, other)
    assert torch.bincount(one, minlength=3).tolist() == pytest.approx([320, 80, 0], abs=20)


@pytest.mark.parametrize("harm", [0, torch.nan], ids=["useless", "not finite"])
def test_fp8_is_never_part_of_the_verdict(model, kept, monkeypatch, harm):
    options = {"plan": kept, "data": numbers(8), "questions": 0, "replies": False, "generation": False}
    without, final_states = strata.confirm(model, **options, fp8=False), StrataScorer._final_states

    def harmed(scorer, ids, **inputs):
        states, output = final_states(scorer, ids, **inputs)
        return states * harm if scorer.plan.fields.cache_dtype else states, output

    monkeypatch.setattr(StrataScorer, "_final_states", harmed)
    report = strata.confirm(model, **options)
    assert (report.verdict, report.outcomes, report.verdict.passed) == (without.verdict, without.outcomes, True)
    if harm == 0:
        assert (report.fp8.recall, report.fp8.plan.recall) == (0, pytest.approx(1, abs=0.02))
    else:
        assert (report.fp8, "An FP8 cache could not be measured" in report.private_notes[0]) == (None, True)
