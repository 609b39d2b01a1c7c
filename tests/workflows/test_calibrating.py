"""Every command that turns bits on calibrates them, on text that confirms nothing."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import strata
from strata import StrataError

from helpers.commands import load, small_samples  # noqa: F401
from helpers.sources import stock_model, texts
from helpers.tiny import random_ids

BITS = {"key_bits": 3, "exact_window": 4}
TEXTS = texts(11, seed=5)


def logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder)(random_ids(1, 40)).logits


@pytest.fixture(scope="module")
def plain(source, tmp_path_factory):
    """A folder whose bits were turned on with no text at hand."""
    folder = tmp_path_factory.mktemp("plain")
    strata.convert_model(source, folder / "dense")
    strata.convert_model(AutoModelForCausalLM.from_pretrained(folder / "dense", **BITS), folder / "out")
    return folder / "out"


def test_convert_calibrates_on_its_data_and_no_confirmation_takes_that(command, source):
    Path("texts.jsonl").write_text("".join(json.dumps({"body": text}) + "\n" for text in TEXTS[:2]))
    flags = ["--key-bits", 3, "--data", "texts.jsonl", "--text-column", "body"]
    assert command("convert", source, "--out", "out", *flags)[0] == 0
    report = load("out/report.json")
    assert (report["kv"]["code"], report["provenance"]["data"]["code"]["documents"]) == ("calibrated", 2)
    assert "texts.jsonl" not in json.dumps(report)
    assert strata.verify("out").passed
    with pytest.raises(StrataError, match="was used to select this plan"):
        strata.evaluate_perplexity("out", data=TEXTS)


def test_convert_takes_the_built_in_text_which_a_confirmation_then_passes_over(source, tmp_path):
    calibrating = strata.convert_model(source, tmp_path / "out", **BITS).provenance["data"]["code"]
    confirming = strata.evaluate_perplexity(tmp_path / "out", documents=8).provenance["data"]["confirmation"]
    assert (calibrating["name"], calibrating["documents"]) == (confirming["name"], 8)
    assert not set(calibrating["text_sha256"]) & set(confirming["text_sha256"])


def test_a_model_with_no_tokenizer_calibrates_on_text_that_it_samples(tmp_path):
    stock_model().save_pretrained(tmp_path / "bare")
    report = strata.convert_model(tmp_path / "bare", tmp_path / "out", **BITS)
    assert (report.kv.code, report.provenance["data"]["code"]) == ("calibrated", {"sampled_texts": 4})


def test_data_that_would_calibrate_nothing_is_refused(source, tmp_path):
    with pytest.raises(StrataError, match="--data calibrates the bits"):
        strata.convert_model(source, tmp_path / "out", data=TEXTS)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("documents", "calibrating"), [(8, {"documents": 3}), (11, {"sampled_texts": 4})])
def test_a_confirmation_calibrates_on_what_it_leaves_and_keeps_its_documents(source, documents, calibrating):
    with_bits = strata.evaluate_perplexity(source, data=TEXTS, documents=documents, **BITS)
    without = strata.evaluate_perplexity(source, data=TEXTS, documents=documents, cache_dtype="fp8")
    read = with_bits.provenance["data"]
    assert (with_bits.kv.code, read["confirmation"]) == ("calibrated", without.provenance["data"]["confirmation"])
    assert read["code"].items() >= calibrating.items()
    assert not set(read["code"].get("text_sha256", ())) & set(read["confirmation"]["text_sha256"])


def test_the_model_that_was_confirmed_is_written_from_its_flags_or_its_plan(source, tmp_path):
    results = tmp_path / "results"
    confirmed = strata.confirm(source, results, data=TEXTS, documents=8, questions=0, **BITS)
    by_flags = strata.convert_model(source, tmp_path / "flags", report=results, **BITS)
    by_plan = strata.convert_model(source, tmp_path / "plan", plan=results / "plan.json")
    assert by_flags.perplexity == by_plan.perplexity == confirmed.perplexity
    assert load(tmp_path / "flags/plan.json") == load(results / "plan.json")
    with pytest.raises(StrataError, match="was used to select this plan"):
        strata.evaluate_perplexity(tmp_path / "flags", data=TEXTS)


def test_a_sweep_and_a_profile_calibrate_too(source, monkeypatch):
    monkeypatch.setattr("strata.eval.sparse_v.ROUNDS", 2)
    assert strata.evaluate_sparse_v(source, data=TEXTS, documents=8, tau=0.1, **BITS).kv.code == "calibrated"
    grid = {"prefix": 30, "batch": 1, "new_tokens": 2, "repeats": 1, "device": "cpu"}
    variants = strata.profile(source, fraction=[0.5, 1], random_weights=True, **grid, **BITS).variants
    assert [kv.code for kv in variants.values() if kv.code] == ["calibrated"] * 2


def test_stored_bits_with_no_calibration_keep_their_logits_until_they_are_changed(source, plain, tmp_path):
    for number, (model, options) in enumerate([(plain, {}), (plain, BITS), (source, {"plan": plain / "plan.json"})]):
        assert strata.convert_model(model, tmp_path / str(number), **options).kv.code == "plain"
        assert torch.equal(logits(tmp_path / str(number)), logits(plain))
    assert strata.evaluate_perplexity(plain, data=TEXTS, documents=8).kv.code == "plain"
    assert strata.convert_model(plain, tmp_path / "wider", key_bits=4, data=TEXTS[:1]).kv.code == "calibrated"


def test_bits_in_a_plan_that_was_written_by_hand_are_calibrated(source, tmp_path):
    (path := tmp_path / "plan.json").write_text(json.dumps({"head_modes": [["GLOBAL"] * 2] * 3, "key_bits": 4}))
    assert strata.convert_model(source, tmp_path / "out", plan=path, data=TEXTS[:1]).kv.code == "calibrated"
