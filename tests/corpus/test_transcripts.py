"""Under real chat templates, all that the assistant generated is scored, and nothing else."""

import json
import re
from datetime import datetime
from itertools import groupby

import datasets
import pytest
from transformers import ByT5Tokenizer
from transformers.utils import chat_template_utils

from strata import StrataError
from strata.corpus import Data, WindowMaker, encode
from strata.corpus.chats import Conversation, begin_reply, render

from helpers.chats import CLOSING, TRL_NAMES, tagged_tokenizer, trl_template, turns

pytestmark = pytest.mark.skipif(not TRL_NAMES, reason="TRL is not installed")

ORIGINALS = [name for name in TRL_NAMES if not name.endswith("_training")]
SCHEMA = {"type": "object", "properties": {"q": {"type": "string", "description": "What."}}, "required": ["q"]}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": SCHEMA}}]
# As Mistral Nemo's, which has the system prompt and the tools only before a last turn of the user's.
NEMO = (
    "<s>{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "{% if loop.last and tools %}[TOOLS]{{ tools[0].function.name }}[/TOOLS]{% endif %}[INST]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)


def says(content, *arguments, **fields):
    functions = [{"name": "find", "arguments": given} for given in arguments]
    calls = [{"id": f"call0000{i}", "type": "function", "function": function} for i, function in enumerate(functions)]
    return {"role": "assistant", "content": content, **({"tool_calls": calls} if calls else {}), **fields}


def result(content, number=0):
    return {"role": "tool", "content": content, "name": "find", "tool_call_id": f"call0000{number}"}


def user(content):
    return {"role": "user", "content": content}


def runs(tokenizer, ids, mask):
    groups = groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in group]) for is_scored, group in groups if is_scored]


def measured(tokenizer, messages, context=20_000, note=lambda _: None, **columns):
    """The text that the model reads, and each run of scored tokens."""
    (document,) = Data([{"messages": messages, **columns}]).documents()
    window = encode(document, tokenizer, context, 10_000, note)
    return tokenizer.decode(window.tokens), runs(tokenizer, window.tokens.tolist(), window.scored.tolist())


def trl(name):
    return tagged_tokenizer(trl_template(name))


def words(text):
    return re.findall(r"(?:Said|Heard)\d", text)


PLAIN = turns("Heard1", "Said1", "Heard2", "Said2")
CALLING = [user("Heard1"), says(None, {"q": "Said1"}), result("Heard2"), says("Said2"), user("Heard3"), says("Said3")]
SAMPLES = [
    PLAIN,
    CALLING,
    [*turns("Heard1", system="Heard0"), says("Said2", reasoning_content="Said1")],
    [user("Heard1"), says("", json.dumps({"q": "Said1"}))],
    [
        user("Heard1"),
        says("Said1", {"q": "Said2"}, {"q": "Said3"}),
        result("Heard2"),
        result("Heard3", 1),
        says("Said4"),
    ],
    [{"role": "system", "content": "Heard0"}, says("Said0"), *PLAIN],
    [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in PLAIN],
    [
        user("Heard1"),
        says("", {"q": "Said1"}),
        result({"n": "Heard2"}),
        says("", {"q": "Said2"}),
        result(""),
        says("Said3"),
    ],
]
HEADER = re.compile(r"assistant\n|<\|im_start\|>|<start_of_turn>|<\|start_header_id\|>|\[/?INST\]|\uff5cUser")


@pytest.mark.parametrize("name", ORIGINALS)
def test_every_template_has_the_assistants_words_scored_and_no_others(name):
    tokenizer = trl(name)
    assert words("".join(measured(tokenizer, PLAIN)[1])) == ["Said1", "Said2"]
    for messages in SAMPLES:
        tools = TOOLS if any("tool_calls" in turn for turn in messages) else None
        try:
            stored = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
        except Exception:
            stored = None
        try:
            text, scored = measured(tokenizer, messages, tools=tools)
        except StrataError:
            assert stored is None, messages
            continue
        assert set(words(text)) >= set(words(stored or "")), messages
        assert words("".join(scored)) == [word for word in words(text) if word.startswith("Said")], messages
        assert not HEADER.search("".join(scored)), messages
        assert "7f3a" not in text


