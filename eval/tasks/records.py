"""A question as people store it: our own columns, or those of SQuAD, LongBench, GSM8K or RULER. No model is needed."""

import ast
import hashlib
import json
import math
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from string import ascii_uppercase
from typing import Any

import numpy as np

from strata.corpus import Data, chats
from strata.corpus.readers import CHAT_NAMES, METADATA, Records, check_size, check_text, explained, matching, normal
from strata.errors_strata import StrataError
from strata.eval.tasks.grading import ALL, ANY, LAST_NUMBER, MATCHES, last_number

UNNAMED = "questions"  # the task of a record that names none

# Names of columns, each from the surest group down.
_ASKING = ((*CHAT_NAMES, "prompt"), ("question",), ("query",), ("instruction",), ("problem",), ("input",))
_CONTEXT = (("context",), ("contexts", "passage", "passages", "document", "documents", "article", "story"), ("text",))
_ANSWER = (("answer", "answers"), ("outputs",), ("output", "target"))
_TASK = (("task",), ("dataset",), ("domain", "subject", "category"))
_WORKED = ("explanation", "rationale", "reasoning", "solution", "completion", "response")  # these give the answer away
_LABELS = METADATA | {"_id", "uid", "index", "difficulty", "length", "sub_domain", "all_classes", "plausible_answers"}

_RULER_NEEDS_ALL = re.compile(r"(ruler_)?(niah_\w+|vt|cwe|fwe)(_\d+)?")
_RULER_QA = "Answer the question based on the given documents"  # its questions list alternatives
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_SPELLED_LIST = re.compile(rf"\s*+\[(?:\s*+{_QUOTED}\s*+,?)*+\s*+\]\s*+")  # as a CSV cell holds one
_SPELLED_SPANS = re.compile(rf"""\s*+\{{.*?["']text["']:\s*+(?:array\()?(\[(?:\s*+{_QUOTED}\s*+,?)*+\s*+\])""", re.S)
_WORKED_ANSWER = re.compile(r"(?s).*(?:^|\s)####\s*(\S+)\s*")  # GSM8K's
_LONG_TEXT = 200  # characters


@dataclass(frozen=True)
class Record:
    """`chat` gets the model's template. A model without one, or a record without a chat, has `prompt` continued."""

    origin: str
    task: str
    chat: chats.Conversation | None
    prompt: str | None
    answers: tuple[str, ...]  # without any, it serves the replies alone
    match: str = ANY
    lead: str = ""  # the first words of the reply
    solution: str = ""  # a worked one, whose length a reply may need
    unread: list[str] = field(default_factory=list)  # the columns with text that it leaves out

    @property
    def sha256(self) -> str:
        """The same for a question in any shape, under any template and tokenizer."""
        messages = self.chat.messages if self.chat else [{"content": self.prompt}]
        words = " ".join(str(message["content"]) for message in messages).split()
        calls = [message["tool_calls"] for message in messages if "tool_calls" in message]
        return hashlib.sha256(json.dumps([words, calls], sort_keys=True, default=str).encode()).hexdigest()


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


class _Columns:
    """A record's cells that are not blank. Each is taken once, so that what is left is known."""

    def __init__(self, record: Mapping[str, Any], origin: str) -> None:
        self.origin, self.left = origin, {name: value for name, value in record.items() if not _is_blank(value)}

    def take(self, *names: Sequence[str]) -> tuple[str, Any]:
        """The column's name as `normal` gives it, and its cell. Without one, an empty name and None."""
        found = matching(self.left, None, names)
        if len(found) > 1:
            raise StrataError(f"{self.origin} has both {found[0]!r} and {found[1]!r}. Keep one of them.")
        return (normal(found[0]), self.left.pop(found[0])) if found else ("", None)

    def text(self, *names: Sequence[str]) -> str:
        name, value = self.take(*names)
        return "\n\n".join(_strings(value, f"{self.origin}: its `{name}`"))


