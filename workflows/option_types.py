"""How an option is declared, and how its checks and its Python keyword follow from that.

An option is a dataclass field: `name: Annotated[type, Option(help, range)] = default`. To change only its default, a
subclass writes `name: type = default`. Like `options.py`, this file loads no torch, so help and refusals come at once.
"""

import functools
import inspect
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, MISSING, dataclass, fields
from enum import Enum
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple, ParamSpec, TypeVar, get_args, get_origin

from strata.errors_strata import StrataError

MAX_REPEATS = 64  # of one flag


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True)
class Range:
    """The values that an option takes: in words for help and errors, and as pydantic's constraints."""

    kind: type
    words: str
    _: KW_ONLY
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None
    choices: tuple[str | int, ...] = ()
    refusal: str = "{}"  # what a value "must be", around `words`

    def checked(self, flag: str, value: Any) -> Any:
        """`value` as a plain `kind`."""
        from pydantic import Field, TypeAdapter, ValidationError  # help does not wait for it

        bounded: Any = Annotated[self.kind, Field(strict=True, ge=self.ge, gt=self.gt, le=self.le, lt=self.lt)]
        listed: Any = Literal[self.choices] if self.choices else Any  # alone, it would take 4.0 for 4
        try:
            plain = TypeAdapter(bounded).validate_python(value)
            return TypeAdapter(listed).validate_python(plain)
        except ValidationError:
            raise StrataError(f"{flag} must be {self.refusal.format(self.words)}; got {value!r}.") from None


class Count(Range):
    """A whole number. Every count has a limit, well above real use, so that a slip cannot hang a machine."""

    def __init__(self, least: int, most: int) -> None:
        super().__init__(int, f"from {least} to {most:,}", ge=least, le=most, refusal="a whole number {}")


class Number(Range):
    """A share, a ratio or a time. `below=math.inf` asks for a finite one."""

    def __init__(
        self,
        *,
        at_least: float | None = None,
        above: float | None = None,
        at_most: float | None = None,
        below: float | None = None,
        example: str = "",
    ) -> None:
        bounds = {"at least": at_least, "above": above, "at most": at_most, "below": below}
        given = {name: bound for name, bound in bounds.items() if bound is not None}
        words = " and ".join("finite" if bound == math.inf else f"{name} {bound}" for name, bound in given.items())
        refusal = "{}, as in " + example if example else "{}"
        super().__init__(float, words, ge=at_least, gt=above, le=at_most, lt=below, refusal=refusal)


class Choice(Range):
    """One of a few words or numbers."""

    def __init__(self, *choices: str | int) -> None:
        super().__init__(type(choices[0]), f"{', '.join(map(str, choices[:-1]))} or {choices[-1]}", choices=choices)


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
    range: Range | None = None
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
        option, allowed = self.option, self.option.range
        sentences = [option.help]
        if allowed is not None:
            sentences.append(f"{allowed.words if allowed.choices else allowed.words.capitalize()}.")
        if option.repeats and not self.is_positional:
            sentences.append("Repeat it for more.")
        has_default = self.default not in (None, inspect.Parameter.empty) and not self.is_switch
        if option.shown or has_default:
            sentences.append(f"Default: {option.shown or self.default}.")
        return " ".join(sentences)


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
            hints = (names.get(field.name) for names in annotations)
            kind, option = next(get_args(hint) for hint in hints if get_origin(hint) is Annotated)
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
            if option.range is not None:
                values = [option.range.checked(flag_of(name), each) for each in values]
            object.__setattr__(self, name, tuple(values) if option.repeats else values[0])

    @property
    def inputs(self) -> list[Any]:
        """All that the job reads."""
        read = [(getattr(self, field.name), field.option.repeats) for field in self.declared() if field.option.reads]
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

        declared: list[Declared] = sorted(options.declared(), key=lambda field: not field.is_positional)  # type: ignore[attr-defined]
        kinds = {True: inspect.Parameter.POSITIONAL_OR_KEYWORD, False: inspect.Parameter.KEYWORD_ONLY}
        parameters = [
            inspect.Parameter(field.name, kinds[field.is_positional], default=field.default, annotation=field.type)
            for field in declared
        ]
        vars(with_keywords)["__signature__"] = inspect.signature(job).replace(parameters=parameters)
        arguments = [f"    {field.name}: {field.help}" for field in declared]
        with_keywords.__doc__ = "\n".join([inspect.getdoc(job) or "", "", "Args:", *arguments])
        return with_keywords

    return decorate
