"""Conversations: their usual stored forms, and their tokens under a model's chat template."""

import ast
import json
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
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
from strata.corpus.templates import Message, Template, agreement, end_of_thinking
from strata.corpus.templates import shared_length as _shared
from strata.errors_strata import StrataError

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response"), "tool"),
}
_SPELLED = re.compile(r"\s*\[\s*\{\s*[\"']")  # as a CSV cell holds a list of turns
_NO_COMMA = re.compile(r"""('(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+")|\}\s+\{""")  # between turns, outside of strings
_MARK = "\ue000"  # of private use, so that no template writes it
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
        turns = [[message.get(key) for key in ("role", "content", "tool_calls")] for message in self.messages]
        return json.dumps([turns, self.tools], sort_keys=True, default=str)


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


def _plain(value: Any) -> Any:
    """Without NumPy's arrays, and without the nulls that Arrow gives one turn for the keys of another."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    return [_plain(item) for item in value] if isinstance(value, list | tuple | np.ndarray) else value


def _turns(value: Any, origin: str) -> Any:
    if isinstance(value, str) and _SPELLED.match(value):
        value = _parsed(value, origin)
    if isinstance(value := _plain(value), dict) and all(isinstance(column, list) for column in value.values()):
        with explained(f"{origin}: the lists of its turns differ in length"):  # a `Sequence` of `datasets`
            return [dict(zip(value, turn, strict=True)) for turn in zip(*value.values(), strict=True)]
    return value


def holds_turns(value: Any) -> bool:
    """Whether a cell is a list of turns, in any of the forms that `read_messages` takes."""
    if isinstance(value, str):
        return bool(_SPELLED.match(value) and re.search(r"[\"']\s*(role|from)\s*[\"']\s*:", value, re.IGNORECASE))
    return is_conversation([value] if isinstance(value, Mapping) else value)


def _words(content: Any, place: str) -> str:
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if all(isinstance(part, str) for part in parts):
            content = "".join(map(str, parts))
    elif type(content) in (int, float):
        content = str(content)
    if not isinstance(content, str):
        raise StrataError(f"{place}: only text can be scored, not {reprlib.repr(content):.80}.")
    return check_text(content, place)


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's logs hold a call's arguments as a string, which templates would quote a second time."""
    with suppress(TypeError, KeyError, ValueError):
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
    return call


def _message(turn: Any, place: str) -> Message:
    fields = {normal(key): value for key, value in turn.items()} if isinstance(turn, dict) else {}
    role, content = fields.pop("role", fields.pop("from", None)), fields.pop("content", fields.pop("value", None))
    if role is None or (content is None and not fields.get("tool_calls")):
        raise StrataError(f"{place} needs `role` and `content`, or `from` and `value`; got {reprlib.repr(turn):.80}.")
    if normal(role) not in _ROLES:
        raise StrataError(f"{place} has the role {role!r:.40}. Use system, user, assistant or tool.")
    if isinstance(calls := fields.pop("tool_calls", None), list) and calls:  # templates test for the key
        fields["tool_calls"] = list(map(_with_parsed_arguments, calls))
    return {"role": _ROLES[normal(role)], "content": _words("" if content is None else content, place), **fields}


def read_messages(value: Any, origin: str) -> list[Message]:
    """From `role` and `content` or ShareGPT's `from` and `value`: as a list, or spelled out in a cell."""
    if not isinstance(turns := _turns(value, origin), list):
        raise StrataError(f"{origin}: a conversation must be a list of turns, not {reprlib.repr(value):.60}.")
    messages = [_message(turn, f"{origin}, turn {number}") for number, turn in enumerate(turns, 1)]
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
    return found if len(found := named or turns) == 1 else []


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
    parts = []
    for name, role in zip(columns, ("user", "assistant"), strict=False):
        value = _cell(record, name)
        is_turns = len(columns) == 1 or holds_turns(value)
        turns = [] if value is None else value if is_turns else [{"role": role, "content": value}]
        parts.append(read_messages(turns, origin))
    if not all(parts):
        return Conversation([])
    if (system := _cell(record, "system") or _cell(record, "system_prompt")) and parts[0][0]["role"] != "system":
        parts[0].insert(0, {"role": "system", "content": _words(system, origin)})
    tools = _cell(record, "tools")
    tools = _plain(_parsed(tools, origin) if isinstance(tools, str) else tools) or None
    kwargs = check_template_kwargs(template_kwargs, "--template-kwargs")
    kwargs |= check_template_kwargs(_cell(record, "chat_template_kwargs"), origin)
    messages = [message for part in parts for message in part]
    return Conversation(messages, tools, first_scored=len(parts[0]) * (len(parts) - 1), template_kwargs=kwargs)


def render(
    tokenizer: PreTrainedTokenizerBase | None, chat: Conversation, origin: str, *, add_generation_prompt: bool = False
) -> str:
    """The text that the model reads. It holds the special tokens, so tokenize it with `add_special_tokens=False`."""
    return Template(tokenizer, chat.tools, chat.template_kwargs, origin)(chat.messages, add_generation_prompt)


