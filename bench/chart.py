"""python -m bench.chart RESULTS.json CHART.svg: the ratios that `python -m bench --out` saved."""

import json
import math
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLORS = {"small": "#b9d3ea", "usual": "#5f9bd1", "large": "#17497a"}


def draw_chart(results: Path, chart: Path) -> None:
    """Whole commands that have a peer, best first."""
    rows = json.loads(results.read_text())["rows"]
    rows = [row for row in rows if row["interface"] == "command" and row["ratio"]]
    ratios = {(row["feature"], row["size"]): row["ratio"] for row in rows}
    peers = {row["feature"]: row["peer"].removesuffix(" (est.)") for row in rows}
    features = sorted(peers, key=lambda feature: ratios[feature, "usual"])
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kgfast", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 0.24 * len(features) + 1), layout="constrained")
    for size, color in COLORS.items():
        values = [ratios.get((feature, size), math.nan) for feature in features]
        axes.scatter(
            values,
            [f"{f} ({peers[f]})" for f in features],
            c=color,
            label=f"{size} graph",
            zorder=3,
        )
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10], [f"{tick}x" for tick in ticks])
    axes.set_xlabel("speed against the peer, for the whole command without imports")
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(color="#e4e4e4")
    axes.legend(loc="lower right")
    figure.savefig(chart, metadata={"Date": None} if chart.suffix == ".svg" else None)


if __name__ == "__main__":
    draw_chart(*map(Path, sys.argv[1:]))
