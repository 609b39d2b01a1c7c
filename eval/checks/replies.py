"""The check of replies: the reference's own, forced through the plan's cache. It needs no known answers.

A reply is judged on its key tokens, which the reference is sure of and which need the far context. The idea is
LongPPL's (Fang and others, 2024). A run of them is one look-up, and counts once however long it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from strata.display.parts import Metric, Plot, Rows, Table, retained_text
from strata.eval.checks.base import Findings
from strata.eval.checks.by_task import decide, described, public_names
from strata.eval.checks.sequential import Item, Look
from strata.eval.reader import Reader
from strata.eval.reading import Reading
from strata.eval.retention import FAILED, MIN_RETAINED, SKIPPED, UNDECIDED
from strata.eval.tasks.prompts import Context, Continuation, Question
from strata.eval.tasks.question_set import QuestionSet
from strata.eval.tasks.result import with_names
from strata.eval.tasks.supply import Supply

BLIND_WINDOW = 64  # tokens
SURE, NEEDS_CONTEXT = -1.0, 2.0  # a key token's log-probability is above the first, and falls by the second when blind
MAX_CHANGES = 8
_LONGEST_GAP = 2  # tokens within one look-up


class Forced(NamedTuple):
    """What is kept of one reply."""

    task: str
    look_ups: list[Item]
    tokens: int
    key_tokens: int
    same_top: int  # of the key tokens
    kl: float  # its sum
    length: int  # with the prompt
    change: "ChangedReply | None"


@dataclass(frozen=True)
class ChangedReply:
    retained: float
    task: str
    origin: str
    prompt: str
    reference: str
    candidate: str  # its own free reply


@dataclass(frozen=True)
class TaskReplies:
    task: str
    prompts: int
    key_tokens: int
    retained: float | None
    interval: tuple[float, float] | None
    outcome: str


@dataclass(frozen=True)
class RepliesResult:
    """`retained` is the candidate's probability of the key tokens, over the reference's."""

    prompts: int
    tokens: int
    key_tokens: int
    look_ups: int
    retained: float | None
    interval: tuple[float, float] | None
    threshold: float
    same_top_token: float | None  # the share of the key tokens that are still the likeliest
    kl: float  # in nats, for the mean token of a reply
    outcome: str
    built_in: bool
    reach: int  # the tokens that eight replies with key tokens have, with their prompts
    by_task: list[TaskReplies]
    changes: list[ChangedReply] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)

    def without_text(self) -> "RepliesResult":
        """For a model's folder, which gets published."""
        names = public_names([row.task for row in self.by_task], not self.built_in)
        return replace(self, by_task=[replace(row, task=names[row.task]) for row in self.by_task], changes=[])

    @property
    def brief(self) -> str:
        text = f"too few tokens need the far context, in {self.prompts:,} replies"
        if self.retained is not None and self.interval is not None:
            text = f"{retained_text(self.retained, self.interval, self.threshold)}, on {self.prompts:,} prompts"
        is_open = {row.task: row.outcome in (FAILED, UNDECIDED) for row in self.by_task}
        return text if self.built_in else with_names(text, is_open)

    def rows(self) -> Rows:
        tokens = f"{self.key_tokens:,} of {self.tokens:,} tokens need the far context, in {self.look_ups:,} look-ups"
        top = "" if self.same_top_token is None else f"; {self.same_top_token:.3f} of them stay the likeliest"
        return [("Replies", self.brief), ("Key tokens", f"{tokens}{top}; KL {self.kl:.2e} nats a token of a reply")]

    def tables(self) -> list[Table]:
        tasks = [
            [row.task, str(row.prompts), str(row.key_tokens), described(row) if row.interval else "none"]
            for row in self.by_task
        ]
        changes = [
            [f"{row.retained:.2f}", row.origin, row.prompt, row.reference, row.candidate] for row in self.changes
        ]
        return [
            Table("Replies by task", ["Task", "Prompts", "Key tokens", "Retained"], tasks),
            Table("The most changed replies", ["Retained", "Where", "Prompt", "Reference", "Candidate"], changes),
        ]

    def plots(self) -> list[Plot]:
        return []

    def metrics(self) -> list[Metric]:
        if self.retained is None:
            return []
        return [Metric("replies_retained", "Probability of the reference's key tokens, over its own", self.retained)]


