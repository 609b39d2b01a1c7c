"""The greedy start and the mixed-integer program, against brute force."""

import math
import tracemalloc
from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest

from strata.selection.headquotient import solve as solver
from strata.selection.headquotient.solve import Problem, Quotas, greedy_plan, safest, solve


def final_layer(heads, layers):
    return np.arange(heads) >= heads - heads // layers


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
        and (
            problem.balance is None
            or all(
                sum(problem.balance.ranks[h] == r for h in chosen) == n for r, n in enumerate(problem.balance.counts)
            )
        )
    ]


@pytest.mark.parametrize("partial_plans", [8, 2**17], ids=["branching", "one bound"])
def test_the_program_equals_brute_force_where_the_greedy_plan_often_does_not(monkeypatch, partial_plans):
    monkeypatch.setattr(solver, "_PARTIAL_PLANS", partial_plans)
    improved = 0
    for seed in range(40):
        problem = hard_problem(seed)
        solved, best = solve(problem), min(allowed_plans(problem), key=problem.cost)
        assert solved.local.tolist() == best.tolist(), seed
        assert (solved.gap < 1e-4, solved.timed_out, len(solved.pool)) == (True, False, problem.free.sum())
        improved += problem.cost(solved.local) < problem.cost(solved.start)
    assert improved >= 5


