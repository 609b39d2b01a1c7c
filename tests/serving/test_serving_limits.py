"""What the vLLM plugin refuses, and what it notes, from a config alone."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from strata import StrataError
from strata.serving.limits import SERVING_SINKS, TESTED_VLLM, check_servable, check_vllm_version

from helpers.hosted import hosted_model
from helpers.tiny import ALL_LOCAL, tiny_config


@pytest.mark.parametrize(
    "fields",
    [{"sink_tokens": 0}, {"sink_tokens": SERVING_SINKS, "local_window": 32}, {"head_modes": None, "sink_tokens": 3}],
)
def test_a_plan_on_the_engines_own_kernel_needs_no_note(fields):
    assert check_servable(tiny_config(**{"head_modes": ALL_LOCAL} | fields)) == []


@pytest.mark.parametrize(
    ("sinks", "window", "way_out"), [(4, 64, "--sinks 32"), (40, 64, "--sinks 64"), (32, 31, "--window 32")]
)
def test_the_slow_path_is_noted_with_a_way_off_it(sinks, window, way_out):
    (note,) = check_servable(tiny_config(head_modes=ALL_LOCAL, sink_tokens=sinks, local_window=window))
    assert "slower path" in note
    assert way_out in note


def test_graph_heads_are_served_with_a_note():
    (note,) = check_servable(tiny_config(sink_tokens=0))
    assert "graph heads (1) run as local heads" in note


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("key_bits", 8),
        ("value_bits", 4),
        ("head_bits", [[[4, 4]] * 3] * 4),
        ("calibration", "0" * 64),
        ("sparse_v_threshold", 1e-4),
        ("strata_format", 4),
        ("strata_format", 0),
    ],
)
def test_what_the_engine_would_drop_is_refused_by_name(name, value):
    setattr(config := tiny_config(), name, value)
    with pytest.raises(StrataError, match=name):
        check_servable(config)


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