def _strings(value: Any, what: str) -> list[str]:
    """The texts in a cell that holds one, or a list of them. Blank ones are left out."""
    if isinstance(value, str) and _SPELLED_LIST.fullmatch(value):
        with explained(f"{what}, {value!r:.40}, cannot be read"):
            value = [ast.literal_eval(item) for item in re.findall(_QUOTED, value)]
    strings = []
    for item in np.asarray(value, dtype=object).tolist() if isinstance(value, list | tuple | np.ndarray) else [value]:
        if isinstance(item, float) and item.is_integer():  # a table with a gap stores whole numbers so
            item = int(item)
        if not isinstance(item, str | int | float | None):
            raise StrataError(f"{what} must be a string or a list of them, not {reprlib.repr(item):.60}.")
        if not _is_blank(item):
            check_size(len(str(item)), what)
            strings.append(check_text(str(item), what))
    return strings


def _span_texts(value: Any) -> Any:
    """The answers of SQuAD's `answers`, in its own file, in `datasets` or in a CSV cell. None for any other cell."""
    if isinstance(value, str):
        spelled = _SPELLED_SPANS.match(value)
        return spelled[1] if spelled and "answer_start" in value else None
    if isinstance(value, Mapping):
        return value.get("text")
    if isinstance(value, list | np.ndarray) and len(value) and all(isinstance(span, Mapping) for span in value):
        return [span.get("text", span) for span in value]
    return None


def _choices(columns: _Columns) -> dict[str, str]:
    """By their letters."""
    _, listed = columns.take(("choices", "options"))
    if isinstance(listed, Mapping):  # with their labels
        listed = listed.get("text", [*listed.values()])
    if listed is not None:
        return dict(zip(ascii_uppercase, _strings(listed, f"{columns.origin}: its choices"), strict=False))
    named = {letter: columns.text((f"choice_{letter.lower()}",)) for letter in ascii_uppercase[:10]}
    return {letter: text for letter, text in named.items() if text}


def _answers(value: Any, choices: Mapping[str, str], origin: str) -> list[str]:
    """A choice goes by its letter."""
    answers = [answer.strip() for answer in _strings(value, f"{origin}: an answer")]
    letters = {str(number): letter for number, letter in enumerate(choices)}
    if not isinstance(value, int | float):
        letters |= {text.strip(): letter for letter, text in choices.items()}
    return list(dict.fromkeys(answer if answer in choices else letters.get(answer, answer) for answer in answers))


def _graded(record: Record, columns: _Columns, choices: Mapping[str, str], asked: str) -> Record:
    """With its answers, and how a reply must hold them."""
    name, value = columns.take(*_ANSWER)
    spans, _ = _span_texts(value), columns.take(("is_impossible",))
    answers = _answers(value if spans is None else spans, choices, record.origin)
    worked = _WORKED_ANSWER.fullmatch(answers[0]) if len(answers) == 1 else None
    if worked and last_number(worked[1]) is not None:
        record, answers = replace(record, match=LAST_NUMBER, solution=answers[0]), [worked[1]]
    elif _RULER_NEEDS_ALL.fullmatch(record.task) or (name == "outputs" and _RULER_QA not in asked):
        record = replace(record, match=ANY if record.task.startswith("qa") else ALL)
    match = normal(columns.text(("match",))) or record.match
    if match not in MATCHES:
        raise StrataError(f"{record.origin}: `match` must be one of {', '.join(MATCHES)}; got {match!r:.40}.")
    return replace(record, answers=tuple(answers), match=match)


def _with_context(chat: chats.Conversation, context: str, choices: str) -> chats.Conversation:
    """The context goes before the user's first words, and the choices after the last."""
    messages = [dict(message) for message in chat.messages]
    asking = [message for message in messages if message["role"] == "user"] or messages
    if context and context.strip() not in asking[0]["content"]:
        asking[0]["content"] = f"{context}\n\n{asking[0]['content']}"
    if choices:
        asking[-1]["content"] += choices
    return replace(chat, messages=messages)


def _is_reply(message: Mapping[str, Any]) -> bool:
    return bool(message["role"] == "assistant")


def _words(value: Any) -> int:
    """How many characters a cell holds in strings of several words, or in scripts without spaces."""
    if isinstance(value, str):
        return len(value) if " " in value.strip() or not value.isascii() else 0
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | np.ndarray) else []
    return sum(map(_words, items))


