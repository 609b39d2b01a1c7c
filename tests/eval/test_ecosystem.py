"""Our `evaluate` modules, and other people's tools on a finished folder."""

import math
import re
from pathlib import Path

import evaluate
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import strata
from strata import StrataError

from helpers.sources import stock_model, texts, tiny_tokenizer
from helpers.tiny import oracle_logits

TEXTS = [texts(1, words, seed=words)[0] for words in (3, 12, 25)]


def summed_loss(logits, ids):
    return torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:], reduction="sum").item()


def test_the_metric_weighs_tokens_and_takes_a_name_or_a_loaded_model(source):
    model, documents = stock_model(attention_dropout=0.5), ["", *TEXTS, "a", texts(1)[0]]
    rows = [tiny_tokenizer()(text, return_tensors="pt").input_ids[:, :128] for text in documents if len(text) > 1]
    losses = [summed_loss(model(ids).logits, ids) for ids in rows]
    metric = strata.eval.load("token_perplexity")
    assert isinstance(metric, evaluate.Metric)
    for options in (
        {"model": source},
        {"model_id": str(source)},
        {"model": AutoModelForCausalLM.from_pretrained(source)},
        {"model": model.train(), "tokenizer": tiny_tokenizer()},
    ):
        result = metric.compute(predictions=documents, **options)
        assert result["losses"] == pytest.approx(losses, rel=1e-5)
        assert result["perplexity"] == pytest.approx(math.exp(sum(losses) / sum(r.numel() - 1 for r in rows)), rel=1e-4)
        assert (result["passed_over"], result["truncated"]) == ([0, 4], 1)
    assert model.training


def test_the_two_modules_together_give_the_commands_figures(localized):
    model, documents = AutoModelForCausalLM.from_pretrained(localized), texts(9, seed=7)
    metric, comparison = strata.eval.load("token_perplexity"), strata.eval.load("perplexity_ratio")
    candidate = metric.compute(predictions=documents, model=model)
    reference = metric.compute(predictions=documents, model=model.set_head_modes(None))
    assert isinstance(comparison, evaluate.Comparison)
    for row in zip(candidate["losses"], reference["losses"], candidate["tokens"], strict=True):
        comparison.add(prediction=row[0], reference=row[1], tokens=row[2])
    result = comparison.compute(seed=3, margin=1.5)
    expected = strata.evaluate_perplexity(localized, data=documents, seed=3, margin=1.5, device="cpu").perplexity
    assert result.pop("outcome") == expected.outcome == "passed"
    assert set(result) == {"documents", "tokens", "reference", "candidate", "ratio", "interval", "margin", "passed"}
    for key, value in result.items():
        assert value == pytest.approx(getattr(expected, key), rel=1e-9)


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("perplexity_ratio", {"predictions": [], "references": [], "tokens": []}, "at least 8 documents; got 0"),
        ("perplexity_ratio", {"predictions": [math.nan] * 8, "references": [1] * 8, "tokens": [1] * 8}, "NaN"),
        ("token_perplexity", {"predictions": ["text"]}, "exactly one of model and model_id"),
        ("token_perplexity", {"predictions": ["text"], "model": stock_model()}, "No tokenizer"),
        ("token_perplexity", {"predictions": [], "model": stock_model(), "tokenizer": len}, "at least one document"),
        ("retained_replies", {"predictions": ["text"]}, "Pass the model"),
        ("retained_replies", {"predictions": ["text"], "model": "m", "tasks": []}, "one label for each"),
        (
            "perplexity",
            {},
            "It has perplexity_ratio, retained_answers, retained_replies, semantic_execution, token_perplexity",
        ),
    ],
)
def test_the_modules_refuse_what_has_no_answer(name, inputs, message):
    with pytest.raises(StrataError, match=message):
        strata.eval.load(name).compute(**inputs)


@pytest.mark.parametrize("name", ["perplexity_ratio", "token_perplexity"])
def test_a_cards_example_runs(name, source, capsys):
    card = (Path(strata.eval.__file__).with_name("metrics") / name / "README.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    exec(example.replace("openai-community/gpt2", str(source)), {})
    assert float(capsys.readouterr().out.split()[0]) > 1


def test_a_folder_serves_the_calls_of_evaluates_stock_perplexity(localized):
    """That metric lives on the Hub. It loads by name alone, and scores a padded batch with the folder's pad token."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(localized), AutoTokenizer.from_pretrained(localized)
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    logits = model(batch.input_ids, attention_mask=batch.attention_mask).logits
    assert len(tokenizer) == len(tiny_tokenizer())
    for row, ids, length in zip(logits, batch.input_ids, batch.attention_mask.sum(1), strict=True):
        torch.testing.assert_close(row[:length], oracle_logits(model, ids[None, :length])[0], atol=1e-4, rtol=0)
