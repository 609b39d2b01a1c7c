"""How an option is declared, and how its checks and its Python keyword follow from that.

An option is a dataclass field: `name: Annotated[type, Option(help, range)] = default`. To change only its default, a
subclass writes `name: type = default`. Like `options.py`, this file loads no torch, so help and refusals come at once.
"""

import functools
import inspect
import math
import operator
import os
from collections.abc import Callable, Iterable
from dataclasses import MISSING, dataclass, fields
from enum import Enum
from itertools import islice
from numbers import Real
from typing import Annotated, Any, NamedTuple, ParamSpec, TypeVar, get_args, get_origin

from strata.errors_strata import StrataError

MAX_REPEATS = 64  # of one flag


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True)
class Count:
    """A whole number. Every count has a limit, well above real use, so that a slip cannot hang a machine."""

    least: int
    most: int
    kind = int

    def __str__(self) -> str:
        return f"from {self.least} to {self.most:,}"

    def check(self, flag: str, value: Any) -> None:
        if type(value) is not int or value < self.least:
            raise StrataError(f"{flag} must be a whole number of at least {self.least}; got {value!r}.")
        if value > self.most:
            raise StrataError(f"{flag} must be at most {self.most:,}; got {value}.")


@dataclass(frozen=True, kw_only=True)
class Number:
    """A share, a ratio or a time. `below=math.inf` asks for a finite one."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    example: str = ""
    kind = float

    @property
    def _bounds(self) -> list[tuple[str, Callable[[Any, Any], bool], float]]:
        ways = [("at least", operator.ge), ("above", operator.gt), ("at most", operator.le), ("below", operator.lt)]
        bounds = self.at_least, self.above, self.at_most, self.below
        return [(*way, bound) for way, bound in zip(ways, bounds, strict=True) if bound is not None]

    def __str__(self) -> str:
        if None not in (self.at_least, self.at_most):
            return f"between {self.at_least} and {self.at_most}"
        if None not in (self.above, self.below) and self.below != math.inf:
            return f"strictly between {self.above} and {self.below}"
        return " and ".join("finite" if bound == math.inf else f"{words} {bound}" for words, _, bound in self._bounds)

    def check(self, flag: str, value: Any) -> None:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not is_number or not all(holds(value, bound) for _, holds, bound in self._bounds):
            example = f", as in {self.example}" if self.example else ""
            raise StrataError(f"{flag} must be {self}{example}; got {value!r}.")


class Choice:
    """One of a few words or numbers."""

    def __init__(self, *choices: str | int) -> None:
        self.choices, self.kind = choices, type(choices[0])

    def __str__(self) -> str:
        return f"{', '.join(map(str, self.choices[:-1]))} or {self.choices[-1]}"

    def check(self, flag: str, value: Any) -> None:
        if not isinstance(value, self.kind) or value not in self.choices:
            raise StrataError(f"{flag} must be {self}; got {value!r}.")


class Group(Enum):
    """The sections of a command's help, in order."""

    COMMON = "Options"
    HEADS = "Which heads"
    ABLATION = "Real ablation"
    GRID = "The grid"
    CONSENSUS = "Consensus"
    CHECKS = "Checks"
    COMPRESSION = "Compression"
    CALIBRATION = "Calibration"
    TEXT = "Reading text"
    REFERENCE = "Another reference"
    RELEASE = "The published release"
    RUNNING = "Running"


@dataclass(frozen=True)
class Option:
    """All that there is to say about an option, beside its field's name, type and default.

    Args:
        range: Every number has one. A default of None is always allowed.
        shown: What a default of None stands for.
        value: What help calls the flag's value, where that is no number.
        reads: The same for a value that names an input, which `--out` then never replaces.
        repeats: The flag may be repeated, and the keyword may be a list. The field then holds a tuple.
        flag: False for a keyword that only Python has.
    """

    help: str
    range: Count | Number | Choice | None = None
    group: Group = Group.COMMON
    shown: str = ""
    value: str = "NAME"
    reads: str = ""
    repeats: bool = False
    flag: bool = True


