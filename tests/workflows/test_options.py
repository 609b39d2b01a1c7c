"""Options are declared once, and their flags, keywords and checks follow."""

import inspect
import math
import re
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Annotated

import pytest

import strata
from strata import StrataError
from strata.cli.commands import COMMANDS
from strata.workflows import options
from strata.workflows.option_types import Choice, Count, Declared, Number, Option, flag_of, takes

CLASSES = sorted({options.PreviewOptions, *(entry.options for entry in COMMANDS.values())}, key=str)
FUNCTIONS = [name for name in strata.__all__ if name.islower()]


def make(cls, **given):
    return cls(**{own.name: "x" for own in cls.declared() if own.default is inspect.Parameter.empty} | given)


def numbers(cls):
    """By their types, so that one declared without a range is among them. Heads are named by numbers, not counted."""
    named = re.compile(r"\b(int|float)\b")
    return [own for own in cls.declared() if named.search(str(own.type)) and not own.name.startswith("force_")]


@pytest.mark.parametrize("cls", CLASSES)
def test_every_number_has_a_range_and_every_count_a_limit(cls):
    for own in numbers(cls):
        assert isinstance(own.option.range, Number if "float" in str(own.type) else Count | Choice), own.name
        assert str(own.option.range).lower() in own.help.lower()
        wrong = [-1, "8", True, math.nan]
        if own.option.range.kind is int:
            wrong += [8.0, 2**63 if own.name == "seed" else 10**9]
        for value in wrong:
            with pytest.raises(StrataError, match=f"^{flag_of(own.name)} must be"):
                make(cls, **{own.name: value})


def test_a_range_holds_its_ends_as_it_says():
    cases = [
        (Count(2, 5), "from 2 to 5", [2, 5], [1, 6, None]),
        (Number(at_least=0, at_most=1), "between 0 and 1", [0, 1.0], [-1e-9, 1.001]),
        (Number(above=0, below=1), "strictly between 0 and 1", [0.5], [0, 1]),
        (Number(above=1, below=math.inf), "above 1 and finite", [1e300], [1, math.inf]),
        (Number(at_least=0), "at least 0", [0, math.inf], [math.nan]),
        (Choice(3, 4, 8), "3, 4 or 8", [4], [5, 4.0]),
    ]
    for allowed, words, inside, outside in cases:
        assert str(allowed) == words
        for value in inside:
            allowed.check("--x", value)
        for value in outside:
            with pytest.raises(StrataError, match="--x must be"):
                allowed.check("--x", value)


def test_a_list_is_checked_by_value_and_by_length():
    assert make(options.ProfileOptions, batch=iter([1, 4]), prefix=7, plan="a.json").batch == (1, 4)
    with pytest.raises(StrataError, match="--batch must be at most 4,096; got 5000"):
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
    assert not [own for own in parameters if own.kind in (own.VAR_KEYWORD, own.VAR_POSITIONAL)]
    assert all(f"\n    {own.name}: " in function.__doc__ for own in parameters)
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
    with pytest.raises(StrataError, match="--questions must be at most 99"):
        job("model", questions=100)


def test_the_manual_states_the_limit_of_every_count():
    page = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    rows = page[page.index("## Limits") :].splitlines()
    for own in (own for cls in CLASSES for own in numbers(cls) if own.name != "seed"):
        if isinstance(allowed := own.option.range, Count):
            assert any(f"`{flag_of(own.name)}`" in row and f"| {allowed.most:,} |" in row for row in rows), own.name
