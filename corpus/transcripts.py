"""A conversation as the tokens that the model read and wrote, and which of them it wrote."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, takewhile

import numpy as np
from transformers import PreTrainedTokenizerBase

from strata.corpus.chats import Conversation, render, template_for, token_ids
from strata.corpus.readers import Note
from strata.corpus.replies import Ending, Reply, Span, as_generated, reply_spans, shared_length
from strata.corpus.templates import MARK, ROLES, Form, Message, Template, fit, marked
from strata.errors_strata import StrataError

_QUESTION = {"role": "user", "content": "Question7f3a"}


def _system(messages: Sequence[Message]) -> list[Message]:
    return list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))


def _within(
    tokenizer: PreTrainedTokenizerBase, chat: Conversation, origin: str, *, limit: int, characters: int
) -> tuple[list[int], list[Message]]:
    """The numbers of the scored turns that begin within `limit` tokens, and the turns that fill those tokens.

    The search doubles its steps, so its cost does not depend on the turns that come long after.
    """
    roles = [message["role"] for message in chat.messages]
    replies = [number for number, role in enumerate(roles) if role == "assistant" and number >= chat.first_scored]

    def is_beyond(number: int) -> bool:
        with suppress(StrataError):
            before = replace(chat, messages=chat.messages[:number])
            prompt = render(tokenizer, before, origin, add_generation_prompt=True)
            return len(token_ids(tokenizer, prompt[:characters])) >= limit
        return False

    step = 1
    while step < len(replies) and not is_beyond(replies[step]):
        step *= 2
    count = bisect_left(replies, True, min(step // 2 + 1, len(replies)), min(step, len(replies)), key=is_beyond)
    if count < len(replies):
        with suppress(StrataError):  # a template may want the results of a call that ends these turns
            render(tokenizer, replace(chat, messages=chat.messages[: replies[count] + 1]), origin)
            return replies[:count], chat.messages[: replies[count] + 1]
    return replies[:count], chat.messages


def _attempt(template: Template, turns: Sequence[Message], add_generation_prompt: bool = False) -> str:
    """Empty if the template refuses. Some that take a conversation do not take each start of it."""
    with suppress(StrataError):
        return template(turns, add_generation_prompt)
    return ""


def _with_marks(template: Template, turns: Sequence[Message], last: int) -> list[Message]:
    """The turns, each marked unless that changes what the template writes. A system prompt may move, so it never is."""

    def with_marks(numbers: Collection[int]) -> list[Message]:
        return [marked(turn, number) if number in numbers else turn for number, turn in enumerate(turns)]

    def texts(given: Sequence[Message]) -> list[str]:
        views = {(last, True), (last + 1, False), (len(turns), False)}
        return [MARK.sub("", _attempt(template, given[:stop], is_prompt)) for stop, is_prompt in sorted(views)]

    def harmless(numbers: list[int]) -> list[int]:
        if texts(with_marks(set(numbers))) == expected:
            return numbers
        half = len(numbers) // 2
        return harmless(numbers[:half]) + harmless(numbers[half:]) if half else []

    expected = texts(turns)
    spoken = [number for number, turn in enumerate(turns) if turn["role"] not in ("system", "developer")]
    return with_marks(set(harmless(spoken)))


def _reply(template: Template, form: Form, turns: Sequence[Message], number: int, ending: Ending) -> Reply:
    turn = {key: value for key, value in turns[number].items() if key != "tool_responses"}  # Gemma 4 keeps them here
    prompt = _attempt(template, turns[:number], add_generation_prompt=True)
    finished = _attempt(template, [*turns[:number], turn])
    if prompt and finished:
        return Reply(number, turn, prompt, ending.cut(finished))
    before = [*_system(turns), form(_QUESTION)]  # a greeting answers no prompt, but it is written as any reply is
    finished = template([*before, turn])
    start = shared_length(finished, template(before, add_generation_prompt=True))
    return Reply(number, turn, "", ending.cut(finished[start:]))


def _without_marks(text: str, spans: Sequence[Span]) -> tuple[str, list[Span]]:
    marks = np.array([mark.span() for mark in MARK.finditer(text)], dtype=int).reshape(-1, 2)
    removed = np.append(0, np.cumsum(marks[:, 1] - marks[:, 0]))
    places = np.array(spans, dtype=int).reshape(-1, 2)
    places -= removed[np.searchsorted(marks[:, 1], places, "right")]
    return MARK.sub("", text), [(start, end) for start, end in places.tolist() if start < end]


def _transcript(
    template: Template, form: Form, messages: Sequence[Message], numbers: Sequence[int]
) -> tuple[str, list[Span]]:
    """The text as the model had it at the end of the last reply of these `numbers`, and where they all stand in it.

    The turns after that reply follow, since they tell whether the conversation fills the context.
    """
    turns = list(map(form, messages))
    if not numbers:
        return template(turns), []
    turns, ending = _with_marks(template, turns, numbers[-1]), Ending.of(template, form, _system(messages))
    text, last = template(turns), _reply(template, form, turns, numbers[-1], ending)
    if last.prompt and "tool_responses" not in turns[last.number]:
        *_, (_, end) = reply_spans(text, last, ending._replace(is_open=False))
        text = as_generated(last) + text[end:]
    replies = chain((_reply(template, form, turns, number, ending) for number in numbers[:-1]), [last])
    return _without_marks(text, [span for reply in replies for span in reply_spans(text, reply, ending)])


def _note_losses(messages: Sequence[Message], lost: Sequence[tuple[int, int]], note: Note) -> None:
    """The words beside a call may be the model's thinking, and a system prompt may only stand in a prompt."""
    if any(call for _, call in lost):
        note("The model's chat template leaves out tool calls of these conversations, so those are not scored.")
    for role in sorted({messages[number]["role"] for number, call in lost if not call} - {"assistant"}):
        note(f"The model's chat template leaves out turns with the role `{role}`, so the model does not read them.")


