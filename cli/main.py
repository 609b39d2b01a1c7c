"""The entry point: runs a command, and turns every way that it can end into a message and an exit status."""

from __future__ import annotations

import errno
import gc
import io
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import strata
from strata.errors_strata import StrataError, VerificationError
from strata.terminal import printable, printable_warnings_and_logs

if TYPE_CHECKING:
    from strata.cli.commands import Entry

FAILED, BAD_INPUT, CRASHED, INTERRUPTED = 1, 2, 3, 130
_INTERRUPTED = "Interrupted. No partial output was left."
# torch has a class for this only on a GPU. On a CPU it raises a plain RuntimeError.
_NO_MEMORY = re.compile(r"out of memory|can(no|')t allocate memory|not enough memory|bad_alloc", re.IGNORECASE)
_TAKE_MEMORY = ("context", "prefix", "batch", "bootstraps", "pool")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """`error` and those behind it, since libraries wrap what they catch."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return type(error).__name__ == "OutOfMemoryError" or _NO_MEMORY.search(str(error)) is not None
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)


def _memory_advice(entry: Entry) -> str:
    """Only what this command takes."""
    names = [option.name for option in entry.flags]
    lower = " or ".join(f"--{name}" for name in _TAKE_MEMORY if name in names)
    ways = [f"lower {lower}"] if lower else []
    if "dtype" in names:
        ways.append("use --dtype bfloat16")
    return f"out of memory. Close other programs{''.join(f', or {way}' for way in ways)}."


def _rank() -> int | None:
    """This process's place among those of a `torchrun` that it has joined."""
    distributed = sys.modules.get("torch.distributed")
    return (
        distributed.get_rank() if distributed and distributed.is_available() and distributed.is_initialized() else None
    )


def _act(entry: Entry, before_work: Callable[[], None], keywords: dict[str, Any]) -> None:
    from strata.cli.printing import show

    as_json, out = keywords.pop("json", False), keywords.get("out")
    declared = {option.name: option for option in entry.options.declared()}
    keywords |= {"progress": True} if "progress" in declared else {}
    # A bad value is refused here, before the seconds that torch takes to load.
    entry.options(**{name: keywords.get(name, option.default) for name, option in declared.items()})
    try:
        before_work()
        output = entry.run(keywords)
    except Exception as error:
        if any(map(_is_out_of_memory, _causes(error))):
            raise StrataError(_memory_advice(entry)) from error
        raise
    # torchrun kills the job when any process fails, so the others leave the verdict to the one that writes it.
    if _rank():
        return
    show(output, out and Path(out), as_json)
    if output.refusal:
        raise StrataError(output.refusal)
    if not output.passed:
        raise SystemExit(FAILED)


def _dispatch(args: Sequence[str], before_work: Callable[[], None]) -> int:
    # Imported here, so that Ctrl-C during these imports is handled like any other.
    import typer

    from strata.cli.commands import COMMANDS, GROUPS
    from strata.cli.flags import PASSED_ON, Command, Commands, with_flags

    def print_version(asked: bool) -> None:
        if asked:
            typer.echo(f"strata {strata.__version__}")
            raise typer.Exit

    version = typer.Option(False, "--version", help="Print the version.", metavar="", callback=print_version)
    summaries = {"": "Shrink a model's KV cache, and measure what was lost.", **GROUPS}
    apps = {
        name: typer.Typer(cls=Commands, help=summary, add_completion=False, no_args_is_help=True)
        for name, summary in summaries.items()
    }

    @apps[""].callback()
    def root(version: bool = version) -> None:
        pass

    for words, entry in COMMANDS.items():
        group, _, name = words.rpartition(" ")
        flags = entry.flags if name in args else []  # the others are only listed
        function = with_flags(flags, partial(_act, entry, before_work))
        settings = {"ignore_unknown_options": PASSED_ON in flags}
        apps[group].command(name, cls=Command, help=entry.run.__doc__, context_settings=settings)(function)
    for name in GROUPS:
        apps[""].add_typer(apps[name], name=name)
    try:
        typer.main.get_command(apps[""]).main(args, prog_name="strata")
    except SystemExit as stop:
        if stop.code == INTERRUPTED:  # typer has caught Ctrl-C, and says nothing
            raise KeyboardInterrupt from None
        return int(stop.code or 0)
    return 0


def run(args: Sequence[str] | None = None, before_work: Callable[[], None] = lambda: None) -> int:
    """Run a command line, and return its exit status. `before_work` is called once the flags are accepted."""
    try:
        with printable_warnings_and_logs():
            return _dispatch(sys.argv[1:] if args is None else args, before_work)
    except (KeyboardInterrupt, Exception) as error:
        if any(isinstance(cause, KeyboardInterrupt) for cause in _causes(error)):
            message, status = _INTERRUPTED, INTERRUPTED
        elif isinstance(error, StrataError | OSError):
            message, status = f"Error: {error}", FAILED if isinstance(error, VerificationError) else BAD_INPUT
        else:  # Python's own status for a crash is 1, which a script would take for a failed verdict.
            message, status = traceback.format_exc(), CRASHED
    print(printable(message), file=sys.stderr)
    return status


def _on_stop(handler: Callable[..., Any]) -> None:
    """For Ctrl-C, unless a shell has told a background job to ignore it, and for `kill`."""
    signal.signal(signal.SIGTERM, handler)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, handler)


def _stop_at_once(*_: object) -> None:
    """There is nothing to clean up yet, and an exception inside torch's import can abort the process."""
    os.write(2, f"{_INTERRUPTED}\n".encode())
    os._exit(INTERRUPTED)


def _load_libraries() -> None:
    # These imports make a great many objects that live to the end. Searching them for garbage takes a second.
    gc.disable()
    from transformers.utils import logging

    # What matters among its warnings is checked and reported by the commands, once.
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    import strata.modeling_strata  # noqa: F401

    gc.freeze()
    gc.enable()
    _on_stop(signal.default_int_handler)


def main() -> None:
    _on_stop(_stop_at_once)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a summary quotes the user's labels, whatever the terminal can show
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run(before_work=_load_libraries)
    if _rank() is not None and status in (0, FAILED):  # after an error it could wait for the others
        sys.modules["torch.distributed"].destroy_process_group()
    sys.exit(status)
