"""A report's section on a search: its rows, its plot and its stored form."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoConfig

from strata.eval.frontier import ShrinkResult, SizePoint
from strata.eval.report import read_report
from strata.model_card.card import write_card

RESULTS = Path(__file__).parents[2] / "benchmarks" / "results"
SOURCE = 180_000_000


def point(times, measured, ratio, recall, passed=None, chosen=False):
    return SizePoint(SOURCE // times, times, measured, chosen, ratio, recall, None, passed)


POINTS = [
    point(18, False, 1.09, 0.8),
    point(12, True, 1.04, None, passed=False),
    point(9, True, 1.01, 0.97, passed=True, chosen=True),
    point(4, False, 1.001, 0.999),
]
SHRINK = ShrinkResult(None, 9.0, SOURCE // 9, SOURCE, 270_000_000, 8 * 10**9, 386, 42, POINTS)


@pytest.fixture(scope="module")
def report(localized):
    return replace(read_report(localized), shrink=SHRINK)


def test_the_rows_lead_with_the_size_and_list_only_measured_points(report):
    rows = dict(report.rows())
    assert next(iter(rows)) == "KV cache"
    assert rows["Sequences"] == "386 fit in 8 GB, beside 257.5 MiB of weights; of the source's, 42"
    assert rows["Search"].endswith(": 12.00 (ratio 1.0400, ruled out), 9.00 (ratio 1.0100, recall 0.970, chosen)")


def test_the_search_of_localize_gets_the_same_words_and_plot():
    report = read_report(RESULTS / "gpt2-frontier")
    text, times = dict(report.rows())["Search"], 1 / report.kv.ratio
    assert (text.count("(ratio"), text.count("chosen")) == (len(report.frontier.points), 1)
    lines = {line.get_label(): line.get_xydata().tolist() for line in report.frontier_figure().axes[0].lines}
    assert lines["Confirmed on other text"] == [[pytest.approx(times), report.perplexity.ratio]]
    assert len(lines["Measured"] + lines["Measured, and ruled out"]) == len(report.frontier.points)


def test_the_plot_has_a_panel_for_each_check_with_figures_and_tells_the_points_apart(report):
    ratio, recall = (
        {line.get_label(): list(line.get_ydata()) for line in axes.lines} for axes in report.frontier_figure().axes
    )
    assert ratio == {
        "Estimated": [1.09, 1.001],
        "Measured": [1.01],
        "Measured, and ruled out": [1.04],
        "Chosen": [1.01],
        "Confirmed on other text": [report.perplexity.ratio],
        "Limit": [2, 2],
    }
    assert (recall["Limit"], recall["Chosen"], "Measured, and ruled out" in recall) == ([0.95] * 2, [0.97], False)


def test_the_section_is_stored_with_its_picture(report, localized, tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(report.to_dict()))
    write_card(report, AutoConfig.from_pretrained(localized), tmp_path)
    assert (read_report(tmp_path).shrink, (tmp_path / "frontier.png").exists()) == (SHRINK, True)
