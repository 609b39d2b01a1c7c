"""A checkpoint's own code gives its logits, whatever has become of the compiler and its cache."""

import shutil

import pytest

import strata

from helpers.kernels import DAMAGES, damage
from helpers.released import run_remote_code, unpack

KERNELS = ["_linear", "_normalize", "_rotate", "_activate", "_quantize", "_attend_chunk"]  # one for each damage
COUNT_STEPS = """
from strata.kernels.cpu import interface
run, runs = interface.Pass.run, []
interface.Pass.run = lambda *args: runs.append(run(*args))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Gives the numbers that a process prints, the last of which is its steps on the kernels, and its stderr."""
    folder, modules = unpack(tmp_path_factory.mktemp("released")), tmp_path_factory.mktemp("modules")
    stored = (folder / "quantized").rename(folder / "stored")
    strata.convert_model(stored, folder / "quantized")  # only today's code is sure to run on today's kernels

    def call(prelude="", after="", **environment):
        code = {"before": COUNT_STEPS + prelude, "after": after + "print(len(runs))"}
        out, err = run_remote_code(folder, modules, ["quantized"], "float32", **code, **environment)
        return list(map(int, out.split())), err

    return call


@pytest.fixture(scope="module")
def compiled(run, tmp_path_factory):
    run(NUMBA_CACHE_DIR=str(folder := tmp_path_factory.mktemp("compiled")))
    return folder


@pytest.fixture
def cache(compiled, tmp_path):
    return shutil.copytree(compiled, tmp_path / "cache")


def compilations(run, cache, prelude=""):
    """How many kernels a process on the kernels had to compile."""
    count = """
from strata.kernels.cpu import compiling
print(sum(not kernel.cache_hits for kernel in compiling._compiled.values()))
"""
    (compiled, steps), _ = run(prelude, count, NUMBA_CACHE_DIR=str(cache))
    assert steps >= 5
    return compiled


def test_damaged_files_alone_are_compiled_again_and_only_once(run, cache):
    for kernel, name in zip(KERNELS, DAMAGES, strict=True):
        damage(cache, kernel, name)
    assert [compilations(run, cache), compilations(run, cache)] == [len(DAMAGES), 0]


def test_a_full_disk_does_not_stop_the_kernels_or_spoil_their_cache(run, cache):
    damage(cache, "_linear", "zeroed block")
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2048, 2048))"  # the index fits, the code not
    assert [compilations(run, cache, full), compilations(run, cache), compilations(run, cache)] == [1, 1, 0]


def test_a_failed_compilation_of_a_late_kernel_leaves_the_step_to_torch(run, cache):
    damage(cache, "_quantize", "emptied code")
    steps, err = run("from strata.kernels.cpu import quantize; del quantize.quantize_row", NUMBA_CACHE_DIR=str(cache))
    assert steps == [0]
    assert err.count("cannot be compiled") == 1


def test_numba_can_be_switched_off(run, tmp_path):
    steps, err = run(NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DISABLE_JIT="1")
    assert steps == [0]
    assert "Strata" not in err
