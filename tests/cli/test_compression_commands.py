"""The low-bit cache and sparse V through the commands."""

import json
import shutil
from itertools import count
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import strata
from strata import StrataError
from strata.eval import sparse_v
from strata.eval.report import read_report
from strata.eval.sparse_v import TAUS
from strata.runtime import memory, timing
from strata.runtime.scoring import scorer_for

from helpers.commands import load, report_of, small_samples  # noqa: F401
from helpers.recalling import documents
from helpers.sources import texts
from helpers.tiny import random_ids, tiny_model

BITS = {"key_bits": 8, "value_bits": 3, "exact_window": 4}
SMALL = {"documents": 10, "calibration_documents": 4, "margin": 2, "store": False, "fp8": False}


@pytest.fixture(scope="module")
def compressed(source, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("compressed") / "q50"
    strata.localize(
        source, out, fraction=0.5, data=data, value_bits=3, exact_window=4, sparse_v_threshold=0.01, **SMALL
    )
    return out


def stored(folder, name):
    return load(Path(folder) / name)


def test_localize_writes_the_settings_everywhere_and_confirms_them(compressed, localized):
    config, plan, report = (stored(compressed, f"{name}.json") for name in ("config", "plan", "report"))
    for content in (config, plan, report["kv"]):
        assert content.items() >= (BITS | {"sparse_v_threshold": 0.01}).items()
    assert config["calibration"] == plan["calibration"] is not None
    # Three heads of each kind, with 8 exact tokens of 64 bytes. A packed token has 8 + 2 and 3 + 2.
    needed = 6 * 8 * 64 + 3 * (120 + 12) * 15
    assert (report["kv"]["ratio"], report["kv"]["ratio_16bit"]) == (needed / (6 * 128 * 64), needed / (6 * 128 * 32))
    lossless = stored(localized, "report.json")
    assert stored(compressed, "audit.json") == stored(localized, "audit.json")
    assert report["perplexity"]["reference"] == lossless["perplexity"]["reference"]
    assert report["perplexity"]["kl"] > lossless["perplexity"]["kl"]
    assert report["provenance"]["plan_sha256"] != lossless["provenance"]["plan_sha256"]
    card = (compressed / "README.md").read_text()
    for text in ("8-bit keys and 3-bit values", "the source's in 16 bits", "below 0.01", "and no compression"):
        assert text in card
    assert "Low-bit" not in (localized / "README.md").read_text()
    assert strata.verify(compressed).passed


def test_bits_alone_are_calibrated_on_documents_that_no_confirmation_takes(source, data, tmp_path):
    calibration = texts(2, seed=3)
    options = {"data": data, "calibration_data": calibration, "fraction": 0, "key_bits": 4} | SMALL
    report = strata.localize(source, tmp_path / "out", **options)
    assert (report.kv.local_heads, report.kv.keys_centered, report.perplexity.kl > 0) == (0, True, True)
    assert not (tmp_path / "out" / "audit.json").exists()
    assert "| 128 | 48.0 KiB | 15.1 KiB |" in (tmp_path / "out" / "README.md").read_text()
    assert (report.kv.code, report.provenance["data"]["code"]["documents"]) == ("calibrated", 2)
    with pytest.raises(StrataError, match="was used to select this plan"):
        strata.confirm(tmp_path / "out", data=calibration + texts(8, seed=4))


def test_localize_takes_a_plans_heads_and_passes_over_its_documents(command, source, localized, data, compressed):
    flags = ["--data", data, "--calibration-data", data, "--documents", 8, "--margin", 2, "--key-bits", 4]
    report = report_of(command, "localize", source, "--plan", localized / "plan.json", "--out", "out", *flags)
    assert stored("out", "plan.json")["head_modes"] == stored(localized, "plan.json")["head_modes"]
    assert report["provenance"]["data"]["passed_over"]["selection"] > 0
    assert (report["kv"]["value_bits"], report["kv"]["exact_window"], report["kv"]["local_heads"]) == (4, 16, 3)


def test_an_audit_leaves_out_the_compression_and_a_search_measures_it(compressed, localized, source, tmp_path):
    first, second = (strata.audit(model, data=texts(2), store=False) for model in (compressed, localized))
    assert (first.fisher, first.recall) == (second.fisher, second.recall)
    options = {"audit": first, "data": texts(22, seed=5), "documents": 8, "search_documents": 8, "max_ratio": 3}
    options["fp8"] = False
    points = [
        strata.localize(source, tmp_path / str(bits), key_bits=bits, exact_window=2, **options).frontier.points[0]
        for bits in (3, 8)
    ]
    assert points[0].local_heads == points[1].local_heads
    assert points[0].ratio != points[1].ratio


@pytest.mark.parametrize("options", [{"metric": "l2"}, {"atoms": "neurons"}])
def test_modules_are_those_of_the_uncompressed_model(compressed, localized, options):
    options = options | {"data": texts(8), "causal_documents": 0, "store": False}
    first, second = (strata.find_modules(model, **options) for model in (compressed, localized))
    assert first.eigenvalues == second.eigenvalues != []


def test_a_plan_carries_the_settings_to_convert_and_confirm(command, source, compressed, fresh):
    assert command("convert", source, "--plan", compressed / "plan.json", "--out", "again")[0] == 0
    ids, models = random_ids(1, 40), map(AutoModelForCausalLM.from_pretrained, ("again", compressed))
    assert torch.equal(*(model(ids).logits for model in models))
    of_folder = report_of(command, "eval", "ppl", compressed, "--data", fresh)
    planned = report_of(
        command, "eval", "ppl", source, "--plan", compressed / "plan.json", "--data", fresh, "--no-store"
    )
    assert of_folder["perplexity"] == planned["perplexity"]
    assert command("convert", compressed, "--value-bits", 8, "--sparse-v-threshold", 0, "--out", "wider")[0] == 0
    assert stored("wider", "config.json") == stored(compressed, "config.json") | {
        "value_bits": 8,
        "sparse_v_threshold": 0,
        "verdict_reach": None,
    }


def test_no_setting_gets_anothers_stored_scores(source, fresh):
    settings = [{"key_bits": 3}, {"key_bits": 3, "value_bits": 8}, {"key_bits": 3, "exact_window": 2}]
    settings += [{"key_bits": 3, "sparse_v_threshold": 0.1}, {"sparse_v_threshold": 0.1}]
    results = [strata.evaluate_perplexity(source, data=fresh, **setting).perplexity for setting in settings]
    assert (len({result.reference for result in results}), len({result.candidate for result in results})) == (1, 5)


def test_a_failed_verdict_says_what_to_widen(source, fresh):
    report = strata.evaluate_perplexity(source, data=fresh, key_bits=3, sparse_v_threshold=0.9, margin=1)
    assert not report.verdict.passed
    for text in ("--fraction 0 ", "--key-bits 8", "--value-bits 4", "--sparse-v-threshold 0.009"):
        assert text in " ".join(report.verdict.advice)


@pytest.mark.parametrize("change", [{"key_bits": 4}, {"sparse_v_threshold": 0.0}, {"calibration": None}])
def test_verify_notices_a_config_that_left_its_plan(compressed, localized, tmp_path, change):
    for folder in (compressed, localized) if "key_bits" in change else (compressed,):
        copy = shutil.copytree(folder, tmp_path / folder.parent.name)
        (copy / "config.json").write_text(json.dumps(stored(copy, "config.json") | change))
        problems = [failure.problem for failure in strata.verify(copy).failures if failure.check == "plan"]
        assert problems[0].startswith(*change)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["localize", "--key-bits", 7], "--key-bits must be 2, 3, 4, 5, 6 or 8; got 7"),
        (["confirm", "--cache-dtype", "int8"], "--cache-dtype must be fp8, fp8_e4m3 or fp8_e5m2"),
        (["confirm", "--cache-dtype", "fp8", "--value-bits", 4], "in FP8, so leave out --key-bits"),
        (["convert", "--value-bits", 0], "--value-bits must be 2, 3, 4, 5, 6 or 8"),
        (["confirm", "--sparse-v-threshold", 1], "--sparse-v-threshold must be at least 0 and below 1"),
        (["profile", "--sparse-v-threshold", "nan"], "--sparse-v-threshold must be"),
        (["localize", "--calibrated-code"], "--calibrated-code applies only to a low-bit cache"),
        (["localize", "--exact-window", 8], "applies only to a low-bit cache"),
        (["localize", "--key-bits", 4, "--exact-window", 0], "--exact-window must be"),
        (["localize", "--key-bits", 4, "--exact-window", 123], "reads a packed token"),
        (["confirm", "--key-bits", 4, "--exact-window", 123], "reads a packed token"),
        (["localize", "--fraction", 0, "--sparse-v-threshold", 0], "nothing to confirm"),
        (["localize", "--fraction", 0, "--key-bits", 4, "--replications", 1], "leave out --replications"),
        (["localize", "--plan", "plan.json", "--fraction", 0.5], "leave out --fraction"),
        (["confirm", "--plan", "plan.json"], "plan.json: value_bits must be 2, 3, 4, 5, 6 or 8; got 7"),
        (["eval sparse-v", "--tau", -1], "--tau must be at least 0"),
        (["eval sparse-v", "--batch", 0], "--batch must be"),
    ],
)
def test_bad_settings_are_refused_and_nothing_is_written(command, source, data, args, message):
    Path("plan.json").write_text(json.dumps({"head_modes": [["LOCAL"] * 2] * 3, "value_bits": 7}))
    text = [] if args[0] in ("convert", "profile") else ["--data", data]
    status, out, err = command(*args[0].split(), source, *args[1:], *text, "--out", "out")
    assert (status, out, Path("out").exists()) == (2, "", False)
    assert message in err