def begin_reply(tokenizer: PreTrainedTokenizerBase | None, chat: Conversation, words: str, origin: str) -> str:
    """What the model has read once it has begun its final answer to `chat` with `words`, without thinking."""
    chat = replace(chat, template_kwargs={"enable_thinking": False} | chat.template_kwargs)
    prompt = render(tokenizer, chat, origin, add_generation_prompt=True)
    *earlier, last = chat.messages
    turns = [*earlier, last | {"content": last["content"] + _MARK}, {"role": "assistant", "content": _MARK}]
    *_, written, _ = render(tokenizer, replace(chat, messages=turns), origin).split(_MARK)
    offered = prompt.rpartition(last["content"].strip())[2]
    same = agreement(offered, written)
    if written[same:]:
        return prompt.removesuffix(offered) + written + words
    return prompt + end_of_thinking(prompt) + words


def token_ids(tokenizer: PreTrainedTokenizerBase, rendered: str) -> list[int]:
    return list(tokenizer(rendered, add_special_tokens=False, verbose=False)["input_ids"])


def _answers(
    tokenizer: PreTrainedTokenizerBase, chat: Conversation, text: str, origin: str
) -> Iterator[tuple[int, int]]:
    """Where each turn of the assistant stands in `text`, with the token that ends it.

    Few templates mark those turns, and many trim them or write the last one differently. So a turn is what changes when
    a mark takes its place.
    """
    closers, messages = sorted(tokenizer.get_added_vocab(), key=len, reverse=True), chat.messages
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or index < chat.first_scored:
            continue
        before, after = messages[:index], messages[index + 1 :]
        try:
            turn = {"role": "assistant", "content": _MARK}
            marked = render(tokenizer, replace(chat, messages=[*before, turn, *after]), origin)
        except StrataError:  # a tool's result may need the call before it
            marked = render(tokenizer, replace(chat, messages=[*before, message | {"content": _MARK}, *after]), origin)
        start = _shared(text, marked)
        end = len(text) - _shared(text[start:][::-1], marked[start:][::-1])
        if start < end:
            gap = len(rest := text[end : end + 256]) - len(rest.lstrip())
            yield start, end + next((gap + len(token) for token in closers if rest.startswith(token, gap)), 0)


def encode_chat(
    tokenizer: PreTrainedTokenizerBase | None, chat: Conversation, origin: str, limit: int, characters: int
) -> tuple[np.ndarray, np.ndarray]:
    """The first `limit` tokens, which lie in the first `characters`, and for each whether it is the assistant's."""
    text = render(tokenizer, chat, origin)
    assert tokenizer is not None
    has_offsets = getattr(tokenizer, "is_fast", False)
    offsets: dict[str, Any] = {"return_offsets_mapping": True} if has_offsets else {}
    encoded = tokenizer(text[:characters], add_special_tokens=False, verbose=False, **offsets)
    ids = list(encoded["input_ids"][:limit])
    scored, spans = np.zeros(len(ids), dtype=bool), np.reshape(encoded.get("offset_mapping", [])[:limit], (-1, 2))
    for start, end in _answers(tokenizer, chat, text, origin):
        if has_offsets:
            first, last = int(np.searchsorted(spans[:, 1], start, "right")), int(np.searchsorted(spans[:, 0], end))
        else:
            first, last = (_shared(ids, token_ids(tokenizer, text[: min(stop, characters)])) for stop in (start, end))
        if first >= len(ids):
            break
        scored[first:last] = True
    scored[:1] = False  # nothing predicts it
    return np.array(ids, dtype=np.int64), scored


def _preamble(tokenizer: PreTrainedTokenizerBase, chat: Conversation, origin: str) -> list[int]:
    """The tokens before the user's first words, if a system prompt is among them: the chat's or the template's."""

    def before_user(*system: Message) -> str:
        messages = [*system, {"role": "user", "content": _MARK}]
        return render(tokenizer, replace(chat, messages=messages), origin).partition(_MARK)[0]

    roles = [message["role"] in ("system", "developer") for message in chat.messages]
    system = chat.messages[: [*roles, False].index(False)]
    with suppress(StrataError):  # it is for `encode_chat` to refuse a conversation, and only one that is used
        text = before_user(*system)
        if system or chat.tools or len(text) > len(before_user({"role": "system", "content": "."})):
            return token_ids(tokenizer, text)
    return []


def shared_prompt_tokens(tokenizer: PreTrainedTokenizerBase, chats: Sequence[tuple[str, Conversation]]) -> int:
    """How many first tokens hold a system prompt that half of the chats share, whole or for the most part. Or 0."""
    preambles, half = sorted(_preamble(tokenizer, chat, origin) for origin, chat in chats), (len(chats) + 1) // 2
    pairs = zip(preambles, preambles[max(half - 1, 1) :], strict=False)
    return max((count for one, other in pairs if 2 * (count := _shared(one, other)) > len(one)), default=0)
