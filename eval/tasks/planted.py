"""Planted contexts: any text, with random tokens and facts set into it, and all that is asked at its end.

One reading of such a context serves recall, the built-in questions, the replies and free generation.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from strata.corpus import Window
from strata.defaults import LONG_REPLY_TOKENS
from strata.errors_strata import StrataError
from strata.eval.tasks.catalogue import CONFIRMATION, PURPOSES, Ask, Draw, catalogue, draw_tasks
from strata.eval.tasks.framing import Exchange, Frame
from strata.eval.tasks.prompts import PROSE, RANDOM_TOKENS, Cloze, Context, Continuation, Question, common_length
from strata.eval.tasks.thinking import ThinkingMarkers

RUNS = 14  # of random tokens in a context, and as many passages of prose
LONG_REQUESTS = 4  # of a context that has any
_SHORTEST_RUN, _LONGEST_RUN = 4, 24
_SHORTEST_CONTEXT = 512  # to which shorter documents are joined
_MOST_RESERVED = 176  # tokens after the text
_REPLY, _SHORTEST_REPLY = 32, 6  # tokens, to a request
_RUN_SHARE, _FACT_SHARE = 1 / 3, 0.42  # of the stretch beyond the window
_SAMPLE = 64  # documents, which come with the longest first if few fill the context
_PLANTS_A_GAP = 3
_QUOTED = 8  # tokens by which a request names a passage


class NoRoomError(StrataError):
    """The context is too short for anything to stand beyond the window."""


class _Plant(NamedTuple):
    place: float  # from 0 to 1
    tokens: torch.Tensor
    fact: str | None = None


class _Text(NamedTuple):
    tokens: torch.Tensor
    is_far: np.ndarray  # for each token, whether it is the document's own and stands beyond the window
    ends: list[int]  # of the plants


def ordinary_tokens(tokenizer: PreTrainedTokenizerBase | None, config: PreTrainedConfig) -> np.ndarray:
    """The ids that a run may hold: all but special and added tokens, which text seldom or never contains."""
    if tokenizer is None:
        special = [getattr(config, f"{name}_token_id", None) for name in ("bos", "eos", "pad")]
        return np.setdiff1d(np.arange(config.vocab_size), np.hstack([-1, *(ids for ids in special if ids is not None)]))
    reserved = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    ids = np.array(sorted(set(tokenizer.get_vocab().values()) - reserved), dtype=np.int64)
    if ids[-1] >= config.vocab_size:
        raise StrataError(
            f"The tokenizer gives ids up to {ids[-1]}, but the model has only {config.vocab_size} embeddings. "
            "Is it another model's tokenizer?"
        )
    return ids


def _run_length(context: int, window: int, sinks: int) -> int:
    return min(max(context // 32, _SHORTEST_RUN), _LONGEST_RUN, (context - window - sinks - 2) // 3)


def has_room(context: int, window: int, sinks: int) -> bool:
    return _run_length(context, window, sinks) >= _SHORTEST_RUN


def check_room(context: int, window: int, sinks: int) -> None:
    if not has_room(context, window, sinks):
        raise NoRoomError(
            f"A context of {context} leaves no room to test recall beyond a window of {window} and {sinks} sinks. "
            "Raise --context, or use a shorter window."
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Planter:
    """Nothing is planted among the `sinks` or within the last `window`, but for a system prompt.

    Contexts go through the documents and start over. None depends on another, so any process can make one.
    """

    tokenizer: PreTrainedTokenizerBase | None
    vocabulary: np.ndarray  # the ordinary tokens
    windows: Sequence[Window]
    context: int
    window: int
    sinks: int
    purpose: str = CONFIRMATION
    seed: int = 0
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    plants_facts: bool = True
    makes_requests: bool = True

    def __post_init__(self) -> None:
        check_room(self.context, self.window, self.sinks)

    @cached_property
    def length(self) -> int:
        """Of a context with what follows it: that of the longest document, if that leaves room."""
        longest = max(len(window.tokens) for window in self.windows[:_SAMPLE])
        return min(max(longest, 2 * (self.window + self.sinks), _SHORTEST_CONTEXT), self.context)

    @cached_property
    def run(self) -> int:
        return _run_length(self.length, self.window, self.sinks)

    @cached_property
    def _frame(self) -> Frame | None:
        """Plain, where the template takes no such chat, or leaves a short context no room."""
        if self.tokenizer is None:
            return None
        if self.tokenizer.chat_template and (self.plants_facts or self.makes_requests):
            frame = Frame(self.tokenizer, True, self.template_kwargs)
            with suppress(StrataError):
                if has_room(self.length // 2 + self.window // 2, self.window, max(self.sinks, len(frame.head))):
                    return frame
        return Frame(self.tokenizer, False)

    @property
    def notes(self) -> list[str]:
        is_plain = self._frame is not None and not self._frame.is_chat and self.makes_requests
        if is_plain and self.tokenizer is not None and self.tokenizer.chat_template:
            return ["The built-in questions are asked without the chat template, which refuses them or is too long."]
        return []

    @cached_property
    def _reserved(self) -> int:
        spare = self.length - self.window - self.sinks
        asks = self._frame is not None and (self.plants_facts or self.makes_requests)
        return max(min(_MOST_RESERVED, self.length // 4, spare // 3) if asks else 0, self.run)

    def _filler(self, index: int) -> torch.Tensor:
        """A short document is continued by those after it. A chat loses its template's tokens."""
        pieces = list[torch.Tensor]()
        while sum(map(len, pieces)) < self.length:
            tokens = self.windows[(index + len(pieces)) % len(self.windows)].tokens
            ordinary = tokens[torch.from_numpy(np.isin(tokens, self.vocabulary))]
            pieces.append(tokens if self.tokenizer is None or not len(ordinary) else ordinary)
        return torch.cat(pieces)[: self.length]

    def _sentence_starts(self, tokens: torch.Tensor) -> np.ndarray:
        if self.tokenizer is None:
            return np.zeros(0, dtype=int)
        ids = np.unique(tokens)
        words = self.tokenizer.batch_decode(ids[:, None].tolist())
        return 1 + np.flatnonzero(np.isin(tokens, ids[[bool(re.search(r"[.!?。\n]\s*$", word)) for word in words]]))

    def _splice(self, head: torch.Tensor, filler: torch.Tensor, plants: Sequence[_Plant]) -> _Text:
        """`plants` are in their order. They stand between sentences, or anywhere if those are too few."""
        shared = self.length - self._reserved
        filler = filler[: shared - len(head) - sum(len(plant.tokens) for plant in plants)]
        first, last = max(self.sinks - len(head), 1), len(filler) - self.window
        gaps = self._sentence_starts(filler[:last])
        gaps = gaps[gaps >= first]
        if _PLANTS_A_GAP * len(gaps) < max(len(plants), 1):
            gaps = np.arange(first, last + 1)
        cuts = [int(gaps[int(plant.place * len(gaps))]) for plant in plants]
        between, pieces, ends = filler.tensor_split(cuts), [head], list[int]()
        is_far = np.arange(shared) < shared - self.window
        is_far[: max(self.sinks, len(head))] = False
        for text, plant in zip(between, plants, strict=False):
            pieces += [text, plant.tokens]
            ends.append(sum(map(len, pieces)))
            is_far[ends[-1] - len(plant.tokens) : ends[-1]] = False
        return _Text(torch.cat([*pieces, between[-1]]), is_far, ends)

    def _passages(self, text: _Text, count: int, rng: np.random.Generator) -> list[int]:
        """The starts of up to so many, from all along the far text. None overlaps another."""
        clear = np.lib.stride_tricks.sliding_window_view(text.is_far, self.run).all(1)
        starts, parts = list[int](), np.array_split(np.flatnonzero(clear), count)
        for part in parts:
            free = part[part >= starts[-1] + self.run] if starts else part
            if len(free):
                starts.append(int(rng.choice(free[: max(len(part) - self.run, 1)])))
        return starts

    def _copy(self, kind: str, text: _Text, start: int) -> Cloze:
        """The first tokens are not scored, since only they tell the model that a copy has begun."""
        cue = max(self.run // (4 if kind == PROSE else 8), 2)
        return Cloze(
            kind, Continuation(text.tokens[start : start + self.run], self.run - cue), len(text.tokens) - start
        )

    def _answer(self, frame: Frame, ask: Ask, distance: int) -> Cloze:
        tail = frame.tail(ask.question, ask.lead)
        asked, answered = frame.following(tail), frame.following(f"{tail} {ask.answer}")
        continuation = Continuation(answered, len(answered) - common_length(asked, answered))
        text = f"{ask.question} {ask.lead}"
        return Cloze(ask.task, continuation, distance + len(asked), text, ask.is_system and frame.is_chat)

    def _draws(
        self, frame: Frame, filler: torch.Tensor, index: int, room: float, rng: np.random.Generator
    ) -> list[Draw]:
        """As many tasks as have room. Contexts begin with different ones."""
        kept = []
        for draw in draw_tasks(self.purpose, str(frame.tokenizer.decode(filler)), index, rng):
            size = sum(len(frame.following(f" {fact}")) for _, fact in draw.facts)
            lengths = (len(self._answer(frame, ask, 0).continuation.tokens) for ask in draw.asks)
            if size <= room and all(length <= self._reserved for length in lengths):
                kept.append(draw)
                room -= size
        return kept

    def _requests(self, frame: Frame, text: _Text, index: int, rng: np.random.Generator) -> Iterator[Question]:
        """In every other context they follow an earlier exchange."""
        kinds = [(name, kind) for name, kind in catalogue().requests.items() for _ in range(kind.asked)]
        starts = rng.permutation(self._passages(text, len(kinds) + 1, rng)).tolist()

        def words(start: int, count: int) -> str:
            return " ".join(str(frame.tokenizer.decode(text.tokens[start : start + count])).strip("\ufffd").split())

        def worded(wordings: Sequence[Exchange], start: int) -> Exchange:
            longest = max(re.findall(r"\w{1,24}", words(start, self.run)), key=len, default="")
            values = {"start": words(start, min(_QUOTED, self.run)), "word": longest}
            request, lead = wordings[int(rng.integers(len(wordings)))]
            return request.format(**values), lead.format(**values)

        earlier = list[Exchange]()
        if index % 2 and starts and self._reserved == _MOST_RESERVED:
            start = starts.pop()
            earlier.append((worded(getattr(kinds[0][1], self.purpose), start)[0], words(start, self.run)))
        for (name, kind), start in zip(kinds, starts, strict=False):
            request, lead = worded(getattr(kind, self.purpose), start)
            tail = frame.following(frame.tail(request, lead, earlier))
            if (room := min(self._reserved - len(tail), _REPLY)) >= _SHORTEST_REPLY:
                yield Question(name, torch.cat([text.tokens, tail]), (), f"{request} {lead}", "", None, room)

    def __getitem__(self, index: int) -> Context:
        rng, filler = np.random.default_rng([self.seed, PURPOSES.index(self.purpose), index]), self._filler(index)
        frame, draws = self._frame, list[Draw]()
        head = filler[:0] if frame is None else frame.head
        stretch = self.length - self._reserved - self.window - max(self.sinks, len(head), 1)
        if frame is not None and self.plants_facts:
            draws = self._draws(frame, filler, index, _FACT_SHARE * stretch, rng)
            frame = replace(frame, system=" ".join(fact for draw in draws if draw.is_system for _, fact in draw.facts))
            head = frame.head

        count = int(np.clip(_RUN_SHARE * stretch // self.run, 1, RUNS))
        runs = rng.choice(self.vocabulary, (count, self.run), replace=len(self.vocabulary) < count * self.run)
        plants = [_Plant((number + rng.random()) / count, torch.from_numpy(run)) for number, run in enumerate(runs)]
        for place, fact in (placed for draw in draws if not draw.is_system for placed in draw.facts):
            assert frame is not None
            plants.append(_Plant(place, frame.following(f" {fact}"), fact))
        plants.sort(key=lambda plant: plant.place)
        text = self._splice(head, filler, plants)

        planted = list(zip(plants, text.ends, strict=True))
        clozes = [self._copy(RANDOM_TOKENS, text, end - self.run) for plant, end in planted if plant.fact is None]
        clozes += [self._copy(PROSE, text, start) for start in self._passages(text, RUNS, rng)]
        ends, questions = {plant.fact: end for plant, end in planted}, list[Question]()
        document = index % len(self.windows)
        origin = f"context {index + 1}, in {self.windows[document].origin}"
        if frame is not None:
            asks = [ask for draw in draws for ask in draw.asks]
            clozes += [self._answer(frame, ask, len(text.tokens) - ends.get(ask.evidence, len(head))) for ask in asks]
            requests = self._requests(frame, text, index, rng) if self.makes_requests else ()
            questions = [replace(request, origin=origin) for request in requests]
        return Context(text.tokens, origin, questions, clozes, unit=f"document {document}", length=self.length)

    def long_requests(self, context: Context, first: int) -> Context | None:
        """Requests for long replies, after as much of `context` as leaves them room. `first` numbers their wordings."""
        if (frame := self._frame) is None or not self.makes_requests:
            return None
        wordings, reply = catalogue().long_requests, min(LONG_REPLY_TOKENS, self.length // 3)
        requests = [wordings[(first + number) % len(wordings)] for number in range(LONG_REQUESTS)]
        tails = [frame.following(frame.tail(request)) for request in requests]
        tokens = context.tokens[: max(self.length - reply - max(map(len, tails)), 0)]
        if len(tokens) <= len(frame.head) + self.length // 3:
            return None
        markers = ThinkingMarkers.of(frame.tokenizer, self.template_kwargs)
        questions = [
            Question("long reply", torch.cat([tokens, tail]), (), request, context.origin, None, reply, markers=markers)
            for request, tail in zip(requests, tails, strict=True)
        ]
        return Context(tokens, context.origin, questions, unit=context.unit, for_long_replies=True)
