"""transformers' own common model tests, from its source distribution."""

import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import transformers

TESTS = Path(__file__).parents[1]
# docs/model.md lists both as refused.
REFUSED = {
    *("test_attention_outputs", "test_model_outputs_equivalence", "test_retain_grad_hidden_states_attentions"),
    "test_model_rope_scaling_from_config_1_dynamic",
}


def test_only_the_tests_of_attention_weights_and_dynamic_rope_fail(tmp_path):
    options = ["--quiet", "--no-deps", "--no-binary", "transformers", "--no-build-isolation", "--dest", tmp_path]
    download = [sys.executable, "-m", "pip", "download", *options, f"transformers=={transformers.__version__}"]
    if subprocess.run(download, capture_output=True).returncode:
        pytest.skip("transformers' source distribution cannot be downloaded")
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        archive.extractall(tmp_path, [member for member in archive if "/tests/" in member.name], filter="data")
    environment = os.environ | {"TRANSFORMERS_TESTS": str(next(tmp_path.glob("*/tests"))), "STRATA_KERNELS": "0"}
    command = [sys.executable, "-m", "pytest", "-q", "-rfE", "--tb=line", TESTS / "helpers" / "common_suite.py"]
    output = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    assert set(re.findall(r"^(?:\w*FAILED|ERROR).*::(\w+)", output, re.M)) == REFUSED, output
    assert int(re.search(r"(\d+) passed", output)[1]) >= 100
