"""`strata profile`. Nothing here depends on how long anything takes: where speeds matter, the clock is a stand-in."""

import json
import threading
from itertools import count

import pytest
import torch

import strata
from strata import StrataError
from strata.convert.source import load_converted, open_source, stock_twin
from strata.eval.speed import profiler, variants
from strata.eval.speed.report import Grid
from strata.kernels.cpu import decoder
from strata.runtime import memory
from strata.runtime.timing import Spread
from strata.workflows.options import ProfileOptions
from strata.workflows.profile import choose_grid

from helpers.commands import small_samples  # noqa: F401
from helpers.hosted import stock_of
from helpers.sources import stock_model
from helpers.tiny import assert_same, random_ids, tiny_config, tiny_model

NAMES = ["stock", "dense, plain torch", "dense"]
SMALL = {"prefix": 40, "batch": [1, 3], "new_tokens": 3, "repeats": 1, "device": "cpu"}
FLAGS = ["--prefix", 40, "--batch", 2, "--new-tokens", 3, "--repeats", 1, "--device", "cpu"]
CPU = torch.device("cpu")


def test_the_default_grid_is_the_releases_and_shrinks_with_the_model():
    release, gpt2 = strata.StrataConfig(), strata.StrataConfig(max_position_embeddings=1024)
    assert choose_grid(release, ProfileOptions("m")) == Grid([2048, 4096, 8160], [1, 4, 8, 16], 32, 3)
    assert choose_grid(release, ProfileOptions("m", quick=True)) == Grid([2048], [1, 4], 8, 2)
    assert choose_grid(gpt2, ProfileOptions("m", batch=[8, 2, 8])) == Grid([256, 512, 992], [2, 8], 32, 3)


def test_a_model_with_yarn_is_timed_as_far_as_its_factor_allows():
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
    config = tiny_config(position_embedding="rotary", max_position_embeddings=128, rope_parameters=rope)
    assert choose_grid(config, ProfileOptions("m", prefix=480)).prefixes == [480]
    with pytest.raises(StrataError, match="past the model's 512 positions"):
        choose_grid(config, ProfileOptions("m", prefix=481))


@pytest.mark.parametrize(
    "given",
    [
        {"prefix": 2**20, "batch": 4096},
        {"prefix": range(1, 65), "batch": range(1, 65), "repeats": 100},
        {"prefix": 8, "new_tokens": 65_536, "repeats": 1000},
    ],
)
def test_a_grid_past_all_use_is_refused(given):
    with pytest.raises(StrataError, match="must come to at most"):
        choose_grid(strata.StrataConfig(max_position_embeddings=2**21), ProfileOptions("m", **given))


def test_a_finished_folder_is_profiled_under_its_own_plan(command, localized, tmp_path):
    status, out, _ = command("profile", localized, "--quick", "--device", "cpu", "--out", "speed", "--json")
    content = json.loads(out)
    assert (status, content["format"], content["version"]) == (0, "strata-profile", 1)
    assert json.loads((tmp_path / "speed" / "profile.json").read_text()) == content
    assert len(list((tmp_path / "speed").glob("*.png"))) == 5
    cells = {(cell["batch"], cell["variant"]): cell for cell in content["cells"]}
    assert list(cells) == [(batch, name) for batch in (1, 4) for name in [*NAMES, "plan"]]
    assert [cell["prefill"] is not None for cell in cells.values()] == [True] * 4 + [False] * 4
    backends = [cell["decode"]["backend"] for (batch, _), cell in cells.items() if batch == 4]
    assert [found and found["backend"] for found in backends] == [None, "torch", "cpu_layers", "cpu_layers"]
    # 3 layers of 2 KV heads of 8 float32 values, and half of the heads local.
    slot = 2 * 8 * 4
    assert cells[4, "stock"]["kv_bytes"] == 4 * 6 * (32 + 8) * slot
    assert cells[4, "plan"]["kv_bytes"] == 4 * (3 * (32 + 8) + 3 * (16 + 4)) * slot
    assert cells[4, "dense"]["step_bytes"] - cells[4, "plan"]["step_bytes"] == 4 * 3 * (32 + 5 - 20) * slot


