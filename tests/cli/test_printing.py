"""A report in the terminal: about eight lines, and nothing that is said nowhere."""

import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard
from transformers import AutoConfig

from strata.cli.printing import of_report, show
from strata.display.parts import Metric, Plot, Table
from strata.eval.report import read_report
from strata.model_card.card import write_card
from strata.model_card.page import write_page

from helpers.commands import load

RESULTS = Path(__file__).parents[2] / "benchmarks" / "results"


@pytest.fixture
def printed(capsys):
    def lines(report, out=None):
        show(of_report(report, out), out, as_json=False)
        return capsys.readouterr().out.splitlines()

    return lines


def test_a_real_pass_takes_a_line_for_each_thing_and_ends_with_the_next_command(localized, tmp_path):
    report = replace(read_report(RESULTS / "gpt2-shrunk"), private_notes=[])
    out = shutil.copytree(localized, tmp_path / "my model")
    rows = dict(of_report(report, out).rows)
    assert list(rows) == ["KV cache", "Perplexity", "Recall", "Answers", "Reach", "Verdict", "Next", "Written to"]
    assert rows["KV cache"].startswith(f"{report.shrink.times:.2f} times smaller than the source's in 16 bits: 36.0")
    assert rows["Perplexity"] == "passed: ratio 1.00747, 95% interval 1.00539 to 1.00949 (margin 1.015)"
    assert shlex.split(rows["Next"]) == ["strata", "serve", str(out)]
    (out / "tokenizer_config.json").unlink()
    assert dict(of_report(report, out).rows)["Next"].startswith("strata profile ")


def test_without_bits_the_size_is_against_the_sources_own_dtype():
    rows = dict(of_report(read_report(RESULTS / "gpt2-q25"), None).rows)
    assert rows["KV cache"] == "1.28 times smaller than the source's in float32: 72.0 MiB to 56.3 MiB at 1024 tokens"
    assert "Next" not in rows


@pytest.mark.parametrize("path", sorted(RESULTS.glob("*/report.json")), ids=lambda path: path.parent.name)
def test_a_stored_report_opens_and_shows_the_outcomes_that_it_had(path, printed):
    report, stored = read_report(path), load(path)
    for name in report.outcomes:
        had_passed = stored[name]["passed"] is True if stored["version"] == 1 else stored[name]["outcome"] == "passed"
        assert (report.outcomes[name] == "passed") == had_passed
    assert (bool(printed(report)), bool(report.rows()), report.to_dict()["version"]) == (True, True, 2)
    assert all(len(row) == len(table.header) for table in report.tables() for row in table.rows)


def test_a_note_is_printed_unless_a_page_holds_it(printed, localized):
    report = replace(read_report(localized), notes=[]).noting(["Public one.", "Public two."], ["Of my file."])
    assert [line.split(None, 1)[1] for line in printed(report) if line.startswith("Note")] == report.notes
    text = " ".join(" ".join(printed(report, localized)).split())
    assert ("Of my file." in text, "Public" in text, "Not checked answers" in text) == (True, False, True)
    assert text.endswith("README.md has the rest, and 2 notes on this verdict")


def test_a_users_task_that_did_not_pass_is_named_since_no_card_names_it():
    tasks = read_report(RESULTS / "pythia-q25-tasks").tasks
    rows = [replace(tasks.by_task[0], task=name, passed=name == "mail") for name in ("mail", "bills")]
    tasks = replace(tasks, built_in=False, by_task=rows)
    assert tasks.brief.endswith("questions; task 2 is bills")
    assert tasks.without_text().brief.endswith("questions")


def test_a_sweep_is_a_table_with_a_line_for_each_threshold(printed):
    report = read_report(RESULTS / "gpt2-sparse-v")
    _, header, *lines = printed(report)[: len(report.sparse_v) + 2]
    assert header.startswith("Threshold  Rows skipped")
    assert [line.split()[:2] for line in lines] == [[f"{row.tau:g}", f"{row.skipped:.2%}"] for row in report.sparse_v]


def test_a_result_that_nothing_else_knows_is_shown_everywhere(printed, localized, tmp_path):
    result = SimpleNamespace(
        outcome="passed",
        brief="its line",
        rows=lambda: [("Novel", "its row")],
        tables=lambda: [Table("Its table", ["Column"], [["cell"]]), Table("Empty", ["Column"], [])],
        plots=lambda: [Plot("novel.png", "Its plot", lambda axes: axes.plot([1, 2], label="A line"))],
        metrics=lambda: [Metric("novel", "Its metric", 0.5)],
    )
    report = replace(read_report(localized), release=result)
    assert any(line.endswith("passed: its line") for line in printed(report))
    write_page(report, tmp_path)
    page = (tmp_path / "summary.md").read_text()
    assert all(text in page for text in ("| Novel | its row |", "## Its table", "| cell |", "![Its plot](novel.png)"))
    assert ("Empty" in page, (tmp_path / "novel.png").is_file()) == (False, True)
    write_card(report, AutoConfig.from_pretrained(localized), tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    assert ("| Novel | its row |" in card.text, card.data.eval_results[-1].metric_value) == (True, 0.5)
