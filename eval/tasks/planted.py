"""The built-in tasks: the facts of `builtin.yaml`, planted in any text, and questions on them at its end."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import yaml
from transformers import PreTrainedTokenizerBase

from strata.convert.formats import build_record
from strata.corpus import Window
from strata.corpus.chats import Conversation, begin_reply
from strata.errors_strata import StrataError
from strata.eval.tasks.answering import Context, Question, first_questions

BUILT_IN = "the built-in tasks"
CONFIRMATION, CALIBRATION = PURPOSES = ("confirmation", "calibration")

_SLACK = 6  # tokens of a reply beyond its answer's
_TASKS_AT_ONCE = (6, 3, 2, 1)  # in one context. A short one holds fewer.
_CROWD = 20  # questions of a crowded context. It then has about as many facts as one with every task.
_LEAST_TEXT = 0.25  # of the stretch in which the facts stand
_FACTS_A_GAP = 5
_NUMBERS = [str(number) for number in range(102, 1000)]
_SLOT = re.compile(r"\{(\w+)\}")
_READ = "I have read it."


class NoRoomError(StrataError):
    """The context is too short for facts beyond the window."""


@dataclass(frozen=True)
class Wording:
    facts: list[str]
    asks: list[tuple[str, str, str]]  # a question, the first words of the reply, and the slot that answers


@dataclass(frozen=True)
class Task:
    planted: int
    asked: int
    confirmation: list[Wording]
    calibration: list[Wording]
    alike: bool = False
    system: bool = False
    repeats: int = 1


@dataclass(frozen=True)
class Catalogue:
    pools: dict[str, str]
    tasks: dict[str, Task]

    def values(self, purpose: str) -> dict[str, list[str]]:
        pools = {name: words.split() for name, words in self.pools.items()} | {"number": _NUMBERS}
        return {name: values[PURPOSES.index(purpose) :: 2] for name, values in pools.items()}


@cache
def catalogue() -> Catalogue:
    path = Path(__file__).with_name("builtin.yaml")
    return build_record(Catalogue, yaml.safe_load(path.read_text(encoding="utf-8")), path.name)


class _Ask(NamedTuple):
    task: str
    question: str
    lead: str
    answer: str
    evidence: str  # the fact that gives the answer


class _Draw(NamedTuple):
    """All that is planted in one context."""

    system: str
    facts: list[str]  # in their order
    asks: list[_Ask]


def _draw_task(
    name: str, task: Task, purpose: str, pools: dict[str, Iterator[str]], rng: np.random.Generator
) -> tuple[list[tuple[float, str]], list[_Ask]]:
    """Its facts, each with a place from 0 to 1, and its questions."""
    placed, asks, sets = list[tuple[float, str]](), [], []
    wordings: list[Wording] = getattr(task, purpose)
    order = rng.permutation(len(wordings))
    for number in range(task.planted):
        wording = wordings[order[0 if task.alike else number]]
        slots = dict.fromkeys(_SLOT.findall(" ".join(wording.facts)))
        values = {slot: next(pools[slot.rstrip("0123456789")]) for slot in slots}
        sets.append((wording, values))
        facts = [fact.format(**values) for fact in wording.facts]
        if task.system:
            placed += [(0, fact) for fact in facts]
            continue
        for _ in range(1 if number else task.repeats):
            # The steps of a chain stand apart, each in the middle of its own part of the text.
            places = rng.random(1) if len(facts) == 1 else (np.arange(len(facts)) + rng.uniform(0.1, 0.7, len(facts)))
            placed += zip((places / len(facts)).tolist(), facts, strict=True)
    for turn, (wording, values) in enumerate(islice(cycle(sets), task.asked), int(rng.integers(2**16))):
        question, lead, slot = wording.asks[turn % len(wording.asks)]
        evidence = next(fact for fact in wording.facts if f"{{{slot}}}" in fact)
        question, lead, evidence = (part.format(**values) for part in (question, lead, evidence))
        asks.append(_Ask(name, question, lead, values[slot], evidence))
    return placed, asks


def _draw(tasks: Sequence[tuple[str, Task]], purpose: str, text: str, rng: np.random.Generator) -> _Draw:
    """No value serves twice, so a task that finds too few is left out. Those that `text` holds are taken last."""
    words = set(re.findall(r"\w+", text.casefold()))
    pools = {
        name: iter(sorted(rng.permutation(values).tolist(), key=lambda value: value.casefold() in words))
        for name, values in catalogue().values(purpose).items()
    }
    system, placed, asks = "", list[tuple[float, str]](), []
    for name, task in tasks:
        with suppress(StopIteration):
            facts, own = _draw_task(name, task, purpose, pools, rng)
            asks += own
            if task.system:
                system = " ".join(fact for _, fact in facts)
            else:
                placed += facts
    return _Draw(system, [fact for _, fact in sorted(placed)], asks)


def _crowd(names: Collection[str]) -> list[tuple[str, Task]]:
    """These tasks in turn, with a question on every fact. One whose answer is about the whole context stands once."""
    crowd, often = [], []
    for name, task in catalogue().tasks.items():
        if name in names and (task.system or task.repeats > 1):
            crowd.append((name, task))
        elif name in names:
            sets = task.planted if task.alike else len(task.calibration)
            often.append((name, replace(task, planted=sets, asked=sets)))
    turns = cycle(often)
    while often and sum(task.asked for _, task in crowd) < _CROWD:
        crowd.append(next(turns))
    return crowd


def _spread(facts: Sequence[str], text: str) -> str:
    """`facts` evenly through `text`: between its sentences, or between words or characters where those are too few."""
    for gap in (r"(?<=\w\w[.!?])(?=\s)|(?<=[\n。])", r"(?=\s)", ""):
        if _FACTS_A_GAP * len(gaps := [match.start() for match in re.finditer(gap, text)]) >= len(facts):
            break
    parts, start = [], 0
    for number, fact in enumerate(facts):
        cut = gaps[(2 * number + 1) * len(gaps) // (2 * len(facts))]
        parts += [text[start:cut], f" {fact}" + " " * bool(text[cut : cut + 1].strip())]
        start = cut
    return "".join(parts) + text[start:]


@dataclass(frozen=True, eq=False)
class Planter:
    """Makes prompts that fill `context` with their reply. No fact stands among the `sinks` or within the last `window`.

    Only the system prompt does, where the sinks are long enough to keep it.
    """

    tokenizer: PreTrainedTokenizerBase
    context: int
    window: int
    sinks: int
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def _ids(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _prompt(self, system: str, text: str, ask: _Ask) -> str:
        """The reply is begun for the model, so that a base model answers too, and a chat model at once."""
        opening = f"{system}\n\n{text}".lstrip()
        if not self.tokenizer.chat_template:
            return f"{opening}\n\nQuestion: {ask.question}\nAnswer: {ask.lead}"

        def chat(*turns: tuple[str, str]) -> str:
            turns += ("assistant", _READ), ("user", ask.question)
            messages = [{"role": role, "content": content} for role, content in turns]
            conversation = Conversation(messages, template_kwargs=dict(self.template_kwargs))
            return begin_reply(self.tokenizer, conversation, ask.lead, "A built-in question")

        with suppress(StrataError):  # some templates have no system role
            if system and system in (prompt := chat(("system", system), ("user", text))):
                return prompt
        try:
            return chat(("user", opening))
        except StrataError as error:
            raise StrataError(f"{error} Give --tasks, or --questions 0.") from error

    def _encode(self, prompt: str) -> torch.Tensor:
        is_plain = not self.tokenizer.chat_template  # a template writes its own special tokens
        return torch.tensor(self.tokenizer(prompt, add_special_tokens=is_plain, verbose=False)["input_ids"])

    def _question(self, ask: _Ask, system: str, text: str, origin: str) -> Question:
        prompt = self._prompt(system, text, ask)
        tokens, end = self._encode(prompt), prompt.rfind(ask.evidence) + len(ask.evidence)
        distance, draft = len(self._ids(prompt[end:])), self._ids(f" {ask.answer}")
        words = f"{ask.question} {ask.lead}"
        return Question(ask.task, tokens, (ask.answer,), words, origin, distance, len(draft) + _SLACK, ".\n", draft)

    def _plant(self, drawn: _Draw, filler: torch.Tensor, origin: str) -> Context | None:
        """None if there is no room."""

        def decode(start: int, end: int) -> str:
            return str(self.tokenizer.decode(filler[start:end], skip_special_tokens=True)).strip("\ufffd")

        def excess(questions: Sequence[Question]) -> int:
            return max(len(own.tokens) + own.max_new_tokens for own in questions) - self.context

        facts = " ".join(drawn.facts)
        length = -excess([self._question(ask, drawn.system, facts, origin) for ask in drawn.asks])
        while (middle := length - self.window - self.sinks) > _LEAST_TEXT * (middle + len(self._ids(facts))):
            cuts = self.sinks, self.sinks + middle
            text = f"{decode(0, cuts[0])}{_spread(drawn.facts, decode(*cuts))}{decode(cuts[1], length)}".strip()
            questions = [self._question(ask, drawn.system, text, origin) for ask in drawn.asks]
            if (over := excess(questions)) <= 0:  # text need not come back as the tokens that it was decoded from
                return Context.of(questions)
            length -= over
        return None

    def _context(
        self, windows: Sequence[Window], purpose: str, seed: int, index: int, tasks: Sequence[tuple[str, Task]]
    ) -> Context | None:
        """Contexts go through the windows and start over. None depends on another, so more of them extend fewer."""
        rng, pieces = np.random.default_rng([seed, PURPOSES.index(purpose), index]), list[torch.Tensor]()
        while sum(map(len, pieces)) < self.context:
            pieces.append(windows[(index + len(pieces)) % len(windows)].tokens)
        filler = torch.cat(pieces)[: self.context]
        drawn = _draw(tasks, purpose, str(self.tokenizer.decode(filler)), rng)
        return self._plant(drawn, filler, f"context {index + 1}, in {windows[index % len(windows)].origin}")

    def crowded(self, windows: Sequence[Window], seed: int, index: int, tasks: Collection[str]) -> Context | None:
        """The calibration's context of this number, full of these tasks alone. None if there is no room."""
        return self._context(windows, CALIBRATION, seed, index, _crowd(tasks))

    def contexts(self, windows: Sequence[Window], questions: int, purpose: str, seed: int) -> list[Context]:
        """So many questions, in the wordings and with the values of `purpose`."""
        for at_once in _TASKS_AT_ONCE:
            found, missing, tasks = list[Context](), questions, cycle(catalogue().tasks.items())
            while context := self._context(windows, purpose, seed, len(found), list(islice(tasks, at_once))):
                found.append(context)
                if (missing := missing - len(context.questions)) <= 0:
                    return first_questions(found, questions)
        raise NoRoomError(
            f"A context of {self.context} leaves no room for the built-in tasks beyond a window of {self.window} and "
            f"{self.sinks} sinks. Raise --context, or give --tasks."
        )
