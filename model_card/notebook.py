"""Results as a notebook shows them: a table of their rows, and a picture of the heads."""

import base64
import html
import io
from typing import TYPE_CHECKING

from strata.eval.report import Report
from strata.eval.speed.report import Profile
from strata.model_card.escaping import plain
from strata.model_card.plots import cost_map, head_map, size_frontier
from strata.model_card.summary import Rows, audit_rows, plan_rows, profile_rows, profile_tables, summarize
from strata.plan_strata import Plan
from strata.selection.headquotient.audit import Audit
from strata.terminal import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CELL = 'style="text-align: left; vertical-align: top"'


def _picture(figure: "Figure", title: str) -> str:
    figure.savefig(file := io.BytesIO(), format="png", dpi=90)
    return f'<img alt="{title}" src="data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}">'


def _text(text: str) -> str:
    """A notebook typesets what stands between dollar signs, even escaped ones, unless it is code."""
    return f'<code style="font: inherit; background: none; white-space: normal">{plain(text)}</code>'


def _page(rows: Rows, *more: str) -> str:
    lines = [f"<tr><th {_CELL}>{_text(label)}</th><td {_CELL}>{_text(text)}</td></tr>" for label, text in rows]
    return "\n".join(["<div>", "<table>", *lines, "</table>", *more, "</div>"])


def report_html(report: Report) -> str:
    pictures = [_picture(head_map(report.kv.plan), "The head map")]
    if report.shrink and report.shrink.frontier:
        pictures.append(_picture(size_frontier(report, report.shrink), "Quality against size"))
    return _page(summarize(report), *pictures)


def plan_html(plan: Plan) -> str:
    return _page(plan_rows(plan), _picture(head_map(plan), "The head map"))


def audit_html(audit: Audit) -> str:
    return _page(audit_rows(audit), _picture(cost_map(audit), "What each head would cost if local"))


def profile_html(profile: Profile) -> str:
    tables = html.escape("\n".join(map(printable, profile_tables(profile))))
    return _page(profile_rows(profile), f"<pre>{tables}</pre>")
