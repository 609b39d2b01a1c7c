"""Conversations: their usual stored forms, and their text under a model's chat template."""

import ast
import json
import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from strata.corpus.readers import (
    CHAT_NAMES,
    COMPLETION_NAMES,
    PROMPT_NAMES,
    check_size,
    check_text,
    explained,
    is_conversation,
    matching,
    normal,
)
from strata.corpus.replies import reply_opening
from strata.corpus.templates import ROLES, Message, Stored, Template, fit, is_parts
from strata.errors_strata import StrataError

RECORD_FIELDS = ("system", "system_prompt", "tools", "chat_template_kwargs")  # that are read beside the turns

_ROLES = {
    **{role: role for role in ROLES},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response"), "tool"),
}
_SPELLED = re.compile(r"\s*\[\s*\{\s*[\"']")  # as a CSV cell holds a list of turns
_NO_COMMA = re.compile(r"""('(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+")|\}\s+\{""")  # between turns, outside of strings
_FIELDS = ("role", "from", "content", "value", "name", "tool_calls", "tool_call_id", "thinking", "reasoning_content")
_IN_PLACE_OF_CONTENT = {
    *("tool_calls", "function_call", "function_calls", "tool_responses", "tools", "functions"),
    *("thinking", "reasoning", "reasoning_content", "tool_plan", "refusal"),
}
_MEDIA = re.compile(r"(input_)?(image|audio|video|file)(_url)?")  # the types of parts
_TEXT_TYPES = ("text", "input_text", "output_text", "thinking", "reasoning")
_MEANT_NULLS = ("arguments", "default")  # the keys at and under which a null is a value
_RESERVED_KWARGS = re.compile(  # the arguments of `apply_chat_template` itself
    r"self|conversations?|messages|tools|chat_template|add_generation_prompt|continue_final_message|tokenize"
    r"|tokenizer_kwargs|sanitize_control_tokens|padding|truncation|max_length|return_\w+|strftime_now|raise_exception"
)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    first_scored: int = 0  # the turns of a prompt are not scored, even the assistant's
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # variables of the template, as `enable_thinking`

    def __len__(self) -> int:
        return len(self.messages)

    @property
    def canonical(self) -> str:
        """The same for every form that it may be stored in, and for every template."""
        turns = [[message["role"], message["content"], _canonical_calls(message)] for message in self.messages]
        return json.dumps([turns, _plain(self.tools)], sort_keys=True, default=str)


def _canonical_calls(message: Message) -> list[Any] | None:
    calls = _plain(message.get("tool_calls"))
    if not isinstance(calls, list):
        return None
    for call in calls:
        with suppress(TypeError, KeyError, ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return calls


def _parsed(text: str, origin: str) -> Any:
    """A list in a cell: JSON, or as pandas prints one. NumPy leaves out the commas."""
    check_size(len(text), origin)
    with explained(f"{origin}: {text!r:.40} is not a whole list in JSON"):
        try:
            return json.loads(text, strict=False)
        except json.JSONDecodeError:
            with suppress(SyntaxError, ValueError):
                return ast.literal_eval(_NO_COMMA.sub(lambda found: found[1] or "}, {", text.strip()))
            raise


def _plain(value: Any, meant: Collection[str] = (), keeps_nulls: bool = False) -> Any:
    """Without NumPy's arrays, and without nulls, but for those at and under the keys that are `meant`."""
    if isinstance(value, Mapping):
        return {
            key: _plain(item, meant, keeps_nulls or key in meant)
            for key, item in value.items()
            if item is not None or keeps_nulls or key in meant
        }
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(item, meant, keeps_nulls) for item in value]
    return value


def _turns(value: Any, origin: str) -> list[Any]:
    turns = _plain(_parsed(value, origin) if isinstance(value, str) and _SPELLED.match(value) else value, (), True)
    if isinstance(turns, dict) and all(isinstance(column, list | None) for column in turns.values()):
        columns = {name: column for name, column in turns.items() if column is not None}
        with explained(f"{origin}: the lists of its turns differ in length"):  # a `Sequence` of `datasets`
            return [dict(zip(columns, turn, strict=True)) for turn in zip(*columns.values(), strict=True)]
    if not isinstance(turns, list):
        raise StrataError(f"{origin}: a conversation must be a list of turns, not {reprlib.repr(value):.60}.")
    return turns


