"""The tokens around a text that is asked about: the model's chat template, or a plain question and answer."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, takewhile
from operator import eq
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from strata.corpus.chats import Conversation, begin_reply, render, token_ids
from strata.errors_strata import StrataError

_TEXT = "\ue000"  # of private use, so that no template writes it. Those after it stand for the words of a tail.
_READ = "I have read it."
_ORIGIN = "A built-in question"

Exchange = tuple[str, str]  # a request, and its reply


@dataclass(frozen=True, eq=False)
class Frame:
    """A reply is begun for the model, so that a base model answers too, and a chat model at once."""

    tokenizer: PreTrainedTokenizerBase
    is_chat: bool
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    system: str = ""
    _tails: dict[tuple[int, bool], str] = field(default_factory=dict, init=False)

    def _chat(self, opening: Sequence[tuple[str, str]], earlier: Sequence[Exchange], request: str, lead: str) -> str:
        turns = [*opening, ("assistant", _READ)]
        for asked, replied in earlier:
            turns += [("user", asked), ("assistant", replied)]
        messages = [{"role": role, "content": content} for role, content in [*turns, ("user", request)]]
        chat = Conversation(messages, template_kwargs=dict(self.template_kwargs))
        if lead:
            return begin_reply(self.tokenizer, chat, lead, _ORIGIN)
        return render(self.tokenizer, chat, _ORIGIN, add_generation_prompt=True)

    def _prompt(self, earlier: Sequence[Exchange], request: str, lead: str) -> str:
        opening = f"{self.system}\n\n{_TEXT}".lstrip()
        if not self.is_chat:
            turns = (f"\n\nQuestion: {asked}\nAnswer: {replied}" for asked, replied in [*earlier, (request, lead)])
            return opening + "".join(turns).rstrip(" ")
        with suppress(StrataError):  # some templates have no system role
            if self.system:
                prompt = self._chat([("system", self.system), ("user", _TEXT)], earlier, request, lead)
                if self.system in prompt:
                    return prompt
        return self._chat([("user", opening)], earlier, request, lead)

    @cached_property
    def _opening(self) -> str:
        return self._prompt((), "Why?", "Because").partition(_TEXT)[0]

    @cached_property
    def head(self) -> torch.Tensor:
        """What stands before the text. A template writes its own special tokens."""
        ids = torch.tensor(token_ids(self.tokenizer, self._opening), dtype=torch.long)
        if self.is_chat:
            return ids
        marked = self.tokenizer("a", return_special_tokens_mask=True)
        return torch.cat([ids.new_tensor(marked["input_ids"][: marked["special_tokens_mask"].index(0)]), ids])

    @cached_property
    def _before(self) -> list[int]:
        return token_ids(self.tokenizer, f"{self._opening}a")

    def following(self, text: str) -> torch.Tensor:
        """The tokens of `text` within a prompt. At a beginning, some tokenizers add a space."""
        joined = token_ids(self.tokenizer, f"{self._opening}a{text}")
        common = sum(takewhile(bool, map(eq, self._before, joined)))
        return torch.tensor(joined[common:], dtype=torch.long)

    def tail(self, request: str, lead: str = "", earlier: Sequence[Exchange] = ()) -> str:
        """What stands after the text. Without a `lead`, a model may think first.

        A template is slow, so it renders each form once, with marks in place of the words.
        """
        words, form = [request, lead.rstrip(" "), *chain.from_iterable(earlier)], (len(earlier), bool(lead))
        marks = [chr(ord(_TEXT) + number) for number in range(1, len(words) + 1)]
        if form not in self._tails:
            exchanges = list(zip(marks[2::2], marks[3::2], strict=True))
            self._tails[form] = self._prompt(exchanges, marks[0], marks[1] if lead else "").partition(_TEXT)[2]
        return self._tails[form].translate(dict(zip(map(ord, marks), words, strict=True)))
