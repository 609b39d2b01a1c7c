"""Draws the README's picture: what each kind of head keeps, and a real plan.

python benchmarks/draw_heads.py
"""

import json
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from strata.display.head_map import MODE_COLOURS, paint_modes
from strata.plan_strata import MODES

ROOT = Path(__file__).parents[1]
TOKENS, SINKS, WINDOW, NODES = 24, 2, 6, (6, 11, 14)  # a sketch, not to the plan's scale
KEEPS = ("keeps every token", "keeps the first and the latest", "also a state for each graph node")


def draw_kinds(axes: Axes) -> None:
    tokens = np.arange(TOKENS)
    for row, (mode, colour, keeps) in enumerate(zip(MODES, MODE_COLOURS, KEEPS, strict=True)):
        kept = (mode == "GLOBAL") | (tokens < SINKS) | (tokens >= TOKENS - WINDOW)
        axes.bar(tokens, 0.4, 0.85, -row, color=np.where(kept, colour, "white"), edgecolor="#bbbbbb", linewidth=0.5)
        name = axes.text(-0.5, 0.5 - row, mode, weight="bold", va="bottom")
        axes.annotate(f"  {keeps}", (1, 0), xycoords=name, va="bottom")
    axes.plot(NODES, [-1.8] * len(NODES), "o", color=MODE_COLOURS[2])
    for label, centre in (("sinks", (SINKS - 1) / 2), ("freed", (SINKS + TOKENS - WINDOW - 1) / 2)):
        axes.text(centre, -2.1, label, ha="center", va="top")
    axes.text(TOKENS - (WINDOW + 1) / 2, -2.1, "window", ha="center", va="top")
    axes.set(xlim=(-0.6, TOKENS - 0.4), ylim=(-2.6, 0.9))
    axes.axis("off")


def main() -> None:
    plan = json.loads((ROOT / "benchmarks/results/plans/gpt2-q25.json").read_text())
    figure = Figure(figsize=(5, 5.6), layout="constrained")
    upper, lower = figure.subfigures(2, height_ratios=(2, 3), squeeze=False)[:, 0]
    upper.suptitle("What a head keeps of the context", weight="bold")
    draw_kinds(upper.subplots())
    lower.suptitle(f"A plan for GPT-2: window {plan['local_window']}, {plan['sink_tokens']} sinks", weight="bold")
    handles = paint_modes(lower.subplots(), plan["head_modes"])
    lower.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    figure.savefig(ROOT / "docs/heads.png", dpi=110)


if __name__ == "__main__":
    with rc_context({"font.size": 11.5}):
        main()
