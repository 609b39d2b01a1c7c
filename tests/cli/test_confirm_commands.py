"""`strata confirm` and `strata eval` from the outside."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from transformers import AutoModelForCausalLM

import strata
from strata.cli.commands import COMMANDS

from helpers.commands import report_of, small_samples  # noqa: F401
from helpers.sources import save_source, stock_model, texts, tiny_tokenizer

PLOTS = {"ratio_by_position.png", "ratio_by_document.png", "recall_by_distance.png"}


def test_confirm_writes_the_report_a_summary_and_plots(command, localized, fresh):
    report = report_of(command, "confirm", localized, "--data", fresh, "--out", "out", "--margin", 2)
    assert set(os.listdir("out")) == {"report.json", "summary.md", *PLOTS}
    assert report == json.loads(Path("out/report.json").read_text())
    assert "The text gave 11 of the 470 documents asked for to confirm." in report["notes"]
    assert (report["perplexity"]["documents"], report["retrieval"]["documents"]) == (11, 8)
    assert report["verdict"]["passed"] is True
    assert str(localized.parents[1]) not in json.dumps(report)
    page, (german, _) = Path("out/summary.md").read_text(), report["perplexity"]["by_language"]
    assert f"| de | 3 | 381 | {german['reference']:.3f} | {german['candidate']:.3f} | {german['ratio']:.5f} |" in page
    assert "| 112 to 127 | 11 |" in page
    for name in PLOTS:
        assert f"]({name})" in page
        assert np.ptp(imread(f"out/{name}")[..., :3], axis=-1).max() > 0.3  # the data are the only colour


def test_each_eval_command_gives_its_section_of_confirm(command, localized, fresh):
    whole = report_of(command, "confirm", localized, "--data", fresh, "--no-store")
    ppl = report_of(command, "eval", "ppl", localized, "--data", fresh, "--no-store")
    recall = report_of(command, "eval", "retrieval", localized, "--data", fresh, "--no-store", "--out", "out")
    assert (ppl["perplexity"], "retrieval" in ppl) == (whole["perplexity"], False)
    assert (recall["retrieval"], "perplexity" in recall, recall["verdict"]["outcome"]) == (
        whole["retrieval"],
        False,
        "undecided",
    )
    assert set(os.listdir("out")) & PLOTS == {"recall_by_distance.png"}
    assert os.listdir(os.environ["STRATA_STORE"]) == []


def test_a_verdict_that_did_not_pass_exits_1_and_is_written(command, localized, fresh):
    status, out, _ = command("eval", "ppl", localized, "--data", fresh, "--margin", 1, "--out", "out")
    assert (status, "UNDECIDED" in out, "UNDECIDED" in Path("out/summary.md").read_text()) == (1, True, True)
    assert "--documents would decide it, in place of 11" in " ".join(out.split())


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ppl", set()),
        ("retrieval", {"contexts"}),
        ("tasks", {"contexts", "tasks"}),
        ("replies", {"contexts", "tasks", "generation"}),
        ("semantic", set()),
        ("sparse-v", {"contexts"}),
    ],
)
def test_an_eval_command_takes_no_flag_of_another_check(name, flags):
    taken = {flag.name for flag in COMMANDS[f"eval {name}"].flags}
    assert taken & {"contexts", "tasks", "replies", "generation", "fp8"} == flags


def test_the_stock_source_as_reference_equals_the_default_one(command, source, localized, fresh):
    default = report_of(command, "confirm", localized, "--data", fresh, "--no-fp8")
    stock = report_of(command, "confirm", localized, "--data", fresh, "--no-fp8", "--reference", source)
    assert stock["provenance"]["reference"]["name"] == "tiny-llama"
    for key in ("reference", "ratio", "interval", "kl"):
        assert stock["perplexity"][key] == pytest.approx(default["perplexity"][key], rel=1e-4)


def test_a_family_that_does_not_convert_can_be_the_reference(source, tmp_path):
    other = stock_model("gemma2", head_dim=8)
    documents = texts(8, seed=7)
    report = strata.evaluate_perplexity(source, reference=save_source(tmp_path, other), data=documents)
    ids = tiny_tokenizer()(documents, max_length=128, truncation=True, return_tensors="pt").input_ids
    assert report.perplexity.reference == pytest.approx(other(ids, labels=ids).loss.exp().item(), rel=1e-4)


def test_token_ids_give_the_texts_result_and_need_no_tokenizer(localized, tmp_path):
    documents = texts(8, seed=7)
    np.savez(tmp_path / "ids.npz", np.array([tiny_tokenizer()(text).input_ids[:130] for text in documents]))
    AutoModelForCausalLM.from_pretrained(localized).save_pretrained(tmp_path / "bare")
    report = strata.confirm(tmp_path / "bare", data=tmp_path / "ids.npz", store=False)
    assert report.perplexity == strata.evaluate_perplexity(localized, data=documents, margin=1.03).perplexity
    assert report.retrieval.documents == 8
    assert any("does not record which documents chose it" in note for note in report.notes)


def test_documents_that_chose_the_plan_are_refused_or_passed_over(command, localized, data):
    status, _, err = command("eval", "ppl", localized, "--data", data, "--context", 100)
    assert (status, "texts.jsonl, line 2 was used to select this plan" in err) == (2, True)
    report = report_of(command, "eval", "ppl", localized, "--data", data, "--skip-selection-documents")
    assert (
        report["perplexity"]["interval"]
        == json.loads((localized / "report.json").read_text())["perplexity"]["interval"]
    )
    assert "Documents passed over: 4 used to select the plan." in report["notes"]


def test_the_built_in_text_confirms_a_plan_that_it_chose(source, tmp_path):
    strata.localize(source, tmp_path / "out", documents=8, calibration_documents=2, recall_probes=1)
    report = strata.evaluate_perplexity(tmp_path / "out", documents=12)
    assert (report.perplexity.documents, report.provenance["data"]["passed_over"]["selection"]) == (12, 2)


def test_a_users_labels_and_names_stay_text_in_the_summary(command, localized):
    label = "<b>x</b> | [a](b) $y$"
    name = Path("<i>*.jsonl")
    name.write_text("".join(json.dumps({"text": text, "lang": label}) + "\n" for text in texts(8, seed=7)))
    report = report_of(command, "eval", "ppl", localized, "--data", name, "--out", "out")
    page = Path("out/summary.md").read_text()
    assert report["perplexity"]["by_language"][0]["language"] == label
    assert "| &#60;b&#62;x&#60;/b&#62; &#124; &#91;a&#93;(b) &#36;y&#36; | 8 |" in page
    assert "<" not in page


def swap_two_tokens(folder):
    content = json.loads((folder / "tokenizer.json").read_text())
    vocab = content["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (folder / "tokenizer.json").write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (swap_two_tokens, "has another tokenizer: id 65 is 'b' there and 'a' in the model"),
        (lambda folder: stock_model(max_position_embeddings=64).save_pretrained(folder), "past the 64 positions"),
        (lambda folder: (folder / "model.safetensors").unlink(), "Cannot read the weights"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_a_reference_that_does_not_fit_is_refused(command, source, localized, fresh, change, message):
    change(Path(shutil.copytree(source, "other")))
    status, out, err = command("confirm", localized, "--data", fresh, "--reference", "./other", "--out", "out")
    assert (status, out, Path("out").exists()) == (2, "", False)
    assert message in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("{source}", "nothing to confirm"),
        ("{model} --reference {model}", "same weights and plan"),
        ("{model} --documents 7", "from 8 to"),
        ("{model} --context 21", "No scored position"),
        ("{model} --context 129", "past the 128 positions"),
        ("{model} --kl-documents -1", "--kl-documents must be"),
        ("{model} --margin nan", "--margin must be"),
        ("{model} --store {model}/plan.json", "Cannot save scores"),
        ("{model} --store x --no-store", "contradict"),
        ("{model} --out {model} --overwrite", "would delete"),
        ("{model} --text-column body", "has no column 'body'"),
    ],
)
def test_bad_input_gets_a_message_and_writes_nothing(command, source, localized, fresh, store, options, message):
    status, out, err = command("eval", "ppl", *options.format(source=source, model=localized).split(), "--data", fresh)
    assert (status, out, os.listdir(), os.listdir(store)) == (2, "", [], [])
    assert message in err.splitlines()[-1]


def test_a_broken_last_line_is_found_before_anything_is_scored(command, localized, fresh, passes):
    Path("a.jsonl").write_text(fresh.read_text() + "{")
    status, _, err = command("confirm", localized, "--data", "a.jsonl")
    assert (status, "a.jsonl, line 12" in err, passes) == (2, True, [])
