"""The entry point: turns every way that a command can end into a message and an exit status."""

import io
import signal
import sys
import traceback
from collections.abc import Sequence

from strata.cli.terminal import printable
from strata.errors_strata import StrataError, VerificationError

FAILED, BAD_INPUT, CRASHED, INTERRUPTED = 1, 2, 3, 130


def _dispatch(args: Sequence[str] | None) -> int:
    # Imported here, so that Ctrl-C during these imports is handled like any other.
    import typer

    from strata.cli.audit import audit
    from strata.cli.confirm import confirm
    from strata.cli.convert import convert
    from strata.cli.eval import app as evaluations
    from strata.cli.graph import app as graphs
    from strata.cli.localize import localize
    from strata.cli.modules import modules
    from strata.cli.profile import profile
    from strata.cli.push import push
    from strata.cli.select import select
    from strata.cli.verify import verify

    app = typer.Typer(
        help="Shrink a model's KV cache, and measure what was lost.", add_completion=False, no_args_is_help=True
    )
    app.command()(localize)
    app.command()(audit)
    app.command()(select)
    app.command()(convert)
    app.command()(verify)
    app.command()(push)
    app.command("confirm")(confirm)
    app.command()(profile)
    app.command()(modules)
    app.add_typer(evaluations, name="eval")
    app.add_typer(graphs, name="graph")
    try:
        typer.main.get_command(app).main(args, prog_name="strata")
    except SystemExit as stop:
        if stop.code == INTERRUPTED:  # typer has caught Ctrl-C, and says nothing
            raise KeyboardInterrupt from None
        return int(stop.code or 0)
    return 0


def run(args: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    try:
        return _dispatch(args)
    except KeyboardInterrupt:
        message, status = "Interrupted. No partial output was left.", INTERRUPTED
    except (StrataError, OSError) as error:
        message, status = f"Error: {error}", FAILED if isinstance(error, VerificationError) else BAD_INPUT
    except Exception as error:
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            message, status = "Error: out of memory. Lower --context, or use --dtype bfloat16.", BAD_INPUT
        else:  # Python's own status for a crash is 1, which a script would take for a failed verdict.
            message, status = traceback.format_exc(), CRASHED
    print(printable(message), file=sys.stderr)
    return status


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `kill` also cleans up
    try:
        import torch
        from transformers.utils import logging
    except KeyboardInterrupt:
        print("Interrupted. No partial output was left.", file=sys.stderr)
        sys.exit(INTERRUPTED)
    # What matters among its warnings is checked and reported by the commands, once.
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a summary quotes the user's labels, whatever the terminal can show
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run()
    if torch.distributed.is_available() and torch.distributed.is_initialized() and status in (0, FAILED):
        torch.distributed.destroy_process_group()  # after an error it could wait for the others
    sys.exit(status)