def _unread(columns: _Columns, read: int, has_context: bool) -> list[str]:
    """A text that is longer than all that is read may be what the question is about."""
    sizes = {name: _words(value) for name, value in columns.left.items() if normal(name) not in _LABELS}
    for name, size in sizes.items():
        if size > max(read, _LONG_TEXT) and not has_context and normal(name) not in _WORKED:
            raise StrataError(
                f"{columns.origin} has a long text in {name!r}, which the question would be asked without. Name "
                "that column `context`, or remove it."
            )
    return [name for name, size in sizes.items() if size]


def read_record(stored: Any, origin: str, data: Data) -> Record:
    columns = _Columns(stored if isinstance(stored, Mapping) else {}, origin)
    filled = list(columns.left)
    name, asked = columns.take(*_ASKING)
    context = columns.text(*_CONTEXT, ("input",))
    if not name and context and {"input", "dataset"} <= set(map(normal, stored)):  # LongBench's summaries
        name, asked = "question", "Summarize the text above."
    if not name:
        raise StrataError(f"{origin} needs `messages`, `prompt`, or `context` with `question`. It has {filled!r:.200}.")
    choices, lead = _choices(columns), columns.text(("answer_prefix",)).strip()
    listed = "".join(f"\n{letter}. {text}" for letter, text in choices.items())
    listed += "\nAnswer with the letter." if choices else ""
    of_chat = {key: columns.take((key,))[1] for key in chats.RECORD_FIELDS}

    chat = prompt = None
    if name in CHAT_NAMES or chats.holds_turns(asked):
        chat = chats.read_conversation(of_chat | {"messages": asked}, ["messages"], origin, data.template_kwargs)
        if not matching(columns.left, None, _ANSWER):  # a log, whose last reply is asked for again
            chat = replace(chat, messages=list(dropwhile(_is_reply, chat.messages[::-1]))[::-1])
        if not chat.messages or _is_reply(chat.messages[-1]) or _is_blank(chat.messages[-1]["content"]):
            raise StrataError(f"{origin}: its turns must end with the question. Put the assistant's reply in `answer`.")
        chat = _with_context(chat, context, listed)
    else:
        asked = "\n".join(_strings([asked], f"{origin}: its `{name}`")) + listed
        system = _strings(of_chat["system"] or of_chat["system_prompt"], f"{origin}: its system prompt")
        context = "" if context.strip() in asked else context
        is_whole = name == "prompt" or (name == "input" and not context)  # it ends where the reply begins
        ending = asked.strip(" ") if is_whole else f"Question: {asked.strip()}\nAnswer:"  # a space would be a token
        prompt = "\n\n".join(filter(None, [*system, context, ending]))
        if name != "prompt":
            turns = {"messages": [{"role": "user", "content": asked.strip()}]}
            chat = chats.read_conversation(of_chat | turns, ["messages"], origin, data.template_kwargs)
            chat = _with_context(chat, context, "")

    read = "".join(message["content"] for message in chat.messages) if chat else str(prompt)
    record = Record(origin, columns.text(*_TASK).strip() or UNNAMED, chat, prompt, (), lead=lead)
    record = _graded(record, columns, choices, read)
    return replace(record, unread=_unread(columns, len(read), bool(context)))


def _flattened(records: Records) -> Records:
    """SQuAD's own file nests its questions in paragraphs, and those in articles."""
    for origin, stored in records:
        nested = next((key for key in ("paragraphs", "qas") if isinstance(stored, Mapping) and key in stored), None)
        if nested is None or not all(isinstance(part, Mapping) for part in stored[nested] or [None]):
            yield origin, stored
            continue
        shared, noun = {key: value for key, value in stored.items() if key != nested}, nested.removesuffix("s")
        parts = enumerate(stored[nested], 1)
        yield from _flattened((f"{origin}, {noun} {number}", shared | dict(part)) for number, part in parts)


def read_records(data: Data, records: Records) -> Iterator[Record]:
    """Blank rows are passed over."""
    for origin, stored in _flattened(records):
        if not isinstance(stored, Mapping) or not all(map(_is_blank, stored.values())):
            yield read_record(stored, origin, data)
