"""Progress is lively on a terminal, and quiet in a log file."""

import sys
import time

from strata.runtime.progress import track, waiting


def work(show):
    with waiting("Reading", show):
        pass
    for _ in track(range(3), "Scoring", show):
        time.sleep(0.11)


def test_a_log_file_gets_the_start_and_the_end_of_short_work(capsys):
    work(show=True)
    out, err = capsys.readouterr()
    start, end = err.strip().splitlines()
    assert (out, " 0/3 " in start, " 3/3 " in end, "\x1b" in err) == ("", True, True, False)


def test_a_terminal_sees_every_step_unless_progress_is_off(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    work(show=False)
    assert capsys.readouterr() == ("", "")
    work(show=True)
    err = capsys.readouterr().err
    assert all(text in err for text in ("Reading...", " 1/3 ", " 2/3 ", " 3/3 "))
