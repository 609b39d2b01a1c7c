"""Conversations: every stored form gives the same turns, and only the assistant's tokens are scored."""

import hashlib
import json

import datasets
import pandas as pd
import pytest

from strata import StrataError
from strata.corpus import Data, WindowMaker, encode

from helpers.chats import CLOSING, chat_tokenizer, turns
from helpers.documents import jsonl, noted, saved

TOKENIZER = chat_tokenizer()
CHATS = [turns('Why, "ü"?\nSay.', "It's {so} {so}; ж", system="Be brief."), turns("And?", "No.", system="Be kind.")]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
FORMS = {
    "messages": [{"id": 1, "prompt": chat[1]["content"], "messages": chat} for chat in CHATS],
    "sharegpt": [{"conversations": [{"from": SPEAKERS[m["role"]], "value": m["content"]} for m in c]} for c in CHATS],
    "capitals": [{"Messages": [{"Role": m["role"].title(), "Content": m["content"]} for m in c]} for c in CHATS],
    "parts": [{"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in c]} for c in CHATS],
    "system-apart": [{"system": chat[0]["content"], "messages": chat[1:]} for chat in CHATS],
    "strings": [dict(zip(("system", "prompt", "completion"), (m["content"] for m in c), strict=True)) for c in CHATS],
    "lists": [{"prompt": chat[:2], "completion": chat[2:]} for chat in CHATS],
}


def read(source, **options):
    return [document.content.messages for document in Data(source, **options).documents()]


def scored_text(record, tokenizer=TOKENIZER, context=500):
    (document,) = Data([record]).documents()
    window = encode(document, tokenizer, context, 320)
    return tokenizer.decode(window.tokens[window.scored])


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_turns_in_every_format(tmp_path, form):
    rows, frame = FORMS[form], pd.DataFrame(FORMS[form])
    frame.to_parquet(parquet := tmp_path / "a.parquet")
    as_json = frame.map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell)
    files = {
        "a.jsonl": jsonl(rows),
        "list.json": json.dumps(rows, indent=2),
        "wrapped.json": json.dumps({"data": rows}),
        "columns.json": frame.to_json(),
        "python.csv": frame.to_csv(index=False),
        "json.csv": as_json.to_csv(index=False, sep=";"),
    }
    if form != "parts":  # NumPy prints an array within an array as a call
        files["numpy.csv"] = pd.read_parquet(parquet).to_csv(index=False)
    sources = [rows, pd.read_parquet(parquet), datasets.Dataset.from_list(rows), parquet]
    for source in [*sources, *(saved(tmp_path, *file) for file in files.items())]:
        assert read(source) == CHATS, source


def test_a_records_template_arguments_override_the_defaults_in_every_format(tmp_path):
    given = [{"enable_thinking": False}, {"effort": "low"}, None]
    rows = [{"messages": CHATS[0], "chat_template_kwargs": kwargs} for kwargs in given]
    defaults = {"enable_thinking": True, "effort": "high"}
    cells = pd.DataFrame(rows).map(lambda cell: cell and json.dumps(cell)).to_csv(index=False)
    for source in rows, datasets.Dataset.from_list(rows), saved(tmp_path, "a.csv", cells):
        chats = [document.content for document in Data(source, template_kwargs=defaults).documents()]
        assert [chat.template_kwargs for chat in chats] == [defaults | (kwargs or {}) for kwargs in given]
        assert len({chat.canonical for chat in chats}) == 1
    assert next(Data(CHATS, template_kwargs=defaults).documents()).content.template_kwargs == defaults


def test_the_hash_of_a_conversation_is_the_one_that_stored_plans_hold():
    calls = [
        {"function": {"name": "f", "arguments": given}, "id": None} for given in ('{"a": null}', {"a": None, "b": 1})
    ]
    messages = [
        {"from": "human", "value": [{"type": "text", "text": "Wh"}, {"type": "text", "text": "y?"}]},
        {"role": "assistant", "content": None, "tool_calls": calls, "thinking": "Hm."},
        {"role": "observation", "content": 7},
    ]
    (document,) = Data([{"messages": messages, "tools": [{"name": "f", "default": None}]}]).documents()
    assert hashlib.sha256(document.content.canonical.encode()).hexdigest()[:16] == "2d179dea1329d552"


def test_bare_lists_and_turns_stored_by_column_are_conversations_too():
    by_column = [{"messages": {key: [m[key] for m in chat] for key in ("role", "content")}} for chat in CHATS]
    assert read(CHATS) == read(by_column) == CHATS


def test_a_text_column_comes_first_and_the_note_names_the_other():
    rows = [{"text": "rendered", "messages": chat} for chat in CHATS]
    contents, notes = noted(rows)
    assert (contents, "--text-column messages" in notes) == (["rendered"] * 2, True)
    assert read(rows, text_column="messages") == CHATS
    assert noted(FORMS["strings"], text_column="prompt")[0] == [chat[1]["content"] for chat in CHATS]
    assert "looks like one turn" in noted(CHATS[0])[1]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": turns("a"), "chat_template_kwargs": {"tokenize": True}}, ": 'tokenize' is an argument of"),
        ({"messages": turns("a"), "chat_template_kwargs": "thinking"}, ": .* must be a JSON object"),
        ({"messages": [*turns("a"), {"role": "assistant"}]}, ", turn 2 needs `role` and `content`"),
        ({"messages": turns([{"type": "image"}])}, ", turn 1: only text can be scored"),
        ({"messages": "hello"}, ": a conversation must be a list of turns"),
        ({"messages": '[{"role": "user", "cont'}, ": .* is not a whole list"),
        ({"note": "hello"}, " has no 'messages'"),
    ],
)
def test_a_broken_conversation_is_named_by_its_line(tmp_path, record, message):
    with pytest.raises(StrataError, match=f"a.jsonl, line 2{message}"):
        read(saved(tmp_path, "a.jsonl", jsonl([{"messages": CHATS[0]}, record])))


