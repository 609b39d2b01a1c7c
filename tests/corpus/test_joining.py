"""Short chats and texts are joined to reach a context, and each stays known by its own hash."""

import pytest

from strata import StrataError
from strata.corpus import Data, WindowMaker
from strata.corpus.joining import joined

from helpers.chats import chat_tokenizer, chats, turns
from helpers.sources import texts

CONTEXT = 400


def maker(context=CONTEXT, **settings):
    tokenizer = chat_tokenizer()
    return WindowMaker(tokenizer, context, len(tokenizer), beyond=200, **settings)


def conversations(records, context=1000):
    documents = joined(Data(records).documents(), lambda document: len(document.content), context)
    return [document.content.messages for document in documents]


@pytest.mark.parametrize(
    "records", [chats(80), chats(80, system="Be brief."), texts(400, 8)], ids=["chats", "system", "texts"]
)
def test_short_documents_reach_the_context_and_each_serves_once(records):
    with pytest.raises(StrataError, match="--join the short ones"):
        maker().take(Data(records), 8, 8, "a verdict needs 8")
    windows = maker().take(Data(records[:3] + records, join=True), 8, 8, "a verdict needs 8")
    assert [len(window.tokens) for window in windows] == [CONTEXT] * 8
    parts = [digest for window in windows for digest in window.part_hashes]
    assert len(set(parts)) == len(parts) > 16


def test_only_the_assistants_words_are_scored():
    (window,) = maker().take(Data([{"messages": turns(f"ask {i}", "yes")} for i in range(90)], join=True), 1, 1, "")
    assert set(chat_tokenizer().decode(window.tokens[window.scored]).replace("<eos>", " ").split()) == {"yes"}


def test_a_chat_that_chose_the_plan_confirms_it_in_no_other_grouping():
    records = chats(120)
    used = {digest for window in maker().take(Data(records, join=True), 3, 3, "") for digest in window.hashes}
    later = maker(300, selection_hashes=used)
    windows = later.take(Data(records[1:], join=True), 8, 8, "")
    assert later.passed_over["selection"] >= 3
    assert used.isdisjoint(digest for window in windows for digest in window.hashes)


def test_no_system_prompt_is_lost_and_a_shared_one_is_said_once():
    given = [
        turns("a", "b", "unanswered", system="One."),
        turns("c", "d", system="One."),
        turns("e", "f", system="Two."),
    ]
    (messages,) = conversations([{"messages": chat} for chat in given])
    assert messages == turns("a", "b", "c", "d", "Two.\n\ne", "f", system="One.")


def test_chats_with_other_tools_stay_apart():
    tools = [[{"type": "function", "function": {"name": name}}] for name in "xyx"]
    records = [{"messages": turns(f"ask {i}", "yes"), "tools": given} for i, given in enumerate(tools)]
    assert conversations(records) == [turns("ask 0", "yes", "ask 2", "yes"), turns("ask 1", "yes")]
