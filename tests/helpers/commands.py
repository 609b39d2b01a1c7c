"""For tests of whole jobs."""

import json
from pathlib import Path

import pytest

from strata.eval import sparse_v
from strata.eval.tasks import supply
from strata.runtime import memory


def load(path):
    return json.loads(Path(path).read_text())


def report_of(command, *args):
    status, out, err = command(*args, "--json")
    assert status in (0, 1), err
    return json.loads(out)


def plant_few_contexts(patch):
    patch.setattr(supply, "_FIRST_RUNS", 1)
    patch.setattr(supply, "_LAST_TOKENS", 0)


@pytest.fixture(autouse=True)
def small_samples(request, monkeypatch):
    """On tiny models, most of a job's time goes into planted contexts and timing. Import this to begin with fewer."""
    if not request.node.get_closest_marker("full_samples"):
        plant_few_contexts(monkeypatch)
    monkeypatch.setattr(sparse_v, "ROUNDS", 3)
    monkeypatch.setattr(memory, "BANDWIDTH_BYTES", 2**16)
    monkeypatch.setattr(memory.gc, "collect", lambda: 0)
