"""Help, and the ways that a command can end."""

import errno
import logging
import os
import subprocess
import sys
import warnings

import pytest
import torch

import strata
from strata import StrataError
from strata.cli.commands import COMMANDS, GROUPS
from strata.workflows import verify
from strata.workflows.option_types import flag_of

RED = "a\x1b[31mb"
WRITERS = [words for words, entry in COMMANDS.items() if "out" in (option.name for option in entry.flags)]


def python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def fail_in(monkeypatch, name, work):
    """Do `work` in place of a public function."""
    monkeypatch.setitem(vars(strata), name, lambda **keywords: work())


def test_help_the_version_and_a_mistake_load_no_heavy_library():
    lines = [[*words.split(), "--help"] for words in ["", *GROUPS, *COMMANDS]]
    lines += [["--version"], ["localize", "m", "--fracton", "1"], ["confirm", "m", "--documents", "1000000000"]]
    result = python(f"""
import sys
from strata.cli.main import run
statuses = [run(line) for line in {lines}]
print(statuses, {{"torch", "transformers", "numpy", "datasets", "huggingface_hub", "scipy"}} & set(sys.modules))
""")
    assert result.stdout.splitlines()[-2:] == [
        f"strata {strata.__version__}",
        f"{[0] * (len(lines) - 2) + [2, 2]} set()",
    ]
    assert ("--fraction" in result.stderr, "<bool>" in result.stdout) == (True, False)


def test_help_lists_every_flag_in_groups_with_the_common_ones_first(command, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 200)
    _, out, _ = command("localize", "--help")
    assert all(f" {flag_of(option.name)} " in out for option in COMMANDS["localize"].flags[1:])
    order = ["--out ", "--fraction ", "--data ", "Which heads", "--kv-saved ", "Compression", "--key-bits ", "Running"]
    assert [out.index(words) for words in order] == sorted(out.index(words) for words in order)
    assert "Documents to confirm on. From 8 to 1,000,000. Default: 32." in out


@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM"])
@pytest.mark.parametrize("module", ["typer", "transformers"])
def test_a_stop_while_starting_gets_one_message(module, stop):
    result = python(f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits that it is ignored
sys.addaudithook(lambda event, args: event == "import" and args[0] == "{module}" and signal.raise_signal(signal.{stop}))
sys.argv = ["strata", "verify", "model"]
from strata.cli.main import main
main()
""")
    assert (result.returncode, result.stderr) == (130, "Interrupted. No partial output was left.\n")


def wrapped(cause, error):
    try:
        raise cause
    except BaseException as caught:
        raise error from caught


@pytest.mark.parametrize(
    "work",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: bytearray(2**60),
        lambda: wrapped(OSError(errno.ENOMEM, "Cannot allocate memory"), StrataError("Cannot read the weights")),
        lambda: wrapped(ValueError(), torch.OutOfMemoryError()),
    ],
)
def test_running_out_of_memory_gets_advice_in_the_commands_own_flags(command, monkeypatch, work):
    for name, flags in (("confirm", "--context"), ("profile", "--prefix or --batch")):
        fail_in(monkeypatch, name, work)
        advice = f"Error: out of memory. Close other programs, or lower {flags}, or use --dtype bfloat16.\n"
        assert command(name, "model") == (2, "", advice)


def test_a_bug_is_told_from_a_failed_verdict_and_from_a_wrapped_interrupt(command, monkeypatch):
    fail_in(monkeypatch, "verify", lambda: wrapped(KeyError(), RuntimeError(RED)))
    status, _, err = command("verify", "model")
    assert (status, "Traceback" in err, "\x1b" in err) == (3, True, False)
    fail_in(monkeypatch, "verify", lambda: wrapped(KeyboardInterrupt(), ImportError()))
    assert command("verify", "model")[0] == 130


def test_no_warning_log_or_message_can_drive_the_terminal(command, monkeypatch, caplog, recwarn):
    def noisy(*args, **keywords):
        warnings.warn(f"No glyph for {RED}", stacklevel=1)
        logging.getLogger("library").error("Cannot read %s", RED, exc_info=OSError(RED))
        raise StrataError(RED)

    monkeypatch.setattr(verify.Files, "find", noisy)
    shown = [command("verify", "model")[2], str(recwarn.pop().message), caplog.records[0].getMessage()]
    assert all(r"a\x1b[31mb" in text for text in [*shown, caplog.records[0].exc_text])
    assert "\x1b[31m" not in command("verify", "model", f"--{RED}")[2]


@pytest.mark.parametrize("words", WRITERS)
def test_an_out_that_cannot_be_written_is_refused_before_the_input_is_opened(command, words):
    status, _, err = command(*words.split(), "./missing", "--out", f"new/{'x' * 300}")
    assert (status, "name too long" in err, "--out" in err, os.listdir()) == (2, True, True, [])
