"""A full disk or a kill leaves no half-written folder."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import strata
from strata.convert.output import Destination

from helpers.releases import contents

# Stops with the weights and the card written, and the manifest not.
STALLED = """
import sys, time
from strata.cli.main import main
from strata.workflows import reporting

reporting.write_manifest = lambda folder: (print("staged", flush=True), time.sleep(600))
main()
"""


@pytest.mark.parametrize("limit", [500, 20_000, 100_000, 300_000])
def test_a_write_that_fails_leaves_the_old_folder_and_nothing_else(releases, command, limit):
    """A limit on file size makes real writes fail as a full disk does, each limit at a later file."""
    Path("out").mkdir()
    Path("out/mine.txt").write_text("kept")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        status, _, err = command("convert", releases["split"], "--out", "out", "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert status == 2
    assert "File too large" in err
    assert ([path.name for path in Path().iterdir()], contents(Path("out"))) == (["out"], {"mine.txt": b"kept"})


def test_a_killed_import_leaves_no_folder_and_the_next_job_clears_up(releases, tmp_path):
    line = [sys.executable, "-c", STALLED, "convert", releases["fused"], "--out", tmp_path / "out"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout.readline() == "staged\n"
            (partial,) = tmp_path.iterdir()
            with Destination(tmp_path / "other", overwrite=False).staged():
                assert (partial / "new" / "model.safetensors").is_file()  # a running job is left alone
        finally:
            job.send_signal(signal.SIGKILL)
    assert not (tmp_path / "out").exists()
    strata.convert_model(releases["fused"], tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "out"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_real_signal_gets_one_message_and_no_folder(source, tmp_path, stop):
    os.mkfifo(tmp_path / "slow.jsonl")
    # A shell ignores SIGINT for background jobs, and their children inherit that.
    script = "import signal; signal.signal(2, signal.default_int_handler); from strata.cli.main import main; main()"
    arguments = [sys.executable, "-c", script, "localize", source, "--out", "out", "--data", "slow.jsonl"]
    with (
        subprocess.Popen(arguments, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process,
        (tmp_path / "slow.jsonl").open("w"),  # returns once the command has begun to read
    ):
        process.send_signal(stop)
        _, err = process.communicate(timeout=60)
    assert (process.returncode, err.strip()) == (130, "Interrupted. No partial output was left.")
    assert os.listdir(tmp_path) == ["slow.jsonl"]
