"""The report's section for `strata shrink`: its rows, its plot and its stored form."""

import json
from dataclasses import replace

import pytest

from strata.eval.report import ShrinkResult, SizePoint, read_report
from strata.model_card.plots import draw_frontier, size_frontier
from strata.model_card.summary import summarize

SOURCE = 180_000_000


def point(times, measured, ratio, recall, passed=None, chosen=False):
    return SizePoint(SOURCE // times, times, measured, chosen, ratio, recall, None, passed)


POINTS = [
    point(12, True, 1.04, None, passed=False),
    point(9, True, 1.01, 0.97, passed=True, chosen=True),
    point(4, False, 1.001, 0.999),
    point(18, False, 1.09, 0.8),
]
SHRINK = ShrinkResult(None, 9.0, SOURCE // 9, SOURCE, 270_000_000, 8 * 10**9, 386, 42, POINTS)


@pytest.fixture(scope="module")
def report(localized):
    return replace(read_report(localized), shrink=SHRINK)


def test_the_summary_leads_with_the_size_and_lists_only_measured_points(report):
    rows = dict(summarize(report)[:3])
    assert rows["Shrunk"].startswith("9.00 times smaller than the source's cache in 16 bits, 0.18 GB to 0.02 GB")
    assert rows["Sequences"] == "386 fit in 8 GB, beside 0.27 GB of weights; of the source's, 42"
    assert rows["Search"].endswith(
        ": 9.00 times (ratio 1.0100, recall 0.970, chosen), 12.00 times (ratio 1.0400, ruled out)"
    )


def test_the_plot_has_a_panel_for_each_check_with_figures_and_tells_the_points_apart(report):
    ratio, recall = (
        {line.get_label(): list(line.get_ydata()) for line in axes.lines} for axes in size_frontier(report, SHRINK).axes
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


def test_the_section_is_stored_with_its_picture(report, tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(report.to_dict()))
    draw_frontier(report, tmp_path)
    assert (read_report(tmp_path).shrink, (tmp_path / "frontier.png").exists()) == (SHRINK, True)
