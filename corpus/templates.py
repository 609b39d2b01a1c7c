"""A model's chat template as a function from turns to text, and the form of the turns that it needs.

Templates are programs, so they are not read but tried: a mark in a turn shows where the template puts that turn.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import product
from typing import Any, NamedTuple, Self

from transformers import PreTrainedTokenizerBase

from strata.corpus.readers import explained
from strata.errors_strata import StrataError

Message = dict[str, Any]  # as `apply_chat_template` takes it: a role, a content, and whatever else was stored

TODAY = datetime(2026, 1, 15, 12)  # for every template that asks, so that hashes and stored scores last

_DIRECTIVES = [f"%{letter}" for letter in "aAbBcdHIjmMpSUwWxXyYzZf"]
_DATE = {directive: TODAY.strftime(directive) for directive in _DIRECTIVES}
_DATE |= {f"%-{letter}": str(int(_DATE[f"%{letter}"])) for letter in "dHIjmMS"}  # not every C library has these
_DATE |= {"%e": _DATE["%d"], "%F": TODAY.date().isoformat(), "%T": TODAY.time().isoformat()}
# transformers hands a template no function of ours, so a macro hides its clock.
_STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('{directive}', '{value}')" for directive, value in _DATE.items())
    + " }}{% endmacro %}\n"
)
# transformers drops a content of None, by which DeepSeek's templates know a tool call.
_WITH_NULLS = "{% set messages = messages_with_nulls %}\n"

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
MARK = re.compile(r"<mark7f3a-(\d+)-(\d+)>")  # the number of a turn, then of its tool call, or 0 for its content
_CLOSING_WORDS = re.compile(r"(?:\s|<[^<>]*>|/\w+)*\Z")  # such as `</think>` or `/nothink`, which templates look for
_PRINTED_PART, _PRINTED_ARGUMENT = "printed7f3a", "argument7f3a"


class Stored(str):
    """A field of a turn as text, which also has the value that the record held."""

    value: Any

    @classmethod
    def of(cls, text: str, value: Any) -> Self:
        stored = cls(text)
        stored.value = value
        return stored


def _stored(value: Any) -> Any:
    return value.value if isinstance(value, Stored) else value


@dataclass(frozen=True, eq=False)
class Template:
    """A tokenizer's chat template, with all its arguments but the turns."""

    tokenizer: PreTrainedTokenizerBase
    tools: list[Any] | None
    kwargs: Mapping[str, Any]
    origin: str

    def __call__(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        with explained(f"{self.origin}: the model's chat template refuses this conversation"):
            source, kwargs = self.tokenizer.get_chat_template(tools=self.tools), dict(self.kwargs)
            if "strftime_now" in source:
                source = _STOPPED_CLOCK + source
            if any(message["content"] is None for message in messages):
                source = _WITH_NULLS + source
                kwargs["messages_with_nulls"] = list(messages)
            text = self.tokenizer.apply_chat_template(
                list(messages),
                tools=self.tools,
                chat_template=source,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **kwargs,
            )
        return str(text)


def is_parts(content: Any) -> bool:
    """Whether a content is a list of typed parts, and not the data that a tool returned."""
    return isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("type"), str) and (part["type"] in part or "text" in part)
        for part in content
    )


def _function(call: Any) -> Mapping[str, Any]:
    """The part of a tool call with its name and arguments."""
    function = call.get("function", call) if isinstance(call, dict) else None
    return function if isinstance(function, dict) else {}


def _with_function(call: Any, **fields: Any) -> Any:
    return call | {"function": call["function"] | fields} if "function" in call else call | fields


def _with_arguments(call: Any, as_string: bool) -> Any:
    """OpenAI's logs hold a call's arguments as a string, which most templates would quote a second time."""
    arguments = _function(call).get("arguments")
    if as_string and isinstance(arguments, dict):
        return _with_function(call, arguments=json.dumps(arguments, ensure_ascii=False, default=str))
    if not as_string and isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            return _with_function(call, arguments=json.loads(arguments.strip() or "{}"))
    return call


def _calls(message: Message) -> list[Any]:
    return list(_stored(message.get("tool_calls")) or [])


def _marked_value(value: Any, mark: str) -> Any:
    """With `mark` after its last words. A value with no words stays as it is."""
    if isinstance(value, str):
        closing = _CLOSING_WORDS.search(value, max(len(value) - 200, 0))
        end = closing.start() if closing else len(value)
        return value[:end] + mark + value[end:] if end else value
    if isinstance(value, dict):
        keys: Sequence[Any] = ["text"] if "text" in value else [key for key in value if key != "type"]
    else:
        keys = range(len(value)) if isinstance(value, list) else []
    for key in reversed(keys):
        if (item := _marked_value(value[key], mark)) != value[key]:
            value = value.copy()
            value[key] = item
            break
    return value


