"""Generated cases: events with five or six roles, stated in real text and filled with that text's own words."""

import zlib
from collections.abc import Iterator, Sequence
from itertools import count, cycle

import numpy as np
from transformers import PreTrainedTokenizerBase

from strata.configuration_strata import MAX_PROGRAM_STEPS, roles_of
from strata.corpus import Window
from strata.errors_strata import StrataError
from strata.graph.cases import MIN_STATEMENTS, Ask, CaseSource, Kind, Pack, Packer, Spacing, Statement
from strata.graph.wording import DEFAULT_ROLES, EVENT_NOUNS, NEW_QUESTIONS, QUESTIONS, Program
from strata.graph_strata import Event, Node, PredicateGraph

FILLED_ROLES = (5, 6)
_MOST_FILLERS = MAX_PROGRAM_STEPS * max(FILLED_ROLES)  # of one statement
_ASKS = 4  # of one statement
_SHORTEST_WORD = 3


def is_held_out(tokens: np.ndarray) -> np.ndarray:
    """Half of all tokens fill confirmation cases alone, and the other half training cases, whatever the seed."""
    return np.array([zlib.crc32(str(token).encode()) >> 16 & 1 for token in tokens.tolist()], dtype=bool)


def _words(tokenizer: PreTrainedTokenizerBase, windows: Sequence[Window]) -> np.ndarray:
    """The tokens that stand as a whole word somewhere in the windows."""
    pairs = np.unique(np.concatenate([window.tokens.unfold(0, 2, 1).numpy() for window in windows]), axis=0)
    ids = np.unique(pairs).tolist()
    stem = tokenizer("a", add_special_tokens=False)["input_ids"]
    spelled = tokenizer.batch_decode([[*stem, token] for token in ids], clean_up_tokenization_spaces=False)
    prefix = str(tokenizer.decode(stem))
    pieces = {token: text.removeprefix(prefix) for token, text in zip(ids, spelled, strict=True)}
    begins = [t for t, piece in pieces.items() if piece[:1] == " " and piece[_SHORTEST_WORD:] and piece[1:].isalpha()]
    ends = [token for token, piece in pieces.items() if not piece[:1].isalnum()]
    return np.unique(pairs[np.isin(pairs[:, 0], begins) & np.isin(pairs[:, 1], ends), 0])


class GeneratedCases(CaseSource):
    """One window from each document, starting over at their end.

    Args:
        vocabulary: The ordinary tokens. They fill roles once the text has no more words of one token.
        held_out: Which half of the tokens fills the roles.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        programs: Sequence[Program],
        windows: Sequence[Window],
        vocabulary: np.ndarray,
        held_out: bool,
    ) -> None:
        self.programs, self._windows = list(programs), windows
        self._known = roles_of(programs)
        # A model with few programs still meets events of full size. The other roles stand in the text alone.
        padding = [role for role in DEFAULT_ROLES if role not in self._known]
        self._roles = self._known + padding[: max(max(FILLED_ROLES) - len(self._known), 0)]
        self.packer = Packer(tokenizer, self._roles)
        phrases = [*self.packer.words.values(), *EVENT_NOUNS, *QUESTIONS, *NEW_QUESTIONS, "had", "and", ",", "."]
        vocabulary = np.setdiff1d(vocabulary, self.packer.encode(" " + " ".join(phrases)))
        vocabulary = vocabulary[is_held_out(vocabulary) == held_out]
        words = np.intersect1d(_words(tokenizer, windows), vocabulary)
        self._pools = [words, np.setdiff1d(vocabulary, words)]

    def _packs(self, kind: Kind, spacings: Sequence[Spacing], rng: np.random.Generator) -> Iterator[Pack | None]:
        for index, spacing in zip(count(), cycle(spacings)):
            window = self._windows[index % len(self._windows)]
            text = window.tokens[: spacing.context].tolist()
            # No filler stands twice in a window, so only its statement can give it away.
            fillers = np.concatenate([rng.permutation(np.setdiff1d(pool, text)) for pool in self._pools]).tolist()
            if len(fillers) < MIN_STATEMENTS * _MOST_FILLERS:
                raise StrataError(
                    f"The vocabulary is too small for semantic cases: beside {window.origin}, it has {len(fillers)} "
                    f"tokens left to fill roles, of the {MIN_STATEMENTS * _MOST_FILLERS} that a window needs."
                )
            statements = self._statements(kind.asks(self.programs), fillers[::-1], rng)
            yield self.packer.pack(statements, text, window.origin, spacing, kind.templates, rng)[0]

    def _statements(self, programs: list[Program], fillers: list[int], rng: np.random.Generator) -> Iterator[Statement]:
        """Each is one event. For a two-step program it is two, of which the second has the first as an argument."""
        numbers = count(int(rng.integers(1, 50)))
        while len(fillers) >= _MOST_FILLERS:
            program = programs[rng.integers(len(programs))]
            tokens: list[int] = []
            nodes: list[Node] = []
            events: list[Event] = []
            for role in reversed(program):
                name = f"{rng.choice(EVENT_NOUNS)} {next(numbers)}"
                link = {role: events[-1].id} if events else {}
                events.append(self._state(name, role, link, fillers, tokens, nodes, rng))
            graph = PredicateGraph(nodes, events).only(self._known)
            others = [programs[i] for i in rng.permutation(len(programs)) if programs[i] != program]
            asked = [program, *(other for other in others if graph.follow(name, other))][:_ASKS]
            yield Statement(tokens, graph, [Ask(name, name, path) for path in asked])

    def _state(
        self,
        name: str,
        needed: str,
        links: dict[str, str],
        fillers: list[int],
        tokens: list[int],
        nodes: list[Node],
        rng: np.random.Generator,
    ) -> Event:
        """Add a sentence such as "Sale 7 had theme salt, agent Anna, ... and place Oslo." to `tokens` and `nodes`."""
        others = [role for role in self._roles if role != needed]
        chosen = [needed, *rng.choice(others, rng.choice(FILLED_ROLES) - 1, replace=False).tolist()]
        roles = dict(links)
        for number, role in enumerate(rng.permutation(chosen).tolist()):
            joint = " and" if number == len(chosen) - 1 else "," if number else f"\n{name.capitalize()} had"
            tokens += self.packer.encode(f"{joint} {self.packer.words[role]}")
            if role in links:
                tokens += self.packer.encode(f" {links[role]}")
            else:
                roles[role] = f"{name}/{role}"
                nodes.append(Node(roles[role], len(tokens)))
                tokens.append(fillers.pop())
        tokens += self.packer.encode(".")
        return Event(name, roles)