def test_the_release_is_imported_before_it_is_compressed(releases, imported, tmp_path):
    (plan := tmp_path / "plan.json").write_text(json.dumps(stored(imported, "plan.json") | {"key_bits": 4}))
    for options in ({"key_bits": 4}, {"plan": plan}):
        with pytest.raises(StrataError, match="Import it first"):
            strata.convert_model(releases["split"], tmp_path / "out", **options)
    assert strata.convert_model(imported, tmp_path / "out", plan=plan).kv.key_bits == 4


def test_the_sweep_scores_through_the_compressed_path(command, source, fresh):
    report = report_of(command, "eval", "sparse-v", source, "--data", fresh, "--out", "out", "--batch", 2)
    sweep = report["sparse_v"]
    assert [row["tau"] for row in sweep] == list(TAUS)
    assert [sweep[0][key] for key in ("ratio", "kl", "skipped", "dropped_mass")] == [1, 0, 0, 0]
    for key in ("skipped", "dropped_mass"):
        assert [row[key] for row in sweep] == sorted(row[key] for row in sweep)
    assert sweep[-1]["kl"] > 10 * sweep[-2]["kl"] > 0
    assert [(speed["prefix"], speed["batch"]) for speed in sweep[-1]["decode"]] == [(16, 2), (118, 2)]
    confirmed = strata.evaluate_perplexity(source, data=fresh, documents=8, sparse_v_threshold=0.1, store=False)
    assert (sweep[-1]["ratio"], sweep[-1]["kl"]) == (confirmed.perplexity.ratio, confirmed.perplexity.kl)
    assert "verdict" not in report
    assert read_report(Path("out")).sparse_v[-1].decode[0].prefix == 16
    assert f"| 0.1 | {sweep[-1]['skipped']:.2%} |" in Path("out/summary.md").read_text()
    assert Path("out/sparse_v_by_threshold.png").exists()


