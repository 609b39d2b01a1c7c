"""The one rule, and its errors over all the looks."""

import re
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from strata.eval.checks.base import Comparison, Findings
from strata.eval.checks.generation import _how_to_decide, excess_faults
from strata.eval.checks.sequential import SequentialChecks
from strata.eval.pair import Pair
from strata.eval.retention import ERROR, MIN_RETAINED, fewest_items, more_needed, outcome_of, retention, tail_of
from strata.eval.tasks.prompts import Context
from strata.eval.tasks.supply import LONG_REPLIES, LOOKS

from helpers.tiny import random_ids, tiny_model


@pytest.mark.parametrize(
    ("interval", "outcome"),
    [((0.95, 1.2), "passed"), ((0.949, 1.2), "undecided"), ((0.1, 0.95), "undecided"), ((0.1, 0.949), "failed")],
)
def test_only_a_whole_interval_decides(interval, outcome):
    assert outcome_of(interval, MIN_RETAINED) == outcome


@pytest.mark.parametrize(("looks", "items"), [(1, 73), (3, 87)])
def test_a_lossless_plan_passes_only_on_enough_items(looks, items):
    def outcome(count):
        return retention(np.ones(count), np.ones(count), np.arange(count) % 8, tail=tail_of(looks)).outcome

    assert (fewest_items(tail_of(looks)), outcome(items - 1), outcome(items)) == (items, "undecided", "passed")