def test_ratios_are_taken_within_a_round_and_the_variants_take_turns(source, monkeypatch):
    rates, order = {"stock": 10, "dense, plain torch": 20, "dense": 60, "Q50": 90}, []

    def decode(variant, prompted, tokens):
        order.append(variant.name)
        rounds_before = max(len(order) - 5, 0) // 4  # the first four calls warm up
        return rates[variant.name] * [1, 4, 2][rounds_before]

    monkeypatch.setattr(profiler, "time_decode", decode)
    monkeypatch.setattr(memory.Bandwidth, "measure", lambda self: 1e8)
    result = strata.profile(source, fraction=0.5, **SMALL | {"batch": 3, "repeats": 3})
    dense, plan = (result.cell(40, 3, name) for name in ("dense", "Q50"))
    assert order[4::4] == NAMES
    assert plan.decode.tokens_per_second == Spread(180, 90, 360)
    assert (plan.decode.over_stock, plan.decode.plan_gain) == (Spread(9, 9, 9), Spread(1.5, 1.5, 1.5))
    assert (dense.decode.kernel_gain, dense.decode.plan_gain, plan.decode.kernel_gain) == (Spread(3, 3, 3), None, None)
    assert plan.bandwidth_share.median == pytest.approx(180 / 3 * plan.step_bytes / 1e8)


def test_each_variant_runs_what_its_name_says(monkeypatch):
    model, ids, passes = tiny_model(torch.float32, position_embedding="rotary"), random_ids(1, 30), []
    model.generation_config.eos_token_id = list(range(97))  # every token would end the text
    plan, run = model.config.plan, decoder.Pass.run
    monkeypatch.setattr(decoder.Pass, "run", lambda *args: passes.append(1) or run(*args))
    monkeypatch.setattr(profiler.time, "perf_counter", count().__next__)
    seen = []
    for variant in variants.make_variants(model, stock_twin(model, "llama"), {"plan": plan}, 34):
        passes.clear()
        prefill, prompted = profiler.time_prefill(variant, ids, 4)
        copies = prompted.repeated(2)
        assert (prefill, profiler.time_decode(variant, copies, 4)) == (30, 2)  # each token took one tick
        assert (prompted.cache.get_seq_length(), copies.cache.get_seq_length()) == (30, 34)
        has_plan = hasattr(copies.cache, "plan") and copies.cache.plan.has_local_heads
        seen.append((type(copies.cache).__name__, len(passes), has_plan))
    assert seen == [
        ("DynamicCache", 0, False),
        ("StrataCache", 0, False),
        ("StrataCache", 5, False),
        ("StrataCache", 5, True),
    ]
    assert model.config.plan == plan


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "mistral", "qwen2", "qwen3"])
def test_the_stock_twin_is_the_source(model_type, tmp_path):
    (stock := stock_model(model_type)).save_pretrained(tmp_path)
    model, ids = load_converted(open_source(tmp_path)).model, random_ids(1, 20)
    assert type(stock_twin(model, model_type)) is type(stock)
    assert_same(stock_twin(model, "strata")(ids).logits, stock(ids).logits, 1e-5)


def test_a_bare_config_gets_random_weights(command, tmp_path):
    (tmp_path / "shape.json").write_text(tiny_config(head_modes=None).to_json_string(), encoding="utf-8-sig")
    status, out, _ = command("profile", "shape.json", "--window", 5, "--dtype", "bfloat16", *FLAGS)
    text = " ".join(out.split())
    assert status == 0
    assert "shape.json in bfloat16" in text
    assert "Q25: 3 of 12 local, window 5" in text
    assert "weights are random" in text
    assert "No stock transformers model" in text  # learned positions with RMSNorm, as in the release
    assert "Over stock" not in text


def test_a_folder_without_weights_is_a_bare_config_and_plans_keep_apart(tmp_path):
    stock_model("gpt2").config.save_pretrained(tmp_path / "shape")
    for name in ("dense.json", "_$\\nosuch$\x1b.json"):
        (tmp_path / name).write_text(json.dumps([["LOCAL"] * 4] * 3))
    plans = sorted(tmp_path.glob("*.json"))
    result = strata.profile(tmp_path / "shape", tmp_path / "out", plan=plans, **SMALL)
    assert list(result.variants) == [*NAMES, r"_$\nosuch$\x1b", "dense (2)"]
    assert result.provenance["random_weights"] is True


def test_without_the_kernels_there_is_no_kernel_gain(source, monkeypatch):
    monkeypatch.setenv("STRATA_KERNELS", "0")
    result = strata.profile(source, **SMALL)
    assert list(result.variants) == ["stock", "dense", "Q25"]
    assert result.cell(40, 1, "dense").decode.kernel_gain is None
    assert result.cell(40, 1, "Q25").decode.backend["backend"] == "torch"
    assert any("Not cpu_layers: STRATA_KERNELS=0 is set" in note for note in result.notes)


