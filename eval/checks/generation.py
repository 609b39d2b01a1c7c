"""The check of free generation: a few long replies of both models, sampled as the model's own settings say.

A forced reply cannot loop or run on, which is how low bits fail a model that thinks. So few replies cannot bound a
small difference. This check fails a plan that clearly has more faults, and passes one that cannot have many more.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from scipy import optimize, stats

from strata.display.parts import Metric, Plot, Rows, Table, interval_text
from strata.eval.checks.base import Findings
from strata.eval.checks.sequential import Item, Look
from strata.eval.reading import Reading
from strata.eval.retention import FAILED, MIN_RETAINED, PASSED, UNDECIDED
from strata.eval.tasks.faults import FAULTS, FreeReply, has_call, is_loop
from strata.eval.tasks.prompts import Context
from strata.eval.tasks.supply import LONG_REPLIES, LOOKS, Supply
from strata.runtime.store import digest

MOST_EXCESS = 1 / 3  # of the replies
MAX_EXAMPLES = 4
_FEWEST = 6  # replies, below which they are not judged
_HOPELESS = 30  # times as many
_SHOWN = 600  # characters of a reply's end

# By the generation config's names: the value that changes nothing, and the processor.
_PENALTIES = {
    "repetition_penalty": (1.0, "RepetitionPenaltyLogitsProcessor"),
    "no_repeat_ngram_size": (0, "NoRepeatNGramLogitsProcessor"),
}
_WARPERS = {
    "temperature": (1.0, "TemperatureLogitsWarper"),
    "top_k": (0, "TopKLogitsWarper"),
    "top_p": (1.0, "TopPLogitsWarper"),
    "min_p": (0.0, "MinPLogitsWarper"),
    "typical_p": (1.0, "TypicalLogitsWarper"),
}


def sampling_settings(config: Any) -> dict[str, Any]:
    """Those of a generation config that change a choice, with `generate`'s default for `top_k`."""
    names = _PENALTIES | _WARPERS if config.do_sample else _PENALTIES
    given = {"top_k": 50} | {name: value for name in names if (value := getattr(config, name, None)) is not None}
    return {"do_sample": bool(config.do_sample)} | {
        n: given[n] for n in names if given.get(n, names[n][0]) != names[n][0]
    }


@dataclass(frozen=True)
class Sampler:
    """Both models get the same random numbers, so their replies part only where the models differ."""

    settings: dict[str, Any]
    seed: str

    @cached_property
    def _processors(self) -> Any:
        table = (_PENALTIES | _WARPERS).items()
        made = [getattr(transformers, kind)(self.settings[name]) for name, (_, kind) in table if name in self.settings]
        return transformers.LogitsProcessorList(made)

    def __call__(self, rows: Sequence[int], texts: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        scores = self._processors(texts, logits.float().cpu())
        for place, row in enumerate(rows) if self.settings["do_sample"] else ():
            generator = torch.Generator().manual_seed(int(digest(self.seed, row, texts.shape[1])[:15], 16))
            scores[place] -= torch.empty(scores.shape[1]).exponential_(generator=generator).log()
        return scores.argmax(-1)


@dataclass(frozen=True)
class FaultyReply:
    faults: list[str]
    origin: str
    prompt: str
    reference: str
    candidate: str


class Generated(NamedTuple):
    reference: FreeReply
    candidate: FreeReply
    example: FaultyReply
    settings: dict[str, Any]


@dataclass(frozen=True)
class Generations:
    """One model's replies."""

    tokens: float  # of the mean one
    ended: int  # before their limit
    loops: int
    tool_calls: int  # that parse

    @classmethod
    def of(cls, replies: Sequence[FreeReply]) -> "Generations":
        counts = np.sum([(reply.has_ended, reply.loops, reply.has_call) for reply in replies], axis=0).tolist()
        return cls(float(np.mean([reply.tokens for reply in replies])), *counts)


@dataclass(frozen=True)
class GenerationResult:
    """`excess` is the share of the prompts on which only the candidate has a fault, less the reverse."""

    prompts: int
    limit: int  # tokens of the longest reply allowed
    sampling: dict[str, Any]
    reference: Generations
    candidate: Generations
    worse: int
    better: int
    excess: float
    interval: tuple[float, float]
    margin: float
    outcome: str
    examples: list[FaultyReply] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)

    def without_text(self) -> "GenerationResult":
        return replace(self, examples=[])

    @property
    def brief(self) -> str:
        return f"of {self.prompts} free replies, {self.worse} have a new fault and {self.better} lose one"

    def rows(self) -> Rows:
        excess = (
            f"excess {self.excess:+.2f}, interval {interval_text(self.interval, '+.2f')} (margin {self.margin:.2f})"
        )
        return [("Generation", f"{self.brief}; {excess}")]

    def tables(self) -> list[Table]:
        sides = {"Reference": self.reference, "Candidate": self.candidate}
        counts = [
            [name, f"{side.tokens:.0f}", str(side.ended), str(side.loops), str(side.tool_calls)]
            for name, side in sides.items()
        ]
        examples = [[", ".join(r.faults), r.origin, r.prompt, r.reference, r.candidate] for r in self.examples]
        return [
            Table(f"Free replies of up to {self.limit} tokens", ["", "Tokens", "Ended", "Loops", "Tool calls"], counts),
            Table("Replies with a new fault", ["Fault", "Where", "Prompt", "Reference", "Candidate"], examples),
        ]

    def plots(self) -> list[Plot]:
        return []

    def metrics(self) -> list[Metric]:
        return []