# What TRL also trains on, though the model does not generate it, or generates it only while it thinks.
NOT_GENERATED = re.compile(r"^\s*(<think>)?\s*</think>|(?<=<\|end\|>)\s*</s>$")


@pytest.mark.parametrize("name", [name for name in TRL_NAMES if name.endswith("_training")])
def test_the_scored_tokens_are_those_in_trls_generation_tags(name):
    tokenizer = trl(name)
    for messages in PLAIN, [turn | {"content": turn["content"] or ""} for turn in CALLING]:
        if re.match("idefics|smolvlm|llava", name):
            messages = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
        try:
            tagged = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
        except Exception:
            assert len(messages) == len(CALLING)
            continue
        # Only with a content of None do these print a call. That one writes a header within a turn.
        if len(messages) == len(CALLING) and re.match("deepseek_r1|deepseekv3_v3|diffusion", name):
            continue
        expected = runs(tokenizer, tagged["input_ids"], tagged["assistant_masks"])
        scored = measured(tokenizer, messages)[1]
        assert [run.strip() for run in scored] == [NOT_GENERATED.sub("", run).strip() for run in expected]


THINKING = [user("U"), says("", {"q": 1}, thinking="Look."), result("T"), says("A", thinking="So.")]
END = "<\uff5cend\u2581of\u2581sentence\uff5c>"


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        (
            "gptoss",
            THINKING,
            [
                "<|channel|>analysis<|message|>Look.<|end|><|start|>assistant to=functions.find"
                '<|channel|>commentary json<|message|>{"q": 1}<|call|>',
                "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>A<|return|>",
            ],
        ),
        ("qwen3", turns("U", "A", "U", "B"), ["A<|im_end|>", "B<|im_end|>"]),
        ("qwen3", [user("U"), says("A", reasoning_content="So.")], ["<think>\nSo.\n</think>\n\nA<|im_end|>"]),
        ("qwen3", turns("U", "<think>\nSo.\n</think>", "U", "B"), ["<|im_end|>", "B<|im_end|>"]),
        (
            "qwen3",
            turns("U", [{"type": "thinking", "thinking": "So."}, {"type": "text", "text": "A"}]),
            ["<think>\nSo.\n</think>\n\nA<|im_end|>"],
        ),
        ("deepseek_r1_distill", [user("U"), says("A", reasoning_content="So.")], [f"So.\n</think>\n\nA{END}"]),
        ("deepseek_r1_distill", turns("U", "<think>\nSo.\n</think>\n\nA"), [f"So.\n</think>\n\nA{END}"]),
        ("olmo3_think", turns("U", "So.</think>A"), ["So.</think>A</s>"]),
        ("mistral", turns("U", "A", "U", "B"), [" A</s>", " B</s>"]),
        ("phi3", turns("U", "A"), ["A<|end|>"]),
        ("llama3_1_v2", turns("U", "A"), ["A<|eot_id|>"]),
        ("glm4_7", turns("U", "A", "U"), ["A<|user|>"]),
        (
            "gemma4",
            [user("U"), says("A", {}, tool_responses=[{"name": "find", "response": "T"}])],
            ["<|tool_call>call:find{}<tool_call|><|tool_response>", "A<turn|>"],
        ),
    ],
)
def test_a_reply_is_scored_as_it_was_generated(name, messages, expected):
    assert measured(trl(name), messages)[1] == expected


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "gemma3", "llama3_1", "mistral", "deepseekv3", "phi3", "glm4_7"])
@pytest.mark.parametrize("context", [300, 5000])
def test_a_template_that_keeps_its_history_gives_its_own_tokens(name, context):
    tokenizer, messages = trl(name), turns(*(f" Turn {number} </think ok\n" for number in range(30)))
    ids = tokenizer.apply_chat_template(messages)["input_ids"]
    if name != "qwen3" or context > len(ids):
        assert measured(tokenizer, messages, context)[0] == tokenizer.decode(ids[:context])
    assert len(tokenizer(measured(tokenizer, messages, context)[0])["input_ids"]) == min(len(ids), context)


