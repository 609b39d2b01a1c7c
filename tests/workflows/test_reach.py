"""The length that a verdict speaks for travels with the folder."""

import json
import logging

import pytest
import torch
from transformers import AutoModelForCausalLM

import strata
from strata.eval.report import read_report


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    return lambda: [message for message in caplog.messages if "gone beyond" in message]


def generate(model, prompt, new):
    model.generate(torch.ones(1, prompt, dtype=torch.long), max_new_tokens=new, min_new_tokens=new)


def test_the_card_leads_with_it(localized):
    title_and_lead = (localized / "README.md").read_text().partition("as a Strata model\n\n")[2]
    assert f"up to {read_report(localized).verdict.reach} tokens" in title_and_lead.partition("\n")[0]


@pytest.mark.parametrize(("prompt", "new"), [(41, 1), (38, 6)], ids=["prompt", "reply"])
def test_generate_says_once_that_a_request_goes_beyond_it(localized, said, prompt, new):
    model = AutoModelForCausalLM.from_pretrained(localized)
    assert model.config.verdict_reach == read_report(localized).verdict.reach
    model.config.verdict_reach = 40
    generate(model, 36, 4)
    assert not said()
    generate(model, prompt, new)
    generate(model, prompt, new)
    (message,) = said()
    assert "beyond 40 tokens" in message


def test_the_dense_model_has_no_such_limit(localized, said):
    generate(AutoModelForCausalLM.from_pretrained(localized, head_modes=None, verdict_reach=8), 16, 1)
    assert not said()


def test_a_copy_with_another_plan_has_none(localized, tmp_path):
    strata.convert_model(localized, tmp_path / "out", window=8)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["verdict_reach"] is None