def marked(message: Message, number: int) -> Message:
    """The turn of this number, with a mark in its content and after the name of each tool call."""
    message = message | {"content": _marked_value(message["content"], f"<mark7f3a-{number}-0>")}
    calls = _calls(message)
    for index, call in enumerate(calls):
        name = _function(call).get("name")
        if isinstance(name, str):
            calls[index] = _with_function(call, name=f"{name}<mark7f3a-{number}-{index + 1}>")
    return message | {"tool_calls": calls} if calls else message


def _reasoning_in(parts: Any) -> str:
    """The text of the parts of type `thinking` or `reasoning`, which may hold parts in turn."""
    values = [part.get("thinking") or part.get("reasoning") for part in parts] if is_parts(parts) else []
    texts = ["".join(item.get("text", "") for item in value) if is_parts(value) else value for value in values]
    return "".join(text for text in texts if isinstance(text, str))


@dataclass(frozen=True)
class Form:
    """One way to hand turns to a template. Templates differ in which they take, and drop or garble the others."""

    content: str = "text"  # or "stored", or "parts"
    string_arguments: bool = False
    null_content: bool = False  # of a turn that only calls tools
    stored_roles: bool = False

    def __call__(self, message: Message) -> Message:
        role, text, calls = message["role"], message["content"], _calls(message)
        stored = _stored(text)
        turn = message | {"role": _stored(role) if self.stored_roles else str(role)}
        if self.content == "stored":
            turn["content"] = stored
        else:
            turn["content"] = [{"type": "text", "text": str(text)}] if self.content == "parts" else str(text)
            if reasoning := _reasoning_in(stored):
                turn.setdefault("reasoning_content", reasoning)
        if calls:
            turn["tool_calls"] = [_with_arguments(call, self.string_arguments) for call in calls]
            if self.null_content and not text:
                turn["content"] = None
        return turn


def _forms(messages: Sequence[Message]) -> Iterator[Form]:
    """Those that differ for these turns, from the most faithful on."""
    has_stored = any(isinstance(message["content"], Stored) for message in messages)
    contents = ["stored", "text", "parts"] if has_stored else ["text", "parts"]
    for_calls = [False, True] if any(map(_calls, messages)) else [False]
    for_roles = [False, True] if any(isinstance(message["role"], Stored) for message in messages) else [False]
    for content, stored_roles, null_content, string_arguments in product(contents, for_roles, for_calls, for_calls):
        yield Form(content, string_arguments, null_content, stored_roles)


def _probe(turn: Message, number: int) -> Message:
    """The marked turn, with keys that only show if a template prints its parts or arguments as Python would."""
    turn = marked(turn, number)
    if is_parts(turn["content"]):
        turn["content"] = [part | {_PRINTED_PART: 0} for part in turn["content"]]
    for index, call in enumerate(_calls(turn)):
        arguments = _function(call).get("arguments")
        if isinstance(arguments, dict):
            turn["tool_calls"][index] = _with_function(call, arguments=arguments | {_PRINTED_ARGUMENT: 0})
    return turn


def _unprinted(probes: Sequence[Message], text: str) -> list[tuple[int, int]]:
    """The turn and the call of each mark that `text` lacks."""
    printed = set(MARK.findall(text))
    given = MARK.findall(repr([[turn["content"], _calls(turn)] for turn in probes]))
    return [(int(turn), int(call)) for turn, call in given if (turn, call) not in printed]


class Fit(NamedTuple):
    form: Form
    lost: list[tuple[int, int]]  # the turns that the template leaves out, each with its call's number, or 0


def fit(template: Template, messages: Sequence[Message], add_generation_prompt: bool = False) -> Fit:
    """The first form in which the template prints most of these turns."""
    tried, refusals = list[tuple[tuple[int, ...], Fit]](), list[StrataError]()
    thoughts = [_reasoning_in(_stored(message["content"])).strip() for message in messages]
    for form in _forms(messages):
        probes = [_probe(form(message), number) for number, message in enumerate(messages)]
        try:
            text = template(probes, add_generation_prompt)
        except StrataError as refusal:
            refusals.append(refusal)
            continue
        lost = _unprinted(probes, text)
        lost_thoughts = sum(thought not in text for thought in thoughts)
        flaws = _PRINTED_PART in text, len(lost), lost_thoughts, f"'{_PRINTED_ARGUMENT}': " in text
        tried.append((flaws, Fit(form, lost)))
        if not any(flaws):
            break
    if not tried:  # it may have been the marks that were refused
        for form in _forms(messages):
            with suppress(StrataError):
                template(list(map(form, messages)), add_generation_prompt)
                return Fit(form, [])
        raise StrataError(MARK.sub("", str(refusals[0]))) from refusals[0]
    best = min(tried, key=lambda entry: entry[0])[1]
    for number, _ in best.lost:
        if (role := messages[number]["role"]) not in ROLES:
            raise StrataError(
                f"{template.origin}, turn {number + 1} has the role {role!r:.40}, which the model's chat template "
                "leaves out. Use system, user, assistant or tool."
            )
    return best