def encode_chat(
    tokenizer: PreTrainedTokenizerBase, chat: Conversation, origin: str, *, limit: int, characters: int, note: Note
) -> tuple[np.ndarray, np.ndarray]:
    """The first `limit` tokens, which lie in the first `characters`, and for each whether the assistant wrote it."""
    template = template_for(tokenizer, chat, origin)
    replies, messages = _within(tokenizer, chat, origin, limit=limit, characters=characters)
    form, lost = fit(template, messages)
    if lost and replies:
        with suppress(StrataError):
            lost_in_prompt = fit(template, messages[: replies[-1]], add_generation_prompt=True).lost
            lost = [mark for mark in lost if mark in lost_in_prompt or mark[0] == replies[-1]]
    _note_losses(messages, lost, note)
    for role in sorted({str(message["role"]) for message in messages} - set(ROLES)):
        note(f"Turns with the role {role!r:.40} are read and not scored. If the model wrote them, use `assistant`.")
    text, spans = _transcript(template, form, messages, replies)

    has_offsets = getattr(tokenizer, "is_fast", False)
    encoded = tokenizer(text[:characters], add_special_tokens=False, verbose=False, return_offsets_mapping=has_offsets)
    ids = list(encoded["input_ids"][:limit])
    scored, offsets = np.zeros(len(ids), dtype=bool), np.reshape(encoded.get("offset_mapping", [])[:limit], (-1, 2))
    for start, end in spans:
        if has_offsets:
            first, last = int(np.searchsorted(offsets[:, 1], start, "right")), int(np.searchsorted(offsets[:, 0], end))
        else:
            first, last = (
                shared_length(ids, token_ids(tokenizer, text[: min(stop, characters)])) for stop in (start, end)
            )
        scored[first:last] = True
    scored[:1] = False  # nothing predicts it
    return np.array(ids, dtype=np.int64), scored


def _preamble(
    tokenizer: PreTrainedTokenizerBase, chat: Conversation, origin: str, *, limit: int, characters: int
) -> list[int]:
    """The measured tokens before the user's first words, if they hold the chat's or the template's system prompt."""

    def before_user(system: Sequence[Message], tools: list[object] | None) -> str:
        asked = replace(chat, messages=[*system, _QUESTION], tools=tools)
        return render(tokenizer, asked, origin, add_generation_prompt=True).partition(_QUESTION["content"])[0]

    with suppress(StrataError):  # it is for `encode_chat` to refuse a conversation, and only one that is used
        text = before_user(_system(chat.messages), chat.tools)
        if text == before_user([], None) and len(text) <= len(before_user([{"role": "system", "content": "."}], None)):
            return []
        replies, _ = _within(tokenizer, chat, origin, limit=limit, characters=characters)
        measured = replace(chat, messages=chat.messages[: replies[-1]]) if replies else chat
        # A template may move the system prompt to the last of the user's turns.
        if render(tokenizer, measured, origin, add_generation_prompt=True).startswith(text):
            return token_ids(tokenizer, text)
    return []


def shared_prompt_tokens(
    tokenizer: PreTrainedTokenizerBase, chats: Sequence[tuple[str, Conversation]], limit: int, characters: int
) -> int:
    """How many first tokens hold a system prompt that half of the chats share, whole or for the most part. Or 0."""
    preambles = sorted(_preamble(tokenizer, chat, origin, limit=limit, characters=characters) for origin, chat in chats)
    half = (len(chats) + 1) // 2
    pairs = zip(preambles, preambles[max(half - 1, 1) :], strict=False)
    return max((count for one, other in pairs if 2 * (count := shared_length(one, other)) > len(one)), default=0)