THINKS_LAST = CLOSING.replace("{{ m.content", "{{ '<think></think>' if loop.last }}{{ m.content")
SYSTEM_IN_USER = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST] {{ messages[0].content if loop.first }} "
    "{{ m.content }} [/INST]{% else %}{{ m.content | trim }}<eos>{% endif %}{% endfor %}"
)


@pytest.mark.parametrize("template", [CLOSING, THINKS_LAST, SYSTEM_IN_USER], ids=["trims", "thinks", "merges"])
def test_the_assistants_words_and_end_token_are_scored_even_where_the_user_said_the_same(template):
    chat = turns("1 2", " 1 2\n", "3", "3", system="1 2")
    assert scored_text({"messages": chat}, chat_tokenizer(template)) == "1 2<eos>3<eos>"


def test_the_tokens_are_those_of_the_template_up_to_the_context():
    (document,) = Data([CHATS[0]]).documents()
    ids = TOKENIZER.apply_chat_template(CHATS[0], return_dict=True)["input_ids"]
    assert encode(document, TOKENIZER, 500, 320).tokens.tolist() == ids
    assert scored_text(CHATS[0], context=len(ids) - 2) == CHATS[0][-1]["content"]


def test_a_tokenizer_without_offsets_scores_the_same_tokens(monkeypatch):
    expected = scored_text(chat := turns("ka zu", "mi tor", "el", "qi ж"))
    monkeypatch.setattr(type(TOKENIZER), "is_fast", False)
    assert scored_text(chat).replace(" ", "") == expected.replace(" ", "") == "mitor<eos>qiж<eos>"


def test_the_assistants_turns_in_a_prompt_are_not_scored():
    chat = turns("1", "2", "3", "4")
    assert scored_text({"prompt": chat[:3], "completion": chat[3:]}) == "4<eos>"


def test_a_tool_call_is_scored_and_its_result_is_not():
    template = CLOSING.replace("<eos>", "{% for c in m.tool_calls %}{{ c.function.arguments.n }}{% endfor %}<eos>")
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": '{"n": 7}'}}]}
    chat = [*turns("1"), call, {"role": "tool", "content": "8"}, {"role": "assistant", "content": "9"}]
    assert scored_text(chat, chat_tokenizer(template)) == "7<eos>9<eos>"


def test_a_conversation_that_the_template_refuses_is_named_by_its_line(tmp_path):
    strict = "{{ raise_exception('System role not supported') if messages[0].role == 'system' }}" + CLOSING
    path = saved(tmp_path, "a.jsonl", jsonl([{"messages": turns("a", "b")}, {"messages": CHATS[0]}]))
    with pytest.raises(StrataError, match=r"a.jsonl, line 2: the model's chat template refuses.*System role not"):
        WindowMaker(chat_tokenizer(strict), 64, 320, beyond=4).take(Data(path), 2, 1, "")
    with pytest.raises(StrataError, match=r"line 1 holds a conversation, but the model has no chat template"):
        WindowMaker(chat_tokenizer(None), 64, 320, beyond=4).take(Data(path), 2, 1, "")


def test_a_chat_with_no_answer_beyond_the_window_is_skipped():
    late, early = turns("ka " * 30, "zu"), turns("a", "b", "ka " * 90)
    maker = WindowMaker(TOKENIZER, 128, 320, beyond=40)
    windows = maker.take(Data([{"messages": chat} for chat in (early, turns("a"), [], late)]), 4, 1, "")
    assert [window.origin for window in windows] == ["document 4"]
    assert +maker.passed_over == {"short": 1, "unanswered": 1, "empty": 1}


@pytest.mark.parametrize(
    ("systems", "default", "covered"),
    [
        (["You are Ada."] * 3 + [None], "", "[system] You are Ada.<eos>\n[user] "),
        ([f"You are Ada, who helps. Day {n}" for n in range(4)], "", "[system] You are Ada, who helps. Day "),
        ([f"You {n} " + "ka " * 20 for n in range(4)], "", ""),
        (["You are Ada.", None, None, None], "", ""),
        ([None] * 4, "You are Bo, who is here to help.", "You are Bo, who is here to help.[user] "),
    ],
)
def test_a_system_prompt_is_found_where_half_of_the_chats_share_it(systems, default, covered):
    tokenizer = chat_tokenizer(f"{{{{ '{default}' if messages[0].role != 'system' }}}}{CLOSING}")
    maker = WindowMaker(tokenizer, 500, 320, beyond=4)
    data = Data(turns(str(number), "b", system=system) for number, system in enumerate(systems))
    count, windows = maker.shared_prompt(data), maker.take(data, 4, 4, "")
    assert {tokenizer.decode(w.tokens[:count]) for w in windows if w.origin == "document 1"} == {covered}
