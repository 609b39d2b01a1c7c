"""What the vLLM plugin refuses, and what it notes, from a config alone."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from strata import StrataError
from strata.serving.limits import TESTED_VLLM, check_servable, check_vllm_version

from helpers.hosted import hosted_model
from helpers.tiny import ALL_LOCAL, tiny_config


@pytest.mark.parametrize(
    "fields",
    [{"sink_tokens": 0}, {"sink_tokens": 5, "local_window": 1}, {"key_bits": 8}, {"head_bits": [[[4, 2]] * 3] * 4}],
)
def test_any_window_sinks_and_bits_are_served_without_a_note(fields):
    assert check_servable(tiny_config(**{"head_modes": ALL_LOCAL} | fields)) == []


def test_graph_heads_are_served_with_a_note():
    (note,) = check_servable(tiny_config(sink_tokens=0))
    assert "graph heads (1) run as local heads" in note


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sparse_v_threshold", 1e-4),
        ("strata_format", 4),
        ("strata_format", 0),
    ],
)
def test_what_the_engine_would_drop_is_refused_by_name(name, value):
    setattr(config := tiny_config(), name, value)
    with pytest.raises(StrataError, match=name):
        check_servable(config)


def test_weights_that_the_engine_cannot_load_are_refused():
    with pytest.raises(StrataError, match="bitsandbytes"):
        check_servable(tiny_config(quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True}))


@pytest.mark.parametrize(
    ("family", "named"), [("lfm2", "recurrent layers"), ("gemma4_text", "another layer's keys or heads of several")]
)
def test_layers_without_a_plain_cache_are_refused_by_name(family, named):
    with pytest.raises(StrataError, match=f"{named}.*--engine transformers"):
        check_servable(hosted_model(family).config)


def test_the_extra_pins_the_tested_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (pin,) = project["optional-dependencies"]["vllm"]
    assert pin.startswith(f"vllm=={TESTED_VLLM}.")
    check_vllm_version(pin.removeprefix("vllm==") + "+cpu")


def test_any_other_version_is_refused():
    for version in ("0.31.0", "0.36.0", "0.320.0", "dev"):
        with pytest.raises(StrataError, match=f"does not support vLLM {version}"):
            check_vllm_version(version)


def test_the_limits_load_no_torch():
    script = "import sys, strata.serving.limits; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
