"""`strata shrink`, on a model that recalls and answers through one known head."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import strata
from strata import StrataError
from strata.eval.tasks.prompts import question_hashes
from strata.selection import sensitivity_probe
from strata.selection.samples import SampleMaker
from strata.selection.sensitivities import REPLIES, read_prices
from strata.selection.validation import Trial
from strata.serving.limits import check_servable

from helpers.answering import filler_texts, records, save_answering, write_records
from helpers.commands import load, report_of, small_samples  # noqa: F401
from helpers.recalling import COPYING

FEW = {"documents": 8, "calibration_documents": 2, "recall_probes": 2}
PLAIN = {"generation": False, "fp8": False}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shrink")
    data = write_records(folder / "texts.jsonl", [{"text": text} for text in filler_texts(12)])
    tasks = write_records(folder / "tasks.jsonl", records(contexts=15, each=9, length=240))
    return {"model": save_answering(folder / "model"), "data": data, "tasks": tasks, "store": folder / "store"}


@pytest.fixture(scope="module")
def small(inputs):
    out = inputs["store"].with_name("small")
    return out, strata.shrink(out=out, reply_tokens=0, memory=0.01, **inputs, **FEW)


def flags(inputs, **more):
    given = {
        "data": inputs["data"],
        "store": inputs["store"],
        **FEW,
        "questions": 0,
        "calibration_questions": 0,
        **more,
    }
    words = [word for name, value in given.items() for word in (f"--{name}".replace("_", "-"), value)]
    return [inputs["model"], *words, "--no-replies", "--no-generation", "--no-fp8"]


def test_the_search_keeps_the_head_that_recalls_and_passes_every_check(small):
    out, report = small
    assert (report.verdict.passed, report.retrieval.passed, report.tasks.passed) == (True, True, True)
    assert (report.retrieval.prose.outcome, report.replies.outcome) == ("passed", "passed")
    assert load(out / "plan.json")["head_modes"][1][2] == "GLOBAL"
    (chosen,) = (point for point in report.shrink.frontier if point.chosen)
    assert (chosen.measured, chosen.passed, chosen.bytes) == (True, True, report.shrink.bytes)
    assert report.shrink.times > 3
    assert {"frontier.png", "head_map.png", "calibration.safetensors"} <= {path.name for path in out.iterdir()}
    assert strata.verify(out).passed


def test_the_reported_bytes_are_those_that_a_cache_holds(small):
    (out, report), ids = small, torch.arange(256)[None]
    model, sizes = AutoModelForCausalLM.from_pretrained(out), report.shrink
    with torch.no_grad():
        model(ids, cache=(cache := model.new_cache()))
    assert cache.nbytes == sizes.bytes == 8 * 256 * 2 * 66 * 2 / sizes.times
    assert sizes.weight_bytes == 4 * sum(weight.numel() for weight in model.parameters())
    left = 10**7 - sizes.weight_bytes - (out / "calibration.safetensors").stat().st_size
    assert sizes.sequences == left // sizes.bytes > 3 * sizes.source_sequences > 0


def test_nothing_that_chose_the_plan_confirms_it(small):
    read, chose = small[1].provenance["data"], set(small[1].selection.document_hashes)
    assert chose >= set(read["calibration"]["text_sha256"])
    assert chose.isdisjoint(read["confirmation"]["text_sha256"])
    assert small[1].tasks.questions == 90  # of 135


def test_plans_are_measured_on_questions_that_priced_no_head_and_a_second_run_takes_every_price_from_the_store(
    small, inputs, tmp_path, monkeypatch
):
    priced, measured, samples, items = set(), set(), SampleMaker.samples, Trial.items

    def pricing(maker, context):
        priced.update(question_hashes([context]))
        return samples(maker, context)

    def measuring(trial, planned, jobs):
        measured.update(question_hashes([context for job in jobs for context in job()]))
        return items(trial, planned, jobs)

    monkeypatch.setattr(SampleMaker, "samples", pricing)
    monkeypatch.setattr(Trial, "items", measuring)
    monkeypatch.delattr(sensitivity_probe.SensitivityProbe, "_gradients")
    again = strata.shrink(out=tmp_path / "again", reply_tokens=0, **inputs, **FEW, **PLAIN)
    assert again.provenance["plan_sha256"] == small[1].provenance["plan_sha256"]
    assert (len(priced), len(measured), priced & measured) == (2 * 36, 2 * 9, set())  # two hashes for each
    assert priced | measured <= set(again.selection.document_hashes)


def test_select_gives_another_size_with_no_model_and_convert_builds_it(command, small, inputs):
    status, out, _ = command("select", small[0], "--times", 2, "--out", "plans/plan.json")
    assert (status, "times smaller" in out) == (0, True)
    kv = report_of(command, "convert", inputs["model"], "--plan", "plans/plan.json", "--out", "built")["kv"]
    assert 2 <= kv["times_smaller"] < small[1].shrink.times
    Path("plans/calibration.safetensors").write_bytes(b"of another plan")
    status, _, err = command("select", small[0], "--times", 3, "--out", "plans/other.json")
    assert (status, "another plan's calibration" in err, Path("plans/other.json").exists()) == (2, True, False)


def test_select_takes_prices_of_the_first_version_which_has_three_checks(small, tmp_path):
    folder = shutil.copytree(small[0], tmp_path / "copy")
    prices = load(folder / "prices.json")
    first = {name: prices[name][: 3 * len(prices[name]) // 5] for name in ("allowed", "dropped", "rounded")}
    (folder / "prices.json").write_text(json.dumps(prices | first | {"version": 1}))
    (old, *_), (new, *_) = read_prices(folder / "prices.json"), read_prices(small[0] / "prices.json")
    assert (old.costs[:3].tolist(), old.has_check.tolist()) == (new.costs[:3].tolist(), [True] * 3 + [False] * 2)
    assert strata.select(folder, times=3).head_modes[1][2] == "GLOBAL"


def test_prompts_alone_with_no_answers_choose_a_plan_and_confirm_it(inputs, tmp_path):
    prompts = [{"prompt": row["prompt"]} for row in records(contexts=15, each=9, length=250)]
    report = strata.shrink(inputs["model"], tmp_path / "out", tasks=prompts, times=3, **FEW, **PLAIN)
    assert (report.verdict.outcome, report.replies.outcome, report.tasks) == ("passed", "passed", None)
    assert (report.replies.prompts, report.reach) == (90, 251)
    assert read_prices(tmp_path / "out" / "prices.json")[0].dropped[REPLIES, :, 0].argmax() == COPYING
    read = report.provenance["data"]
    assert {read[part]["name"] for part in ("calibration", "confirmation")} == {"questions given in Python"}
    assert set(report.selection.document_hashes).isdisjoint(read["confirmation"]["tokens_sha256"])
    with pytest.raises(StrataError, match="was used to select this plan"):
        strata.confirm(tmp_path / "out", tasks=prompts)


@pytest.mark.parametrize(
    ("change", "more", "message"),
    [
        ({}, [], "serve only `strata select --times`"),
        ({}, ["--times", 2, "--fraction", 0.5], "leave out --fraction"),
        ({"dropped": [0.0]}, ["--times", 2], "do not fit its choices"),
        ({"allowed": [0, 1, 1, 1, 1]}, ["--times", 2], "do not fit its choices"),
        ({"version": 3}, ["--times", 2], "Upgrade"),
    ],
)
def test_select_refuses_what_the_prices_cannot_do(command, small, change, more, message):
    shutil.copytree(small[0], "copy")
    Path("copy/prices.json").write_text(json.dumps(load("copy/prices.json") | change))
    status, _, err = command("select", "copy", "--out", "plan.json", *more)
    assert (status, message in err) == (2, True)


def test_a_size_that_loses_recall_fails_and_the_advice_is_to_search(command, inputs):
    report = report_of(command, "shrink", *flags(inputs, times=6.3, out="tiny"))
    assert (report["shrink"]["times"] >= 6.3, report["retrieval"]["passed"]) == (True, False)
    advised = shlex.split(report["verdict"]["advice"][0].split("`")[1])
    assert (advised[:2], "--times" in advised, "DIR" in advised) == (["strata", "shrink"], False, True)


def test_a_size_that_no_plan_has_is_refused_before_any_work(command, inputs):
    status, _, err = command("shrink", *flags(inputs, times=500, out="tiny"))
    assert (status, "the very smallest is" in err, "Estimating" in err, Path("tiny").exists()) == (
        2,
        True,
        False,
        False,
    )


def test_vllm_serves_what_it_writes_and_the_report_has_the_size_there(command, inputs):
    report = report_of(command, "shrink", *flags(inputs, times=1.05, engine="vllm", out="served"))
    assert check_servable(strata.StrataConfig.from_pretrained("served")) == []
    assert report["shrink"]["vllm"]["gpu_bytes"] >= report["shrink"]["vllm"]["cpu_bytes"] >= report["shrink"]["bytes"]
    assert report["retrieval"]["passed"]
