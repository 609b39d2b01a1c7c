"""Models that think before they answer."""

import json
from pathlib import Path

import pytest

import strata
from strata.corpus.templates import Template
from strata.eval.tasks.thinking import ThinkingMarkers

from helpers.chats import chat_tokenizer, chats
from helpers.commands import small_samples  # noqa: F401
from helpers.scripted import PLAIN, STEPS, save_scripted
from helpers.sources import texts

THINKS = ["<go>", "<think>", " Oslo or Lima?", *STEPS, "</think>"]
CITIES = [*THINKS, " Oslo.", " Lima."]


def asked(count=16, contexts=2, **more):
    """Questions on one context are answered in a batch."""
    shared = texts(contexts, 20)
    return [{"question": f"{shared[n % contexts]} {n}", "answer": "Oslo", **more} for n in range(count)]


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "plan.json"
    path.write_text(json.dumps({"head_modes": [["LOCAL", "GLOBAL"]] * 3, "local_window": 16, "sink_tokens": 4}))
    return path


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    return save_scripted(tmp_path_factory.mktemp("right"), [*THINKS, " Oslo.", "<eos>"], vocabulary=CITIES)


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")])
@pytest.mark.parametrize("template", [PLAIN, PLAIN.replace("<go>", "<go><think>")])
def test_only_the_final_answer_is_graded(tmp_path, plan, special, template):
    models = [
        save_scripted(tmp_path / name, [*THINKS, f" {name}.", "<eos>"], template, special, CITIES)
        for name in ("Oslo", "Lima")
    ]
    result = strata.evaluate_tasks(models[1], plan=plan, reference=models[0], tasks=asked(), reply_tokens=1).tasks
    assert (result.reference, result.candidate, result.outcome, result.cut) == (1, 0, "failed", (0, 0))
    assert (result.changes[0].reference, result.changes[0].candidate) == ("Oslo.", "Lima.")


def test_a_plan_that_never_stops_thinking_has_lost_its_answers(tmp_path, plan, right):
    looping = save_scripted(tmp_path, [*THINKS[:5], THINKS[2]], vocabulary=CITIES)
    result = strata.evaluate_tasks(looping, plan=plan, reference=right, tasks=asked(), thinking_tokens=60).tasks
    assert (result.lost, result.cut, result.unfinished) == (16, (0, 16), (0, 16))
    assert result.changes[0].candidate == "(still thinking)"


def test_replies_that_the_limit_cuts_are_counted_and_leave_the_verdict_undecided(command, plan, right):
    Path("q.jsonl").write_text("\n".join(map(json.dumps, asked(80))))
    flags = ["eval", "tasks", right, "--plan", plan, "--tasks", "q.jsonl", "--thinking-tokens", 10]
    status, out, _ = command(*flags, "--out", "results")
    said = " ".join(out.split())
    assert (status, "UNDECIDED: The reference did not finish thinking in 80 of 80" in said) == (1, True)
    assert "80 and 80 were still thinking" in Path("results/summary.md").read_text()
    assert "A higher --thinking-tokens" in said
    assert command(*flags, "--template-kwargs", '{"enable_thinking": false}')[0] == 0
    status, _, err = command(*flags, "--template-kwargs", "no")
    assert (status, "must be a JSON object" in " ".join(err.split())) == (2, True)


def test_a_records_template_kwargs_override_the_flag(plan, right):
    options = {"plan": plan, "thinking_tokens": 10, "template_kwargs": {"enable_thinking": True}}
    tasks = asked(chat_template_kwargs={"enable_thinking": False})
    assert strata.evaluate_tasks(right, tasks=tasks, **options).tasks.unfinished == (0, 0)


def test_a_short_question_counts_if_its_thinking_outgrows_the_window(plan, right):
    tasks = [{"question": str(number), "answer": "Oslo"} for number in range(16)]
    thinking = strata.evaluate_tasks(right, plan=plan, tasks=tasks)
    assert (thinking.tasks.questions, thinking.tasks.retained) == (16, 1)
    assert 50 < thinking.verdict.reach == thinking.kv.context < 60
    with pytest.raises(strata.StrataError, match="16 fit within the 20 tokens"):
        strata.evaluate_tasks(right, plan=plan, tasks=tasks, template_kwargs={"enable_thinking": False})


def test_shrink_runs_on_tool_calls_and_on_questions_to_a_model_that_thinks(tmp_path):
    template = PLAIN.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}")
    model = save_scripted(tmp_path / "model", [*THINKS, " Oslo.", "<eos>"], template)
    data = chats(12, words=lambda _: 12)
    for chat in data:
        call = {"type": "function", "function": {"name": "find", "arguments": '{"city": "Oslo"}'}}
        chat["messages"][1:1] = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "found"}]
    options = {"documents": 8, "calibration_documents": 2, "recall_probes": 1, "context": 256, "times": 1.5}
    report = strata.shrink(
        model, tmp_path / "out", data=data, tasks=asked(120, 12), replies=False, generation=False, fp8=False, **options
    )
    assert (report.verdict.outcome, report.tasks.questions, report.tasks.reference) == ("passed", 80, 1)
    assert report.perplexity.conversations == 8


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "gptoss", "gemma4_v10", "glm4moe", "mistral_large_4", "inkling", "muse_glimmer"]
)
def test_the_thinking_of_a_real_template_is_told_from_its_answer(name):
    trl = pytest.importorskip("trl")
    tokenizer = chat_tokenizer((Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text())
    tokenizer.bos_token = "<eos>"
    template = Template(tokenizer, None, {"enable_thinking": True}, name)
    question = [{"role": "user", "content": "Where?"}]
    turn = {"role": "assistant", "content": "Lima"} | dict.fromkeys(["thinking", "reasoning_content"], "Oslo")
    prompt, whole = template(question, add_generation_prompt=True), template([*question, turn])
    reply = whole.partition("Where?")[2].removeprefix(prompt.partition("Where?")[2])
    markers = ThinkingMarkers.of(tokenizer)
    is_open, unfinished = markers.opens(prompt), reply[: reply.index("Oslo") + 4]
    assert markers.final_answer(reply, is_open).strip().startswith("Lima")
    assert (markers.final_answer(unfinished, is_open).strip(), markers.is_thinking(unfinished, is_open)) == ("", True)


@pytest.mark.parametrize(
    ("form", "unfinished"),
    [
        ("<think>Oslo or Lima</think>{}", "<think>Oslo"),
        ("Oslo or Lima\n</think>\n\n{}", "Oslo, or"),
        ("[THINK]Oslo or Lima[/THINK]{}", "[THINK]Oslo"),
        ("analysisOslo or Lima.assistantfinal{}", "analysisOslo"),
        (
            "<|channel|>analysis<|message|>Oslo<|end|><|start|>assistant<|channel|>final<|message|>{}",
            "<|channel|>a Oslo",
        ),
    ],
)
def test_the_evaluate_module_grades_the_final_answer(form, unfinished):
    predictions = [form.format("Oslo")] * 10 + [form.format("Lima")] * 4 + [unfinished] * 2
    replies = {"references": [form.format("Oslo")] * 16, "predictions": predictions}
    result = strata.eval.load("retained_answers").compute(**replies, answers=["Oslo"] * 16)
    assert (result["lost"], result["unfinished"], result["passed"]) == (6, [0, 2], False)
