"""Where a job runs."""

import warnings

import pytest

from strata.workflows.loading import Job
from strata.workflows.options import TextOptions


def test_a_job_that_cannot_split_says_so_under_torchrun(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with warnings.catch_warnings(action="error"):  # a scheduler may set the size alone
        Job.start(TextOptions("model"))
    monkeypatch.setenv("RANK", "1")
    with pytest.warns(UserWarning, match="each of the 2 processes"):
        job = Job.start(TextOptions("model"))
    assert job.runner.processes.is_main
