"""From a class of options to a command with flags and help."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from strata.errors_strata import StrataError
from strata.workflows.option_types import Declared, Group, Option, Options, flag_of

REQUIRED = inspect.Parameter.empty
JSON = Declared("json", bool, False, Option("Print the result as one JSON object."))
PASSED_ON = Declared(
    "arguments", str, None, Option("Passed on to the engine.", value="[ARGUMENTS]...", repeats=True), is_positional=True
)
_NO_STORE = Declared("no_store", bool, False, Option("Neither save scores nor reuse them.", group=Group.RUNNING))
_FIRST, _LAST = ("out", "fraction", "plan", "data", "documents"), ("overwrite", "json")


class _PlainHelp:
    """typer would show `--help` as taking a `<bool>`."""

    def get_help_option(self, ctx: Any) -> Any:
        option = super().get_help_option(ctx)  # type: ignore[misc]
        option.metavar = ""
        return option


class Command(_PlainHelp, TyperCommand):
    pass


class Commands(_PlainHelp, TyperGroup):
    pass


def _parameter(field: Declared) -> inspect.Parameter:
    option, flag = field.option, flag_of(field.name)
    kind: Any = bool if field.is_switch else option.range.kind if option.range else str
    value = {int: "N", float: "X"}.get(kind, option.reads or option.value)
    if field.is_positional and field.name != "out":
        info = typer.Argument(help=field.help, metavar=value, show_default=False)
    else:
        info = typer.Option(
            f"{flag}/--no-{flag[2:]}" if field.is_switch and field.default is not False else flag,
            help=field.help,
            metavar="" if field.is_switch else value,
            show_default=False,
            rich_help_panel=None if option.group is Group.COMMON else option.group.value,
        )
    # None stands for a flag that was not given, and the options then take their field default.
    annotation = Annotated[(list[kind] if option.repeats else kind) | None, info]  # type: ignore[valid-type]
    default = REQUIRED if field.default is REQUIRED else None
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _place(field: Declared) -> tuple[int, int]:
    """Arguments, and then each group. The first has the commonest flags on top."""
    if field.is_positional and field.name != "out":
        return -1, 0
    within = _FIRST.index(field.name) - len(_FIRST) if field.name in _FIRST else field.name in _LAST
    return list(Group).index(field.option.group), within


def flags_of(options: type[Options], without: Collection[str] = (), more: Sequence[Declared] = ()) -> list[Declared]:
    """A command's arguments and flags, in the order of its help. Those in `more` replace any of their names."""
    flags = {field.name: field for field in options.declared() if field.option.flag and field.name not in without}
    flags |= {field.name: field for field in more}
    if "store" in flags:
        flags[_NO_STORE.name] = _NO_STORE
    if JSON.name not in without:
        flags[JSON.name] = JSON
    return sorted(flags.values(), key=_place)


def with_flags(flags: Sequence[Declared], act: Callable[[dict[str, Any]], None]) -> Callable[..., None]:
    """A function in whose signature typer finds `flags`. It passes those that were given to `act`, as keywords."""

    def command(**parsed: Any) -> None:
        given = {name: value for name, value in parsed.items() if value not in (None, [])}
        if given.pop(_NO_STORE.name, False):
            if "store" in given:
                raise StrataError("--store and --no-store contradict each other. Pass one of them.")
            given["store"] = False
        act(given)

    vars(command)["__signature__"], command.__annotations__ = inspect.Signature(list(map(_parameter, flags))), {}
    return command
