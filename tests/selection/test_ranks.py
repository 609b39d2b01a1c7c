"""Tensor-parallel ranks: who holds which head, what imbalance costs, and plans that avoid it."""

import pytest

from strata import StrataConfig, StrataError
from strata.selection.ranks import Balance, heads_of_rank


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
    balance = Balance.of(config_of("GGLL", "LLGG"), 2, 100)
    assert (balance.global_heads, balance.cost, balance.note) == ([2, 2], 1, None)


def test_every_rank_pays_for_the_most_heads_of_each_kind():
    balance = Balance.of(config_of("GGLL", "GLGL"), 2, 100)
    assert (balance.global_heads, balance.cost) == ([3, 1], pytest.approx((3 * 100 + 3 * 10) / (2 * 100 + 2 * 10)))
    assert all(words in balance.note for words in ("1 to 3 global heads", "1.50 times", "--ranks 2"))
    assert Balance.of(config_of("GL", "GG"), 4, 100).global_heads == [2, 2, 1, 1]


def test_unequal_windows_cost_too():
    balance = Balance.of(config_of("GLLG", head_windows=[[None, 48, None, None]]), 2, 100)
    assert (balance.cost, "each window" in balance.note) == (pytest.approx((100 + 50 + 10) / (100 + 25 + 5)), True)
