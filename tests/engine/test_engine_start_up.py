"""What the engine refuses and notes while it makes its config, before any weights are read."""

import json
import logging
import subprocess
import sys

import pytest
import torch
import vllm
from vllm.engine.arg_utils import EngineArgs

from strata import StrataError
from strata.serving import plugin

from helpers.engine import SETTINGS, own_model, saved, with_bits
from helpers.hosted import hosted_model, longrope
from helpers.sources import save_source, stock_model


@pytest.fixture
def configure(tmp_path):
    """The engine's config, for a model whose config.json has these `fields`."""

    def make(model=None, fields=(), **settings):
        path = saved(model or own_model(32), tmp_path) / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | dict(fields)))
        return EngineArgs(model=str(tmp_path), **SETTINGS | settings).create_engine_config()

    return make


@pytest.fixture
def notes(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    return lambda: [record.getMessage() for record in caplog.records if record.name == "vllm.strata"]


def test_any_sinks_and_bits_start_without_a_note(configure, notes):
    configure(with_bits(own_model(5)))
    assert notes() == []


def test_the_plugin_limits_a_requests_tokens_in_flight_unless_the_user_does(configure):
    def chunk(model, **settings):
        config = configure(model, max_num_batched_tokens=None, **settings)
        assert config.scheduler_config.max_num_batched_tokens > 1024
        return config.scheduler_config.long_prefill_token_threshold

    local = own_model(4, share=1)
    assert [chunk(local), chunk(local, long_prefill_token_threshold=300), chunk(own_model(4, share=0))] == [256, 300, 0]


@pytest.mark.parametrize(
    ("fields", "settings", "noted"),
    [
        ({"verdict_reach": 300}, {}, "checked up to 300 tokens"),
        ({"head_modes": [["LOCAL_GRAPH" if i == 2 else "LOCAL"] * 4 for i in range(3)]}, {}, "graph heads (4)"),
        (
            {"head_modes": [["LOCAL", "LOCAL", "GLOBAL", "GLOBAL"]] * 3, "head_windows": None},
            {"tensor_parallel_size": 2},
            "hold 0 to 6 global heads, and each needs the room of the fullest. At 512 tokens that is 2.00 times",
        ),
    ],
)
def test_what_costs_speed_memory_or_a_feature_is_noted_once(fields, settings, noted, configure, notes):
    configure(fields=fields, **settings)
    (note,) = notes()
    assert noted in note


@pytest.mark.parametrize(
    ("fields", "settings", "named"),
    [
        ({"key_bits": 8}, {"kv_cache_dtype": "fp8"}, "low-bit cache of its own"),
        ({"key_bits": 8, "calibration": "0" * 64}, {}, "has no calibration.safetensors"),
        ({}, {"block_size": 24}, "--block-size is 24"),
        ({"sparse_v_threshold": 1e-4}, {}, "sparse V"),
        ({"strata_format": 99}, {}, "strata_format 99"),
        ({}, {"hf_overrides": {"sparse_v_threshold": 0.1}}, "sparse V"),
        ({"cache_dtype": "float8_e5m2"}, {"kv_cache_dtype": "fp8"}, "float8_e5m2.*Leave that flag out"),
        ({}, {"kv_cache_dtype": "int8_per_token_head"}, "no cache in int8_per_token_head"),
        ({}, {"speculative_config": {"method": "ngram_gpu", "num_speculative_tokens": 2}}, "a method other than ngram"),
        ({}, {"kv_offloading_size": 1}, "--kv-offloading-size"),
        ({}, {"pipeline_parallel_size": 2}, "[Pp]ipeline.parallel"),
        ({}, {"disable_hybrid_kv_cache_manager": True}, "--disable-hybrid-kv-cache-manager"),
        ({}, {"attention_backend": "FLASHINFER"}, "--attention-backend other than CPU_ATTN"),
        ({}, {"runner": "pooling"}, "--runner pooling"),
        ({}, {"model_impl": "transformers"}, "Strata"),
        ({}, {"model_impl": "transformers", "trust_remote_code": True}, "Strata.*not compatible"),
    ],
)
def test_what_the_plugin_cannot_reproduce_is_refused_by_name(fields, settings, named, configure):
    with pytest.raises((ValueError, NotImplementedError), match=named):
        configure(fields=fields, **settings)


def test_recurrent_layers_are_refused_by_name(configure):
    with pytest.raises(ValueError, match="recurrent layers"):
        configure(hosted_model("lfm2"))


def test_a_context_beyond_the_learned_positions_is_refused(configure, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    with pytest.raises(ValueError, match="has positions for 512 tokens"):
        configure(max_model_len=600)


def test_lora_is_refused_for_a_model_with_experts(configure):
    with pytest.raises(ValueError, match="--enable-lora for a model with experts"):
        configure(hosted_model("qwen3_moe"), enable_lora=True)


def test_a_longrope_model_gets_the_context_of_its_short_factors_by_default(configure):
    model = hosted_model("phi3", **longrope(64))
    lengths = [configure(model, **given).model_config.max_model_len for given in ({}, {"max_model_len": 100})]
    assert lengths == [64, 100]


@pytest.mark.parametrize(
    ("family", "expected"), [("gpt_oss", ("gpt_oss", "openai_gptoss")), ("qwen3_moe", ("strata", ""))]
)
def test_hosted_gpt_oss_keeps_its_chat_format_and_its_reasoning_parser(configure, family, expected):
    config = configure(hosted_model(family))
    assert (config.model_config.hf_config.model_type, config.structured_outputs_config.reasoning_parser) == expected


def test_scales_for_an_fp8_cache_are_refused():
    with pytest.raises(StrataError, match=r"attn\.k_scale"):
        list(plugin._served([("model.layers.0.self_attn.k_scale", torch.ones(()))]))


def test_an_unknown_version_is_refused_only_for_a_strata_model(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    plugin.register()
    with pytest.raises(StrataError, match=r"does not support vLLM 0\.99\.0"):
        plugin.StrataForCausalLM(vllm_config=None)


def test_a_stock_model_keeps_its_settings_and_loads_only_the_entry_point(tmp_path):
    script = (
        "import sys; from vllm.engine.arg_utils import EngineArgs\n"
        "config = EngineArgs(model=sys.argv[1]).create_engine_config()\n"
        "print(config.cache_config.user_specified_block_size, config.attention_config.backend, end=' ')\n"
        "print(*sorted(name for name in sys.modules if name.startswith(('strata.serving.', 'strata.kernels.'))))"
    )
    folder = save_source(tmp_path, stock_model())
    printed = subprocess.check_output([sys.executable, "-P", "-c", script, folder], text=True)
    assert printed.splitlines()[-1] == "False None strata.serving.limits strata.serving.plugin"
