"""A model's chat template as a function from turns to text, and what two such texts tell about it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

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

TAG = re.compile(r"<\|[^<>\n]{1,48}\|>|<[^<>\s]{1,48}>|\[/?[A-Z_]{2,48}\]")  # as templates spell control tokens
_TAG_SIZE = 52
THINKING = re.compile(r"think|thought|reason", re.IGNORECASE)
_OPEN_THINKING = re.compile(rf"([<\[])([\w:]*(?:{THINKING.pattern})\w*[>\]])(\s*)$", re.IGNORECASE)


def has_template(tokenizer: PreTrainedTokenizerBase | None) -> bool:
    return bool(tokenizer is not None and tokenizer.chat_template)


@dataclass(frozen=True, eq=False)
class Template:
    """A tokenizer's chat template, with all its arguments but the turns."""

    tokenizer: PreTrainedTokenizerBase | None
    tools: list[Any] | None
    kwargs: Mapping[str, Any]
    origin: str

    def __call__(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        if self.tokenizer is None or not has_template(self.tokenizer):
            raise StrataError(
                f"{self.origin} holds a conversation, but the model has no chat template. Use its chat or instruct "
                "version, save a template in its folder as chat_template.jinja, or give plain text."
            )
        with explained(f"{self.origin}: the model's chat template refuses this conversation"):
            source = self.tokenizer.get_chat_template(tools=self.tools)
            text = self.tokenizer.apply_chat_template(
                list(messages),
                tools=self.tools,
                chat_template=_STOPPED_CLOCK + source if "strftime_now" in source else source,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **self.kwargs,
            )
        return str(text)


def shared_length(one: Any, other: Any) -> int:
    """The length of the common start of two strings or lists."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


def agreement(one: str, other: str) -> int:
    """The length of the common start of two texts, which never ends within a tag."""
    length = shared_length(one, other)
    for text in one, other:
        for tag in TAG.finditer(text, max(length - _TAG_SIZE, 0), length + _TAG_SIZE):
            if tag.start() < length < tag.end():
                length = tag.start()
    return length


def end_of_thinking(prompt: str) -> str:
    """What closes the block of thinking that `prompt` opens at its end. Empty if it opens none."""
    if not (opened := _OPEN_THINKING.search(prompt[-2 * _TAG_SIZE :])):
        return ""
    bracket, name, space = opened.groups()
    return f"{space}{bracket}/{name}{space}{space}"
