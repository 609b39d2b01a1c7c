"""Plan files with a window for each head."""

import json
import shutil

import pytest

import strata
from strata import StrataError
from strata.convert.plan import parse_plan
from strata.runtime.scoring import scorer_for

from helpers.commands import load
from helpers.tiny import MIXED, tiny_config, tiny_model

WINDOWS = [[3, None, None], [9, 9, 1], [None] * 3, [None, 20, None]]
OTHERS = [[4, None, None], *WINDOWS[1:]]


def test_only_a_plan_that_uses_head_windows_lists_them():
    plain, mixed = tiny_config().plan, tiny_config(head_windows=WINDOWS).plan
    assert ("head_windows" in plain.to_dict(), mixed.to_dict()["head_windows"]) == (False, WINDOWS)
    assert parse_plan(json.loads(json.dumps(mixed.to_dict())), plain) == mixed
    of_a_global_head = plain.with_fields(head_windows=[[None, 7, None], *[[None] * 3] * 3])
    assert (of_a_global_head, of_a_global_head.to_dict()) == (plain, plain.to_dict())


def test_a_plans_hash_and_its_scores_key_follow_what_each_head_sees():
    model = tiny_model()

    def names(windows):
        return model.set_head_windows(windows).config.plan.sha256, scorer_for(model, "weights").key

    plain, windowed, other, spelled_out = map(names, (None, WINDOWS, OTHERS, [[6] * 3] * 4))
    assert (len({*plain, *windowed, *other}), spelled_out) == (6, plain)


def test_a_file_without_head_windows_drops_the_models():
    assert parse_plan(MIXED, tiny_config(head_windows=WINDOWS).plan) == tiny_config().plan


@pytest.mark.parametrize(("windows", "message"), [(WINDOWS[1:], "lists 3 layers"), ([[0] * 3] * 4, "head 0 has 0")])
def test_windows_that_do_not_fit_are_refused(windows, message):
    with pytest.raises(StrataError, match=message):
        parse_plan({"head_modes": MIXED, "head_windows": windows}, tiny_config().plan)


def test_verify_finds_a_window_that_the_config_does_not_have(localized, tmp_path):
    folder = shutil.copytree(localized, tmp_path / "folder")
    (folder / "plan.json").write_text(json.dumps(load(folder / "plan.json") | {"head_windows": [[5, 5]] * 3}))
    (failure,) = [failure for failure in strata.verify(folder).failures if failure.check == "plan"]
    assert "has the windows" in failure.problem
