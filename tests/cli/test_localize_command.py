"""`strata localize` and `strata convert` from the outside: output, exit status, and what is left on disk."""

import errno
import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import strata
from strata.workflows import reporting

from helpers.commands import load, small_samples  # noqa: F401
from helpers.recalling import documents
from helpers.sources import save_source, stock_model, texts
from helpers.tiny import assert_same

FEW = ["--calibration-documents", 2, "--recall-probes", 1]


def test_a_finished_folder_is_whole_and_its_parts_agree(localized):
    hashes = {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in localized.iterdir() if p.stem != "manifest"}
    assert load(localized / "manifest.json")["sha256"] == hashes
    assert {"config.json", "model.safetensors", "tokenizer.json", "generation_config.json", "README.md"} < set(hashes)
    assert len({path.stat().st_mode for path in localized.iterdir()}) == 1
    config, plan, report = (load(localized / f"{name}.json") for name in ("config", "plan", "report"))
    assert (config["head_modes"], config["local_window"], config["sink_tokens"]) == (plan["head_modes"], 16, 4)
    assert (config["strata_format"], plan["version"], report["version"]) == (3, 3, 2)
    assert report["kv"]["local_heads"] == str(plan["head_modes"]).count("LOCAL") == 3
    assert report["kv"]["ratio"] == (3 * 128 + 3 * 20) / (6 * 128)
    confirmed = report["provenance"]["data"]["confirmation"]
    assert (len(set(confirmed["text_sha256"])), len(set(plan["selection"]["document_hashes"]))) == (10, 2 * 4)
    assert {*confirmed["text_sha256"], *confirmed["tokens_sha256"]}.isdisjoint(plan["selection"]["document_hashes"])
    assert str(localized.parents[1]) not in json.dumps(report)


def test_localize_prints_the_saving_the_interval_recall_and_the_verdict(command, source):
    status, out, _ = command("localize", source, "--out", "new/deep", "--documents", 8, "--margin", 2, *FEW)
    ppl = load("new/deep/report.json")["perplexity"]
    assert status == 0
    assert f"ratio {ppl['ratio']:.5f}, 95% interval {ppl['interval'][0]:.5f} to {ppl['interval'][1]:.5f}" in out
    for words in ("1.39 times smaller", "Recall      skipped", "PASSED", "of Python's built-in", "serve new/deep"):
        assert words in out
    assert len(out.splitlines()) <= 9
    assert "speaks only for Python's built-in" in Path("new/deep/README.md").read_text()


@pytest.mark.full_samples
def test_json_is_the_stored_report_and_the_seed_repeats_it(command, source, data, localized):
    options = ["--fraction", 0.5, "--documents", 10, "--calibration-documents", 4, "--margin", 2]
    status, out, _ = command("localize", source, "--out", "out", "--data", data, *options, "--json")
    assert status == 0
    assert json.loads(out) == load("out/report.json") == load(localized / "report.json")


def test_a_failed_verdict_exits_1_says_what_to_try_and_is_recorded(command, recalling):
    np.save("ids.npy", documents(11, seed=1))
    options = ["--data", "ids.npy", "--fraction", 1, "--margin", 1, "--no-fp8", *FEW]
    status, out, _ = command("localize", recalling / "model", "--out", "out", *options)
    assert status == 1
    for words in ("FAILED", "strata shrink", "--margin 1", "on this verdict"):
        assert words in out
    assert "of the 32 documents asked for" in Path("out/README.md").read_text()
    assert load("out/report.json")["verdict"]["passed"] is False
    assert "FAILED its confirmation" in Path("out/README.md").read_text()


