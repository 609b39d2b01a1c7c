import json
import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from sources import save_source, texts

import strata

settings.register_profile(
    "quick", max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A tiny stock Llama with a tokenizer, saved as a user would have it."""
    return save_source(tmp_path_factory.mktemp("source") / "tiny-llama")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "texts.jsonl"
    path.write_text("".join(json.dumps({"id": i, "text": text}) + "\n" for i, text in enumerate(texts(14))))
    return path


@pytest.fixture(scope="session")
def localized(source, data, tmp_path_factory):
    """A finished folder."""
    out = tmp_path_factory.mktemp("localized") / "q50"
    strata.localize(source, out, fraction=0.5, data=data, documents=10, calibration_documents=4, margin=2)
    return out