def test_a_batch_that_could_not_be_timed_is_refused_before_the_sweep(source, fresh, passes, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**28)
    with pytest.raises(StrataError, match=r"a batch of 4096 needs 0\.6 GiB"):
        strata.evaluate_sparse_v(source, data=fresh, batch=4096)
    assert not passes


def test_the_sweep_counts_after_stored_scores_and_resumes_without_a_pass(compressed, fresh, passes):
    alone = strata.evaluate_perplexity(compressed, data=fresh, documents=8).perplexity
    first = strata.evaluate_sparse_v(compressed, data=fresh, tau=0.01).sparse_v
    assert (first[1].ratio, first[1].skipped > 0, first[0].kl > 0, first[0].skipped) == (alone.ratio, True, True, 0)
    passes.clear()
    assert strata.evaluate_sparse_v(compressed, data=fresh, tau=0.01).sparse_v[1].skipped == first[1].skipped
    assert not passes


@pytest.mark.parametrize(("mode", "recall"), [("GLOBAL", 1), ("LOCAL", 0)])
def test_the_sweep_checks_recall_and_only_sharp_heads_skip(recalling, tmp_path, mode, recall):
    """Two of the model's eight heads attend to one token each, and the others evenly. The second of the two copies."""
    (plan := tmp_path / "plan.json").write_text(json.dumps([["GLOBAL"] * 4, ["GLOBAL", "GLOBAL", mode, "GLOBAL"]]))
    _, row = strata.evaluate_sparse_v(recalling / "model", data=documents(8), tau=0.5, plan=plan).sparse_v
    assert (row.recall, row.passed) == (pytest.approx(recall, abs=0.01), bool(recall))
    assert row.skipped == pytest.approx(2 / 8 if recall else 1.25 / 7.25, abs=0.01)  # a window holds a quarter


def test_each_threshold_is_timed_against_zero_in_its_own_round(monkeypatch):
    model, ticks, now, taus = tiny_model(), count(), [0.0], []
    model.register_forward_pre_hook(lambda _, __, given: taus.append(given["plan"].sparse_v), with_kwargs=True)

    def clock():  # a step takes 1 - tau seconds
        now[0] += next(ticks) % 2 * (1 - taus[-1])
        return now[0]

    monkeypatch.setattr(timing.time, "perf_counter", clock)
    speeds = sparse_v.time_thresholds(scorer_for(model), random_ids(20), [0.0, 0.5, 0.75], 10, 3, 0, False)
    assert [(speed.tokens_per_second, speed.gain) for speed in speeds] == [(3, 1), (6, 2), (12, 4)]


def test_a_profile_times_each_step_of_compression_over_the_one_before(command, compressed, source):
    flags = ["--prefix", 100, "--batch", 1, "--new-tokens", 3, "--repeats", 1, "--device", "cpu"]
    cells = report_of(command, "profile", compressed, *flags)["cells"][3:]
    assert [cell["variant"] for cell in cells] == ["plan", "plan, 8/3 bits", "plan, 8/3 bits, sparse V"]
    rates = [cell["decode"]["tokens_per_second"]["median"] for cell in cells]
    gains = [cell["decode"]["compression_gain"] for cell in cells]
    assert [gain and gain["median"] for gain in gains] == [None, rates[1] / rates[0], rates[2] / rates[1]]
    assert [cell["kv_bytes"] for cell in cells] == [3 * 123 * 64, *[6 * 8 * 64 + 3 * 107 * 15] * 2]
    status, out, _ = command("profile", source, "--key-bits", 4, *flags)
    assert (status, "Q25, 4/4 bits" in out, "Compression gain" in out) == (0, True, True)
