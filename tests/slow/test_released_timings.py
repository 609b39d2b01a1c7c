"""The jobs of release 0.1.0 that measure speed give its keys, and those of its figures that are no timings."""

import pytest

from helpers.released import TIMED, assert_repeats, unpack


@pytest.mark.parametrize("name", TIMED)
def test_a_timed_job_gives_its_figures_and_keys(name, tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(tmp_path))
    monkeypatch.setenv("STRATA_KERNELS", "0")
    assert_repeats(name, store=False)
