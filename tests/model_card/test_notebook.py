"""Results at a prompt and in a notebook, and the head map."""

import base64
import io
from dataclasses import replace

import numpy as np
import pytest
from bs4 import BeautifulSoup
from matplotlib.image import imread

import strata
from strata.display.head_map import cost_map, head_map
from strata.eval.report import read_report
from strata.plan_strata import AttentionLayer, HeadSpec, Plan
from strata.selection.headquotient.audit import read_audit

MARKUP = "<script>alert(1)</script> $x^2$ &amp; **bold**"


@pytest.fixture(scope="module")
def results(localized):
    report, audit, plan = read_report(localized), read_audit(localized), strata.select(localized, fraction=0.5)
    return {
        "Report": replace(report, notes=[MARKUP]),
        "Audit": replace(audit, provenance={"data": {"name": MARKUP}}),
        "Plan": replace(plan, selection=replace(plan.selection, method=MARKUP)),
    }


@pytest.mark.parametrize(("name", "fact"), [("Report", "PASSED, 3 of 6"), ("Audit", "6 heads"), ("Plan", "3 of 6")])
def test_a_result_is_one_short_line_and_in_a_notebook_a_table_and_a_picture(results, name, fact):
    text, page = repr(results[name]), BeautifulSoup(results[name]._repr_html_(), "html.parser")
    assert (text.startswith(f"<{name}: "), fact in text, len(text) < 120) == (True, True, True)
    assert {tag.name for tag in page.find_all()} == {"div", "table", "tr", "th", "td", "code", "img"}
    assert any(MARKUP in cell.text for cell in page.find_all("code"))
    assert imread(io.BytesIO(base64.b64decode(page.img["src"].removeprefix("data:image/png;base64,")))).std() > 0


def test_the_map_of_an_audit_has_each_heads_cost_in_its_place(results):
    audit = results["Audit"]
    cells = cost_map(audit.cost_grid()).axes[0].collections[0].get_array()
    np.testing.assert_allclose(cells.T.ravel(), np.diag(audit.costs()) / 2)


def test_the_head_map_tells_windows_sliding_layers_and_layers_without_keys_apart():
    layers = AttentionLayer(2, window=128), AttentionLayer(), AttentionLayer(4)
    figure = head_map(Plan(layers).with_heads([[HeadSpec()] * 2, [], list(map(HeadSpec, [64, 512, None, 64]))]))
    cells, (legend,) = figure.axes[0].collections[0].get_array(), figure.legends
    keys = zip(legend.get_texts(), legend.get_patches(), strict=True)
    *filled, (keyless, _) = [(text.get_text(), patch.get_facecolor()[:3]) for text, patch in keys]
    assert {label: np.argwhere(np.isclose(cells, colour).all(-1)).tolist() for label, colour in filled} == {
        "GLOBAL: 1": [[2, 2]],
        "Slides in the source, 128: 2": [[0, 0], [1, 0]],
        "LOCAL, window 64: 2": [[0, 2], [3, 2]],
        "LOCAL, window 512: 1": [[1, 2]],
    }
    assert keyless == "Layers with no keys of their own: 1"


def test_the_legend_stays_short_with_many_windows():
    figure = head_map(Plan((AttentionLayer(1),) * 40).with_heads([[HeadSpec(window)] for window in range(1, 41)]))
    first, *_, last, rest = labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert (first, last, rest) == ("LOCAL, window 1: 1", "LOCAL, window 40: 1", "and 34 windows between these")
    assert len(labels) == 7
