"""Draws the table of the suite `interfaces`: the gain over each peer, and how costs grow."""

import re
from pathlib import Path

from matplotlib import style
from matplotlib.figure import Figure

_SIZES = {"small": "#9ECAE1", "usual": "#4292C6", "ten times": "#08306B", "first call": "#EE7733"}
_GROWTH = {"time growth": "#4292C6", "memory growth": "#228833"}
_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "benchmarks", "font.size": 8}


def draw(rows: list[dict[str, str]], path: Path) -> None:
    with style.context(["default", _SETTINGS]):
        figure = Figure(figsize=(9, 1.2 + 0.19 * len(rows)), layout="constrained")
        gains, growth = figure.subplots(1, 2, sharey=True, width_ratios=[5, 2])
        _dots(
            gains, rows, _SIZES, r"([\d,.e-]+)x", "the peer's time over ours: right of 1 is better"
        )
        _dots(growth, rows, _GROWTH, r"([\d.]+)", "growth over the job's: left is better")
        names = [f"{row['interface']}: {row['feature']}" for row in rows]
        gains.set(yticks=range(len(rows)), yticklabels=names, ylim=(len(rows) - 0.5, -0.5))
        for number in (number for number, row in enumerate(rows) if not row["peer"]):
            gains.text(1.15, number, "no peer", va="center", color="#8C959F", size=7)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _dots(axes, rows, colours, pattern, caption):
    for column, colour in colours.items():
        found = [(re.search(pattern, row[column]), number) for number, row in enumerate(rows)]
        points = [(float(each[1].replace(",", "")), number) for each, number in found if each]
        marker = "x" if column == "first call" else "o"
        axes.scatter(*zip(*points, strict=True), s=20, c=colour, marker=marker, label=column)
    axes.axvline(1, color="#1F2328", linewidth=0.8)
    axes.set(xscale="log", xlabel=caption, axisbelow=True)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(color="#E6E8EB")
    spacing = {"columnspacing": 0.8, "handletextpad": 0}
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False, **spacing)
