"""This script draws the docs' chart from the figures that `run.py --json FILE` wrote.

python benchmarks/chart.py FILE
"""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PANELS = {
    "volumes, samples/s": "128³ volumes, samples/s",
    "images, samples/s": "float32 images, samples/s",
    "tokens, samples/s": "512 tokens, samples/s",
    "jpegs, samples/s": "JPEG decoding, samples/s",
    "stalls, samples/s": "2% stalls, samples/s",
    "arrow, samples/s": "Arrow rows, samples/s",
    "ragged, samples/s": "Ragged samples, samples/s",
}

if __name__ == "__main__":
    figures = json.loads(Path(sys.argv[1]).read_text())
    figures["recovery"] = {
        f"{name}, {label}": values
        for ranks, label in ((1, "1 rank"), (2, "2 ranks"))
        for name, values in figures[f"SIGKILL to next new step, {ranks} rank(s), s"].items()
    }
    titles = PANELS | {"recovery": "SIGKILL to a new step, s (less is better)"}
    plt.rcParams.update({"font.size": 8, "svg.fonttype": "none"})
    _, grid = plt.subplots(4, 2, figsize=(9, 7.5), layout="constrained")
    for axes, (measure, title) in zip(grid.flat, titles.items(), strict=True):
        row = figures[measure]
        medians = [statistics.median(values) for values in row.values()]
        below = [median - min(values) for median, values in zip(medians, row.values(), strict=True)]
        above = [max(values) - median for median, values in zip(medians, row.values(), strict=True)]
        colours = ["#2f6fde" if name.startswith("Tenure") else "#b8bfcc" for name in row]
        bars = axes.barh(list(row), medians, xerr=[below, above], color=colours, ecolor="#444444")
        axes.bar_label(bars, [f"{m:,.0f}" if m >= 100 else f"{m:.3g}" for m in medians], padding=3)
        axes.set(title=title, xticks=[], xmargin=0.15)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    plt.savefig(Path(__file__).parent.parent / "docs" / "performance.svg", metadata={"Date": None})
