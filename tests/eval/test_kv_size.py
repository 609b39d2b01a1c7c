"""KV sizes, against the caches that the source and the plan really fill."""

import json
from dataclasses import asdict, replace

import pytest
import torch

from strata.convert.formats import build_record
from strata.eval.kv_size import KVResult, kv_size
from strata.eval.report import Report, read_report

from helpers.hosted import hosted_model
from helpers.plans import planned_bytes
from helpers.tiny import random_ids, tiny_config


def test_savings_count_against_the_sources_rings_and_each_heads_width():
    model = hosted_model("gemma4_text")
    heads = model.config.kv_heads
    model.set_head_modes([["GLOBAL"] * heads, ["LOCAL"] * 2 + ["GLOBAL"] * (heads - 2), [], []])
    model.set_head_windows([[None] * heads, [11] + [None] * (heads - 1), [], []])
    kv = kv_size(model.config, model.config.plan, 40, torch.float32)
    # Sliding heads keep 7 tokens of 8 channels, and the others have 16 channels. Two layers read those keys again.
    assert kv.dense_bytes == 2 * 4 * heads * (7 * 8 + 40 * 16)
    assert kv.dense_bytes - kv.needed_bytes == 2 * 4 * 16 * ((40 - 11 - 2) + (40 - 5 - 2))
    with torch.no_grad():
        model(random_ids(1, 40), cache=(cache := model.new_cache()))
    assert kv.allocated_bytes == cache.nbytes
    rows = dict(Report(kv, {}).rows())
    assert rows["Heads"] == f"2 of {2 * heads} local, windows 5 and 11, 2 sinks"
    assert f"{heads} of the global heads slide already, with window 7; 2 of 4 layers have no keys" in rows["Source"]


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("family", ["gemma4_text", "lfm2", "qwen2"])
def test_a_stored_size_gives_the_caches_bytes_at_any_length(family, bits):
    config = hosted_model(family).set_compression(bits, None, 3).config
    stored = build_record(
        KVResult, json.loads(json.dumps(asdict(kv_size(config, config.plan, 40, torch.bfloat16)))), "kv"
    )
    for tokens in (1, 4, 6, 9, 40, 100):
        there = kv_size(config, config.plan, tokens, torch.bfloat16)
        assert stored.at(tokens) == there
        assert (there.needed_bytes, there.allocated_bytes) == planned_bytes(config, tokens, torch.bfloat16)


def test_a_size_stored_without_its_layers_gives_the_same_bytes(tmp_path):
    config = tiny_config(key_bits=4, exact_window=3)
    kv = kv_size(config, config.plan, 40, torch.float32)
    content = Report(kv, {}).to_dict() | {"version": 1}
    del content["kv"]["layers"], content["kv"]["code"]
    (tmp_path / "report.json").write_text(json.dumps(content))
    stored = read_report(tmp_path).kv
    assert [replace(stored.at(n), layers=kv.layers) for n in (2, 7, 90)] == [kv.at(n) for n in (2, 7, 90)]
    assert stored.code == "plain"
