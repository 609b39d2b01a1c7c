"""The greedy start and the mixed-integer program, against brute force."""

import math
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from strata.selection.solve import Problem, final_layer, greedy_plan, safest, solve


def plain(costs, count):
    none = np.zeros(len(costs), dtype=bool)
    return Problem(costs, count, none, ~none, none, 0, np.zeros(len(costs)))


def hard_problem(seed, heads=12, count=5):
    """Strong interactions, any scale, and each constraint in about half of the seeds. Odd seeds are not convex."""
    rng = np.random.default_rng(seed)
    effects = rng.normal(size=(heads, 4)) * rng.lognormal(sigma=0.5, size=(heads, 1))
    noise = rng.normal(size=(heads, heads)) * 0.2 * (seed % 2)
    problem = plain((effects @ effects.T + noise + noise.T) * 10.0 ** rng.integers(-9, 2), count)
    if rng.random() < 0.5:
        problem = replace(problem, forced=np.arange(heads) == 0, free=np.arange(heads) > 1)
    if rng.random() < 0.5:
        problem = replace(problem, reserved=final_layer(heads, 3), at_least=2)
    if rng.random() < 0.5:
        problem = replace(problem, parts=rng.normal(0.1, 0.1, heads))
        problem = replace(problem, allowance=problem.parts @ safest(problem) + 0.3 * rng.random())
    return problem


def allowed_plans(problem):
    """With the constraints spelled out apart from the product's."""
    heads = range(len(problem.costs))
    return [
        np.isin(heads, chosen)
        for chosen in combinations(heads, problem.count)
        if all(problem.free[head] or problem.forced[head] == (head in chosen) for head in heads)
        and sum(problem.reserved[head] for head in chosen) >= problem.at_least
        and sum(problem.parts[head] for head in chosen) <= problem.allowance + 1e-12
    ]


def test_the_program_equals_brute_force_where_the_greedy_plan_often_does_not():
    improved = 0
    for seed in range(40):
        problem = hard_problem(seed)
        solved, best = solve(problem), min(allowed_plans(problem), key=problem.cost)
        assert solved.local.tolist() == best.tolist(), seed
        assert (solved.gap < 1e-4, solved.timed_out, len(solved.pool)) == (True, False, problem.free.sum())
        improved += problem.cost(solved.local) < problem.cost(solved.start)
    assert improved >= 5


@pytest.mark.parametrize("seed", range(12))
def test_the_greedy_plan_is_allowed_and_no_exchange_improves_it(seed):
    problem = hard_problem(seed)
    local, plans = greedy_plan(problem)[0], allowed_plans(problem)
    assert min(map(problem.cost, (plan for plan in plans if (plan != local).sum() <= 2))) == problem.cost(local)
    assert local.tolist() in [plan.tolist() for plan in plans]
    assert problem.parts @ safest(problem) == pytest.approx(min(problem.parts @ plan for plan in plans))


@pytest.mark.parametrize("seed", range(8))
def test_a_small_pool_is_solved_whole_and_is_never_worse_than_the_start(seed):
    problem = hard_problem(seed, heads=15, count=7)
    solved = solve(problem, pool_size=6)
    outside = ~np.isin(np.arange(15), solved.pool)
    rivals = [plan for plan in allowed_plans(problem) if np.array_equal(plan[outside], solved.local[outside])]
    assert len(solved.pool) == 6
    assert problem.cost(solved.local) == min(map(problem.cost, rivals)) <= problem.cost(solved.start)


@pytest.mark.parametrize("seconds", [0, 0.3])
def test_a_time_limit_leaves_an_allowed_plan_and_admits_its_gap(seconds):
    problem = hard_problem(0, heads=60, count=30)
    solved = solve(problem, pool_size=60, time_limit=seconds)
    assert (solved.timed_out, problem.allows(solved.local)) == (True, True)
    assert problem.cost(solved.local) <= problem.cost(solved.start)
    assert solved.gap is None or solved.gap > 0.01


def test_heads_whose_errors_cancel_beat_heads_that_are_cheaper_alone():
    effects = np.array([[1.0, 0.0], [0.9, 0.1], [-1.05, 0.0]])
    assert solve(plain(effects @ effects.T, 2)).local.tolist() == [True, False, True]


def test_among_equal_heads_the_seed_fixes_the_result():
    first, again, other = (solve(plain(np.zeros((20, 20)), 9), 6, math.inf, seed) for seed in (1, 1, 2))
    assert (first.local.tolist(), first.pool.tolist()) == (again.local.tolist(), again.pool.tolist())
    assert (first.pool.tolist() != other.pool.tolist(), first.gap) == (True, 0)


def test_a_budget_that_leaves_one_plan_needs_no_program():
    solved = solve(plain(np.eye(4), 4))
    assert (solved.local.all(), len(solved.pool), solved.gap) == (True, 0, 0)
