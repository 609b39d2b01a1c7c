"""The compiled code on disk, and what happens when it is damaged or cannot be made."""

import os

import numba
import pytest
import torch

from strata.kernels.cpu import compiling, interface, linear, readiness, schedule, tokenwise
from strata.kernels.cpu.machine import LANES
from strata.kernels.cpu.prefill_quantized import _expand_block

from helpers.kernels import DAMAGES, busy_model, counting_passes, damage
from helpers.tiny import assert_same, chunked_logits, oracle_logits, random_ids


def forget():
    compiling.kernel_address.cache_clear()
    readiness.is_ready.cache_clear()
    readiness._failures.cache_clear()
    schedule._recent.made.clear()


@pytest.fixture(autouse=True)
def _asking_anew(monkeypatch):
    monkeypatch.delenv("STRATA_KERNELS", raising=False)
    forget()
    yield
    forget()


@pytest.fixture
def start_anew(tmp_path, monkeypatch):
    """Runs the smallest kernel as a new process would, with its cache in `tmp_path`. Says whether that served it."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))  # Numba reads its variables again at each compilation
    numba.config.reload_config()

    def start():
        monkeypatch.setattr(compiling, "_compiled", {})
        forget()
        values = torch.randn(4 * LANES)
        expected = torch.nn.functional.silu(values)
        schedule.run_stages([tokenwise.activation_stage(values, None, "silu")], [[0]], torch.float32)
        torch.testing.assert_close(values, expected)
        return bool(compiling._compiled[tokenwise._activate, "float32"].cache_hits)

    yield start
    monkeypatch.undo()
    numba.config.reload_config()


def test_damaged_code_is_compiled_and_kept_again(start_anew, tmp_path):
    assert [start_anew(), start_anew()] == [False, True]
    for name in DAMAGES:
        damage(tmp_path, "_activate", name)
        assert [start_anew(), start_anew()] == [False, True], name
    for suffix in (".nbc", ".nbi", ".sha256"):
        next(tmp_path.rglob(f"*_activate*{suffix}")).unlink()
        assert [start_anew(), start_anew()] == [False, True], suffix


@pytest.mark.parametrize("call", ["makedirs", "replace"], ids=["no folder", "no file"])
def test_the_kernels_run_where_nothing_can_be_written(start_anew, tmp_path, monkeypatch, call):
    def refuse(*args, **options):
        raise PermissionError("read-only")

    monkeypatch.setattr(os, call, refuse)  # a file's mode would not stop root
    assert not start_anew()
    assert not list(tmp_path.rglob("*.nbc"))


def assert_plain_torch_runs():
    model, ids = busy_model(), random_ids(1, 16)
    with counting_passes() as passes:
        assert_same(chunked_logits(model, ids, [12, 1]), oracle_logits(model, ids), 1e-4)
    assert not passes


def test_a_kernel_that_does_not_compile_leaves_every_step_to_torch_with_one_warning(monkeypatch):
    def broken(arguments, layer, task, scratch, stored):
        scratch.no_such_method()

    monkeypatch.setitem(compiling.KERNELS, "attention", [broken, *compiling.KERNELS["attention"]])
    with pytest.warns(UserWarning, match="cannot be compiled.*STRATA_KERNELS=0") as warnings:
        assert_plain_torch_runs()
    assert len(warnings) == 1


@pytest.mark.filterwarnings("error")
def test_with_numba_switched_off_torch_runs_without_a_word(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    assert_plain_torch_runs()


def test_no_step_compiles_anything_once_the_kernels_have_said_that_they_suit(monkeypatch):
    """By then the cache is being written, and a failure could no longer go back to torch."""
    monkeypatch.setattr(compiling, "_compiled", {})
    assert not interface.why_not(torch.float32, 1, frozenset({"layers", "attention", "sparse", "low-bit", 4}))
    monkeypatch.setattr(compiling, "_compile", None)
    used, address = set(), compiling.kernel_address
    monkeypatch.setattr(schedule, "kernel_address", lambda kernel, dtype: used.add(kernel) or address(kernel, dtype))
    model = busy_model(position_embedding="rotary").set_compression(4, 4, 2, 0.1)
    chunked_logits(model, random_ids(1, 12), [11, 1])
    unused = {_expand_block, linear._add_int8, *compiling.KERNELS["pairs"], *compiling.KERNELS["gradients"]}
    unused.update(compiling.KERNELS.get("paged", ()))  # the engine's
    assert used == {kernel for kit in compiling.KERNELS.values() for kernel in kit} - unused


@pytest.mark.parametrize(
    ("settings", "needs"),
    [({}, set()), ({"sparse_v_threshold": 0.1}, {"sparse"}), ({"key_bits": 5}, {"low-bit", 5})],
)
def test_a_model_waits_only_for_the_kernels_that_its_plan_needs(monkeypatch, settings, needs):
    asked, is_ready = set(), readiness.is_ready
    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(readiness, "is_ready", lambda dtype, needs: asked.update(needs) or is_ready(dtype, needs))
        busy_model().set_compression(**settings)(random_ids(1, 12))
    assert asked == {"layers", "attention"} | needs
