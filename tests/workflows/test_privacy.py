"""A model's folder gets published, so it names nothing that is the user's own."""

import json
import re
import stat

import pytest

import strata
from strata.graph import training
from strata.runtime.store import ResultCache

from helpers.answering import ALL_LOCAL, filler_texts, records, save_answering, write_plan, write_records
from helpers.commands import small_samples  # noqa: F401
from helpers.sources import save_source, texts

QUICK = {"documents": 8, "calibration_documents": 2, "recall_probes": 1, "contexts": 8}
QUIET = {"replies": False, "generation": False, "fp8": False, "contexts": 8}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working folder. Every name that the user chose has `zq` in it."""
    (home := tmp_path / "zq-home").mkdir()
    monkeypatch.chdir(home)
    save_answering(home / "zq-model")
    (home / "zq-texts").mkdir()
    rows = [{"zq-body": text, "zq-client": f"zq-{number % 2}"} for number, text in enumerate(filler_texts(12))]
    write_records(home / "zq-texts/zq-part.jsonl", rows)
    (home / "zq-texts/zq-layoffs.xlsx").write_text("x")
    write_records(
        "zq-asked.jsonl", [row | {"task": "zq-task", "zq-hint": "not this one"} for row in records(2, 8, length=240)]
    )
    return home


def leaks(folder):
    files = [path for path in folder.rglob("*") if path.suffix in (".json", ".md", ".jinja", ".py")]
    return [(path.name, found) for path in files for found in re.findall(r".{0,30}zq-.{0,20}", path.read_text())]


TEXT = {"data": "zq-texts", "text_column": "zq-body", "language_column": "zq-client"}
ASKED = {"tasks": "zq-asked.jsonl", "reply_tokens": 0, "template_kwargs": {"user": "zq-name"}}


@pytest.mark.parametrize(("job", "goal"), [(strata.shrink, {"times": 5}), (strata.localize, {"fraction": 1})])
def test_a_failed_folder_names_no_file_folder_column_or_task(home, job, goal):
    report = job("zq-model", "zq-out", **goal, **TEXT, **ASKED, **QUICK, store="zq-store", margin=1)
    assert leaks(home / "zq-out") == []
    assert "--data SRC" in report.verdict.advice[0]
    assert "--data zq-texts" in report.verdict.command
    assert all(name in " ".join(report.notes) for name in ("zq-layoffs.xlsx", "zq-hint"))
    assert "The SHA-256 of each document and question" in (home / "zq-out/README.md").read_text()


def test_nor_does_a_folder_that_is_made_from_it(home, monkeypatch):
    monkeypatch.setattr(training, "GATE_STEPS", 2)
    monkeypatch.setattr(training, "JOINT_STEPS", 2)
    strata.convert_model("zq-model", "zq-a", plan=write_plan("zq-plan.json", ALL_LOCAL))
    strata.confirm("zq-a", "zq-results", reference="zq-model", **TEXT, **ASKED, contexts=8, fp8=False)
    strata.convert_model("zq-a", "zq-b", report="zq-results")
    strata.train_graph("zq-b", "zq-c", **TEXT, **QUIET, semantic_examples=8, training_examples=8, programs="ARG0,ARG1")
    strata.audit("zq-model", "zq-audit.json", data="zq-texts", documents=1, recall_probes=1)
    strata.localize("zq-model", "zq-d", audit="zq-audit.json", **TEXT, **QUICK | QUIET, replications=1, questions=0)
    stored = json.loads((home / "zq-results/report.json").read_text())
    del stored["private_notes"]
    (home / "zq-results/report.json").write_text(json.dumps(stored | {"version": 1}))
    strata.convert_model("zq-a", "zq-e", report="zq-results")
    assert [leaks(home / f"zq-{name}") for name in "abcde"] == [[]] * 5


def test_nor_do_hosted_exported_and_imported_ones(home, releases):
    save_source(home / "zq-stock")
    strata.localize("zq-stock", "zq-a", hosted=True, data=texts(12), **QUICK | QUIET)
    strata.export("zq-a", "zq-b")
    strata.convert_model("zq-stock", "zq-c")
    (home / "zq-release").symlink_to(releases["split"])
    strata.convert_model("zq-release", "zq-d")
    (home / "zq-plan.json").write_text((home / "zq-d/plan.json").read_text())
    strata.convert_model("zq-release", "zq-e", plan="zq-plan.json")
    assert [leaks(home / f"zq-{name}") for name in "abcde"] == [[]] * 5


def test_the_store_is_readable_by_its_owner_alone(source, data, tmp_path):
    (earlier := tmp_path / "shared/scores-v1").mkdir(0o755, parents=True)
    ResultCache(tmp_path / "shared")
    strata.localize(source, tmp_path / "out", data=data, store=tmp_path / "new", **QUICK | QUIET)
    kept = [earlier, tmp_path / "new", *(tmp_path / "new").rglob("*")]
    assert len(kept) > 10
    assert {stat.S_IMODE(path.stat().st_mode) for path in kept} == {0o700, 0o600}