def test_what_the_generation_prompt_supplies_is_read_and_not_scored():
    text, scored = measured(trl("gemma4_v6"), turns("U", "A"))
    assert (text.endswith("model\n<|channel>thought\n<channel|>A<turn|>\n"), scored) == (True, ["A<turn|>"])
    text, scored = measured(trl("glm4moe"), turns("U", "A"), chat_template_kwargs={"enable_thinking": False})
    assert (text.endswith("U/nothink<|assistant|>\n<think></think>\nA"), scored) == (True, ["\nA"])


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "llama3_1", "deepseekv3", "deepseek_r1_distill"])
def test_arguments_are_the_same_as_a_string_or_a_mapping_and_keep_their_nulls(name):
    tokenizer, arguments = trl(name), {"q": "ж", "limit": None}
    for given in arguments, json.dumps(arguments, ensure_ascii=False):
        (call,) = measured(tokenizer, [user("U"), says(None, given)])[1]
        assert '{"q": "ж", "limit": null}' in call


def test_the_nulls_that_arrow_adds_are_no_arguments():
    tokenizer, rows = trl("qwen3"), [{"messages": [user("U"), says("", {key: 1})]} for key in "ab"]
    texts = [render(tokenizer, document.content, "") for document in Data(datasets.Dataset.from_list(rows)).documents()]
    assert [re.search('"arguments": (.*)}', text)[1] for text in texts] == ['{"a": 1}', '{"b": 1}']


def test_parts_and_a_tools_data_reach_a_template_that_takes_them():
    parts = [{"type": "text", "text": text} for text in ("one", "two")]
    assert "one\n\ntwo" in measured(trl("mistral_v2"), turns(parts, "A"))[0]
    assert "user\nonetwo<|im_end|>" in measured(trl("qwen3"), turns(parts, "A"))[0]
    assert "\n\nonetwo<|eot_id|>" in measured(trl("llama3"), turns(parts, "A"))[0]
    messages = [user("U"), says("", {}), result({"sacks": "nine", "price": None}), says("A")]
    for name in "llama3_1", "qwen3":
        assert '{"sacks": "nine", "price": null}' in measured(trl(name), messages)[0]


def test_roles_and_fields_that_only_the_template_knows_are_kept():
    messages = [
        user("U"),
        {"role": "assistant", "function_calls": "find(q=1)"},
        {"role": "environment", "content": "T"},
        says("A"),
    ]
    text, scored = measured(trl("olmo3_instruct"), messages)
    assert "environment\nT<|im_end|>" in text
    assert scored == ["<function_calls>find(q=1)</function_calls><|im_end|>", "A</s>"]
    with pytest.raises(StrataError, match="document 1, turn 3 has the role 'environment', which the model's chat"):
        measured(trl("qwen3"), messages)
    no_tool_role = tagged_tokenizer(CLOSING.replace("in messages", "in messages if m.role != 'tool'"))
    assert (
        "[observation] T" in measured(no_tool_role, [user("U"), {"role": "observation", "content": "T"}, says("A")])[0]
    )


def test_what_a_template_leaves_out_is_told():
    notes = []
    measured(trl("phi3"), CALLING, note=notes.append)
    assert ["leaves out tool calls" in notes[0], "the role `tool`" in notes[1]] == [True, True]
    measured(trl("llama3"), [*PLAIN, {"role": "asistant", "content": "A"}], note=notes.append)
    assert "the role 'asistant' are read and not scored" in notes[2]
    measured(tagged_tokenizer(NEMO), turns("U", "A", system="S"), note=pytest.fail)
    measured(trl("gptoss"), CALLING, note=pytest.fail)


def test_the_last_reply_within_the_context_is_measured_with_its_own_prompt():
    tokenizer, messages = tagged_tokenizer(NEMO), turns("U1", "A1", "U2", "A2", "U3" * 50, "A3", system="S")
    text, scored = measured(tokenizer, messages, context=30, tools=TOOLS)
    assert text.startswith("<s>[INST]U1[/INST]A1</s>[TOOLS]find[/TOOLS][INST]S U2[/INST]A2</s>[INST]U3")
    assert scored == ["A1</s>", "A2</s>"]


def test_words_that_a_template_adds_to_the_last_turn_do_not_hide_the_header():
    template = CLOSING.replace("<eos>", "{{ ' Be brief.' if loop.last and m.role == 'user' }}<eos>")
    text, scored = measured(tagged_tokenizer(template), turns("U1", "A1", "U2", "A2"))
    assert text == "[user] U1<eos>\n[assistant] A1<eos>\n[user] U2 Be brief.<eos>\n[assistant] A2<eos>\n"
    assert scored == ["A1<eos>", "A2<eos>"]


