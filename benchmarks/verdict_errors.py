"""How often each check passes a plan whose true retention is known, within its default looks.

Contexts are resampled from those of a real run. To lower their retention, items are lost whole, which is the noisiest
way to lose them, at a rate that differs between contexts. `--record MODEL TEXT` takes the items of another run.
"""

import argparse
import json
from collections import Counter, defaultdict
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np

from strata.eval.checks.by_task import MIN_ITEMS, decide
from strata.eval.checks.sequential import Item, Look, SequentialChecks, measure_jobs
from strata.eval.retention import FAILED, PASSED, SKIPPED, UNDECIDED, tail_of
from strata.eval.tasks.supply import LOOKS
from strata.workflows.confirm import prepare
from strata.workflows.loading import Job
from strata.workflows.options import ConfirmOptions

ITEMS = Path(__file__).with_name("results") / "verdict-items.json"
TRUE_RETENTIONS = (0.90, 0.93, 0.95, 0.97, 0.99, 1.0)
_UNEVEN = 2  # the shape of the gamma distribution of the contexts' rates

Contexts = list[list[tuple[str, float, float]]]  # each item's task, and its score under both models


def record(model: str, text: str) -> dict[str, Any]:
    """The contexts that a confirmation has read by each look, and for each figure the items of the first."""
    options = ConfirmOptions(model, data=text, documents=32, skip_selection_documents=True, dtype="bfloat16")
    prepared = prepare(options, Job.start(options), ["retrieval", "tasks", "replies"])
    (checks,) = prepared.context_checks
    assert isinstance(checks, SequentialChecks)
    jobs, _ = checks.supply.jobs(prepared.comparison, [check.section for check in checks.checks])
    rows = measure_jobs(checks.checks, jobs[0], prepared.comparison, checks.supply.tokenizer, "")
    found = dict[str, Contexts]()
    for check in checks.checks:
        for name, items in check.items(rows[check.section]).items():
            by_unit = defaultdict(list)
            for item in items:
                if item.reference:
                    by_unit[item.unit].append((item.task, round(item.reference, 3), round(item.candidate, 3)))
            found[name] = list(by_unit.values())
    return {"looks": list(accumulate(map(len, jobs))), "items": found}


def without_gains(contexts: Contexts) -> Contexts:
    """No task's gain counts in a verdict, so none may count in the true retention. The noise stays.

    A task with a few items in the whole sample is one that the reference fails, which a verdict leaves out.
    """
    counts = Counter(task for task, *_ in chain(*contexts))
    kept = ([item for item in context if counts[item[0]] >= MIN_ITEMS] for context in contexts)
    contexts = list(filter(None, kept))
    sums = defaultdict[str, np.ndarray](lambda: np.zeros(2))
    for task, *scores in chain(*contexts):
        sums[task] += scores
    scales = {task: min(before / after, 1) for task, (before, after) in sums.items()}
    return [[(task, before, after * scales[task]) for task, before, after in context] for context in contexts]


def draw(contexts: Contexts, truth: float, rng: np.random.Generator, unit: str) -> list[Item]:
    """One context of a plan that retains `truth` of what the reference does."""
    before, after = np.sum([scores for context in contexts for _, *scores in context], axis=0)
    tasks, reference, candidate = map(np.array, zip(*contexts[rng.integers(len(contexts))], strict=True))
    if truth > after / before + 1e-9:
        candidate = reference + (candidate - reference) * (1 - truth) / (1 - after / before)
    else:
        rate = (1 - truth * before / after) * rng.gamma(_UNEVEN) / _UNEVEN
        candidate = candidate * (rng.random(len(candidate)) >= rate)
    return [Item(task, unit, *scores) for task, *scores in zip(tasks, reference, candidate, strict=True)]


def outcome(contexts: Contexts, looks: list[int], truth: float, rng: np.random.Generator) -> str:
    items, drawn = list[Item](), 0
    for look, end in enumerate(looks):
        while drawn < len(contexts) * end / looks[0]:
            items += draw(contexts, truth, rng, str(drawn))
            drawn += 1
        names = {item.task: item.task for item in items}
        found = decide(items, names, (), Look(tail_of(LOOKS), look + 1 == LOOKS, {}), "").outcome
        if found != UNDECIDED:
            break
    return PASSED if found == SKIPPED else found  # which would not stop the verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--record", nargs=2, metavar=("MODEL", "TEXT"))
    arguments = parser.parse_args()
    if arguments.record:
        ITEMS.write_text(json.dumps(record(*arguments.record), separators=(",", ":")) + "\n")
    print("passed / failed, at a true retention of", *TRUE_RETENTIONS, sep=" | ")
    recorded = json.loads(ITEMS.read_text())
    for name, found in recorded["items"].items():
        contexts, rng, trials = without_gains(found), np.random.default_rng(0), arguments.trials
        counts = [
            Counter(outcome(contexts, recorded["looks"], truth, rng) for _ in range(trials))
            for truth in TRUE_RETENTIONS
        ]
        cells = [f"{count[PASSED] / trials:.1%} / {count[FAILED] / trials:.1%}" for count in counts]
        print(f"{name}: {sum(map(len, contexts))} items in {len(contexts)} contexts", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
