"""Contenders take turns, and are compared within a round."""

import random
from itertools import count

from strata.runtime.timing import Spread, take_turns, turn_order


def test_each_round_begins_with_the_next_contender_and_warming_up_is_not_kept():
    tick = count().__next__
    results = take_turns({"a": tick, "b": tick, "c": tick}, rounds=3, warm_up=1)
    assert results == {"a": [3, 8, 10], "b": [4, 6, 11], "c": [5, 7, 9]}


def test_shuffled_contenders_come_in_every_order():
    rng = random.Random(0)
    assert len({"".join(turn_order("abc", turn, rng)) for turn in range(50)}) == 6


def test_a_ratio_is_free_of_drift_between_rounds():
    assert Spread.of_ratios([2, 20, 6], [1, 10, 3]) == Spread(2, 2, 2)


def test_a_spread_has_the_range_or_the_quartiles():
    values = [7, 1, 2, 3, 4, 5, 6]
    assert (str(Spread.of(values)), Spread.of(values, quartiles=True)) == ("4.00 (1.00 to 7.00)", Spread(4, 2, 6))