@pytest.mark.parametrize(("kernels", "measured"), [("0", "float32"), ("1", "bfloat16")])
def test_bfloat16_weights_are_widened_only_without_the_kernels_and_stored_unchanged(
    data, tmp_path, monkeypatch, kernels, measured
):
    monkeypatch.setenv("STRATA_KERNELS", kernels)
    source = save_source(tmp_path / "source", stock_model().bfloat16())
    report = strata.localize(
        source, tmp_path / "out", data=iter(texts(9, seed=1)), calibration_data=data, device="cpu", recall_probes=1
    )
    assert (report.provenance["dtype"], report.kv.dtype) == (measured, "bfloat16")
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), load_file(source / "model.safetensors"), 0)
    assert strata.StrataForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--fraction 1.5", "at least 0 and at most 1"),
        ("--fraction -0.1", "at least 0 and at most 1"),
        ("--fraction nan", "at least 0 and at most 1"),
        ("--fraction 0", "makes none of the 6 KV heads local"),
        ("--window 0", "--window must be"),
        ("--window 128", "no room"),
        ("--sinks -1", "--sinks must be"),
        ("--context 129", "past the 128 positions"),
        ("--documents 7", "from 8 to"),
        ("--margin 0.03", "--margin must be"),
        ("--max-ratio 1.01 --fraction 0.5", "--fraction and --max-ratio each set the budget"),
        ("--max-ratio 0.01", "--max-ratio must be above 1"),
        ("--max-ratio 1.01 --margin 1.02", "leave out --margin"),
        ("--search-documents 8", "only with --max-ratio"),
        ("--replications -1", "--replications must be"),
        ("--force-local 0.* --force-global 0.1", "both name head 0.1"),
        ("--audit missing.json", "missing.json cannot be read"),
        ("--seed -1", "--seed must be"),
        ("--dtype int8", "--dtype int8"),
        ("--device abacus", "--device abacus"),
        ("--data missing.jsonl", "missing.jsonl does not exist"),
    ],
)
def test_a_bad_option_gets_one_message_and_no_folder(command, source, options, message):
    status, out, err = command("localize", source, "--out", "a/out", *options.split())
    assert (status, out, err.count("\n"), os.listdir()) == (2, "", 1, [])
    assert message in err


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ([["LOCAL"] * 2] * 4, "lists 4 layers, but this model has 3"),
        ([["LOCAL"] * 4] * 3, "layer 0 lists 4 heads"),
        ([["LOCAL", "SLIDING"]] * 3, "unknown mode 'SLIDING'"),
        ({"head_modes": [["LOCAL"] * 2] * 3, "local_window": 0}, "local_window must be"),
        ({"head_modes": [["LOCAL"] * 2] * 3, "window": 8}, "unknown keys ['window']"),
        ({"head_modes": [["LOCAL"] * 2] * 3, "version": 4}, "Upgrade"),
        ({"head_modes": [["LOCAL"] * 2] * 3, "version": "1"}, '"version" must be a whole number'),
        ({"head_modes": [["LOCAL"] * 2] * 3, "selection": 3}, 'selection cannot be 3. Repair or remove "selection"'),
        ({}, 'needs "head_modes"'),
    ],
)
def test_a_bad_plan_gets_one_message_and_no_folder(command, source, plan, message):
    Path("plan.json").write_text(json.dumps(plan))
    status, out, err = command("convert", source, "--out", "out", "--plan", "plan.json")
    assert (status, out, err.count("\n"), os.listdir()) == (2, "", 1, ["plan.json"])
    assert err.startswith("Error: plan.json: ")
    assert message in err


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot read the config"),
        (lambda folder: (folder / "model.safetensors").unlink(), "Cannot read the weights"),
        (lambda folder: os.truncate(folder / "model.safetensors", 5000), "Cannot read the weights"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer"),
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "Cannot read the tokenizer"),
        (lambda folder: stock_model(vocab_size=200).save_pretrained(folder), "only 200 embeddings"),
    ],
)
def test_a_damaged_model_gets_a_message_and_no_folder(command, source, data, damage, message):
    damage(Path(shutil.copytree(source, "model")))
    status, out, err = command("localize", "./model", "--out", "out", "--data", data)
    assert (status, out) == (2, "")
    assert message in err
    assert set(os.listdir()) <= {"model"}


def test_an_existing_folder_is_replaced_only_when_asked(command, source):
    Path("out").mkdir()
    Path("out/mine.txt").write_text("mine")
    status, _, err = command("convert", source, "--out", "out")
    assert (status, "--overwrite" in err, os.listdir("out")) == (2, True, ["mine.txt"])
    assert command("convert", source, "--out", "out", "--overwrite")[0] == 0
    assert (os.listdir(), Path("out/mine.txt").exists(), Path("out/config.json").exists()) == (["out"], False, True)


@pytest.mark.parametrize("out", [".", "models", "models/source"])
def test_overwrite_never_deletes_the_source_or_the_working_folder(command, source, out):
    shutil.copytree(source, "models/source")
    status, _, err = command("convert", "models/source", "--out", out, "--overwrite")
    assert (status, "would delete" in err) == (2, True)
    assert sorted(os.listdir("models/source")) == sorted(os.listdir(source))


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(KeyboardInterrupt(), 130, "Interrupted"), (OSError(errno.ENOSPC, "No space left on device"), 2, "No space")],
)
def test_a_stop_while_writing_keeps_the_old_folder(command, source, monkeypatch, error, status, message):
    def stop(folder):
        assert (folder / "model.safetensors").exists()
        raise error

    monkeypatch.setattr(reporting, "write_manifest", stop)
    Path("out").mkdir()
    Path("out/mine.txt").write_text("mine")
    result, out, err = command("convert", source, "--out", "out", "--overwrite")
    assert (result, out, os.listdir(), os.listdir("out")) == (status, "", ["out"], ["mine.txt"])
    assert message in err.splitlines()[-1]