@pytest.mark.parametrize("partial_plans", [8, 2**17], ids=["branching", "one bound"])
def test_heads_of_different_widths_reach_their_bytes_at_the_least_cost(monkeypatch, partial_plans):
    monkeypatch.setattr(solver, "_PARTIAL_PLANS", partial_plans)
    bound = 0
    for seed in range(16):
        widths = np.random.default_rng(seed).choice([8, 16, 40], 10)
        problem = replace(hard_problem(seed, heads=10), widths=widths, least_width=int(widths.sum()) // 2)
        problem = replace(problem, count=solver.count_for_width(problem))
        problem = replace(problem, allowance=problem.parts @ safest(problem) + 0.1)
        plans = allowed_plans(problem)
        best = min((plan for plan in plans if widths @ plan >= problem.least_width), key=problem.cost)
        assert solve(problem).local.tolist() == best.tolist(), seed
        bound += problem.cost(best) > min(map(problem.cost, plans))
    assert bound >= 4


def balanced(problem, ranks, slack):
    """Layers of `ranks` heads, or of four for two ranks."""
    heads = np.arange(len(problem.costs))
    quotas = Quotas(heads % 4 // 2 if ranks == 2 else heads % ranks, np.full(ranks, problem.count // ranks))
    problem = replace(problem, balance=quotas, allowance=math.inf)
    return replace(problem, allowance=problem.parts @ safest(problem) + slack)


@pytest.mark.parametrize("partial_plans", [8, 2**17], ids=["branching", "one bound"])
def test_a_balanced_plan_is_the_cheapest_that_gives_each_rank_its_quota(monkeypatch, partial_plans):
    monkeypatch.setattr(solver, "_PARTIAL_PLANS", partial_plans)
    bound = improved = 0
    for seed in range(24):
        ranks = 2 + seed % 3
        free = hard_problem(seed, count=8 if ranks == 4 else 6)
        problem = balanced(replace(free, at_least=free.at_least * 3 // 2), ranks, [0, 0.2, 0.4, math.inf][seed // 6])
        solved, plans = solve(problem), allowed_plans(problem)
        assert problem.parts @ safest(problem) == pytest.approx(min(problem.parts @ plan for plan in plans)), seed
        assert (solved.local.tolist(), solved.gap) == (min(plans, key=problem.cost).tolist(), 0), seed
        assert problem.allows(solved.start)
        bound += not problem.allows(solve(replace(problem, balance=None)).local)
        improved += problem.cost(solved.local) < problem.cost(solved.start)
    assert (bound >= 12, improved >= 2) == (True, True), (bound, improved)


def test_reserved_heads_go_to_the_rank_where_they_displace_the_least():
    parts, reserved = np.array([0.0, 0.5, 0.1, 0.2]), np.array([False, False, True, True])
    quotas = Quotas(np.array([0, 1, 0, 1]), np.array([1, 1]))
    problem = replace(plain(np.eye(4), 2), parts=parts, reserved=reserved, at_least=1, balance=quotas)
    assert np.flatnonzero(safest(problem)).tolist() == [0, 3]


@pytest.mark.parametrize("seed", range(4))
def test_small_pools_and_shortlists_keep_the_balance(monkeypatch, seed):
    monkeypatch.setattr(solver, "_SHORTLIST_ABOVE", 0)
    monkeypatch.setattr(solver, "_SHORTLIST", 6)
    problem = balanced(hard_problem(seed, heads=48, count=20), 4, 0.3)
    solved = solve(problem, pool_size=10)
    assert (np.bincount(np.flatnonzero(solved.local) % 4).tolist(), problem.allows(solved.local)) == ([5] * 4, True)
    assert problem.cost(solved.local) <= problem.cost(solved.start)


@pytest.mark.parametrize("seed", range(12))
def test_the_greedy_plan_is_allowed_and_no_exchange_improves_it(seed):
    problem = hard_problem(seed)
    local, plans = greedy_plan(problem)[0], allowed_plans(problem)
    assert min(map(problem.cost, (plan for plan in plans if (plan != local).sum() <= 2))) == problem.cost(local)
    assert local.tolist() in [plan.tolist() for plan in plans]
    assert problem.parts @ safest(problem) == pytest.approx(min(problem.parts @ plan for plan in plans))


@pytest.mark.parametrize("seed", range(8))
def test_a_small_pool_is_solved_whole_and_is_never_worse_than_the_start(seed):
    problem = hard_problem(seed, heads=12, count=6)
    solved = solve(problem, pool_size=6)
    outside = ~np.isin(np.arange(12), solved.pool)
    rivals = [plan for plan in allowed_plans(problem) if np.array_equal(plan[outside], solved.local[outside])]
    assert len(solved.pool) == 6
    assert problem.cost(solved.local) == min(map(problem.cost, rivals)) <= problem.cost(solved.start)


def degenerate_problem(seed):
    """Dead, equal or vastly unequal heads, and limits with no slack: rounding could make a false bound of these."""
    rng = np.random.default_rng(seed)
    heads = int(rng.integers(2, 11))
    effects = rng.normal(size=(heads, rng.integers(1, 6)))
    effects = [
        effects * rng.lognormal(sigma=4, size=(heads, 1)),
        effects * (rng.random((heads, 1)) < 0.5),
        effects[rng.integers(2, size=heads)],
        effects.round(),
        np.ones_like(effects),
    ][seed % 5]
    problem = plain(effects @ effects.T * 10.0 ** rng.integers(-12, 6), int(rng.integers(1, heads)))
    at_least = min(rng.integers(3), problem.count, heads // 2)
    problem = replace(problem, reserved=final_layer(heads, 2), at_least=at_least, parts=rng.normal(0.1, 0.1, heads))
    return replace(problem, allowance=problem.parts @ safest(problem) + rng.choice([0, 0.02, 0.3, math.inf]))


def test_ties_and_limits_without_slack_still_give_the_best_plan():
    for seed in range(150):
        problem = degenerate_problem(seed)
        solved, least = solve(problem), min(map(problem.cost, allowed_plans(problem)))
        assert (problem.allows(solved.local), solved.gap) == (True, 0), seed
        assert problem.cost(solved.local) == pytest.approx(least, rel=1e-8, abs=1e-10 * problem.costs.max()), seed


@pytest.mark.parametrize("ticks", [0, 2])
def test_a_time_limit_leaves_an_allowed_plan_and_admits_its_gap(monkeypatch, ticks):
    problem = hard_problem(1, heads=24, count=12)
    least = problem.cost(solve(problem).local)
    monkeypatch.setattr(solver, "_PARTIAL_PLANS", 1)
    monkeypatch.setattr(solver, "time", SimpleNamespace(monotonic=iter(range(9)).__next__))
    solved = solve(problem, time_limit=ticks)
    assert (solved.timed_out, problem.allows(solved.local), solved.gap is None) == (True, True, ticks == 0)
    cost = problem.cost(solved.local)
    assert cost == problem.cost(solved.start)
    assert ticks == 0 or cost - solved.gap * abs(cost) < least


@pytest.mark.parametrize("seed", range(6))
def test_shortlists_still_end_where_no_exchange_improves_the_plan(monkeypatch, seed):
    for name, value in {"_SHORTLIST_ABOVE": 0, "_SHORTLIST": 4, "_BLOCK": 64}.items():
        monkeypatch.setattr(solver, name, value)
    problem = hard_problem(seed, heads=45, count=20)
    local = greedy_plan(problem)[0]
    neighbours = [local ^ np.isin(np.arange(45), pair) for pair in combinations(range(45), 2)]
    assert problem.allows(local)
    assert problem.cost(local) == pytest.approx(local @ problem.costs @ local / 2)
    assert problem.cost(local) <= min(problem.cost(plan) for plan in neighbours if problem.allows(plan))


def test_a_large_problem_is_solved_without_a_copy_of_its_costs():
    rng = np.random.default_rng(0)
    effects = rng.normal(size=(2048, 256)) * rng.lognormal(size=(2048, 1))
    problem = replace(plain(effects @ effects.T, 1536), parts=rng.exponential(size=2048) / 2048, allowance=0.6)
    tracemalloc.start()
    solved = solve(problem, pool_size=8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (problem.allows(solved.local), peak < problem.costs.nbytes / 3) == (True, True)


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
