"""Where a reply begins and ends in the text of a chat template.

A reply is what follows the prompt that asked for it. Many templates write a turn differently once others follow it, so
two texts are never compared from their start, but from the last mark that both hold.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from strata.corpus.templates import MARK, Form, Message, Template, marked
from strata.errors_strata import StrataError

Span = tuple[int, int]

TAG = re.compile(r"<\|[^<>\n]{1,48}\|>|<[^<>\s]{1,48}>|\[/?[A-Z_]{2,48}\]")  # as templates spell control tokens
_NEXT_TAG = re.compile(rf"\s*({TAG.pattern})")
_TAG_SIZE = 52
_THINKING = r"[\w:]*(?:think|thought|reason)\w*"
_THINKING_TAG = re.compile(rf"(?:<\|channel>|[<\[]/?){_THINKING}", re.IGNORECASE)
_OPEN_THINKING = re.compile(rf"([<\[])({_THINKING}[>\]])(\s*)\Z", re.IGNORECASE)
_WRITTEN_THINKING = re.compile(rf".*[<\[]/{_THINKING}[>\]]", re.IGNORECASE | re.DOTALL)
_NO_THINKING = re.compile(rf"\s*([<\[]{_THINKING}[>\]]\s*)?[<\[]/{_THINKING}[>\]]\s*", re.IGNORECASE)
_LONGEST_HEADER = 256  # characters from the end of a turn to the start of the reply
_WORDS = "Words7f3a"


class Reply(NamedTuple):
    """A turn of the assistant, in texts that hold marks."""

    number: int
    turn: Message
    prompt: str  # the turns before it and the generation prompt. Empty for a greeting.
    finished: str  # the conversation up to the token at which the model stopped

    @property
    def inline_thinking(self) -> str:
        """The start of its content, if that holds its thinking."""
        content = self.turn["content"]
        found = _WRITTEN_THINKING.match(MARK.sub("", content)) if isinstance(content, str) else None
        return found[0] if found else ""


def shared_length(one: Any, other: Any) -> int:
    """The length of the common start of two strings or lists."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


def _tag_around(text: str, position: int) -> Span:
    tags = TAG.finditer(text, max(position - _TAG_SIZE, 0), position + _TAG_SIZE)
    return next((tag.span() for tag in tags if tag.start() < position < tag.end()), (position, position))


def agreement(one: str, other: str) -> int:
    """The length of the common start of two texts, which never ends within a tag."""
    length = shared_length(one, other)
    return min(_tag_around(one, length)[0], _tag_around(other, length)[0])


def _back_to(text: str, end: int, written: str) -> int:
    """Where the end of `written` begins in `text`, in which it ends at `end`."""
    return _tag_around(text, end - shared_length(text[:end][::-1], written[::-1]))[1]


def _parting(text: str, other: str) -> Span:
    """Where each of two texts stands when they first differ after the last mark of `other` that both hold."""
    mark = next((mark[0] for mark in reversed(list(MARK.finditer(other))) if mark[0] in text), "")
    start, other_start = text.index(mark), other.index(mark)
    length = agreement(text[start:], other[other_start:])
    return start + length, other_start + length


def _end_of_prompt(text: str, prompt: str) -> Span:
    """Where the reply to `prompt` begins in `text`, and where the part of `prompt` begins that `text` lacks."""
    start, supplied = _parting(text, prompt)
    # A template may add to the last turn alone. Then both go on alike with the assistant's header.
    header = _THINKING_TAG.split(prompt[supplied:], maxsplit=1)[0]
    for size in range(min(len(header), _LONGEST_HEADER), 0, -1):
        if len(header[-size:].strip()) > 3 and text.startswith(header[-size:], start):
            supplied += len(header) - size
            length = agreement(text[start:], prompt[supplied:])
            return start + length, supplied + length
    return start, supplied


def _end_of_thinking(prompt: str) -> str:
    """What closes the block of thinking that `prompt` opens at its end. Empty if it opens none."""
    if not (opened := _OPEN_THINKING.search(prompt[-2 * _TAG_SIZE :])):
        return ""
    bracket, name, space = opened.groups()
    return f"{space}{bracket}/{name}{space}{space}"


def _lost_opening(reply: Reply, supplied: str, written: str) -> str:
    """What the model read and wrote before `written`, though the template leaves it out of a finished turn.

    `supplied` is the end of the prompt that the finished turn lacks.
    """
    closing = _end_of_thinking(reply.prompt) if supplied.strip() else ""
    if tag := _THINKING_TAG.search(written):
        is_only_closed = closing and tag.start() > 0 and written.startswith(closing.strip(), tag.start())
        return supplied if is_only_closed else ""
    if not closing:
        is_switched_off = _THINKING_TAG.search(reply.prompt[-_TAG_SIZE:])
        return supplied if is_switched_off else reply.inline_thinking
    if reply.inline_thinking:
        return supplied + reply.inline_thinking.lstrip().removeprefix(supplied.strip()).lstrip()
    reasoning = reply.turn.get("reasoning_content") or reply.turn.get("thinking") or reply.turn.get("reasoning")
    return f"{supplied}{reasoning.strip()}{closing}" if isinstance(reasoning, str) else ""


