"""Cases from real graphs: a treebank's sentences, more of them as the gap, then questions about the first."""

from collections.abc import Iterator, Sequence
from itertools import chain, cycle, islice

import numpy as np
from transformers import PreTrainedTokenizerBase

from strata.configuration_strata import roles_of
from strata.corpus.treebank import Sentence, count_roles
from strata.errors_strata import StrataError
from strata.graph.cases import TRAINING, Ask, CaseSource, Kind, Pack, Packer, Spacing, Statement
from strata.graph.wording import Program
from strata.runtime.runner import naming


class TreebankCases(CaseSource):
    """A confirmation asks for each edge at most once. Training goes round again, in another order and other words."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, programs: Sequence[Program], sentences: list[Sentence], name: str
    ) -> None:
        self.programs, self._sentences, self._name = list(programs), sentences, name
        roles, self._found = roles_of(programs), count_roles(sentences)
        if self._found.keys().isdisjoint(roles):
            commonest = ", ".join(role for role, _ in self._found.most_common(6)) or "none"
            raise StrataError(
                f"No role of {name} has a program. Its commonest: {commonest}. The programs know {', '.join(roles)}."
            )
        self.packer = Packer(tokenizer, roles)
        # A window begins as a document does: with the BOS, if the tokenizer adds one.
        marked = tokenizer("a")["input_ids"]
        self._start = marked[: marked.index(tokenizer("a", add_special_tokens=False)["input_ids"][0])]
        self._statements = [self._state(sentence, roles) for sentence in sentences]

    def _state(self, sentence: Sentence, roles: list[str]) -> Statement:
        tokenizer, graph = self.packer.tokenizer, sentence.graph.only(roles)
        spans = {node.id: node.span for node in graph.nodes if node.span}
        asks = [
            Ask(event.id, f'"{sentence.text[slice(*spans[str(event.node)])]}"', program)
            for event in graph.events
            for program in dict.fromkeys(self.programs)
            if graph.follow(event.id, program)
        ]
        with naming(sentence.origin):
            graph = graph.anchored(sentence.text, tokenizer, add_special_tokens=False)
        tokens = tokenizer(sentence.text, add_special_tokens=False, verbose=False)["input_ids"]
        return Statement(tokens + self.packer.encode("\n"), graph, asks)

    @property
    def coverage(self) -> float:
        edges = self._found.total() + sum(sentence.repeated for sentence in self._sentences)
        return sum(count for role, count in self._found.items() if (role,) in self.programs) / edges

    def _packs(self, kind: Kind, spacings: Sequence[Spacing], rng: np.random.Generator) -> Iterator[Pack | None]:
        programs, turns = kind.asks(self.programs), cycle(spacings)
        while True:
            order = [self._statements[index] for index in rng.permutation(len(self._statements))]
            asking = [one._replace(asks=[ask for ask in one.asks if ask.program in programs]) for one in order]
            asking, done = [statement for statement in asking if statement.asks], 0
            while done < len(asking) - 1:
                spacing = next(turns)
                # From the far end, so that the gap does not repeat the sentences that are asked about.
                rest = chain(reversed(asking[done:]), order) if done < len(asking) // 2 else chain(asking[:done], order)
                text = list(
                    islice(chain(self._start, chain.from_iterable(one.tokens for one in rest)), spacing.context)
                )
                pack, taken = self.packer.pack(asking[done:], text, self._name, spacing, kind.templates, rng, False)
                done += max(taken, 1)
                yield pack
            if kind is not TRAINING or len(asking) < 2:
                return
