"""What every source of semantic cases shares: the kinds of case, and making as many as were asked for."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from strata.errors_strata import StrataError
from strata.eval.semantic.packing import MIN_STATEMENTS, Pack, Packer, Shape
from strata.eval.semantic.wording import NEW_QUESTIONS, QUESTIONS, Program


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
    def _packs(self, kind: Kind, shapes: Sequence[Shape], rng: np.random.Generator) -> Iterator[Pack | None]:
        """Windows of each shape in turn, until the source is used up. None for one with no room."""

    @property
    def coverage(self) -> float | None:
        """The share of real edges whose role has a one-step program. None for generated events."""
        return None

    def make(self, kind: Kind, shapes: Sequence[Shape], cases: int, seed: int, optional: bool = False) -> list[Pack]:
        """Windows with `cases` cases in all, or as many as the source has. No room is an error, unless `optional`."""
        packs, misses = [], 0
        if not kind.asks(self.programs):
            return []
        for pack in self._packs(kind, shapes, np.random.default_rng([seed, kind.stream])):
            if pack is not None:
                packs.append(pack.first(cases))
                cases, misses = cases - len(packs[-1].cases), 0
            elif (misses := misses + 1) > _ATTEMPTS:
                if optional:
                    break
                shape = max(shapes)
                raise StrataError(
                    f"A context of {shape.context} has no room for {MIN_STATEMENTS} events, {shape.distance} tokens of "
                    "text and then a question. Raise --context, or use a shorter window."
                )
            if not cases:
                break
        return packs