def test_a_template_that_computes_on_its_turns_gets_them_unchanged():
    template = CLOSING.replace("{{ m.content", "{{ m.content | length if m.role == 'user' }}{{ m.content")
    text, scored = measured(tagged_tokenizer(template), turns("U", "A1", "UU", "A2"))
    assert text == "[user] 1U<eos>\n[assistant] A1<eos>\n[user] 2UU<eos>\n[assistant] A2<eos>\n"
    assert scored == ["A1<eos>", "A2<eos>"]


@pytest.mark.parametrize(("said", "covered"), [(["U", "A"], "<s>[INST]Count in sacks. "), (["U", "A", "U", "A"], "")])
def test_sinks_cover_a_system_prompt_only_where_it_is_measured(said, covered):
    tokenizer = tagged_tokenizer(NEMO)
    maker = WindowMaker(tokenizer, 500, 320, beyond=4)
    data = Data([turns(*(f"{text}{number}" for text in said), system="Count in sacks.") for number in range(4)])
    count = maker.shared_prompt(data)
    assert tokenizer.decode(maker.take(data, 4, 4, "")[0].tokens[:count]) == covered


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4", "deepseekv3", "mistral_large_4", "llama3_1"])
def test_a_slow_tokenizer_scores_the_same(name):
    fast, slow = trl(name), ByT5Tokenizer(extra_ids=0, bos_token="<s>")
    slow.add_tokens(list(fast.get_added_vocab()))
    slow.chat_template = fast.chat_template
    assert not slow.is_fast
    assert measured(slow, CALLING)[1] == measured(fast, CALLING)[1]


def test_turns_far_beyond_the_context_cost_nothing(monkeypatch):
    tokenizer, rendered = trl("qwen3"), []
    apply = type(tokenizer).apply_chat_template

    def counting(self, messages, **options):
        rendered[-1] += len(messages)
        return apply(self, messages, **options)

    monkeypatch.setattr(type(tokenizer), "apply_chat_template", counting)
    for count in 100, 2000:
        rendered.append(0)
        assert len(measured(tokenizer, turns(*["words"] * count), context=200)[1]) == 6
    assert rendered[0] == rendered[1]


@pytest.mark.parametrize("name", ["gptoss", "llama3_2", "muse_spark"])
def test_a_template_writes_the_same_date_on_every_day(name, monkeypatch):
    class Later(datetime):
        @classmethod
        def now(cls):
            return cls(2031, 5, 6)

    tokenizer, chat = trl(name), Conversation(turns("U"))
    text = render(tokenizer, chat, "")
    monkeypatch.setattr(chat_template_utils, "datetime", Later)
    assert "2031" in tokenizer.apply_chat_template(chat.messages, tokenize=False)
    assert render(tokenizer, chat, "") == text
    assert re.search("2026-01-15|15 Jan 2026", text)


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("gptoss", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("qwen3", "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"),
        ("qwen3_thinking_2507", "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"),
        ("deepseek_r1_distill", "<\uff5cAssistant\uff5c><think>\n\n</think>\n\n"),
        ("gemma3", "<end_of_turn>\n<start_of_turn>model\n"),
        ("gemma4_v6", "<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"),
        ("llama3", "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"),
        ("mistral", " [/INST] "),
        ("nemotron_3_nano", "<|im_end|>\n<|im_start|>assistant\n<think></think>"),
    ],
)
@pytest.mark.parametrize("kwargs", [{}, {"enable_thinking": True}], ids=["default", "thinking"])
def test_a_reply_is_begun_where_the_template_puts_the_final_answer(name, ending, kwargs):
    if kwargs and name == "gemma4_v6":
        ending = "<turn|>\n<|turn>model\n"
    chat = Conversation(turns("Text", "Read.", "Why?"), template_kwargs=kwargs)
    assert begin_reply(trl(name), chat, "It is", "").endswith(f"Why?{ending}It is")


def test_a_begun_reply_keeps_a_system_prompt_that_only_prompts_have():
    chat = Conversation(turns("U1", "A1", "U2", system="S"))
    assert begin_reply(tagged_tokenizer(NEMO), chat, "It", "") == "<s>[INST]U1[/INST]A1</s>[INST]S U2[/INST]It"