def _blind_rows(question: Question, reply: np.ndarray, window: int) -> list[Continuation]:
    """Each block of the reply after the prompt's first token, as a sink, and after `window` tokens."""
    text, window = torch.cat([question.tokens, torch.tensor(reply)]), max(min(window, len(question.tokens) // 2), 1)
    starts = range(len(question.tokens), len(text), window)
    return [
        Continuation(torch.cat([text[:1], text[start - window : start + window]]), min(window, len(text) - start))
        for start in starts
    ]


def key_tokens(reader: Reader, context: Context, replies: Sequence[np.ndarray], intact: int) -> list[np.ndarray]:
    """Their places in each reply. A plan that keeps `intact` tokens whole cannot change the first so many."""
    asked = list(zip(context.questions, replies, strict=True))
    seeing = np.hstack(
        [part for part, _ in reader.scores(context.tokens, [context.continued(*pair) for pair in asked])]
    )
    window = min(intact, BLIND_WINDOW) if intact else BLIND_WINDOW
    rows = [row for question, reply in asked for row in _blind_rows(question, reply, window)]
    blind = np.hstack([part for part, _ in Reader(reader.scorer, reader.store).scores(context.tokens[:0], rows)])
    is_key = np.split((seeing > SURE) & (seeing - blind > NEEDS_CONTEXT), np.cumsum(list(map(len, replies)))[:-1])
    places = map(np.flatnonzero, is_key)
    return [keys[len(question.tokens) + keys > intact] for (question, _), keys in zip(asked, places, strict=True)]


def look_ups(keys: np.ndarray) -> list[np.ndarray]:
    return np.split(keys, 1 + np.flatnonzero(np.diff(keys) > _LONGEST_GAP + 1)) if len(keys) else []


def _retained(items: Sequence[Item]) -> float:
    return sum(item.candidate for item in items) / sum(item.reference for item in items) if items else 1.0


@dataclass(frozen=True, eq=False)
class RepliesCheck:
    """Each task of the user's must pass here, unless its known answers judge it."""

    given: QuestionSet | None = None
    shows_changes: bool = True
    section = "replies"

    def looks(self, supply: Supply) -> int:
        return supply.question_looks

    def measure(self, reading: Reading, context: Context, earlier: Sequence[Forced]) -> list[Forced]:
        if context.for_long_replies or not context.questions:
            return []
        grader, rows = reading.grader, []
        replies = reading.reference.replies(context, grader)
        found = reading.compare(context.tokens, list(map(context.continued, context.questions, replies)))
        keys = key_tokens(reading.reference, context, replies, reading.intact_tokens)
        for question, scores, places in zip(context.questions, found, keys, strict=True):
            items = [
                Item(question.task, context.unit, *scores.probabilities[:, part].mean(1).tolist())
                for part in look_ups(places)
            ]
            counts = len(scores.labels), len(places), int(scores.hits[1, places].sum())
            length = len(question.tokens) + len(scores.labels)
            rows.append(Forced(question.task, items, *counts, float(scores.kl.sum()), length, None))

        worst = min(range(len(rows)), key=lambda number: _retained(rows[number].look_ups))
        row, question = rows[worst], context.questions[worst]
        shown = sorted(other.change.retained for other in earlier if other.change)[MAX_CHANGES - 1 :] or [0.9]
        if self.shows_changes and row.same_top < row.key_tokens and _retained(row.look_ups) < shown[0]:
            (reply,) = reading.candidate.replies(context.only([question]), grader)
            texts = question.task, question.origin, question.text, grader.text(replies[worst]), grader.text(reply)
            rows[worst] = row._replace(change=ChangedReply(_retained(row.look_ups), *texts))
        return rows

    def items(self, rows: Sequence[Forced]) -> dict[str, list[Item]]:
        return {"replies": [item for row in rows for item in row.look_ups]}

    def judge(self, rows: Sequence[Forced], look: Look) -> Findings:
        if not rows and self.given is None:
            return Findings(notes=["The context leaves no room for a request, so no reply was compared."])
        tasks = list(self.given.tasks) if self.given else list(dict.fromkeys(row.task for row in rows))
        answers = look.sections.get("tasks")
        judged = {row.task for row in answers.by_task if row.retained is not None} if answers else set()
        required = [task for task in tasks if task not in judged] if self.given else []
        names, items = public_names(tasks, self.given is not None), self.items(rows)["replies"]
        decision = decide(items, names, required, look, "the key tokens' probability")

        def of_task(task: str) -> TaskReplies:
            members, part = [row for row in rows if row.task == task], decision.parts[task]
            counts = len(members), sum(row.key_tokens for row in members)
            retained, interval = (part.retained, part.interval) if part else (None, None)
            return TaskReplies(task, *counts, retained, interval, decision.part_outcomes[task])

        whole, tokens, keys = decision.whole, sum(row.tokens for row in rows), sum(row.key_tokens for row in rows)
        advice = decision.advice(len(rows), "prompts" if self.given else "prompts, by --contexts,")
        if required and not advice:
            advice = ["Prompts whose replies need what stands far back, such as questions on a long document."]
        lengths = sorted(row.length for row in rows if row.key_tokens) or sorted(row.length for row in rows)
        result = RepliesResult(
            prompts=len(rows),
            tokens=tokens,
            key_tokens=keys,
            look_ups=len(items),
            retained=whole.retained if whole else None,
            interval=whole.interval if whole else None,
            threshold=MIN_RETAINED,
            same_top_token=sum(row.same_top for row in rows) / keys if keys else None,
            kl=max(sum(row.kl for row in rows) / max(tokens, 1), 0.0),
            outcome=decision.outcome,
            built_in=self.given is None,
            reach=min(lengths[-8:], default=0),
            by_task=list(map(of_task, tasks)),
            changes=sorted((row.change for row in rows if row.change), key=lambda row: row.retained)[:MAX_CHANGES],
            reasons=decision.reasons,
            advice=advice if decision.outcome == UNDECIDED else [],
        )
        return Findings({self.section: result}, notes=decision.reasons if decision.outcome == SKIPPED else [])
