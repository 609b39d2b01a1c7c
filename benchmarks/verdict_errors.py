"""How often each check passes a plan whose true retention is known, within its default looks.

Contexts are resampled from those of a real run. To lower their retention, items are lost whole, which is the noisiest
way to lose them, at a rate that differs between contexts. `--record MODEL TEXT` takes the items of another run.
"""

import argparse
import json
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from strata.eval.checks.by_task import decide
from strata.eval.checks.sequential import Item, Look, SequentialChecks, measure_jobs
from strata.eval.retention import FAILED, PASSED, UNDECIDED, tail_of
from strata.eval.tasks.supply import LOOKS
from strata.workflows.confirm import prepare
from strata.workflows.loading import Job
from strata.workflows.options import ConfirmOptions

ITEMS = Path(__file__).with_name("results") / "verdict-items.json"
TRUE_RETENTIONS = (0.90, 0.93, 0.95, 0.97, 0.99, 1.0)
_UNEVEN = 2  # the shape of the gamma distribution of the contexts' rates

Contexts = list[list[tuple[str, float, float]]]  # each item's task, and its score under both models


def record(model: str, text: str) -> dict[str, Contexts]:
    """For each figure, the contexts of a confirmation's first look."""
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
    return found


def draw(contexts: Contexts, truth: float, rng: np.random.Generator, unit: str) -> list[Item]:
    """One context of a plan that retains `truth` of what the reference does."""
    before, after = np.sum([scores for context in contexts for _, *scores in context], axis=0)
    tasks, reference, candidate = map(np.array, zip(*contexts[rng.integers(len(contexts))], strict=True))
    if truth > after / before:
        candidate = reference + (candidate - reference) * (1 - truth) / (1 - after / before)
    else:
        rate = (1 - truth * before / after) * rng.gamma(_UNEVEN) / _UNEVEN
        candidate = candidate * (rng.random(len(candidate)) >= rate)
    return [Item(task, unit, *scores) for task, *scores in zip(tasks, reference, candidate, strict=True)]


def outcome(contexts: Contexts, truth: float, rng: np.random.Generator) -> str:
    """Each look doubles the contexts."""
    items, drawn = list[Item](), 0
    for look in range(LOOKS):
        while drawn < len(contexts) << look:
            items += draw(contexts, truth, rng, str(drawn))
            drawn += 1
        names = {item.task: item.task for item in items}
        found = decide(items, names, (), Look(tail_of(LOOKS), look + 1 == LOOKS, {}), "").outcome
        if found != UNDECIDED:
            break
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--record", nargs=2, metavar=("MODEL", "TEXT"))
    arguments = parser.parse_args()
    if arguments.record:
        ITEMS.write_text(json.dumps(record(*arguments.record), separators=(",", ":")) + "\n")
    print("passed / failed, at a true retention of", *TRUE_RETENTIONS, sep=" | ")
    for name, contexts in json.loads(ITEMS.read_text()).items():
        rng, trials = np.random.default_rng(0), arguments.trials
        counts = [Counter(outcome(contexts, truth, rng) for _ in range(trials)) for truth in TRUE_RETENTIONS]
        cells = [f"{count[PASSED] / trials:.1%} / {count[FAILED] / trials:.1%}" for count in counts]
        print(f"{name}: {sum(map(len, contexts))} items in {len(contexts)} contexts", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
