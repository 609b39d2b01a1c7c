"""Where a reasoning model's thinking begins and ends, and the final answer that follows it."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from strata.corpus.replies import TAG, agreement
from strata.corpus.templates import Template
from strata.errors_strata import StrataError

_TAGS = ("think", "thinking", "thought", "reasoning", "seed:think")
# What opens thinking, and what leads from it to the answer. Many templates leave it out, and so cannot tell.
_KNOWN = (
    *((f"<{name}>", f"</{name}>") for name in _TAGS),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>", "<|channel|>final<|message|>"),
)
_QUESTION, _THOUGHT, _ANSWER = "\ue000", "\ue001", "\ue002"  # of private use, so that no template writes them
_FIELDS = ("thinking", "reasoning", "reasoning_content")


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _pattern(markers: Iterable[str]) -> str:
    """Any of them, the longest first. A tokenizer may put spaces between their tokens."""
    return "|".join(r"\s*".join(map(re.escape, marker)) for marker in sorted(markers, key=len, reverse=True))


def _from_template(template: Template) -> tuple[str, str] | None:
    """The template's markers, by what it writes around an assistant's thinking or before its plain words."""
    question = {"role": "user", "content": _QUESTION}
    offered = template([question], add_generation_prompt=True).rpartition(_QUESTION)[2]
    reply = {"role": "assistant", "content": _ANSWER} | dict.fromkeys(_FIELDS, _THOUGHT)
    written = template([question, reply]).rpartition(_QUESTION)[2].partition(_ANSWER)[0]
    if _THOUGHT in written:
        before = written.partition(_THOUGHT)[0]
        return before[agreement(offered, before) :].strip() or before, written.rpartition(_THOUGHT)[2]
    header = written[agreement(offered, written) :].strip()
    # As in <channel>final<text>: the first tag with another name begins something else.
    tags = TAG.findall(header)
    if len(tags) > 1 and header.startswith(tags[0]):
        return tags[0], header
    return None


@dataclass(frozen=True)
class ThinkingMarkers:
    """Without their white space. They are looked for in text that still has its special tokens."""

    openers: frozenset[str] = frozenset(opener for opener, _ in _KNOWN)
    closers: frozenset[str] = frozenset(closer for _, closer in _KNOWN)
    is_expected: bool = False  # the model's template or vocabulary has some

    @classmethod
    def of(
        cls, tokenizer: PreTrainedTokenizerBase, template_kwargs: Mapping[str, Any] | None = None
    ) -> "ThinkingMarkers":
        """The known ones, and those of the tokenizer's chat template."""
        known, found = cls(), None
        with suppress(StrataError):  # it has none, or one that takes no such conversation
            kwargs = dict(template_kwargs or {}) | {"enable_thinking": True}
            found = _from_template(Template(tokenizer, None, kwargs, "The chat template"))
        opener, closer = map(_squeezed, found or ("", ""))
        if opener and closer:
            return cls(known.openers | {opener}, known.closers | {closer}, is_expected=True)
        spelled = "".join([str(tokenizer.chat_template), *tokenizer.get_added_vocab()])
        return cls(is_expected=any(marker in spelled for marker in known.openers | known.closers))

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        return re.compile(f"(?P<closer>{_pattern(self.closers)})|{_pattern(self.openers)}")

    def is_thinking(self, text: str, was_thinking: bool = False) -> bool:
        """At the end of `text`."""
        found = list(self._markers.finditer(text))
        return found[-1]["closer"] is None if found else was_thinking

    def begins_inside(self, reply: str) -> bool:
        """Whether `reply` closes a thinking that its prompt must have opened."""
        first = self._markers.search(reply)
        return bool(first and first["closer"] and not _squeezed(first[0]).startswith(tuple(self.openers)))

    def may_open(self, text: str) -> bool:
        """Whether `text` is the beginning of a marker."""
        begun = _squeezed(text)
        return bool(begun) and any(marker.startswith(begun) for marker in self.openers | self.closers)

    def opens(self, prompt: str) -> bool:
        """Whether the reply to `prompt` begins inside the thinking."""
        end = _squeezed(prompt[-1000:])
        return end.endswith(tuple(self.openers)) and not self.closes(prompt)

    def closes(self, prompt: str) -> bool:
        return _squeezed(prompt[-1000:]).endswith(tuple(self.closers))

    def final_answer(self, reply: str, was_thinking: bool = False) -> str:
        """What follows the last thinking that was finished, up to any that was not."""
        start, end = (len(reply) if was_thinking else 0), None
        for found in self._markers.finditer(reply):
            if found["closer"] is not None:
                start, end = found.end(), None
            elif end is None:
                end = found.start()
        return reply[start:end]


def restore_channels(reply: str) -> str:
    """A reply of gpt-oss that was decoded without its special tokens, with the markers back in it."""
    reply = re.sub(r"^\s*analysis(?=[^\sa-z,.:;])", "<|channel|>analysis<|message|>", reply)
    return reply.replace("assistantfinal", "<|channel|>final<|message|>")
