"""What a job says before its work, and after a failed verdict."""

import json
import math
import re
import shlex
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import strata
from strata.corpus import Window
from strata.eval.report import read_report
from strata.eval.tasks.planted import Planter
from strata.runtime import forecast
from strata.runtime.forecast import Cost, Pace, duration, say_forecast
from strata.runtime.runner import Runner
from strata.selection.calibration_set import CalibrationSet
from strata.selection.estimator import estimating_cost
from strata.workflows.advice import should_pass

from helpers.commands import load, small_samples  # noqa: F401
from helpers.documents import jsonl
from helpers.plans import dense_scorer
from helpers.recalling import documents
from helpers.tiny import random_ids, tiny_model

RESULTS = Path(strata.__file__).parent / "benchmarks" / "results"


def next_command(out):
    (line,) = (line for line in out.splitlines() if line.strip().startswith("strata "))
    return shlex.split(line)[1:]


def test_the_next_command_reuses_the_audit_and_passes_on_the_same_documents(command, recalling, tmp_path_factory):
    data = tmp_path_factory.mktemp("private") / "my ids.jsonl"
    data.write_text(jsonl({"input_ids": ids} for ids in documents(16, seed=1)))
    flags = ["--data", data, "--documents", 8, "--calibration-documents", 2, "--recall-probes", 2, "--margin", 50]
    status, out, err = command("localize", recalling / "model", "--out", "all", "--fraction", 1, *flags)
    assert (status, out.count("Try"), "audit the heads on 2 documents of 256 tokens" in err) == (1, 1, True)
    (advice,) = load("all/report.json")["verdict"]["advice"]
    assert ("--audit FILE" in advice, "--data SRC" in advice) == (True, True)
    assert str(data.parent) not in Path("all/report.json").read_text() + Path("all/README.md").read_text()

    status, out, err = command(*next_command(out), "--json")
    second = json.loads(out)
    assert (status, "Auditing" in err, "audit the heads" in err) == (0, False, False)
    assert second["kv"]["local_heads"] >= 4
    assert second["provenance"]["data"]["confirmation"] == load("all/report.json")["provenance"]["data"]["confirmation"]

    options = {"data": documents(8, seed=2), "margin": 50}
    audit = load("all/audit.json")
    audit["recall"]["parts"] = [0, 0, 0, 0, 0, 0, 0.9, 0.1]  # the advice follows these. Halving would give 4 heads
    Path("all/audit.json").write_text(json.dumps(audit))
    assert "--audit all --fraction 0.75 --data SRC" in strata.evaluate_retrieval("all", **options).verdict.command
    Path("all/audit.json").unlink()
    assert "--max-ratio 50" in strata.evaluate_retrieval("all", **options).verdict.command


def test_where_no_plan_of_this_window_should_pass_the_advice_is_a_shrink_that_runs(command, source, data):
    flags = ["--data", data, "--documents", 8, "--calibration-documents", 2, "--recall-probes", 2, "--margin", 1]
    status, out, _ = command("localize", source, "--out", "out", "--fraction", 1, "--key-bits", 2, *flags)
    advised = next_command(out)
    assert (status, advised[:4], "--key-bits" in advised) == (1, ["shrink", str(source), "--out", "out-try2"], False)
    assert ("UNDECIDED" in out, "--documents would decide it" in out) == (True, True)
    assert command(*advised)[0] in (0, 1)


def measured(name):
    selection = load(RESULTS / "plans" / f"{name}.json")["selection"]
    lost = max(1 - (selection.get("estimated_recall") or 1), 0)
    return read_report(RESULTS / name), np.array([selection["estimated_kl"], lost, lost])


@pytest.mark.parametrize(("margin", "passes"), [(1.01, True), (1.001, False)])
def test_a_real_failure_predicts_the_verdict_of_a_smaller_plan(margin, passes):
    (large, failed), (small, smaller) = measured("gpt2-q75"), measured("gpt2-q50")
    report = replace(large, perplexity=replace(large.perplexity, margin=margin))
    assert not should_pass(report, failed, failed)
    assert should_pass(report, failed, smaller) == (small.perplexity.interval[1] < margin) == passes


