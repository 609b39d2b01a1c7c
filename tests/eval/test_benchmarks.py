"""The scripts behind docs/results.md."""

import runpy
import sys
from pathlib import Path
from types import ModuleType

import pytest

SCRIPTS = sorted((Path(__file__).parents[2] / "benchmarks").glob("*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_a_benchmark_finds_all_that_it_imports(script, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", ModuleType("gguf"))  # only llama_cpp.py needs it
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert callable(runpy.run_path(str(script))["main"])
