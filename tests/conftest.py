import json
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported, which transformers brings about

import strata
from strata.cli.main import run
from strata.runtime.scoring import StrataScorer

from helpers.hub import serve
from helpers.recalling import documents, recalling_model
from helpers.releases import build_published, build_release
from helpers.sources import save_source, texts

settings.register_profile(
    "quick", max_examples=15, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("full", settings.get_profile("quick"), max_examples=60)
settings.load_profile(os.environ.get("STRATA_TEST_PROFILE", "quick"))
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def store(tmp_path_factory, monkeypatch):
    """The default store: empty for each test, and never the user's."""
    monkeypatch.setenv("STRATA_STORE", str(folder := tmp_path_factory.mktemp("store")))
    return folder


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*args):
        capsys.readouterr()
        return run([str(arg) for arg in args]), *capsys.readouterr()

    return call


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
    strata.localize(source, out, fraction=0.5, data=data, documents=10, calibration_documents=4, margin=2, store=False)
    return out


@pytest.fixture(scope="session")
def fresh(tmp_path_factory):
    """Eleven documents that chose no plan: eight in one language, and three in another."""
    path = tmp_path_factory.mktemp("data") / "fresh.jsonl"
    records = [{"text": text, "lang": "kk" if i < 8 else "de"} for i, text in enumerate(texts(11, seed=7))]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="session")
def recalling(tmp_path_factory):
    """A folder with `model`, which can recall, and its `audit.json`."""
    folder = tmp_path_factory.mktemp("recalling")
    torch.manual_seed(0)
    recalling_model().save_pretrained(folder / "model")
    strata.audit(folder / "model", folder / "audit.json", data=documents(3), store=False, device="cpu")
    return folder


@pytest.fixture
def passes(monkeypatch):
    """For each pass of a Strata model over a window, whether it was "dense" or under a "plan"."""
    seen, states = [], StrataScorer.states

    def counted(scorer, tokens):
        if tokens.tolist() != list(range(len(tokens))):  # as in the forecast's probes
            seen.append("plan" if scorer.plan.has_local_heads else "dense")
        return states(scorer, tokens)

    monkeypatch.setattr(StrataScorer, "states", counted)
    return seen


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    """A tiny release in each naming style. Tests must not change them."""
    return {style: build_release(tmp_path_factory.mktemp(style) / "release", style) for style in ("fused", "split")}


@pytest.fixture(scope="session")
def imported(releases, tmp_path_factory):
    """The split release as a finished folder."""
    strata.convert_model(releases["split"], out := tmp_path_factory.mktemp("imported") / "q25")
    return out


@pytest.fixture(scope="session")
def _served(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("hub")) as served:
        yield served


@pytest.fixture
def hub(_served):
    """The stand-in Hub. Its repositories and its client's cache last for the whole session."""
    _served.drop = None
    return _served


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    return build_published(tmp_path_factory.mktemp("published") / "release")