def _is_padded(turns: Sequence[Any]) -> bool:
    """Arrow gives each turn the keys of all others, and each call their arguments, as nulls that nobody wrote."""
    return len({frozenset(turn) for turn in turns if isinstance(turn, dict)}) < 2


def holds_turns(value: Any) -> bool:
    """Whether a cell is a list of turns, in any of the forms that `read_messages` takes."""
    if isinstance(value, str):
        return bool(_SPELLED.match(value) and re.search(r"[\"']\s*(role|from)\s*[\"']\s*:", value, re.IGNORECASE))
    return is_conversation([value] if isinstance(value, Mapping) else value)


def _content(content: Any, place: str) -> str:
    """Its text. Parts, and the data that a tool returned, stay beside it for the templates that take them."""
    if isinstance(content, str) or type(content) in (int, float):
        return check_text(str(content), place)
    parts = content if isinstance(content, list) else [content]
    kinds = [str(part.get("type")) for part in parts if isinstance(part, dict)]
    if not isinstance(content, list | dict | bool) or any(map(_MEDIA.fullmatch, kinds)):
        raise StrataError(f"{place}: only text can be scored, not {reprlib.repr(content):.80}.")
    spelled = check_text(json.dumps(content, ensure_ascii=False, default=str), place)
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if isinstance(content, list) and all(isinstance(text, str) for text in texts):
        return Stored.of("".join(map(str, texts)), content) if kinds else "".join(map(str, texts))
    if is_parts(content) and all(kind in _TEXT_TYPES for kind in kinds):
        return Stored.of("".join(text for text in texts if isinstance(text, str)), content)
    return Stored.of(spelled, content)


def _tool_calls(calls: Any, place: str) -> Any:
    parsed = _parsed(calls, place) if isinstance(calls, str) else calls
    if not isinstance(parsed, list | dict | None):
        raise StrataError(f"{place}: `tool_calls` must be a list of calls, not {reprlib.repr(calls):.60}.")
    if not parsed or isinstance(calls, list):
        return parsed
    return Stored.of(str(calls), parsed if isinstance(parsed, list) else [parsed])


def _message(turn: Any, place: str, meant_nulls: Collection[str]) -> Message:
    given = {normal(key) if normal(key) in _FIELDS else key: turn[key] for key in turn} if type(turn) is dict else {}
    fields = _plain(given, meant_nulls)
    role, content = fields.pop("role", fields.pop("from", None)), fields.pop("content", fields.pop("value", ""))
    has_content = "content" in given or "value" in given or not _IN_PLACE_OF_CONTENT.isdisjoint(fields)
    if not isinstance(role, str) or not has_content:
        raise StrataError(f"{place} needs `role` and `content`, or `from` and `value`; got {reprlib.repr(turn):.80}.")
    if meant_nulls and isinstance(content, dict | list) and not is_parts(content):  # a tool's data
        content = given.get("content") or content
    if calls := _tool_calls(fields.pop("tool_calls", None) or None, place):  # templates test for the key
        fields["tool_calls"] = calls
    check_text(json.dumps([role, fields], ensure_ascii=False, default=str), place)
    usual = _ROLES.get(normal(role), role)
    return {
        "role": usual if usual == normal(role) else Stored.of(usual, role),
        "content": _content(content, place),
        **fields,
    }


def read_messages(value: Any, origin: str) -> list[Message]:
    """From `role` and `content` or ShareGPT's `from` and `value`: as a list, or spelled out in a cell."""
    turns = _turns(value, origin)
    meant_nulls = () if _is_padded(turns) else _MEANT_NULLS
    messages = [_message(turn, f"{origin}, turn {number}", meant_nulls) for number, turn in enumerate(turns, 1)]
    check_size(sum(len(message["content"]) for message in messages), origin)
    return messages


def chat_columns(columns: Mapping[str, Sequence[Any]], asked: str | None = None) -> list[str]:
    """The one column of turns, or the prompt's and the completion's. `columns` has some of each one's values."""
    turns = [name for name, values in columns.items() if any(map(holds_turns, values))]
    if asked is not None:
        return [name for name in matching(turns, asked)[:1] if normal(name) != "text" or type(columns[name][0]) is list]
    named, pair = matching(turns, None, [CHAT_NAMES]), [matching(columns, None, [PROMPT_NAMES])]
    pair.append(matching(columns, None, [[name] for name in COMPLETION_NAMES]))
    if not named and all(len(found) == 1 for found in pair):
        return [found[0] for found in pair]
    found = named or turns
    return found if len(found) == 1 else []


