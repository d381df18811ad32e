"""Draws docs/chart.svg from the first table of docs/benchmarks.md. It needs matplotlib."""

from __future__ import annotations

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"


def points() -> list[tuple[str, float, float]]:
    """Each row's name, peak MiB and share of Inductor's time."""
    table = re.search(r"(^\|.*\n)+", (DOCS / "benchmarks.md").read_text(), re.MULTILINE)[0]
    rows = ([cell.strip(" *`") for cell in line.split("|")[1:4]] for line in table.splitlines()[2:])
    return [(name, float(peak), float(time)) for name, peak, time in rows if peak]


def main() -> None:
    plt.rcParams.update({"svg.hashsalt": "fxgraft", "svg.fonttype": "none", "font.size": 10})
    figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
    for name, peak, time in points():
        colour, weight = ("#0969da", "bold") if name == "fxgraft" else ("#57606a", "normal")
        axes.scatter(peak, time, color=colour, s=55, zorder=2)
        label = {"textcoords": "offset points", "va": "center", "color": colour, "weight": weight}
        axes.annotate(name, (peak, time), (8, 0), **label)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(xlim=(48, 2600), xlabel="peak memory, MiB", ylabel="time, of Inductor's")
    axes.set_ylim(bottom=0.5)
    axes.set_title("Linear + cross-entropy, forward and backward (lower left is better)", size=10)
    axes.grid(color="#eaeef2")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "chart.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
