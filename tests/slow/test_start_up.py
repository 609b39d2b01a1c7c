"""Strata in a fresh process: what it loads, what it can do without, and that any order of imports registers it."""

import json
import os
import subprocess
import sys

import pytest

import strata

from helpers.tiny import tiny_model

LOADS = """
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING

config = AutoConfig.from_pretrained(sys.argv[1])
loaded = config, AutoModel.from_config(config), AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(*(type(thing).__module__ for thing in loaded), TOKENIZER_MAPPING[type(config)].__module__)
"""


def python(script, *args):
    return subprocess.check_output([sys.executable, "-c", f"import sys\n{script}", *args], text=True)


def test_importing_strata_loads_no_library_and_lists_the_public_names():
    script = """
before = set(sys.modules)
import strata
from strata import StrataError, VerificationError
print({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names, *dir(strata))
"""
    loaded, *names = python(script).split()
    assert loaded == "{'strata'}"
    assert set(strata.__all__) <= set(names)


@pytest.mark.parametrize(
    "imports",
    [
        "import strata",
        "import transformers, strata",
        "from transformers import AutoConfig; import strata",
        "import strata; from transformers import LlamaForCausalLM",
        "from strata.modeling_strata import StrataForCausalLM",
        "from strata import StrataConfig",
    ],
)
def test_the_auto_classes_are_registered_in_any_order_of_imports(imports, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    homes = ["configuration_strata", "modeling_strata", "modeling_strata", "tokenization_strata"]
    assert python(imports + LOADS, tmp_path).split() == [f"strata.{home}" for home in homes]


def test_the_model_and_a_profile_need_none_of_the_libraries_that_read_text(localized, tmp_path):
    script = """
sys.modules.update(dict.fromkeys("datasets evaluate bs4 chardet conllu ijson lz4 pyarrow".split()))
from strata.cli.main import run
folder, out = sys.argv[1:]
flags = "--fraction 0.25 --prefix 40 --batch 2 --new-tokens 3 --repeats 1 --device cpu --overwrite".split()
for model in (f"{folder}/config.json", folder):
    assert run(["profile", model, "--plan", f"{folder}/plan.json", "--out", out, *flags]) == 0
"""
    python(script, localized, tmp_path / "speed")
    assert list(json.loads((tmp_path / "speed" / "profile.json").read_text())["variants"])[-2:] == ["plan", "Q25"]


def test_a_model_that_the_hub_does_not_have_gets_one_message(tmp_path):
    arguments = [sys.executable, "-c", "from strata.cli.main import main; main()", "convert", "no/model", "--out", "x"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr.count("\n"), os.listdir(tmp_path)) == (2, "", 1, [])
    assert "no/model is not a folder, nor whole in the cache, and HF_HUB_OFFLINE is set" in result.stderr
