"""The questions that a plan is chosen on, and the dense model's right answers to them."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from strata.corpus import Window
from strata.eval.checks.answers import AnswersCheck
from strata.eval.tasks.answering import (
    Answerer,
    Context,
    Question,
    answering_cost,
    count_questions,
    first_questions,
)
from strata.eval.tasks.comparison import tasks_failed_by, trial_of
from strata.eval.tasks.grading import ALL, ANY, MIN_RIGHT, find_answer
from strata.eval.tasks.planted import CALIBRATION, NoRoomError
from strata.eval.tasks.sampling import sample_questions, split_contexts
from strata.runtime.forecast import Cost
from strata.runtime.runner import Runner
from strata.runtime.scoring import StrataScorer
from strata.selection.search_space import SearchSpace

_LEAST_GATED, _MOST_GATED = 24, 128  # of a prompt's last tokens
_LONGEST_LEAD = 64  # tokens of a reply before its answer, and of that answer
_FEW_RIGHT = 0.5  # of the questions

# From a context's number and some tasks, to that context with those alone, if it has room.
Crowded = Callable[[int, Collection[str]], Context | None]


class Answered(NamedTuple):
    """A question, and the dense model's own reply up to the end of its right answer."""

    question: Question
    reply: torch.Tensor
    first: int  # the answer's first token in it

    @classmethod
    def of(cls, question: Question, reply: np.ndarray, answerer: Answerer) -> "Answered | None":
        """A model that thinks reads the far context where it first names the answer, and later only copies that."""

        def holds(start: int, end: int) -> bool:
            match = ALL if question.match == ALL else ANY
            return find_answer(answerer.text(reply[start:end]), question.answers, match)

        if not (answerer.grade(question, reply).is_right and holds(0, len(reply))):
            return None
        end = bisect_left(range(len(reply)), True, key=lambda end: holds(0, end))
        first = bisect_left(range(end), True, lo=1, key=lambda start: not holds(start, end)) - 1
        first = max(first, end - _LONGEST_LEAD)
        if first > _LONGEST_LEAD:  # the words before it join the prompt
            tokens = torch.cat([question.tokens, torch.tensor(reply[:first])])
            return cls(replace(question, tokens=tokens), torch.tensor(reply[first:end]), 0)
        return cls(question, torch.tensor(reply[:end]), first)

    def row(self, shared: int) -> torch.Tensor:
        """The tokens after the first `shared`, whose last ones predict `label`."""
        return torch.cat([self.question.tokens[shared:], self.reply[:-1]])

    @property
    def label(self) -> torch.Tensor:
        return self.reply[self.first :]


def _batches(context: Context, answered: Sequence[Answered]) -> list[tuple[int, Sequence[Answered]]]:
    """The tokens to keep, and the questions that follow them. One that leaves the context early is read on its own."""
    close = [own for own in answered if len(own.question.tokens) - context.shared <= _MOST_GATED]
    cuts = [(min(context.shared, *(len(own.question.tokens) - _LEAST_GATED for own in close)), close)] if close else []
    alone = [own for own in answered if len(own.question.tokens) - context.shared > _MOST_GATED]
    cuts += [(len(own.question.tokens) - _MOST_GATED, [own]) for own in alone]
    return [(max(cut, 1), batch) for cut, batch in cuts]


@dataclass(frozen=True, eq=False)
class CalibrationQuestions:
    """Up to `most` questions for the estimator, and others to validate plans on, since a plan overfits the first.

    They are the user's that were set aside, or else built-in ones in the wordings that no verdict asks.
    """

    tokenizer: PreTrainedTokenizerBase | None
    most: int
    estimating: Sequence[Context] = ()
    held_out: Sequence[Context] = ()
    crowded: Crowded | None = None  # for built-in ones

    @classmethod
    def of(
        cls, check: AnswersCheck, space: SearchSpace, windows: Sequence[Window], most: int, seed: int, validates: bool
    ) -> "CalibrationQuestions":
        """Unless the search `validates`, none is held out."""
        if check.given is not None and (given := check.given.calibration):
            kept, taken = split_contexts(given, least=1) if validates else (given, [])
            if validates and not taken and given[1:]:  # each context is more than a third of a task
                *kept, last = given
                taken = [last]
            return cls(check.tokenizer, most, sample_questions(kept, most), sample_questions(taken, most))
        if not most or check.tokenizer is None:
            return cls(check.tokenizer, most)
        planter = check.planter(space.context, space.windows[0], space.sinks)
        try:
            contexts = planter.contexts(windows, 2 * most if validates else most, CALIBRATION, seed)
        except NoRoomError:
            return cls(check.tokenizer, most)
        estimating = first_questions(contexts[: max(2 * len(contexts) // 3, 1)] if validates else contexts, most)
        held_out = first_questions(contexts[len(estimating) :], most)
        return cls(check.tokenizer, most, estimating, held_out, partial(planter.crowded, windows, seed))

    @property
    def contexts(self) -> list[Context]:
        return [*self.estimating, *self.held_out]

    def costs(self) -> list[Cost]:
        words = f"ask the dense model {count_questions(self.contexts)} calibration questions"
        return (
            [replace(answering_cost(words, self.contexts), is_optional=self.crowded is not None)]
            if self.contexts
            else []
        )

    def _right(self, dense: StrataScorer, contexts: Sequence[Context], runner: Runner) -> list[list[Answered]]:
        if not contexts or self.tokenizer is None:
            return []
        answerer = Answerer.of(dense, self.tokenizer)
        replies = answerer.replies(contexts, runner, "Asking calibration questions")
        found = {question: Answered.of(question, reply, answerer) for question, reply in replies.items()}
        return [list(filter(None, map(found.get, context.questions))) for context in contexts]

    def where_able(self, dense: StrataScorer, can_copy: bool, runner: Runner) -> "CalibrationQuestions":
        """A model that cannot copy gets no built-in question.

        Reading a context is most of the work, so one of mostly wrong answers is wasted. A model that gets few right in
        a trial has the later contexts crowded with the tasks that it can do.
        """
        if self.crowded is None or self.tokenizer is None:
            return self
        if not can_copy:
            return replace(self, estimating=(), held_out=())
        contexts, trial = self.contexts, trial_of(self.contexts)
        right = [answered.question for found in self._right(dense, trial, runner) for answered in found]
        able = {question.task for question in right} - set(tasks_failed_by(dense, self.tokenizer, contexts, runner))
        if not able or len(right) >= _FEW_RIGHT * count_questions(trial):
            return self
        contexts[len(trial) :] = [self.crowded(i, able) or contexts[i] for i in range(len(trial), len(contexts))]
        return replace(self, estimating=contexts[: len(self.estimating)], held_out=contexts[len(self.estimating) :])

    def batches(
        self, dense: StrataScorer, contexts: Sequence[Context], runner: Runner
    ) -> list[tuple[int, Sequence[Answered]]]:
        """The right answers, each batch with the count of its shared tokens. None if they are too few."""
        batches, left = [], self.most
        for context, found in zip(contexts, self._right(dense, contexts, runner), strict=True):
            kept = found[:left]
            batches += _batches(context, kept)
            left -= len(kept)
        if sum(len(batch) for _, batch in batches) < MIN_RIGHT:
            return []
        if dense.model.config.has_recurrent_layers:  # each question costs a whole pass there
            return [(cut, [batch[i % len(batch)]]) for i, (cut, batch) in enumerate(batches)]
        return batches