def test_lost_recall_and_lost_answers_each_limit_the_next_plan():
    (report, failed), (_, smaller) = measured("smollm2-q75-default"), measured("smollm2-q50")
    assert (should_pass(report, failed, failed), should_pass(report, failed, smaller)) == (False, True)
    tasks = SimpleNamespace(passed=False, retained=0.1, threshold=0.95, by_task=[])
    assert not should_pass(replace(report, tasks=tasks), failed, smaller)
    assert should_pass(replace(report, tasks=tasks), failed, measured("smollm2-q25")[1])


def test_a_command_says_on_stderr_what_it_will_run_and_a_function_measures_nothing(
    command, localized, fresh, monkeypatch
):
    _, out, err = command("confirm", localized, "--data", fresh, "--json", "--no-store")
    for words in (
        "This will take about",
        "of memory on cpu",
        "perplexity on 11 documents of 128 tokens",
        "ask both models",
    ):
        assert words in err
    monkeypatch.setattr(forecast, "clock", None)
    assert json.loads(out) == json.loads(json.dumps(strata.confirm(localized, data=fresh, store=False).to_dict()))


def test_the_forecast_scales_the_probe_by_the_models_arithmetic(monkeypatch):
    monkeypatch.setattr(forecast, "clock", count(0, 3).__next__)  # every probe takes 3 s
    model = tiny_model(torch.float32, head_modes=None, max_position_embeddings=4096)
    pace, config = Pace(dense_scorer(model), 4096, kept=0.5), model.config
    weights = sum(p.numel() for name, p in model.named_parameters() if ".layers." in name)
    pair = config.num_hidden_layers * config.num_attention_heads * config.head_size
    assert pace.seconds(Cost(words="", dense=[256, 256])) == pytest.approx(6)
    for passes, keys in (({"dense": [4096]}, 4096), ({"planned": [4096]}, 2048)):
        expected = 3 * 16 * (weights + keys * pair) / (weights + 256 * pair)
        assert pace.seconds(Cost(words="", **passes)) == pytest.approx(expected)
    short_steps = Cost(words="", pairs=256 * 4096).scaled(2, "")
    assert pace.seconds(short_steps) == pytest.approx(2 * 3 * 5 * 2 * 4096 * pair / (weights + 256 * pair))


def test_a_job_that_cannot_fit_is_warned(monkeypatch, capsys):
    monkeypatch.setattr(forecast.memory, "free_bytes", lambda device: 1000)
    dense = dense_scorer(tiny_model(torch.float32, head_modes=None))
    say_forecast([Cost(words="work", backward=[4096])], dense, 16, Runner(progress=True))
    assert "more than is free" in capsys.readouterr().err


def test_a_duration_is_no_more_exact_than_it_is_known():
    assert list(map(duration, [0.01, 7.4, 43, 200, math.e * 3600])) == ["1 s", "7 s", "45 s", "3 min", "2.7 h"]


def test_the_memory_of_pricing_counts_a_mask_for_each_window_over_the_context(capsys):
    model = tiny_model(torch.float32, head_modes=None, position_embedding="rotary", local_window=32)
    text = [Window(random_ids(2**20), None, "", "")]
    planter = Planter(tokenizer=None, vocabulary=np.arange(97), windows=text, context=2**20, window=32, sinks=2)
    cost = estimating_cost(model.config.plan, CalibrationSet(planter, 2), rounds=3, with_text=True)
    say_forecast([cost], dense_scorer(model), 2**20, Runner(progress=True))
    masks = 16 * 128 * 2**20  # bytes: windows, queries and keys
    assert float(re.search(r"([\d.]+) GiB of memory", capsys.readouterr().err)[1]) * 2**30 > 2 * masks
