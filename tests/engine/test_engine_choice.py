"""`strata serve --engine auto` asks the real vLLM what a config alone cannot tell."""

import pytest

from strata.workflows.options import ServeOptions
from strata.workflows.serve import prepare

from helpers.engine import hosted_with_sliding_layers, own_model, saved
from helpers.hosted import hosted_model
from helpers.ports import reserved_port
from helpers.sources import tiny_tokenizer


def chosen(model, folder, *arguments):
    tiny_tokenizer().save_pretrained(saved(model, folder))
    with reserved_port() as port:
        launch = prepare(ServeOptions(folder, port=port), arguments)
    return launch.engine, " ".join(launch.notes)


def test_a_hosted_model_that_it_can_build_goes_to_vllm(tmp_path):
    assert chosen(hosted_with_sliding_layers(32), tmp_path, "-tp", "2") == ("vllm", "")


def test_a_family_that_it_cannot_build_goes_to_transformers(tmp_path):
    engine, note = chosen(hosted_model("biogpt"), tmp_path)
    assert (engine, "each layer of this biogpt model one plain attention" in note) == ("transformers", True)


def test_so_does_a_model_whose_flags_only_transformers_takes(tmp_path):
    engine, note = chosen(own_model(32), tmp_path, "--attn-implementation", "sdpa")
    assert (engine, "unrecognized arguments: --attn-implementation" in note) == ("transformers", True)


def test_what_the_plugin_refuses_at_start_up_is_named_beside_the_other_cause(tmp_path):
    with pytest.raises(
        ValueError, match=r"vllm: Strata's plugin does not support --disable-sliding-window.*\n.*does not take"
    ):
        chosen(own_model(32), tmp_path, "--disable-sliding-window")