def as_generated(reply: Reply) -> str:
    """The prompt that the model read, and then its reply."""
    start, supplied = _end_of_prompt(reply.finished, reply.prompt)
    written = reply.finished[start:]
    return reply.prompt[:supplied] + _lost_opening(reply, reply.prompt[supplied:], written) + written


def reply_opening(template: Template, form: Form, messages: Sequence[Message]) -> str:
    """The prompt for a reply to `messages`, and all that stands before the first word of a final answer."""
    turns = [marked(form(message), number) for number, message in enumerate(messages)]
    plain = template(list(map(form, messages)), add_generation_prompt=True)
    prompt = template(turns, add_generation_prompt=True)
    finished = template([*turns, form({"role": "assistant", "content": _WORDS})])
    if _WORDS not in finished:
        raise StrataError(f"{template.origin}: the model's chat template leaves out the assistant's words.")
    start, supplied = _end_of_prompt(finished, prompt)
    written, unwritten = finished[start : finished.index(_WORDS)], prompt[supplied:]
    if written.strip() or not unwritten.strip():
        return plain.removesuffix(unwritten) + written if written else plain
    return plain + _end_of_thinking(plain)


class Ending(NamedTuple):
    """How a template ends a reply."""

    trailer: str = ""  # follows the last turn, and is not the assistant's
    is_open: bool = False  # a reply has no closing token, and the model stops at the next turn's first

    @classmethod
    def of(cls, template: Template, form: Form, system: Sequence[Message]) -> "Ending":
        question, reply = ({"role": role, "content": f"{role}{_WORDS}"} for role in ("user", "assistant"))

        def after(message: Message, turns: Sequence[Message], add_generation_prompt: bool = False) -> str:
            text = template([form(turn) for turn in (*system, *turns)], add_generation_prompt)
            return text.partition(message["content"])[2]

        with suppress(StrataError):
            header = after(question, [question], add_generation_prompt=True)
            last, earlier = after(reply, [question, reply]), after(reply, [question, reply, question])
            closer = last[: agreement(last, earlier)].rstrip()
            asks_again = bool(header.strip()) and last.endswith(header)
            if (tag := _NEXT_TAG.match(last)) and (asks_again or not closer):
                closer = tag[0]
            tag = TAG.match(earlier)
            is_open = not last and tag is not None and tag[0] in template.tokenizer.get_added_vocab()
            return cls(last[len(closer) :], is_open)
        return cls()

    def cut(self, finished: str) -> str:
        """Up to the token at which the model stopped."""
        return finished.removesuffix(self.trailer) if finished.endswith(self.trailer) else finished.rstrip()

    def beyond(self, text: str, end: int, is_whole: bool) -> int:
        """`end`, or the end of the tag after it if that closes the reply. History may have another than a last turn."""
        tag = _NEXT_TAG.match(text, end)
        return tag.end() if tag and (self.is_open or not is_whole) else end


def _start(text: str, reply: Reply) -> int:
    """An empty block of thinking is the template's, as it stands in the prompt when thinking is switched off."""
    start = _end_of_prompt(text, reply.prompt)[0]
    empty = None if reply.inline_thinking else _NO_THINKING.match(text, start)
    return empty.end() if empty else start


def reply_spans(text: str, reply: Reply, ending: Ending) -> Iterator[Span]:
    """Where `text` has what the model generated in `reply`, with the token that ends it.

    There may be several, since some templates put the results of a turn's calls inside it.
    """
    finished = reply.finished
    marks = dict.fromkeys(mark[0] for mark in MARK.finditer(finished) if int(mark[1]) == reply.number)
    places = [(text.index(mark), finished.index(mark)) for mark in marks if mark in text]
    if not reply.prompt and not places:
        return
    start = _start(text, reply) if reply.prompt else _back_to(text, places[0][0], finished[: places[0][1]])
    end, reached = (places[0][0] + 1, 0) if places else _parting(text, finished)
    for place, finished_place in places:
        if place >= end:
            yield start, ending.beyond(text, end, is_whole=False)
            start = _back_to(text, place, finished[:finished_place])
        length = agreement(text[place:], finished[finished_place:])
        end, reached = place + length, finished_place + length
    if not places and end < start:  # the turn had only thinking, which later turns have dropped
        end, reached = start, 0
    yield start, ending.beyond(text, end, is_whole=reached == len(finished))
