"""What every source of semantic cases shares: packing statements, real text and questions into windows with graphs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from strata.errors_strata import StrataError
from strata.graph.wording import NEW_QUESTIONS, QUESTIONS, Program, question, role_words
from strata.graph_strata import Event, Node, PredicateGraph, Scope
from strata.plan_strata import Plan, graph_layer_of

MIN_STATEMENTS = 2  # the wrong-event control needs another one
_BETWEEN = 6  # tokens of real text after a statement or an answer, at most


class Ask(NamedTuple):
    event: str
    name: str  # what a question calls the event
    program: Program


class Statement(NamedTuple):
    tokens: list[int]
    graph: PredicateGraph  # anchored in these tokens, with ids that no other statement has
    asks: list[Ask]


class Case(NamedTuple):
    program: Program
    reader: int  # the question's last token, whose logits give the answer
    answer: int  # the token at the anchor of the node that the program reaches


@dataclass(frozen=True, eq=False)
class Pack:
    """A window of cases. Case `i` has scope `i`, which covers its question, its answer and the text after that."""

    tokens: torch.Tensor
    graph: PredicateGraph
    cases: list[Case]
    origin: str

    def first(self, count: int) -> "Pack":
        return replace(self, graph=replace(self.graph, scopes=self.graph.scopes[:count]), cases=self.cases[:count])


class Spacing(NamedTuple):
    """Statements stand after the first `lead` tokens, and at least `distance` tokens before every question."""

    context: int
    lead: int
    distance: int
    most_cases: int

    @classmethod
    def beyond_window(cls, plan: Plan, context: int, most_cases: int) -> "Spacing":
        """No head that reads the graph may see a statement."""
        windows = [head.window or 0 for head in plan.heads[graph_layer_of(plan.layers)] if head.graph]
        return cls(context, plan.sinks, max(windows, default=plan.local_window), most_cases)


class Packer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, roles: Sequence[str]) -> None:
        self.tokenizer = tokenizer
        self.words = role_words(roles)
        self._stem = self._ids("a")

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def encode(self, fragment: str) -> list[int]:
        """As in the middle of a text: at its start, SentencePiece would add a space."""
        ids = self._ids("a" + fragment)
        return ids[len(self._stem) :] if ids[: len(self._stem)] == self._stem else self._ids(fragment)

    @property
    def role_tokens(self) -> list[int]:
        """The tokens by which a question names its program."""
        return sorted({token for word in self.words.values() for token in self.encode(f" {word} {word}'s")})

    def pack(
        self,
        statements: Iterable[Statement],
        text: Sequence[int],
        origin: str,
        spacing: Spacing,
        templates: Sequence[str],
        rng: np.random.Generator,
        mingled: bool = True,
    ) -> tuple[Pack | None, int]:
        """Take statements while they and their questions fit. `text` fills the rest of the window, and if `mingled`
        stands between the statements too.

        Returns the window, or None if it has no room for a case, and how many statements it took.
        """
        lead, stop = spacing.lead + 1 + int(rng.integers(_BETWEEN)), self.encode(".")
        free = spacing.context - lead - spacing.distance
        taken: list[tuple[Statement, int]] = []
        asked: list[tuple[Ask, list[int], int]] = []
        for statement in statements:
            gap = int(rng.integers(_BETWEEN + 1)) * mingled
            if len(statement.tokens) + gap > free or (
                len(asked) >= spacing.most_cases and len(taken) >= MIN_STATEMENTS
            ):
                break
            free -= len(statement.tokens) + gap
            taken.append((statement, gap))
            # In a small window, the first statement's questions must leave room for the second.
            spare = len(statement.tokens) * 3 // 2 if len(taken) < MIN_STATEMENTS else 0
            for ask in statement.asks:
                words = [self.words[role] for role in ask.program]
                ids = self.encode("\n" + question(templates, words, ask.name, rng))
                gap = int(rng.integers(_BETWEEN + 1))
                if (cost := len(ids) + 1 + len(stop) + gap) <= free - spare and len(asked) < spacing.most_cases:
                    free -= cost
                    asked.append((ask, ids, gap))
        if len(taken) < MIN_STATEMENTS or not asked:
            return None, len(taken)

        filling = cycle(text)
        tokens = list(islice(filling, lead))
        nodes: list[Node] = []
        events: list[Event] = []
        for statement, gap in taken:
            nodes += [Node(name, len(tokens) + token) for name, token in statement.graph.anchors.items()]
            events += statement.graph.events
            tokens += [*statement.tokens, *islice(filling, gap)]
        tokens += islice(filling, spacing.distance + free)
        graph, scopes, cases = PredicateGraph(nodes, events), [], []
        for ask, ids, gap in (asked[index] for index in rng.permutation(len(asked))):
            (node,), start = graph.follow(ask.event, ask.program), len(tokens)
            cases.append(Case(ask.program, start + len(ids) - 1, tokens[graph.anchors[node]]))
            tokens += [*ids, cases[-1].answer, *stop, *islice(filling, gap)]
            scopes.append(Scope(ask.event, start, len(tokens)))
        return Pack(torch.tensor(tokens), replace(graph, scopes=scopes), cases, origin), len(taken)


@dataclass(frozen=True)
class Kind:
    stream: int  # joined with the seed, so that no two kinds share a random draw
    steps: tuple[int, ...]  # of the programs that it asks
    templates: tuple[str, ...] = QUESTIONS

    def asks(self, programs: Sequence[Program]) -> list[Program]:
        return [program for program in dict.fromkeys(programs) if len(program) in self.steps]


TRAINING = Kind(10, (1, 2))
STANDARD = Kind(11, (1,))
TWO_STEP = Kind(12, (2,))
NEW_WORDING = Kind(13, (1,), NEW_QUESTIONS)

_ATTEMPTS = 20  # windows in a row with no room for a case


class CaseSource(ABC):
    """Makes windows of cases for a model's `programs`."""

    programs: list[Program]
    packer: Packer

    @abstractmethod
    def _packs(self, kind: Kind, spacings: Sequence[Spacing], rng: np.random.Generator) -> Iterator[Pack | None]:
        """Windows of each spacing in turn, until the source is used up. None for one with no room."""

    @property
    def coverage(self) -> float | None:
        """The share of real edges whose role has a one-step program. None for generated events."""
        return None

    def make(
        self, kind: Kind, spacings: Sequence[Spacing], cases: int, seed: int, optional: bool = False
    ) -> list[Pack]:
        """Windows with `cases` cases in all, or as many as the source has. No room is an error, unless `optional`."""
        packs, misses = [], 0
        if not kind.asks(self.programs):
            return []
        for pack in self._packs(kind, spacings, np.random.default_rng([seed, kind.stream])):
            if pack is not None:
                packs.append(pack.first(cases))
                cases, misses = cases - len(packs[-1].cases), 0
            elif (misses := misses + 1) > _ATTEMPTS:
                if optional:
                    break
                spacing = max(spacings)
                raise StrataError(
                    f"A context of {spacing.context} has no room for {MIN_STATEMENTS} events, {spacing.distance} "
                    "tokens of text and then a question. Raise --context, or use a shorter window."
                )
            if not cases:
                break
        return packs
