"""Options are declared once, and their flags, keywords and checks follow."""

import inspect
import math
import re
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest

import strata
from strata import StrataError
from strata.cli.commands import COMMANDS
from strata.workflows import options
from strata.workflows.option_types import Choice, Count, Declared, Number, Option, flag_of, takes

CLASSES = sorted({options.PreviewOptions, *(entry.options for entry in COMMANDS.values())}, key=str)
FUNCTIONS = [name for name in strata.__all__ if name.islower()]


def make(cls, **given):
    return cls(**{field.name: "x" for field in cls.declared() if field.default is inspect.Parameter.empty} | given)


def numbers(cls):
    """By their types, so that one declared without a range is among them. Heads are named by numbers, not counted."""
    named = re.compile(r"\b(int|float)\b")
    return [field for field in cls.declared() if named.search(str(field.type)) and not field.name.startswith("force_")]


@pytest.mark.parametrize("cls", CLASSES)
def test_every_number_has_a_range_and_every_count_a_limit(cls):
    for field in numbers(cls):
        assert isinstance(field.option.range, Number if "float" in str(field.type) else Count | Choice), field.name
        assert field.option.range.words.lower() in field.help.lower()
        wrong = [-1, "8", True, math.nan]
        if field.option.range.kind is int:
            wrong += [8.0, 2**63 if field.name == "seed" else 10**9]
        for value in wrong:
            with pytest.raises(StrataError, match=f"^{flag_of(field.name)} must be"):
                make(cls, **{field.name: value})


def test_a_range_holds_its_ends_as_it_says():
    cases = [
        (Count(2, 5), "from 2 to 5", [2, 5], [1, 6, None]),
        (Number(at_least=0, at_most=1), "at least 0 and at most 1", [0, 1.0], [-1e-9, 1.001]),
        (Number(above=0, below=1), "above 0 and below 1", [0.5], [0, 1]),
        (Number(above=1, below=math.inf), "above 1 and finite", [1e300], [1, math.inf]),
        (Number(at_least=0), "at least 0", [0, math.inf], [math.nan]),
        (Choice(3, 4, 8), "3, 4 or 8", [4], [5, 4.0]),
    ]
    for allowed, words, inside, outside in cases:
        assert allowed.words == words
        for value in inside:
            assert allowed.checked("--x", value) == value
        for value in outside:
            with pytest.raises(StrataError, match=f"--x must be .*{words}; got {value}"):
                allowed.checked("--x", value)


def test_a_numpy_number_becomes_one_that_a_report_can_store():
    assert type(make(options.LocalizeOptions, fraction=np.float32(0.5)).fraction) is float


def test_a_list_is_checked_by_value_and_by_length():
    assert make(options.ProfileOptions, batch=iter([1, 4]), prefix=7, plan="a.json").batch == (1, 4)
    with pytest.raises(StrataError, match="--batch must be a whole number from 1 to 4,096; got 5000"):
        make(options.ProfileOptions, batch=[1, 5000])
    with pytest.raises(StrataError, match="--prefix takes at most 64 values"):
        make(options.ProfileOptions, prefix=count(1))


@pytest.mark.parametrize(
    ("cls", "given"),
    [
        (options.LocalizeOptions, {"replications": 100, "calibration_documents": 10**5}),
        (options.AuditOptions, {"exact": True, "pool": 1000, "exact_documents": 100, "documents": 100}),
        (options.ModulesOptions, {"bootstraps": 1000, "starts": 1000}),
        (options.ModulesOptions, {"bootstraps": 1000, "documents": 10**6}),
        (options.ModulesOptions, {"random_sets": 1000, "causal_documents": 10**6}),
    ],
)
def test_counts_within_their_limits_may_not_multiply_past_all_use(cls, given):
    with pytest.raises(StrataError, match="must come to at most"):
        make(cls, **given)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_shows_its_keywords_and_their_help(name):
    function = getattr(strata, name)
    parameters = inspect.signature(function).parameters.values()
    assert not [field for field in parameters if field.kind in (field.VAR_KEYWORD, field.VAR_POSITIONAL)]
    assert all(f"\n    {field.name}: " in function.__doc__ for field in parameters)
    assert "options" not in inspect.signature(function).parameters


def test_one_declaration_gives_the_keyword_its_default_its_check_and_its_protection():
    @dataclass(frozen=True, kw_only=True, eq=False)
    class Shared(options.ModelOptions):
        tasks: Annotated[Path | None, Option("Questions.", reads="FILE")] = None
        questions: Annotated[int, Option("How many.", Count(1, 99))] = 5

    @dataclass(frozen=True, kw_only=True, eq=False)
    class Own(Shared):
        questions: int = 7

    job = takes(Own)(lambda chosen: (chosen.questions, chosen.inputs))
    assert job("model", tasks="tasks.jsonl") == (7, ["model", "tasks.jsonl"])
    assert Own.declared()[-1] == Declared("questions", int, 7, Option("How many.", Count(1, 99)))
    assert job.__doc__.endswith("questions: How many. From 1 to 99. Default: 7.")
    with pytest.raises(StrataError, match="--questions must be a whole number from 1 to 99"):
        job("model", questions=100)


def test_the_manual_states_the_limit_of_every_count():
    page = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    rows = page[page.index("## Limits") :].splitlines()
    for field in (field for cls in CLASSES for field in numbers(cls) if field.name != "seed"):
        if isinstance(allowed := field.option.range, Count):
            assert any(f"`{flag_of(field.name)}`" in row and f"| {allowed.le:,} |" in row for row in rows), field.name
