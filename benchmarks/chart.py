"""Draws the README's chart."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

_BARS = {"compiled cold": "#b8bcc4", "its own best cache": "#6b7280", "buildcache": "#1d6fd8"}


def draw(races: Mapping[str, Sequence[float]], target: Path) -> None:
    figure = Figure(figsize=(8, 0.55 * len(races) + 0.9), layout="constrained")
    axes = figure.subplots()
    for row, times in enumerate(races.values()):
        places = [row - 0.27, row, row + 0.27]
        bars = axes.barh(places, [time / times[0] for time in times], 0.25, color=_BARS.values())
        axes.bar_label(bars, [f"{time:.2f} s" for time in times], padding=4, fontsize=9)
    axes.set_yticks(range(len(races)), races)
    axes.invert_yaxis()
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_title("From process start to first output (each group on its own scale)", fontsize=11)
    figure.legend(bars, _BARS, loc="outside lower center", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "buildcache"}):
        figure.savefig(target, metadata={"Date": None, "Creator": None})
