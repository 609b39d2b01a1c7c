"""The contexts of a verdict, look by look: planted ones, the user's questions, and the user turns of their chats."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from strata.corpus import Window
from strata.defaults import LONG_REPLY_TOKENS, MIN_DOCUMENTS, PROMPT_REPLY_TOKENS
from strata.eval.checks.base import Comparison, Findings
from strata.eval.tasks.catalogue import BUILT_IN, CONFIRMATION
from strata.eval.tasks.planted import LONG_REQUESTS, NoRoomError, Planter
from strata.eval.tasks.prompts import COPIES, PROSE, RANDOM_TOKENS, Context, Question, count_questions, keeping
from strata.eval.tasks.question_set import QuestionSet
from strata.eval.tasks.sampling import mixed
from strata.eval.tasks.thinking import ThinkingMarkers
from strata.runtime.forecast import Cost
from strata.runtime.scoring import StrataScorer

LOOKS = 3
CHAT_TURNS = "chat turns"
LONG_REPLIES = (12, 12, 40)  # in each look. The last is for a reference that itself has a fault in many of its replies.
_FIRST_RUNS = 104  # of random tokens in the first look, with which a plan that loses little passes
FIRST_QUESTIONS = 160  # likewise, for each task of the user's
_LAST_PASSAGES = 400  # of prose by the last look, with which a plan that keeps 0.99 passes
_LAST_TOKENS = 200_000  # of planted contexts by then, with which its answers do
_TURNS = 4  # the last of a chat
_THINKING = 4  # times as long a free reply is, of a model that thinks

Job = Callable[[], list[Context]]  # contexts of which each begins with the one before


def _ranges(ends: Sequence[int]) -> list[range]:
    return [range(start, end) for start, end in pairwise([0, *ends])]


def _for_long_replies(context: Context, count: int, intact: int, positions: int) -> Context:
    """Each reply outgrows the window, if it lasts."""

    def lengthened(question: Question) -> Question:
        reply = LONG_REPLY_TOKENS * (_THINKING if question.markers.is_expected else 1)
        most = min(reply + max(intact - len(question.tokens), 0), positions - len(question.tokens))
        return replace(question, max_new_tokens=most, thinking_tokens=0, stops="")

    return replace(context, questions=list(map(lengthened, context.questions[:count])), for_long_replies=True)


@dataclass(frozen=True, kw_only=True, eq=False)
class Supply:
    """With a user's questions, planted contexts serve recall alone."""

    tokenizer: PreTrainedTokenizerBase | None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    given: QuestionSet | None = None
    contexts: int | None = None  # the most that are planted. By default 4 to 24 times those of the first look.
    recall_contexts: int | None = None  # the most of them that recall takes
    questions: int | None = None  # the most built-in ones
    purpose: str = CONFIRMATION

    @property
    def sha256(self) -> str | None:
        return self.given.sha256 if self.given else None

    @cached_property
    def _given_looks(self) -> list[list[Context]]:
        """Looks grow by equal factors. The first has enough to pass a plan that loses little."""
        assert self.given is not None
        contexts = mixed(self.given.confirmation)
        counts = list(accumulate(len(context.questions) for context in contexts))
        first = max(int(np.searchsorted(counts, FIRST_QUESTIONS * max(len(self.given.tasks), 1))) + 1, MIN_DOCUMENTS)
        ends = [end for end in (first, math.isqrt(first * len(contexts))) if 1.4 * end <= len(contexts)]
        return [contexts[part.start : part.stop] for part in _ranges([*ends, len(contexts)])]

    @property
    def question_looks(self) -> int:
        return LOOKS if self.given is None else len(self._given_looks)

    def planter(self, comparison: Comparison) -> Planter:
        candidate = comparison.pair.candidate
        return Planter(
            tokenizer=self.tokenizer,
            vocabulary=comparison.vocabulary,
            windows=comparison.windows,
            context=comparison.context,
            window=candidate.plan.local_windows[0],
            sinks=candidate.plan.sinks,
            purpose=self.purpose,
            seed=comparison.seed,
            template_kwargs=self.template_kwargs,
            plants_facts=self.given is None and self.questions != 0,
            makes_requests=self.given is None,
        )

    def check_has_questions(self, comparison: Comparison) -> None:
        """Refuse a number of built-in questions where none can be planted."""
        if not self.questions or self.given is not None or self.tokenizer is None:
            return
        if all(cloze.task in COPIES for cloze in self.planter(comparison)[0].clozes):
            raise NoRoomError(
                f"A context of {comparison.context} leaves no room for the built-in tasks beyond the window. "
                "Raise --context, or give --tasks."
            )

    def _planted_ends(self, sample: Context) -> list[int]:
        counts = Counter(cloze.task if cloze.task in COPIES else None for cloze in sample.clozes)
        first = max(-(-_FIRST_RUNS // counts[RANDOM_TOKENS]), MIN_DOCUMENTS)
        # A short context has room for few passages, answers and requests.
        most = min(max(4 * first, -(-_LAST_PASSAGES // counts[PROSE]) if counts[PROSE] else 0), 8 * first)
        if counts[None]:
            most = max(most, min(_LAST_TOKENS // sample.length, 24 * first))
        asked = -(-(self.questions or 0) // counts[None]) if counts[None] else 0
        last = self.contexts or max(most, self.recall_contexts or 0, asked)
        return [min(first, last), min(math.isqrt(first * last), last), last]

    def _planted(self, planter: Planter, index: int, per_context: int, long_requests: int | None) -> list[Context]:
        context = planter[index]
        copies = [cloze for cloze in context.clozes if cloze.task in COPIES and index < (self.recall_contexts or 1e9)]
        left = None if self.questions is None else max(self.questions - index * per_context, 0)
        answers = [cloze for cloze in context.clozes if cloze.task not in COPIES][:left]
        long = None if long_requests is None else planter.long_requests(context, long_requests)
        return [*filter(None, [long]), replace(context, clozes=copies + answers)]

    def _planted_jobs(self, planter: Planter, with_long_replies: bool) -> list[list[Job]]:
        sample, looks = planter[0], list[list[Job]]()
        per_context = sum(cloze.task not in COPIES for cloze in sample.clozes)
        for indices, replies in zip(_ranges(self._planted_ends(sample)), LONG_REPLIES, strict=True):
            long = indices[: replies // LONG_REQUESTS] if with_long_replies else ()
            firsts = {index: index * LONG_REQUESTS for index in long}
            looks.append([partial(self._planted, planter, index, per_context, firsts.get(index)) for index in indices])
        return looks

    def _users_jobs(self, comparison: Comparison, sections: Collection[str]) -> list[list[list[Context]]]:
        """For each look. Long replies go to contexts that the look reads anyway, while it has any."""
        candidate, looks = comparison.pair.candidate, list[list[list[Context]]]()
        intact, positions = candidate.intact_tokens, candidate.model.config.max_context
        if self.given is not None:
            for contexts in self._given_looks:
                possible = keeping(contexts, lambda question: question.outgrows(intact, question.most_tokens))
                looks.append([[context] for context in possible])
        elif self.tokenizer is not None and not {"replies", "generation"}.isdisjoint(sections):
            chats = comparison.windows[: self.contexts or 4 * MIN_DOCUMENTS]
            turns = list(filter(None, (chat_turns(window, self, candidate) for window in chats)))
            looks = [turns[part.start : part.stop] for part in _ranges([MIN_DOCUMENTS, 2 * MIN_DOCUMENTS, len(turns)])]
        looks += [[] for _ in range(LOOKS - len(looks))]
        unused = [job for look in looks for job in look] if "generation" in sections else []
        for look, left in zip(looks, LONG_REPLIES, strict=True):
            read = list(map(id, look))
            while left > 0 and (job := next((job for job in unused if id(job) in read), unused[0] if unused else None)):
                unused = [other for other in unused if other is not job]
                long = _for_long_replies(job[-1], min(left, LONG_REQUESTS), intact, positions)
                left -= len(long.questions)
                if id(job) in read:
                    job.append(long)
                else:
                    look.append([long])
        return looks

    def jobs(self, comparison: Comparison, sections: Collection[str]) -> tuple[list[list[Job]], Findings]:
        """For each look, and what a report says of them. `sections` are those of the checks."""
        users = self._users_jobs(comparison, sections)
        jobs: list[list[Job]] = [[partial(list, job) for job in look] for look in users]
        notes, private_notes, text = list[str](), list[str](), {"name": BUILT_IN}
        if self.given is not None:
            notes, private_notes, text = self.given.notes, self.given.private_notes, self.given.description
        if comparison.windows and (self.given is None or "retrieval" in sections):
            planter = self.planter(comparison)
            with_long_replies = "generation" in sections and sum(map(len, users)) < LONG_REPLIES[0]
            jobs = [
                look + more for look, more in zip(self._planted_jobs(planter, with_long_replies), jobs, strict=True)
            ]
            notes = notes + planter.notes
        texts = {} if set(sections) == {"retrieval"} else {"tasks": text}
        return jobs, Findings(notes=notes, private_notes=private_notes, texts=texts)

    def costs(self, comparison: Comparison, sections: Collection[str]) -> list[Cost]:
        """The first look's, and the others'. They are scaled from the first look's contexts."""
        jobs, _ = self.jobs(comparison, sections)
        contexts, more = [context for job in jobs[0] for context in job()], sum(map(len, jobs[1:]))
        first = reading_cost(f"read {len(jobs[0])} contexts, and ask both models about each", contexts)
        words = f"read up to {more} more, while a check is undecided"
        return [first, *([first.scaled(more / len(jobs[0]), words)] if more and jobs[0] else [])]


def chat_turns(window: Window, supply: Supply, candidate: StrataScorer) -> list[Context]:
    """A chat up to each of its last replies that begin beyond the window. None for any other document."""
    if supply.tokenizer is None or window.scored is None:
        return []
    starts, positions = 1 + np.flatnonzero(np.diff(window.scored.int()) == 1), candidate.model.config.max_context
    beyond = candidate.intact_tokens or candidate.plan.local_slots
    markers, contexts = ThinkingMarkers.of(supply.tokenizer, supply.template_kwargs), []
    for start in starts[(starts > beyond) & (starts < positions - 8)][-_TURNS:].tolist():
        tokens, room = window.tokens[:start], min(PROMPT_REPLY_TOKENS, positions - start)
        text = str(supply.tokenizer.decode(tokens[-48:], skip_special_tokens=True)).strip()
        question = Question(CHAT_TURNS, tokens, (), text, window.origin, None, room, markers=markers)
        contexts.append(Context(tokens[:-1], window.origin, [question], unit=window.tokens_sha256))
    return contexts


def reading_cost(words: str, contexts: Sequence[Context]) -> Cost:
    """For both models. The reference replies, in batches, and most replies end well before their limit."""
    lengths, steps, logits, pairs = list[int](), 0.0, 0, 0
    for context in contexts:
        replies = [min(question.most_tokens, LONG_REPLY_TOKENS) for question in context.questions]
        steps += (2 if context.for_long_replies else 1) * 0.7 * (max(replies, default=0) + sum(replies)) / 2
        if not context.for_long_replies:
            tails = [len(question.tokens) - context.shared for question in context.questions]
            forced = sum(len(cloze.continuation.tokens) for cloze in context.clozes) + sum(tails) + sum(replies)
            lengths.append(context.shared + forced)
            pairs += context.shared * forced
            logits += 2 * (sum(cloze.continuation.scored for cloze in context.clozes) + sum(replies))
    rows = min(count_questions(contexts[-1:]) + 1, 8)
    return Cost(
        words=words, dense=lengths, planned=lengths, pairs=pairs, decoded=int(steps), logits=logits, caches=rows + 1
    )