def test_a_cell_that_would_not_fit_is_skipped_with_a_note(command, source, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 4_000_000)
    options = SMALL | {"prefix": 120, "batch": [1, 60]}
    result = strata.profile(source, fraction=1, window=2, **options)
    assert [(skipped.batch, skipped.variant) for skipped in result.skipped] == [(60, name) for name in NAMES]
    assert result.cell(120, 60, "Q100").decode.plan_gain is None  # it fits where its baseline does not
    assert "Skipped     stock, prefix 40, batch 900: it needs" in command("profile", source, *FLAGS, "--batch", 900)[1]
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1000)
    with pytest.raises(StrataError, match="No cell fits in memory"):
        strata.profile(source, **options)


def test_running_out_of_memory_costs_only_that_cell(source, monkeypatch):
    time_decode = profiler.time_decode

    def decode(variant, prompted, tokens):
        if variant.name == "stock" and len(prompted.ids) == 3:
            raise torch.OutOfMemoryError
        return time_decode(variant, prompted, tokens)

    monkeypatch.setattr(profiler, "time_decode", decode)
    (skipped,) = strata.profile(source, **SMALL | {"repeats": 2}).skipped
    assert (skipped.batch, skipped.variant, skipped.reason) == (3, "stock", "it ran out of memory")


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    for name, text in {"max": "5000\n", "current": "3000\n", "stat": "anon 1\ninactive_file 700\n"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert memory.free_bytes(CPU) == 2700
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.free_bytes(CPU) > 10**6


@pytest.mark.parametrize("sampled", [False, True])
def test_the_peak_sees_memory_that_is_gone_again(sampled, monkeypatch):
    if sampled:
        monkeypatch.setattr(memory, "_reset_resident_peak", lambda: False)
    torch.ones(2**26)  # an earlier, higher peak
    before = memory.settled_bytes(CPU)
    with memory.watching_peak(CPU) as peak:
        held = torch.ones(2**24)
        threading.Event().wait(0.3)
        del held
        assert 2**26 * 0.9 < peak() - before < 2**27


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prefix", 120, "--new-tokens", 9], "past the model's 128 positions"),
        (["--batch", 0], "--batch must be a whole number from 1 to"),
        (["--new-tokens", 1], "--new-tokens must be a whole number from 2 to"),
        (["--repeats", 0], "--repeats must be"),
        (["--fraction", 25], "--fraction must be at least 0 and at most 1"),
        (["--window", 0], "--window must be"),
        (["--plan", "absent.json"], "absent.json"),
        (["--out", "."], "would delete"),
    ],
)
def test_bad_flags_are_named(command, source, flags, message):
    status, out, err = command("profile", source, *flags)
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "does not exist"),
        ("{", "shape.json"),
        ("[]", "a config is a JSON object"),
        ('{"model_type": "bert"}', "bert cannot be hosted"),
        ('{"model_type": "strata", "hidden_size": "wide"}', "hidden_size"),
        ('{"model_type": "llama", "hidden_size": 65536, "intermediate_size": 9000000}', "GiB"),
    ],
)
def test_a_bad_config_is_named(command, tmp_path, text, message):
    if text is not None:
        (tmp_path / "shape.json").write_text(text)
    status, _, err = command("profile", "shape.json", "--out", "speed")
    assert (status, message in err, (tmp_path / "speed").exists()) == (2, True, False)


@pytest.mark.parametrize("family", ["gemma4_text", "lfm2", "gpt_oss"])
def test_a_hosted_model_is_timed_beside_its_stock_model(family, tmp_path):
    stock_of(family).save_pretrained(tmp_path)
    result = strata.profile(tmp_path, fraction=0.5, window=8, random_weights=family == "gpt_oss", **SMALL)
    stock, _, dense, planned = (result.cell(40, 3, name) for name in result.variants)
    assert list(result.variants) == [*NAMES, "Q50"]
    assert dense.decode.kernel_gain.median > 0
    assert planned.decode.over_stock.median > 0
    assert planned.kv_bytes < dense.kv_bytes
    assert planned.step_bytes < dense.step_bytes == stock.step_bytes
    assert stock.kv_bytes >= 3 * result.variants["stock"].dense_bytes * 0.9
    assert any("Not cpu_layers: a hosted model" in note for note in result.notes)
    assert any("every expert" in note for note in result.notes) == (family == "gpt_oss")
