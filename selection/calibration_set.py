"""The contexts that a plan is chosen on. The estimator and the trials take different ones, since a plan overfits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from strata.corpus import Window
from strata.eval.checks.base import Comparison
from strata.eval.tasks.catalogue import CALIBRATION
from strata.eval.tasks.planted import Planter
from strata.eval.tasks.prompts import Context, question_hashes
from strata.eval.tasks.sampling import sample_questions, split_contexts
from strata.eval.tasks.supply import Job, Supply, chat_turns

_FIRST_TRIAL = 10_000  # the number of the trials' first planted context


@dataclass(frozen=True, eq=False)
class CalibrationSet:
    """Built-in questions come in the wordings that no verdict asks. A user's are those that were set aside."""

    planter: Planter
    contexts: int  # planted ones of a trial. A round takes three eighths as many.
    estimating: Sequence[Sequence[Context]] = ()
    held_out: Sequence[Sequence[Context]] = ()

    @classmethod
    def of(cls, supply: Supply, text: Comparison, contexts: int, questions: int, validates: bool) -> "CalibrationSet":
        """At most so many `questions` of the user's on each side. Unless the search `validates`, none is held out."""
        given = supply.given.calibration if supply.given and questions else ()
        planter = replace(supply, given=None, questions=None, purpose=CALIBRATION).planter(text)
        if given:
            kept, taken = split_contexts(given, least=1) if validates else (list(given), [])
            if validates and not taken and given[1:]:  # each context is more than a third of a task
                taken = [kept.pop()]
            parts = [[[context] for context in sample_questions(part, questions)] for part in (kept, taken)]
            return cls(replace(planter, plants_facts=False, makes_requests=False), contexts, parts[0], parts[1])
        if not questions or supply.tokenizer is None:
            return cls(replace(planter, plants_facts=False, makes_requests=False), contexts)
        chats = list(filter(None, (chat_turns(window, supply, text.pair.candidate) for window in text.windows)))
        return cls(planter, contexts, chats[::2], chats[1::2])

    @property
    def windows(self) -> Sequence[Window]:
        return self.planter.windows

    @property
    def per_round(self) -> int:
        return -(-3 * self.contexts // 8)

    @property
    def documents_per_round(self) -> int:
        """For KL, whose estimate needs less text than the other checks' do."""
        return -(-self.contexts // 4)

    @property
    def question_hashes(self) -> list[str]:
        return [digest for job in (*self.estimating, *self.held_out) for digest in question_hashes(job)]

    def _planted(self, index: int) -> list[Context]:
        return [self.planter[index]]

    def round(self, number: int, first: int = 0, with_planted: bool = True) -> list[Job]:
        """New planted contexts from the number `first` on, and half of the user's, in turn."""
        start = first + number * self.per_round
        planted = range(start, start + self.per_round) if with_planted else ()
        given = self.estimating[number % 2 :: 2] or self.estimating
        return [*(partial(self._planted, index) for index in planted), *(partial(list, job) for job in given)]

    def trial(self, with_planted: bool = True) -> list[Job]:
        planted = range(_FIRST_TRIAL, _FIRST_TRIAL + self.contexts) if with_planted else ()
        given = self.held_out or self.estimating
        return [*(partial(self._planted, index) for index in planted), *(partial(list, job) for job in given)]
