"""Bits for each head, the calibrated code and an FP8 cache, through plan files and the commands."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import strata
from strata import StrataError, quantization_strata
from strata.convert.plan import parse_plan, plan_files, read_plan
from strata.convert.source import open_source
from strata.display.head_map import head_map
from strata.eval.plan_words import plan_rows
from strata.eval.report import read_report
from strata.runtime.scoring import StrataScorer
from strata.workflows.loading import compressed
from strata.workflows.options import CompressionOptions

from helpers.commands import load, report_of, small_samples  # noqa: F401
from helpers.quantization import with_calibration
from helpers.shrunk import HEAD_BITS, MODES, calibration_for, shrunk_plan, written
from helpers.sources import stock_model, texts
from helpers.tiny import random_ids, tiny_model

CALIBRATION = "calibration.safetensors"


@pytest.fixture(scope="module")
def plan(source):
    return shrunk_plan(source)


@pytest.fixture(scope="module")
def shrunk(source, plan, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shrunk")
    strata.convert_model(source, folder / "out", plan=written(plan, folder))
    return folder / "out"


@torch.no_grad()
def logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder)(random_ids(1, 60)).logits


@pytest.mark.parametrize(
    ("compression", "more"),
    [
        ({"key_bits": 4}, set()),
        ({"key_bits": 5}, set()),
        ({"head_bits": [[None] * 2] * 3, "key_bits": 4}, set()),
        ({"head_bits": HEAD_BITS}, {"head_bits"}),
        ({"cache_dtype": "float8_e5m2"}, {"cache_dtype"}),
    ],
)
def test_a_plan_has_the_newest_version_and_only_the_keys_that_it_uses(source, plan, compression, more):
    plan = plan.uncompressed().with_fields(**compression)
    content = json.loads(plan_files(plan)["plan.json"])
    assert (content["version"], content.keys() & {"head_bits", "cache_dtype", "calibration"}) == (3, more)
    assert parse_plan(content, open_source(source).config.plan) == plan


def test_every_setting_has_its_own_hash_and_scores_but_one_dense_reference(source, shrunk, plan):
    model, other_bits = AutoModelForCausalLM.from_pretrained(shrunk), [[[4, 5], [3, 2]], *HEAD_BITS[1:]]
    plans = [plan.with_fields(calibration=code) for code in (plan.fields.calibration, None, calibration_for(source, 1))]
    plans += [plan.with_fields(head_bits=other_bits), plan.uncompressed().with_fields(cache_dtype="float8_e4m3fn")]
    plans.append(plan.uncompressed())
    scorers = [StrataScorer(model, each, "weights") for each in plans]
    dense = {StrataScorer(model, each.dense(), "weights").key for each in plans}
    losses = {float(scorer.losses(random_ids(40)).sum()) for scorer in scorers}  # each under the plan that it was given
    assert [len({item.sha256 for item in plans}), len({item.key for item in scorers}), len(losses), len(dense)] == [
        6,
        6,
        6,
        1,
    ]


def test_a_folders_plan_rebuilds_it_and_replaces_all_of_anothers_bits(source, shrunk, plan, tmp_path):
    strata.convert_model(source, tmp_path / "again", plan=shrunk / "plan.json")
    for name in ("config.json", "plan.json", CALIBRATION):
        assert (tmp_path / "again" / name).read_bytes() == (shrunk / name).read_bytes()
    assert (shrunk / CALIBRATION).read_bytes() == plan.fields.calibration.data
    assert CALIBRATION in load(shrunk / "manifest.json")["sha256"]
    base = open_source(shrunk).config.plan
    assert parse_plan(MODES, base).compressed_as(plan) == parse_plan(MODES, base)
    for compression in ({"key_bits": 4}, {"cache_dtype": "float8_e4m3fn"}):
        other = plan.uncompressed().with_fields(**compression)
        assert parse_plan(other.to_dict(), base).sha256 == other.sha256


def test_the_report_counts_the_bytes_that_the_cache_holds(shrunk, plan):
    kv, model = read_report(shrunk).kv, AutoModelForCausalLM.from_pretrained(shrunk)
    # 64 bytes an exact token, of which a quantized head keeps 8. A packed one has a byte for each bit, and two scales.
    needed = 64 * (4 * 8 + 20 + 8) + 120 * (9 + 4) + 28 * (5 + 4) + 12 * (9 + 4) + 120 * (16 + 4)
    with torch.no_grad():
        model(random_ids(1, 128), cache=(cache := model.new_cache()))
    assert (kv.needed_bytes, kv.allocated_bytes, kv.at(128).needed_bytes) == (needed, cache.nbytes, needed)
    assert (kv.gigabytes, kv.times_smaller) == (needed / 1e9, 6 * 128 * 32 / needed)
    assert (kv.code, kv.calibration_bytes) == ("calibrated", (shrunk / CALIBRATION).stat().st_size)
    assert [layer.bits for layer in kv.layers] == [list(row) for row in plan.fields.head_bits]


def test_the_card_the_notebook_and_the_map_describe_each_heads_bits(shrunk, plan):
    report, card = read_report(shrunk), (shrunk / "README.md").read_text()
    for rows in (dict(report.rows()), dict(plan_rows(plan))):
        assert rows["Low-bit"].startswith("3- to 8-bit keys and 2- to 8-bit values in 4 of 6 heads, but for the last 4")
        assert "the calibrated code" in rows["Low-bit"]
        assert rows["Bits"].endswith("1 at 3/2, 1 at 5/4, 1 at 6/3, 1 at 8/8, 2 not quantized")
    for text in ("held once for all sequences", "times smaller than", CALIBRATION, "| 128 | 48.0 KiB | 8.0 KiB |"):
        assert text in card
    written_in = {text.get_position(): text.get_text() for text in head_map(report.kv.plan).axes[0].texts}
    assert written_in == {(0, 0): "5/4", (0, 1): "3/2", (1, 1): "6/3", (2, 0): "8/8"}


def test_a_folder_a_plan_file_and_a_model_in_memory_confirm_alike(source, shrunk):
    given = [(shrunk, None), (source, shrunk / "plan.json"), (AutoModelForCausalLM.from_pretrained(shrunk), None)]
    sampled = stock_model().generate(
        torch.arange(1, 9)[:, None], do_sample=True, top_k=0, min_length=128, max_length=128
    )
    options = {"data": sampled.tolist(), "margin": 1, "store": False}  # on its own text, any plan loses its KL
    first, *others = [strata.evaluate_perplexity(model, plan=plan, **options) for model, plan in given]
    assert [(other.perplexity, other.kv) for other in others] == [(first.perplexity, first.kv)] * 2
    assert "`strata shrink`" in first.verdict.advice[0]


def _foreign(path, source):
    with_calibration(tiny_model()).config.calibration.write(path)
    named = quantization_strata.Calibration.read(path).sha256
    for file in (path.with_name("plan.json"), path.with_name("config.json")):
        file.write_text(json.dumps(load(file) | {"calibration": named}))


DAMAGE = {
    "is missing|no calibration.safetensors lies beside it": lambda path, _: path.unlink(),
    "cannot be read as a calibration": lambda path, _: path.write_bytes(path.read_bytes()[:-9]),
    "is damaged": lambda path, _: path.write_bytes(path.read_bytes()[:-2] + b"\1\1"),
    "belongs to another plan": lambda path, source: calibration_for(source, seed=1).write(path),
    "is no calibration": lambda path, source: shutil.copy(source / "model.safetensors", path),
    "larger than a calibration may be": lambda path, _: os.truncate(path, 2**31 + 1),
    "made for another model": _foreign,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_calibration_that_cannot_be_used_is_named_by_a_plan_a_folder_and_verify(source, shrunk, tmp_path, message):
    folder = shutil.copytree(shrunk, tmp_path / "copy")
    (folder / "manifest.json").unlink()
    DAMAGE[message](folder / CALIBRATION, source)
    for model, plan in ((source, folder / "plan.json"), (folder, None)):
        with pytest.raises(StrataError, match=message):
            strata.convert_model(model, tmp_path / "out", plan=plan)
    (failure,) = [failure for failure in strata.verify(folder).failures if failure.check == "calibration"]
    assert (failure.file, any(part in failure.problem for part in message.split("|"))) == (CALIBRATION, True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "change", "problem"),
    [
        (
            "config",
            {"head_bits": [[[5, 5], [3, 2]], *HEAD_BITS[1:]]},
            "layer 0 has the head_bits [[5, 4], [3, 2]], but",
        ),
        ("plan", {"calibration": None}, "calibration is None, but"),
        ("plan", {"calibration": "../other"}, '"calibration" must be the SHA-256'),
        ("report", {"needed_bytes": 100}, "gives 100 bytes at 128 tokens, but the cache stores 8208"),
        ("report", {"context": "long"}, "gives no context"),
    ],
)
def test_verify_notices_files_that_disagree(shrunk, tmp_path, name, change, problem):
    content = load(path := shutil.copytree(shrunk, tmp_path / "copy") / f"{name}.json")
    content.get("kv", content).update(change)
    path.write_text(json.dumps(content))
    assert any(problem in failure.problem for failure in strata.verify(path.parent).failures)


def test_the_flags_give_bits_to_heads_without_any_or_are_refused(plan):
    assert [head.bits for head in compressed(plan, CompressionOptions(key_bits=6)).heads[1]] == [(6, 6), (6, 3)]
    bits = [HEAD_BITS[0], [[4, 4], [6, 3]], HEAD_BITS[2]]
    with pytest.raises(StrataError, match="has bits of its own, so leave out --key-bits"):
        compressed(plan.with_fields(head_bits=bits), CompressionOptions(value_bits=4))


def test_fp8_replaces_the_bits_and_is_measured_and_counted(command, source, shrunk, fresh):
    flags = ["--data", fresh, "--documents", 8, "--cache-dtype"]
    fine, coarse = (report_of(command, "eval", "ppl", source, *flags, name) for name in ("fp8", "fp8_e5m2"))
    assert 0 < fine["perplexity"]["kl"] < coarse["perplexity"]["kl"]
    assert (fine["kv"]["cache_dtype"], fine["kv"]["ratio"], fine["kv"]["times_smaller"]) == ("float8_e4m3fn", 0.25, 2)
    assert command("convert", shrunk, "--cache-dtype", "fp8_e4m3", "--out", "out")[0] == 0
    kv, config = read_report(Path("out")).kv, open_source("out").config
    assert kv.at(50).needed_bytes == 16 * (2 * 50 + 36 + 2 * 20 + 8)
    assert (config.head_bits, config.calibration, Path("out", CALIBRATION).exists()) == (None, None, False)
    assert "every key and value in float8" in Path("out/README.md").read_text()
    stored = read_plan(Path("out/plan.json"), config.plan)
    low_bit = compressed(stored, CompressionOptions(key_bits=8))
    assert (low_bit.default_bits, low_bit.exact_window, low_bit.cache_dtype) == ((8, 8), 16, None)


def test_an_export_keeps_the_calibration_out_of_its_weights_and_can_be_shrunk_again(shrunk, tmp_path):
    strata.export(shrunk, stock := tmp_path / "stock")
    shards = set(load(stock / "model.safetensors.index.json")["weight_map"].values())
    assert {path.name for path in stock.glob("*.safetensors")} - shards == {CALIBRATION}
    strata.convert_model(stock, tmp_path / "again", plan=stock / "plan.json")
    assert torch.equal(logits(tmp_path / "again"), logits(shrunk))


def test_a_profile_of_a_config_and_its_calibration_times_the_bits_over_the_plan(shrunk, tmp_path):
    for name in ("config.json", CALIBRATION):
        shutil.copy(shrunk / name, tmp_path)
    result = strata.profile(tmp_path, prefix=126, batch=1, new_tokens=2, repeats=1, device="cpu")
    assert [cell.variant for cell in result.cells[-2:]] == ["plan", "plan, each head's bits"]
    assert result.cells[-1].decode.compression_gain is not None
    assert result.variants["plan, each head's bits"].needed_bytes == read_report(shrunk).kv.needed_bytes


def test_localize_calibrates_the_code_of_each_campaign_on_documents_that_its_plan_records(command, source, tmp_path):
    calibration = texts(4, seed=3)
    for name, documents in (("calibrate", calibration), ("confirm", texts(8, seed=4))):
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    flags = ["--data", "confirm.jsonl", "--calibration-data", "calibrate.jsonl", "--calibration-documents", 2]
    flags += ["--key-bits", 2, "--calibrated-code", "--replications", 1, "--margin", 1, "--out", "out"]
    status, _, err = command("localize", source, *flags)
    card = Path("out/README.md").read_text()
    assert (status, "calibrate the quantizer on 2 documents" in err, "no calibration" in card) == (1, True, False), err
    assert "`strata shrink " in read_report(Path("out")).verdict.advice[0]  # no plan passes at a margin of 1
    config = open_source(source).config
    first, other = (read_plan(path, config.plan) for path in sorted(Path("out").rglob("plan.json")))
    assert (first.code, first.fields.key_centers, other.code) == ("calibrated", None, "calibrated")
    assert first.quantizer != other.quantizer
    assert load("out/report.json")["provenance"]["data"]["code"]["documents"] == 2
    with pytest.raises(StrataError, match="was used to select this plan"):
        strata.confirm("out", data=calibration + texts(8, seed=4))


@pytest.mark.parametrize(
    ("takes_plan", "asks", "is_kept"), [(True, False, True), (True, True, False), (False, False, False)]
)
def test_localize_keeps_only_a_plan_files_calibration(shrunk, plan, data, tmp_path, takes_plan, asks, is_kept):
    heads = {"plan": shrunk / "plan.json"} if takes_plan else {"fraction": 0.5}
    options = {"data": data, "documents": 8, "calibration_documents": 1, "calibrated_code": asks}
    strata.localize(shrunk, tmp_path / "out", **heads, **options)
    new = read_plan(tmp_path / "out/plan.json", open_source(tmp_path / "out").config.plan)
    assert (new.code, new.fields.head_bits) == ("calibrated", plan.fields.head_bits)
    assert (new.quantizer == plan.quantizer) == is_kept
    assert (new.selection is None) == is_kept


def test_a_profile_of_fp8_counts_a_byte_a_channel_and_says_that_it_is_plain_torch(source):
    result = strata.profile(source, cache_dtype="fp8", prefix=30, batch=1, new_tokens=2, repeats=1, device="cpu")
    plain, fp8 = result.cells[-2:]
    assert (fp8.variant, 4 * fp8.kv_bytes) == ("Q25, FP8", plain.kv_bytes)
    assert any("FP8 cache runs in plain torch" in note for note in result.notes)