def test_the_interval_is_over_contexts_and_not_over_items():
    reference, candidate = np.ones(200), np.arange(200) >= 20
    apart, together = (retention(candidate, reference, np.arange(200) // size) for size in (1, 20))
    assert together.retained == apart.retained == 0.9
    assert together.interval[0] < 0.75 < 0.82 < apart.interval[0]


def outcome_over_looks(kept, rng, noise, each=14, ends=(8, 16, 32)):
    """Items are lost whole, or more so in some contexts, or all lose a little."""
    shape = ends[-1], each
    if noise == "smooth":
        candidate = rng.beta(4 * kept, 4 * (1 - kept), shape)
    else:
        chances = rng.beta(20 * kept, 20 * (1 - kept), (ends[-1], 1)) if noise == "clustered" else kept
        candidate = rng.random(shape) < chances
    for end in ends:
        items = np.arange(end * each)
        outcome = retention(candidate[:end].ravel(), np.ones(len(items)), items // each, tail=tail_of(LOOKS)).outcome
        if outcome != "undecided":
            break
    return outcome


@pytest.mark.parametrize("noise", ["whole", "clustered", "smooth"])
def test_a_plan_at_its_margin_seldom_passes_and_a_good_one_mostly_does(noise):
    rng = np.random.default_rng(0)
    at_margin = [outcome_over_looks(MIN_RETAINED, rng, noise) for _ in range(400)]
    assert max(at_margin.count("passed"), at_margin.count("failed")) <= ERROR * 400
    assert [outcome_over_looks(0.99, rng, noise) for _ in range(100)].count("passed") >= 90
    assert [outcome_over_looks(0.8, rng, noise) for _ in range(40)].count("failed") >= 38


def test_free_replies_seldom_pass_a_plan_at_their_margin_or_fail_one_that_is_no_worse():
    counts = np.arange((first := LONG_REPLIES[0]) + 1)
    outcomes = np.array([excess_faults(worse, 0, first, tail_of(LOOKS))[1] for worse in counts])
    assert (outcomes[0], outcomes[-1]) == ("passed", "failed")
    assert stats.binom.pmf(counts, first, 1 / 3)[outcomes == "passed"].sum() <= ERROR / LOOKS
    assert stats.binom.pmf(counts, first, 1 - MIN_RETAINED)[outcomes == "failed"].sum() <= ERROR / 2


def test_with_faults_on_one_side_the_upper_end_is_wilsons():
    wilson = stats.binomtest(5, 12).proportion_ci(0.95, "wilson").high
    assert excess_faults(5, 0, 12, 0.025)[0][1] == pytest.approx(wilson)
    assert excess_faults(0, 5, 12, 0.025)[0][0] == pytest.approx(-wilson)


@pytest.mark.parametrize(
    ("either", "excess", "least", "most"), [(0.4, 0, 0.95, 1), (0.4, 1 / 3, 0, ERROR), (1 / 3, 1 / 3, 0, ERROR)]
)
def test_free_replies_decide_where_the_reference_has_faults_too(either, excess, least, most):
    """In a share `either` of the replies, only one of the two models has a fault."""
    shares, rng = [(either + excess) / 2, (either - excess) / 2, 1 - either], np.random.default_rng(0)

    def outcome():
        totals = np.cumsum([rng.multinomial(count, shares) for count in LONG_REPLIES], axis=0)
        found = (excess_faults(*counts[:2], counts.sum(), tail_of(LOOKS))[1] for counts in totals)
        return next((each for each in found if each != "undecided"), None)

    assert least <= np.mean([outcome() == "passed" for _ in range(1000)]) <= most


@pytest.mark.parametrize(("lost", "outcome"), [(0, "passed"), (1, "passed"), (5, "failed")])
def test_the_text_that_an_undecided_check_asks_for_decides_it(lost, outcome):
    def figure(count):
        items = np.arange(count)
        return retention(items % 50 >= lost, np.ones(count), items)

    assert figure(50).outcome == "undecided"
    advice = more_needed(50, figure(50).growth, "prompts")
    needed = int(re.fullmatch(r"About (\d+) prompts would decide it, in place of 50\.", advice)[1])
    assert (figure(needed).outcome, figure(needed // 2).outcome) == (outcome, "undecided")
    assert "may not decide it" in more_needed(50, 1e3, "prompts")


@dataclass
class Counting:
    """A check that has its outcome once it has seen so many contexts."""

    section: str
    needs: int
    outcome: str = "passed"

    def looks(self, supply):
        return LOOKS

    def measure(self, reading, context, earlier):
        return [context]

    def judge(self, rows, look):
        outcome = self.outcome if len(rows) >= self.needs else "undecided"
        return Findings({self.section: SimpleNamespace(outcome=outcome, seen=len(rows), tail=look.tail)})


@pytest.mark.parametrize(
    ("checks", "expected"),
    [
        ([Counting("a", 1), Counting("b", 3), Counting("c", 9)], [("passed", 2), ("passed", 4), ("undecided", 8)]),
        ([Counting("a", 3, "failed"), Counting("b", 9)], [("failed", 4), ("undecided", 4)]),
    ],
)
def test_each_check_asks_until_it_is_decided_or_another_fails(checks, expected):
    jobs = [[lambda: [Context(random_ids(4), "here")]] * count for count in (2, 2, 4)]
    supply = SimpleNamespace(sha256=None, tokenizer=None, jobs=lambda *_: (jobs, Findings()))
    comparison = Comparison(pair=Pair.of(tiny_model()), windows=[], context=64, vocabulary=None)
    results = SequentialChecks(supply, checks).run(comparison, {}).sections.values()
    assert [(result.outcome, result.seen) for result in results] == expected
    assert {result.tail for result in results} == {ERROR / LOOKS}


def test_undecided_free_generation_says_how_many_replies_would_decide_it():
    tail = tail_of(LOOKS)
    times = int(_how_to_decide(8, 3, 32, tail).split()[1]) // 32
    outcomes = [excess_faults(8 * each, 3 * each, 32 * each, tail)[1] for each in (times - 1, times)]
    assert outcomes == ["undecided", "passed"]


def two_tasks(kept, gain, rng, each=8, contexts=32):
    """The first loses items whole. The second gains, and is noisy."""
    reference, tasks = np.full((contexts, 2, each), 0.5), np.tile(np.repeat([0, 1], each), contexts)
    candidate = reference * (rng.random(reference.shape) < kept)
    candidate[:, 1] = 0.5 * gain + rng.uniform(-0.2, 0.2, (contexts, 1))
    return retention(candidate.ravel(), reference.ravel(), np.arange(tasks.size) // (2 * each), tasks)


def test_a_task_that_clearly_gains_adds_no_noise():
    figure = two_tasks(1, 1.4, np.random.default_rng(0))
    assert (figure.retained, figure.outcome) == (1, "passed")
    assert two_tasks(1, 1, np.random.default_rng(0)).interval[0] < figure.interval[0] - 0.02


@pytest.mark.parametrize("gain", [1, 1.1, 1.4])
def test_no_gain_lets_a_plan_at_its_margin_pass_more_often(gain):
    rng = np.random.default_rng(0)
    assert [two_tasks(0.9, gain, rng).outcome for _ in range(300)].count("passed") <= ERROR * 300


def test_the_gains_of_many_tasks_pay_for_no_loss():
    tasks = np.arange(800) % 40
    figure = retention(np.where(tasks < 4, 0, 0.8), np.full(800, 0.5), np.arange(800) // 40, tasks)
    assert figure.retained == pytest.approx(0.9)
    assert figure.interval[0] < 0.9
