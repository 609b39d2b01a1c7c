"""Tensor-parallel ranks: who holds which head, what imbalance costs, and plans that avoid it."""

import json
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

import strata
from strata import StrataConfig, StrataError
from strata.convert.ranks import Balance, heads_of_rank
from strata.selection.headquotient.audit import lower_triangle, read_audit
from strata.selection.headquotient.select import Budget
from strata.selection.ranks import head_ranks
from strata.selection.shape import HeadIndex, LayerSpec


def config_of(*rows, **fields):
    modes = [["LOCAL" if mode == "L" else "GLOBAL" for mode in row] for row in rows]
    sizes = {"num_hidden_layers": len(rows), "num_attention_heads": 8, "num_key_value_heads": len(rows[0])}
    return StrataConfig(head_modes=modes, local_window=8, sink_tokens=2, **sizes, **fields)


def test_a_rank_has_a_run_of_heads_or_a_copy_of_one():
    assert [list(heads_of_rank(6, rank, 2)) for rank in range(2)] == [[0, 1, 2], [3, 4, 5]]
    assert [list(heads_of_rank(2, rank, 4)) for rank in range(4)] == [[0], [0], [1], [1]]
    assert not heads_of_rank(0, 1, 2)
    with pytest.raises(StrataError, match="3 KV heads cannot be split over 2 ranks"):
        heads_of_rank(3, 0, 2)


def test_only_each_ranks_total_over_the_layers_counts():
    balance = Balance.of(config_of("GGLL", "LLGG").plan, 2, 100)
    assert (balance.global_heads, balance.cost, balance.note) == ([2, 2], 1, None)


def test_every_rank_pays_for_the_most_heads_of_each_kind():
    balance = Balance.of(config_of("GGLL", "GLGL").plan, 2, 100)
    assert (balance.global_heads, balance.cost) == ([3, 1], pytest.approx((3 * 100 + 3 * 10) / (2 * 100 + 2 * 10)))
    assert all(words in balance.note for words in ("1 to 3 global heads", "1.50 times", "--ranks 2"))
    assert Balance.of(config_of("GL", "GG").plan, 4, 100).global_heads == [2, 2, 1, 1]


def test_unequal_windows_cost_too():
    balance = Balance.of(config_of("GLLG", head_windows=[[None, 48, None, None]]).plan, 2, 100)
    assert (balance.cost, "each window" in balance.note) == (pytest.approx((100 + 50 + 10) / (100 + 25 + 5)), True)


def shape_of(layers, kv_heads, rows=None):
    return HeadIndex(layers, kv_heads, 8, 2, 100, rows)


def test_heads_are_numbered_by_rank_across_unlike_layers():
    assert head_ranks(shape_of(2, 2), 8).tolist() == [0, 1, 0, 1]
    rows = LayerSpec(4, 16), LayerSpec(0, 0), LayerSpec(2, 32, window=8), LayerSpec(2, 16)
    assert head_ranks(shape_of(4, 4, rows), 2).tolist() == [0, 0, 1, 1, 0, 1]
    for unlike, ranks in ((rows, 4), ((LayerSpec(2, 16), LayerSpec(2, 32)), 2)):
        with pytest.raises(StrataError, match="cannot balance this model"):
            head_ranks(shape_of(len(unlike), 4, unlike), ranks)


@pytest.mark.parametrize(
    ("budget", "count"),
    [({"fraction": 0.01 + 1 / 24}, 4), ({"fraction": 0.4}, 8), ({"fraction": 0.43}, 12), ({"kv_saved": 0.31}, 12)],
)
def test_a_budget_is_rounded_to_equal_shares(budget, count):
    assert Budget(ranks=4, **budget).count(shape_of(3, 8)) == count


def test_the_possible_counts_are_exactly_those_that_have_a_balanced_plan():
    shape, refused = shape_of(2, 4), 0
    every = [set(plan) for size in range(1, 9) for plan in combinations(range(8), size)]

    def is_balanced(plan, ranks):
        heads = shape.plan(shape.head_modes(np.isin(range(8), [*plan])))
        return Balance.of(heads, ranks, 100).cost == 1

    plans = {ranks: [plan for plan in every if is_balanced(plan, ranks)] for ranks in (2, 4, 8)}
    for seed in range(60):
        rng = np.random.default_rng(seed)
        marks, graph_heads, ranks = rng.choice(3, 8, p=[0.6, 0.2, 0.2]), int(rng.integers(4)), (2, 4, 8)[seed % 3]
        kept, local = (set(np.flatnonzero(marks == mark).tolist()) for mark in (1, 2))
        allowed = (plan for plan in plans[ranks] if local <= plan and not kept & plan)
        expected = {len(plan) for plan in allowed if sum(head >= 4 for head in plan) >= graph_heads}
        forced = {"force_global": [divmod(h, 4) for h in kept], "force_local": [divmod(h, 4) for h in local]}
        asked = Budget(ranks=ranks, graph_heads=graph_heads, **forced)
        if expected:
            assert list(asked.counts(shape)) == sorted(expected), seed
        else:
            refused += 1
            with pytest.raises(StrataError, match="--force-global"):
                asked.counts(shape)
    assert 5 <= refused <= 30


@pytest.fixture
def lopsided(localized):
    """An audit of 3 layers of 2 KV heads, in which every head of the first rank is the cheaper."""
    return replace(read_audit(localized), fisher=lower_triangle(np.diag([1.0, 9.0, 2.0, 8.0, 3.0, 7.0])))


def test_select_balances_the_ranks_or_says_what_the_plan_costs(command, lopsided, tmp_path):
    (tmp_path / "audit.json").write_text(json.dumps(lopsided.to_dict()))
    status, out, _ = command("select", "audit.json", "--out", "uneven.json", "--fraction", 0.34)
    assert (status, "times over 2 ranks" in " ".join(out.split())) == (0, True)
    status, out, _ = command("select", "audit.json", "--out", "even.json", "--fraction", 0.34, "--ranks", 2)
    assert (status, "times over" in " ".join(out.split())) == (0, False)
    plan = strata.select(lopsided, fraction=0.34, ranks=2)
    assert plan.head_modes == [["LOCAL", "GLOBAL"], ["GLOBAL", "GLOBAL"], ["GLOBAL", "LOCAL"]]
    assert "balanced over 2 ranks" in plan.selection.method


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"ranks": 3}, "2 KV heads cannot be split over 3 ranks"),
        ({"ranks": 2, "force_local": "0.0,1.0"}, "needs 4 local heads over --ranks 2, but --fraction 0.25 gives 2"),
        ({"ranks": 2, "force_global": "0.0,1.0", "fraction": 0.6}, "leaves 2 over --ranks 2"),
    ],
)
def test_a_balance_that_cannot_be_had_is_refused(lopsided, keywords, message):
    with pytest.raises(StrataError, match=message):
        strata.select(lopsided, **keywords)