class Declared(NamedTuple):
    """An option with its field."""

    name: str
    type: Any
    default: Any  # inspect.Parameter.empty if it is required
    option: Option
    is_positional: bool = False

    @property
    def is_switch(self) -> bool:
        return self.type in (bool, bool | None)

    @property
    def help(self) -> str:
        """With its range and its default."""
        option, has_default = self.option, self.default not in (None, inspect.Parameter.empty) and not self.is_switch
        allowed = str(option.range or "")
        sentences = [allowed if isinstance(option.range, Choice) else allowed.capitalize()]
        sentences += ["Repeat it for more"] * (option.repeats and not self.is_positional)
        if default := option.shown or (str(self.default) if has_default else ""):
            sentences.append(f"Default: {default}")
        return " ".join([option.help, *(f"{sentence}." for sentence in sentences if sentence)])


def several(value: Any) -> list[Any]:
    """The values of an option that repeats, which may be given as none, one or many."""
    if isinstance(value, Iterable) and not isinstance(value, str | os.PathLike):
        return list(islice(value, MAX_REPEATS + 1))
    return [] if value is None else [value]


def check_product(what: str, most: int, *factors: int) -> None:
    """Counts that are each within their limits can still multiply to more than any machine can do."""
    if (product := math.prod(factors)) > most:
        raise StrataError(f"{what} must come to at most {most:,}; got {product:,}. Lower one of them.")


@dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    """Checks each field against its range. A subclass adds the rules between fields in `__post_init__`."""

    @classmethod
    def declared(cls) -> list[Declared]:
        annotations = [inspect.get_annotations(base) for base in cls.__mro__]
        found = []
        for field in fields(cls):
            own = (names.get(field.name) for names in annotations)
            kind, option = next(get_args(annotation) for annotation in own if get_origin(annotation) is Annotated)
            default = inspect.Parameter.empty if field.default is MISSING else field.default
            found.append(Declared(field.name, kind, default, option, not field.kw_only))
        return found

    def __post_init__(self) -> None:
        for name, _, default, option, _ in self.declared():
            value = getattr(self, name)
            if value is None and default is None:
                continue
            values = several(value) if option.repeats else [value]
            if len(values) > MAX_REPEATS:
                raise StrataError(f"{flag_of(name)} takes at most {MAX_REPEATS} values. Give fewer.")
            if option.repeats:
                object.__setattr__(self, name, tuple(values))  # it may have been an iterator
            if option.range is not None:
                for each in values:
                    option.range.check(flag_of(name), each)

    @property
    def inputs(self) -> list[Any]:
        """All that the job reads."""
        read = [(getattr(self, own.name), own.option.repeats) for own in self.declared() if own.option.reads]
        return [each for value, repeats in read for each in (several(value) if repeats else [value])]


P = ParamSpec("P")
Chosen = TypeVar("Chosen", bound=Options)
Result = TypeVar("Result")


def takes(options: Callable[P, Chosen]) -> Callable[[Callable[[Chosen], Result]], Callable[P, Result]]:
    """Make a function of an options object into one of that class's fields, for type checkers and `help` too."""

    def decorate(job: Callable[[Chosen], Result]) -> Callable[P, Result]:
        @functools.wraps(job)
        def with_keywords(*args: P.args, **keywords: P.kwargs) -> Result:
            return job(options(*args, **keywords))

        declared: list[Declared] = sorted(options.declared(), key=lambda own: not own.is_positional)  # type: ignore[attr-defined]
        kinds = {True: inspect.Parameter.POSITIONAL_OR_KEYWORD, False: inspect.Parameter.KEYWORD_ONLY}
        parameters = [
            inspect.Parameter(own.name, kinds[own.is_positional], default=own.default, annotation=own.type)
            for own in declared
        ]
        vars(with_keywords)["__signature__"] = inspect.signature(job).replace(parameters=parameters)
        arguments = [f"    {own.name}: {own.help}" for own in declared]
        with_keywords.__doc__ = "\n".join([inspect.getdoc(job) or "", "", "Args:", *arguments])
        return with_keywords

    return decorate
