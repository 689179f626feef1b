"""Draw the manual's two charts from the results of `make bench`."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

Rows = list[dict[str, Any]]
SHAPES = {"dense": "Llama", "moe": "DeepSeek-V3", "mamba": "Mamba2"}
# A title, the row and the column that it shows, transformers' value, and a bar's label.
PANELS = (
    ("Speed on one CPU core", "adapter", "speed / transformers", 1, "{:.2f}x"),
    ("Bytes kept for backward", "adapter, cheap recomputation", "kept (%)", 100, "{:.0f}%"),
    ("Operator calls, NPU path", "adapter", "calls (%)", 100, "{:.0f}%"),
)
BLUE, GREY = "#2f6db5", "#777777"


def against_transformers(results: dict[str, Rows]) -> Figure:
    figure = Figure((9, 2.1), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(PANELS), sharey=True), PANELS, strict=True):
        title, model, column, peer, label = panel
        values = [row[column] for name in SHAPES for row in results[name] if row["model"] == model]
        bars = axes.barh(list(SHAPES.values()), values, 0.6, color=BLUE)
        axes.bar_label(bars, fmt=label, label_type="center", color="white")
        axes.axvline(peer, color=GREY, linestyle="--", zorder=0)
        axes.set_xticks([peer], ["transformers"])
        axes.set(title=title, xlim=(0, 1.1 * max(*values, peer)), ylim=(len(values) - 0.5, -0.5))
    return figure


def rewards(results: dict[str, Rows]) -> Figure:
    figure = Figure((6, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.plot("rollout", "reward", color=BLUE, data=_columns(results["learning"]))
    axes.set(xlabel="Rollout", ylabel="Mean reward", ylim=(0, 1))
    return figure


def _columns(rows: Rows) -> dict[str, list]:
    return {name: [row[name] for row in rows] for name in rows[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("out/bench/results.json"))
    parser.add_argument("--output", type=Path, default=Path("docs"))
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    # Text stays text, and the same results give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "axes.titlesize": 11})
    matplotlib.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    charts = {"headline": (against_transformers, [*SHAPES]), "rl-reward": (rewards, ["learning"])}
    for name, (draw, needed) in charts.items():
        if missing := [each for each in needed if each not in results]:
            print(f"Skipped {name}.svg, which needs the benchmarks {', '.join(missing)}.")
            continue
        draw(results).savefig(args.output / f"{name}.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
