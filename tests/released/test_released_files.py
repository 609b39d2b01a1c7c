"""Whatever release 0.1.0 stored opens whole, and gives the logits and figures that it gave.

These tests use public names alone, and a change of the code must never need a change of them.
"""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import strata

from helpers.released import (
    CHECKPOINTS,
    JOBS,
    STORED,
    TIMED,
    as_json,
    assert_holds,
    assert_repeats,
    logits_of,
    read_json,
    run_own_code,
    unpack,
)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("released"))


@pytest.fixture(autouse=True)
def _among_the_files(unpacked, monkeypatch):
    monkeypatch.chdir(unpacked)
    monkeypatch.setenv("STRATA_KERNELS", "0")


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_gives_its_tokens_and_logits(name):
    stored = load_file("results/logits.safetensors")
    ids = AutoTokenizer.from_pretrained(name)(read_json("results/prompt.json"), return_tensors="pt").input_ids[:, :60]
    model, loading = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64, output_loading_info=True)
    graph = strata.PredicateGraph.load("graph.json") if name == "graph" else None
    assert not any(loading.values())
    assert torch.equal(ids, stored[f"{name}.ids"])
    torch.testing.assert_close(logits_of(model, ids, graph).float(), stored[f"{name}.logits"])


def test_a_graph_is_read_whole():
    assert_holds(as_json(strata.PredicateGraph.load("graph.json")), read_json("graph.json"))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_manifest_is_read_and_finds_a_changed_file(name, tmp_path):
    assert strata.verify(name).passed
    with (shutil.copytree(name, tmp_path / name) / "modeling_strata.py").open("a") as file:
        file.write("\n")
    assert [(own.file, own.check) for own in strata.verify(tmp_path / name).failures] == [
        ("modeling_strata.py", "hashes")
    ]


@pytest.mark.parametrize(
    ("name", "report"),
    [*((name, f"{name}/report.json") for name in CHECKPOINTS[:3]), ("imported", "results/confirm-import.json")],
)
def test_a_folder_and_its_report_pass_whole_into_a_new_folder(name, report, tmp_path):
    strata.convert_model(name, out := tmp_path / "again", report=report)
    assert_holds(read_json(out / "report.json"), read_json(report), free={"source", "notes"})
    assert set(read_json(out / "report.json")["notes"]) >= set(read_json(report)["notes"])
    assert_holds(read_json(out / "plan.json"), read_json(f"{name}/plan.json"), free=set())
    assert_holds(read_json(out / "config.json"), read_json(f"{name}/config.json"), free={"transformers_version"})
    torch.testing.assert_close(*(load_file(Path(own, "model.safetensors")) for own in (out, name)), rtol=0, atol=0)


def test_a_plan_brings_its_heads_compression_and_centers_to_other_folders(tmp_path):
    strata.convert_model("rotary", tmp_path / "out", plan="quantized/plan.json")
    assert_holds(read_json(tmp_path / "out" / "plan.json"), read_json("quantized/plan.json"), free=set())


def test_a_folders_audit_gives_the_folders_plan_again():
    stored = read_json("quantized/plan.json")
    assert_holds(as_json(strata.select("quantized", fraction=0.5))["head_modes"], stored["head_modes"])


@contextmanager
def counting_windows():
    """The lengths of what passes through a model, but for the 96 tokens or fewer that check it as it is loaded."""
    lengths = []

    def count(module, args):
        if isinstance(module, torch.nn.Embedding) and args[0].shape[-1] > 96:
            lengths.append(args[0].shape[-1])

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield lengths


@pytest.mark.parametrize("name", [name for name in JOBS if name not in TIMED])
def test_a_job_gives_its_figures_and_keys(name):
    with counting_windows() as windows:
        assert_repeats(name, store=False)
    assert bool(windows) == (name in STORED)


@pytest.mark.parametrize("name", STORED)
def test_stored_scores_serve_with_no_pass_over_the_text(name):
    before = set(Path("store").rglob("*"))
    with counting_windows() as windows:
        assert_repeats(name, store="store")
    assert not windows
    assert set(Path("store").rglob("*")) == before


def test_a_checkpoints_own_code_runs_on_the_kernels(unpacked, tmp_path):
    steps, _ = run_own_code(unpacked, tmp_path, CHECKPOINTS)
    assert min(steps) >= 5  # of 6: a processor may leave the prompt to torch
