"""The built-in tasks of `builtin.yaml`: their wordings, and a draw of facts with the questions on them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from strata.convert.formats import build_record

BUILT_IN = "the built-in tasks"
CONFIRMATION, CALIBRATION = PURPOSES = ("confirmation", "calibration")

_NUMBERS = [str(number) for number in range(102, 1000)]
_SLOT = re.compile(r"\{(\w+)\}")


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
class Request:
    asked: int
    confirmation: list[tuple[str, str]]  # its words, and the first words of the reply
    calibration: list[tuple[str, str]]


@dataclass(frozen=True)
class Catalogue:
    pools: dict[str, str]
    tasks: dict[str, Task]
    requests: dict[str, Request]
    long_requests: list[str]

    def values(self, purpose: str) -> dict[str, list[str]]:
        pools = {name: words.split() for name, words in self.pools.items()} | {"number": _NUMBERS}
        return {name: values[PURPOSES.index(purpose) :: 2] for name, values in pools.items()}


@cache
def catalogue() -> Catalogue:
    path = Path(__file__).with_name("builtin.yaml")
    return build_record(Catalogue, yaml.safe_load(path.read_text(encoding="utf-8")), path.name)


class Ask(NamedTuple):
    task: str
    question: str
    lead: str
    answer: str
    evidence: str  # the fact that gives the answer
    is_system: bool


class Draw(NamedTuple):
    """One task in one context."""

    facts: list[tuple[float, str]]  # each with its place, from 0 to 1
    asks: list[Ask]
    is_system: bool  # the facts are the system prompt


def _draw_task(name: str, task: Task, purpose: str, pools: dict[str, Iterator[str]], rng: np.random.Generator) -> Draw:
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
        asks.append(Ask(name, question, lead, values[slot], evidence, task.system))
    return Draw(placed, asks, task.system)


def draw_tasks(purpose: str, text: str, first: int, rng: np.random.Generator) -> Iterator[Draw]:
    """Every task in turn, from the one with the number `first`.

    No value serves twice, so a task that finds too few is left out. Those that `text` holds are taken last.
    """
    words, tasks = set(re.findall(r"\w+", text.casefold())), list(catalogue().tasks.items())
    pools = {
        name: iter(sorted(rng.permutation(values).tolist(), key=lambda value: value.casefold() in words))
        for name, values in catalogue().values(purpose).items()
    }
    for name, task in islice(cycle(tasks), first % len(tasks), first % len(tasks) + len(tasks)):
        with suppress(StopIteration):
            yield _draw_task(name, task, purpose, pools, rng)
