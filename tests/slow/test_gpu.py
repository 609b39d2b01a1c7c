"""The Triton kernels at length, through the real compiler, and in their benchmark."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from strata import StrataError
from strata.kernels.gpu import launch

from helpers.gpu import UNSHRUNK, assert_equals_plain_torch, cases, needs_kernels, small_blocks

TESTS = Path(__file__).parents[1]
BENCHMARK = TESTS.parent / "benchmarks" / "gpu.py"
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # for one program. An A100 has more, but its siblings do not.


@needs_kernels
@settings(max_examples=14, phases=UNSHRUNK)
@given(
    case=cases(),
    widths=st.lists(st.sampled_from([1, 1, 2, 17, 40]), min_size=2, max_size=3),
    queries=st.sampled_from([16, 32]),
)
def test_steps_of_any_width_equal_plain_torch(case, widths, queries):
    model, keywords = case
    with small_blocks(queries):
        names = assert_equals_plain_torch(model, [*((width, True) for width in widths), (2, False)], **keywords)
    assert names[:2] == ["prefill", "write"]


def assert_compiles(jobs, names, cache, *flags):
    """The interpreter accepts code that the compiler refuses."""
    command = [sys.executable, "-m", "helpers.gpu_compile", json.dumps(jobs), *flags]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    results = json.loads(subprocess.check_output(command, cwd=TESTS, env=environment))
    for (capability, *_), kernels in zip(jobs, results, strict=True):
        assert {kernel["name"] for kernel in kernels} == names
        assert all(kernel["bytes"] and kernel["shared"] <= SHARED_BYTES[capability] for kernel in kernels)


def test_every_kernel_compiles_and_fits_its_shared_memory(tmp_path):
    jobs = [
        (90, "bfloat16", 128, 4, None, [200, 1, 400, 1]),
        (90, "bfloat16", 64, 1, "calibrated", [600, 1]),
        (80, "bfloat16", 128, 32, None, [600, 1]),
        (80, "float16", 256, 32, "plain", [600, 1]),
        (80, "float32", 80, 3, None, [600, 1]),
    ]
    assert_compiles(jobs, {"prefill_kernel", "write_kernel", "decode_kernel"}, tmp_path)


def test_so_does_every_paged_kernel(tmp_path):
    jobs = [
        (90, "bfloat16", 128, 4, "calibrated", [100]),
        (80, "float16", 64, 3, "calibrated", [1]),
        (80, "bfloat16", 256, 2, "fp8", [100]),
    ]
    assert_compiles(jobs, {"write_pages_kernel", "attend_pages_kernel", "merge_pages_kernel"}, tmp_path, "--paged")


@needs_kernels
def test_the_benchmark_writes_its_tables_from_a_bare_checkout(tmp_path):
    """Without the libraries that read text, Numba or an installed package. Its time is too short for compiling."""
    script = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(['datasets', 'evaluate', 'numba', 'strata']));"
        f"runpy.run_path({str(BENCHMARK)!r}, run_name='__main__')"
    )
    subprocess.run([sys.executable, "-c", script, "--tiny", "--seconds", "179"], cwd=tmp_path, check=True)
    text = (tmp_path / "gpu.md").read_text()
    assert len(re.findall(r"\| \d\.\de-\d+ \|$", text, re.MULTILINE)) == 4
    assert len(re.findall(r"\| \d+\.\d\d \(\d+\.\d\d to \d+\.\d\d\)", text)) == 5 * 2 + 4
    assert text.endswith("- Out of time: Llama's shape, compiled, at 12 tokens and batch 2.\n")


@needs_kernels
def test_one_command_runs_the_steps_that_wait_for_a_gpu(tmp_path):
    command = [sys.executable, BENCHMARK.with_name("gpu_all.py"), "--tiny", "--out", tmp_path]
    subprocess.run([*command, "--only", "paged", "shrink"], check=True)
    assert len(re.findall(r" us \| \d+\.\d\d \(", (tmp_path / "paged.log").read_text())) == 2
    assert re.search(r"This will take about .*It took \d+ s", (tmp_path / "shrink.log").read_text(), re.DOTALL)
    late = subprocess.run([*command, "--only", "paged", "--seconds", "0.1"], capture_output=True, text=True)
    assert (late.returncode, late.stdout[:18]) == (1, "paged: out of time")


@needs_kernels
def test_the_benchmark_times_nothing_if_a_kernel_is_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "write", lambda *_: None)
    with pytest.raises(StrataError, match="Nothing is timed"):
        runpy.run_path(str(BENCHMARK))["main"](tmp_path / "gpu.md", tiny=True)
    assert "tokens/s" not in (tmp_path / "gpu.md").read_text()
