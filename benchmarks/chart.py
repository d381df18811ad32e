"""Draws docs/chart.svg from the tables of benchmarks.md and budget.md. It needs matplotlib."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
OURS, THEIRS = "#0969da", "#57606a"
Point = tuple[str, float, float]


def points(page: str) -> list[Point]:
    """Each row's name, peak MiB and share of Inductor's time."""
    text = (DOCS / page).read_text()
    table = re.search(r"^\| \| Peak MiB .*\n(\|.*\n)+", text, re.MULTILINE)[0]
    rows = ([cell.strip(" *`") for cell in line.split("|")[1:4]] for line in table.splitlines()[2:])
    return [(name, float(peak), float(time)) for name, peak, time in rows if peak]


def draw(axes: Any, title: str, found: list[Point], limits: tuple[int, int]) -> None:
    ours = [point for point in found if point[0].startswith("fxgraft")]
    axes.plot([point[1] for point in ours], [point[2] for point in ours], color=OURS)
    for point in found:
        name, peak, time = point
        colour = OURS if point in ours else THEIRS
        axes.scatter(peak, time, color=colour, s=45, zorder=2)
        label = {"textcoords": "offset points", "color": colour}
        if point in ours and len(ours) > 1:
            axes.annotate(name.partition(", ")[2], (peak, time), (0, -15), ha="center", **label)
        else:
            axes.annotate(name, (peak, time), (8, 0), va="center", **label)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(xlim=limits, ylabel="time, of Inductor's")
    axes.margins(y=0.2)
    axes.set_title(title, size=10)
    axes.grid(color="#eaeef2")
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    plt.rcParams.update({"svg.hashsalt": "fxgraft", "svg.fonttype": "none", "font.size": 9})
    figure, (loss, model) = plt.subplots(2, figsize=(7, 5.2), layout="constrained")
    draw(loss, "Linear + cross-entropy", points("benchmarks.md"), (48, 2600))
    draw(model, "A Llama of 8 layers, under fxgraft's budget.peak", points("budget.md"), (95, 1000))
    model.set_xlabel("peak memory of a forward and backward, MiB (lower left is better)")
    figure.savefig(DOCS / "chart.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
