"""Datasets and models by their Hub ids."""

import pandas as pd
import pytest
from huggingface_hub import ModelCard

import strata

from helpers.hub import COMMIT, Repo
from helpers.releases import contents
from helpers.sources import texts

CARD = b"""---
configs:
- config_name: kk
  data_files:
  - {split: train, path: kk/train.parquet}
  - {split: test, path: kk/test-*.parquet}
- config_name: de
  data_files:
  - {split: test, path: de/test.parquet}
---
"""
TEST = texts(120, seed=7)  # its first file has more than the records on which the column is judged


def parquet(documents):
    return pd.DataFrame({"title": "t", "Text": documents}).to_parquet()


@pytest.fixture
def ask(hub, localized):
    """Runs a command against the stand-in. Returns its status, its report, stderr, and the files downloaded."""
    hub.repos["team/q50"] = Repo(contents(localized))
    hub.repos["team/texts"] = Repo(
        {
            "README.md": CARD,
            "kk/train.parquet": parquet(texts(14)),
            "kk/test-0.parquet": parquet(TEST[:110]),
            "kk/test-1.parquet": parquet(TEST[110:]),
            "de/test.parquet": parquet(texts(9, seed=8)),
        }
    )
    return lambda line: (*hub.run(*line.split(), "--device", "cpu"), set(hub.downloads))


@pytest.mark.parametrize("streaming", ["--streaming", ""])
def test_a_config_and_split_give_the_result_of_their_texts(ask, localized, streaming):
    status, report, err, downloads = ask(
        f"eval ppl team/q50 --data team/texts --data-config kk --split test --documents 8 --margin 2 {streaming}"
    )
    assert status == 0, err
    expected = strata.evaluate_perplexity(localized, data=TEST[:8], device="cpu").perplexity
    assert report["perplexity"]["by_document"] == pytest.approx(expected.by_document)
    assert report["provenance"]["data"]["confirmation"]["name"] == "team/texts (kk, test)"
    assert report["provenance"]["source"]["commit"] == COMMIT
    assert ("kk/test-1.parquet" in downloads) == (not streaming)


def test_a_sole_split_needs_no_name(ask):
    _, report, err, _ = ask("eval ppl team/q50 --data team/texts --data-config de")
    assert report["perplexity"]["documents"] == 9, err


def test_localize_calibrates_on_another_split(ask, hub):
    _, report, err, _ = ask(
        "localize team/q50 --out out --data team/texts --data-config kk --split test --calibration-split train "
        "--documents 20 --no-replies --no-generation --no-fp8"
    )
    assert report["provenance"]["data"]["calibration"]["name"] == "team/texts (kk, train)", err
    assert report["perplexity"]["documents"] == 20
    assert ModelCard.load(hub.home / "out" / "README.md").data.eval_results[0].dataset_type == "team/texts"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("team/texts", "['kk', 'de']"),
        ("team/texts --data-config kk", "several splits ['train', 'test']. Name one with --split"),
        ("team/texts --data-config kk --split dev", "dev"),
        ("team/texts --data-config kk --split train", "split train, row 1 was used to select this plan"),
        ("team/nothing", "team/nothing is not a file or a folder, and cannot be loaded from the Hub"),
    ],
)
def test_what_cannot_be_confirmed_on_gets_a_message(ask, options, message):
    status, report, err, _ = ask(f"eval ppl team/q50 --data {options}")
    assert (status, report) == (2, None)
    assert message in err.splitlines()[-1]


@pytest.mark.parametrize("request_", ["/api/datasets/", "GET .*parquet"])
def test_a_gateways_error_page_is_not_printed_for_a_dataset(ask, hub, tmp_path, monkeypatch, request_):
    hub.repos[repo := f"team/{tmp_path.name}"] = Repo({"test.parquet": parquet(TEST)})
    monkeypatch.setattr(hub, "outage", (request_, 503))
    status, _, err, _ = ask(f"eval ppl team/q50 --data {repo} --streaming")
    assert (status, "503" in err, "apology" in err) == (2, True, False), err
