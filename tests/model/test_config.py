import json

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from strata import StrataConfig, StrataError

from helpers.tiny import MIXED, tiny_config, tiny_model

BAD = [
    ({"head_modes": MIXED[:3]}, "lists 3 layers, but this model has 4"),
    ({"head_modes": [["LOCAL"] * 6] * 4}, "layer 0 lists 6 heads, but this model has 3 KV heads"),
    ({"head_modes": ["LOCAL"] * 4}, "one list per layer"),
    ({"head_modes": [["GLOBAL", "local", "GLOBAL"]] * 4}, "head 1 has the unknown mode 'local'"),
    ({"head_modes": [["LOCAL_GRAPH"] * 3] * 4}, "only the final layer"),
    ({"local_window": 0}, "local_window must be"),
    ({"sink_tokens": -1}, "sink_tokens must be"),
    ({"num_key_value_heads": 4}, "must be a multiple"),
    ({"norm_type": "batch"}, "norm_type 'batch'"),
    ({"graph_programs": [["ARG0"]]}, "each of the 6 query heads"),
    ({"strata_format": 4}, "Upgrade"),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    tiny_model().save_pretrained(folder)
    return folder


def test_the_defaults_are_the_releases_backbone():
    config = StrataConfig()
    assert (config.num_hidden_layers, config.hidden_size, config.max_position_embeddings) == (24, 1024, 8192)
    assert (config.num_attention_heads, config.num_key_value_heads) == (16, 16)
    assert (config.position_embedding, config.norm_type, config.hidden_act) == ("learned", "rms", "silu")
    assert (config.local_window, config.sink_tokens) == (1024, 0)
    assert config.head_modes == [["GLOBAL"] * 16] * 24


@pytest.mark.parametrize(("overrides", "message"), BAD)
def test_a_bad_field_is_refused_when_built_and_when_overridden(saved, overrides, message):
    with pytest.raises(StrataError, match=message):
        tiny_config(**overrides)
    with pytest.raises(StrataError, match=message):
        AutoModelForCausalLM.from_pretrained(saved, **overrides)


def test_a_newer_format_asks_for_an_upgrade_even_if_its_fields_changed(tmp_path):
    content = {"model_type": "strata", "strata_format": 4, "local_window": {"per_head": True}}
    (tmp_path / "config.json").write_text(json.dumps(content))
    with pytest.raises(StrataError, match="Upgrade"):
        AutoConfig.from_pretrained(tmp_path)


def test_programs_outlast_a_change_of_modes_and_a_save(tmp_path):
    programs = [["ARG0"], None, ["ARG1", "ARG0"], None, None, None]
    tiny_model(graph_programs=programs).set_head_modes(None).save_pretrained(tmp_path)
    assert AutoConfig.from_pretrained(tmp_path).graph_programs == programs
