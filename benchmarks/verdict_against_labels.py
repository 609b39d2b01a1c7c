"""Each plan's verdict on prompts without their answers, beside the token F1 of its free replies against those answers.

TASKS has records with `context`, `question` and `answers`. Its shortest contexts are taken, as one task.
"""

import argparse
import json
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from scipy import stats
from transformers import AutoConfig

from strata.eval.checks.base import Findings
from strata.eval.checks.sequential import Item, Look, SequentialChecks
from strata.eval.evaluate import evaluate
from strata.eval.reading import Reading
from strata.eval.tasks.prompts import Context
from strata.eval.tasks.supply import Supply
from strata.workflows.confirm import prepare
from strata.workflows.loading import Job
from strata.workflows.options import ConfirmOptions

REPLY_TOKENS = 32  # of a free reply
BITS = (8, 4, 3, 2)


def _words(text: str) -> Counter[str]:
    return Counter(word for word in re.findall(r"\w+", text.lower()) if word not in {"a", "an", "the"})


def token_f1(reply: str, answers: Sequence[str]) -> float:
    """SQuAD's, against the best answer."""
    said = _words(reply)
    return max(2 * (said & gold).total() / max(said.total() + gold.total(), 1) for gold in map(_words, answers))


@dataclass(frozen=True, eq=False)
class LabelledF1:
    """It shares the verdict's readings, and adds nothing to the report."""

    answers: list[Sequence[str]]  # by record
    scores: list[Item] = field(default_factory=list)
    section = "f1"

    def looks(self, supply: Supply) -> int:
        return 1

    def measure(self, reading: Reading, context: Context, earlier: Sequence[Item]) -> list[Item]:
        short = context.only([replace(question, max_new_tokens=REPLY_TOKENS) for question in context.questions])
        sides = (
            reading.reference.replies(context, reading.grader),
            reading.candidate.replies(short, reading.grader),
        )
        items = []
        for question, *replies in zip(context.questions, *sides, strict=True):
            answers = self.answers[int(re.findall(r"\d+", question.origin)[-1]) - 1]
            scores = (token_f1(reading.grader.text(reply[:REPLY_TOKENS]), answers) for reply in replies)
            items.append(Item("", context.unit, *scores))
        return items

    def judge(self, rows: Sequence[Item], look: Look) -> Findings:
        self.scores[:] = rows
        return Findings()

    def items(self, rows: Sequence[Item]) -> dict[str, list[Item]]:
        return {}


def f1_figures(items: Sequence[Item]) -> dict[str, Any]:
    """Both means, and a 95% interval of their difference, over contexts."""
    _, units, reference, candidate = map(np.array, zip(*items, strict=True))
    change, unit_of = candidate - reference, np.unique(units, return_inverse=True)[1]
    sums = np.bincount(unit_of, change - change.mean())
    reach = stats.t.ppf(0.975, len(sums) - 1) * np.sqrt(len(sums)) * sums.std(ddof=1) / len(change)
    return {
        "reference": reference.mean(),
        "candidate": candidate.mean(),
        "change": [change.mean() - reach, change.mean() + reach],
    }


def plans(model: str, folder: Path) -> dict[str, dict[str, Any]]:
    """Options of `confirm`. No plan is searched for, so nothing is tuned on the model."""
    config, path = AutoConfig.from_pretrained(model), folder / "plan.json"
    modes = [
        ["LOCAL" if layer % 2 else "GLOBAL"] * config.num_key_value_heads for layer in range(config.num_hidden_layers)
    ]
    path.write_text(json.dumps({"head_modes": modes, "local_window": 256, "sink_tokens": 4}))
    found: dict[str, dict[str, Any]] = {f"{bits} bits": {"key_bits": bits, "value_bits": bits} for bits in BITS}
    return found | {"FP8": {"cache_dtype": "fp8"}, "odd layers local": {"plan": path}}


def measure(options: ConfirmOptions, answers: list[Sequence[str]]) -> dict[str, Any]:
    prepared, labelled = prepare(options, Job.start(options), ["replies"]), LabelledF1(answers)
    (checks,) = prepared.context_checks
    assert isinstance(checks, SequentialChecks)
    assert checks.supply.question_looks == 1, "F1 needs every question: take fewer contexts"
    quiet = [replace(check, shows_changes=False) for check in checks.checks]  # type: ignore[type-var]
    report = evaluate(prepared.report, [replace(checks, checks=[*quiet, labelled])], prepared.comparison)
    replies = report.to_dict()["replies"]
    kept = {name: replies[name] for name in ("outcome", "retained", "interval", "prompts", "look_ups", "kl")}
    return {"size": report.size_text, "replies": kept, "f1": f1_figures(labelled.scores)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tasks")
    parser.add_argument("--contexts", type=int, default=8)
    arguments = parser.parse_args()
    records = list(Dataset.from_json(arguments.tasks))
    shortest = sorted({record["context"] for record in records}, key=len)[: arguments.contexts]
    records = [record for record in records if record["context"] in shortest]
    prompts = [{name: record[name] for name in ("context", "question")} for record in records]
    with tempfile.TemporaryDirectory() as folder:
        for name, plan in plans(arguments.model, Path(folder)).items():
            options = ConfirmOptions(arguments.model, tasks=prompts, context=2048, dtype="bfloat16", **plan)
            print(json.dumps({"plan": name} | measure(options, [record["answers"] for record in records])), flush=True)


if __name__ == "__main__":
    main()