def _cell(record: Mapping[str, Any], name: str) -> Any:
    """None for a blank one."""
    value = next((record[found] for found in matching(record, name)), None)
    return None if isinstance(value, str) and not value.strip() else value


def check_template_kwargs(value: Any, origin: str) -> dict[str, Any]:
    """The variables for a chat template, from a mapping or from JSON. Nulls are left out."""
    example = 'such as {"enable_thinking": false}'
    if isinstance(value, str) and value.strip():
        with suppress(StrataError):
            value = _parsed(value, origin)
    if value is None or (isinstance(value, str) and not value.strip()):
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise StrataError(
            f"{origin}: the chat template's arguments must be a JSON object, {example}; got {reprlib.repr(value):.60}."
        )
    kwargs: dict[str, Any] = _plain(value)
    if reserved := [key for key in kwargs if _RESERVED_KWARGS.fullmatch(key)]:
        raise StrataError(
            f"{origin}: {reserved[0]!r} is an argument of `apply_chat_template`, which Strata sets itself. "
            f"Give only variables of the template, {example}."
        )
    return kwargs


def read_conversation(
    record: Mapping[str, Any], columns: Sequence[str], origin: str, template_kwargs: Mapping[str, Any] | None = None
) -> Conversation:
    """The conversation in the `columns` that `chat_columns` found, with the record's `system` and `tools`.

    The record's `chat_template_kwargs` override `template_kwargs`.
    """
    if missing := [name for name in columns if not matching(record, name)]:
        raise StrataError(f"{origin} has no {missing[0]!r}, only {list(record)}. Give every record the same form.")
    parts, meant_nulls = [], tuple[str, ...]()
    for name, role in zip(columns, ("user", "assistant"), strict=False):
        value = _cell(record, name)
        is_turns = len(columns) == 1 or holds_turns(value)
        turns = [] if value is None else _turns(value, origin) if is_turns else [{"role": role, "content": value}]
        meant_nulls = meant_nulls if _is_padded(turns) else _MEANT_NULLS
        parts.append(read_messages(turns, origin))
    if not all(parts):
        return Conversation([])
    if (system := _cell(record, "system") or _cell(record, "system_prompt")) and parts[0][0]["role"] != "system":
        parts[0].insert(0, {"role": "system", "content": _content(_plain(system), origin)})
    tools = _cell(record, "tools")
    tools = _plain(_parsed(tools, origin), _MEANT_NULLS) if isinstance(tools, str) else _plain(tools, meant_nulls)
    kwargs = check_template_kwargs(template_kwargs, "--template-kwargs")
    kwargs |= check_template_kwargs(_cell(record, "chat_template_kwargs"), origin)
    messages = [message for part in parts for message in part]
    return Conversation(messages, tools or None, first_scored=len(parts[0]) * (len(parts) - 1), template_kwargs=kwargs)


def template_for(tokenizer: PreTrainedTokenizerBase | None, chat: Conversation, origin: str) -> Template:
    if tokenizer is None or not tokenizer.chat_template:
        raise StrataError(
            f"{origin} holds a conversation, but the model has no chat template. Use its chat or instruct version, "
            "save a template in its folder as chat_template.jinja, or give plain text."
        )
    return Template(tokenizer, chat.tools, chat.template_kwargs, origin)


def render(
    tokenizer: PreTrainedTokenizerBase | None, chat: Conversation, origin: str, *, add_generation_prompt: bool = False
) -> str:
    """The text that the model reads. It holds the special tokens, so tokenize it with `add_special_tokens=False`."""
    template = template_for(tokenizer, chat, origin)
    form = fit(template, chat.messages, add_generation_prompt).form
    return template(list(map(form, chat.messages)), add_generation_prompt)


def begin_reply(tokenizer: PreTrainedTokenizerBase | None, chat: Conversation, words: str, origin: str) -> str:
    """What the model has read once it has begun its final answer to `chat` with `words`, without thinking."""
    chat = replace(chat, template_kwargs={"enable_thinking": False} | chat.template_kwargs)
    template = template_for(tokenizer, chat, origin)
    form = fit(template, chat.messages, add_generation_prompt=True).form
    return reply_opening(template, form, chat.messages) + words


def token_ids(tokenizer: PreTrainedTokenizerBase, rendered: str) -> list[int]:
    return list(tokenizer(rendered, add_special_tokens=False, verbose=False)["input_ids"])
