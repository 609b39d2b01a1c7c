"""The card says how to serve its own folder."""

from transformers import AutoConfig

from strata.eval.report import read_report
from strata.model_card.card import render_card


def serving_part(folder, without=(), **changes):
    files = [path.name for path in folder.iterdir() if path.name not in without]
    card = render_card(read_report(folder / "report.json"), AutoConfig.from_pretrained(folder, **changes), files)
    return card.text.partition("## Serve\n")[2].partition("\n## ")[0]


def test_the_card_names_vllm_only_for_a_model_that_the_plugin_serves(localized):
    for changes in ({}, {"key_bits": 8}):
        assert "strata serve MODEL --engine vllm" in serving_part(localized, **changes)
    part = serving_part(localized, sparse_v_threshold=1e-4)
    assert ("strata serve MODEL --engine transformers" in part, "--engine vllm" in part) == (True, False)


def test_the_card_tells_of_what_the_tokenizer_lacks(localized):
    assert "/v1/completions" not in serving_part(localized)
    assert "/v1/completions" in serving_part(localized, without=["chat_template.jinja"])
    assert not serving_part(localized, without=["tokenizer_config.json"])