def excess_faults(worse: int, better: int, prompts: int, tail: float) -> tuple[tuple[float, float], str]:
    """Tango's (1998) score interval for a difference of paired shares, and its outcome."""

    def score(excess: float) -> float:
        linear = (2 * prompts - worse + better) * excess - worse - better
        gained = (math.sqrt(max(linear**2 + 8 * prompts * better * excess * (1 - excess), 0)) - linear) / (4 * prompts)
        return (worse - better - prompts * excess) / math.sqrt(prompts * max(2 * gained + excess * (1 - excess), 1e-12))

    def end(side: int) -> float:
        middle, limit = (worse - better) / prompts, side * stats.norm.isf(tail)
        return side if middle == side else optimize.brentq(lambda excess: score(excess) + limit, middle, side)

    low, high = end(-1), end(1)
    outcome = FAILED if low > 1 - MIN_RETAINED else PASSED if high < MOST_EXCESS else UNDECIDED
    return (float(low), float(high)), outcome


def _how_to_decide(worse: int, better: int, prompts: int, tail: float) -> str:
    """With the replies that would, if the same shares of them had faults."""
    ways = "a larger cache, or a generation config with which the reference itself has fewer faults"
    for times in range(2, _HOPELESS):
        if excess_faults(times * worse, times * better, times * prompts, tail)[1] != UNDECIDED:
            needed = f"About {times * prompts} free replies would decide it, in place of {prompts}"
            return f"{needed}. A verdict takes up to {sum(LONG_REPLIES)}, so otherwise try {ways}."
    return f"More free replies may not decide it, so try {ways}."


@dataclass(frozen=True)
class GenerationCheck:
    seed: int = 0
    section = "generation"

    def looks(self, supply: Supply) -> int:
        return LOOKS

    def measure(self, reading: Reading, context: Context, earlier: Sequence[Generated]) -> list[Generated]:
        if not context.for_long_replies:
            return []
        grader, settings = reading.grader, sampling_settings(reading.candidate.scorer.model.generation_config)
        sampler, rows = Sampler(settings, digest(self.seed, context.questions[0].sha256)), []
        sides = [reader.replies(context, grader, sampler) for reader in (reading.reference, reading.candidate)]
        for question, *replies in zip(context.questions, *sides, strict=True):
            prompt, found = grader.text(question.tokens.numpy(), with_special_tokens=True), []
            for reply in replies:
                graded = grader.grade(question, reply)
                marks = not graded.is_cut, is_loop(reply.tolist()), has_call(graded.answer, prompt)
                found.append(FreeReply(len(reply), question.most_tokens, *marks))
            faults = sorted(found[1].faults_beside(found[0]))
            texts = [grader.text(reply)[-_SHOWN:] for reply in replies]
            rows.append(
                Generated(found[0], found[1], FaultyReply(faults, question.origin, question.text, *texts), settings)
            )
        return rows

    def items(self, rows: Sequence[Generated]) -> dict[str, list[Item]]:
        return {}

    def judge(self, rows: Sequence[Generated], look: Look) -> Findings:
        if len(rows) < _FEWEST:
            return Findings(notes=["Too few prompts leave room for a long reply, so free generation was not checked."])
        worse = [row.example for row in rows if row.example.faults]
        better = sum(bool(row.reference.faults_beside(row.candidate)) and not row.example.faults for row in rows)
        interval, outcome = excess_faults(len(worse), better, len(rows), look.tail)
        counts = Counter(fault for example in worse for fault in example.faults)
        which = ", ".join(f"{fault} in {counts[fault]}" for fault in FAULTS if counts[fault])
        reasons, advice = list[str](), list[str]()
        if outcome == FAILED:
            reasons.append(f"Of {len(rows)} free replies, the plan alone {which}.")
        elif outcome == UNDECIDED:
            sides = f"the plan alone has a fault in {len(worse)}, and the reference alone in {better}"
            reasons.append(f"Of {len(rows)} free replies, {sides}.")
            advice.append(_how_to_decide(len(worse), better, len(rows), look.tail))
        result = GenerationResult(
            prompts=len(rows),
            limit=max(row.reference.limit for row in rows),
            sampling=rows[0].settings,
            reference=Generations.of([row.reference for row in rows]),
            candidate=Generations.of([row.candidate for row in rows]),
            worse=len(worse),
            better=better,
            excess=(len(worse) - better) / len(rows),
            interval=interval,
            margin=MOST_EXCESS,
            outcome=outcome,
            examples=worse[:MAX_EXAMPLES],
            reasons=reasons,
            advice=advice,
        )
        return Findings({self.section: result})
