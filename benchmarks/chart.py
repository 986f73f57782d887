"""The chart of docs/performance.md, from what the benchmarks print with --json.

python benchmarks/chart.py FOLDER OUT.svg    # FOLDER holds against_trl.json, learner.json, ...
"""

import json
import sys
from pathlib import Path

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Bar = tuple[str, float, float]
"""A label, what was measured, and the target."""


def bars(folder: Path) -> tuple[list[Bar], list[Bar]]:
    """The speed-ups, and the shares of a limit."""
    results = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    formats, (short, long) = results["output_formats"]["speed_ups"], results["learner"]["cases"]
    speed_ups = [
        ("Shared prompt, over the plain pass", short["ratio"], 4.2),
        ("pointer over json, in RL", formats["rl"]["median"], 10),
        ("pointer over json, in ranking", formats["rank"]["median"], 10),
        ("The verifier, over its twin", results["verifier"]["ratio"], 100),
    ]
    if "against_trl" in results:  # it takes longest, and needs TRL
        speed_ups.insert(0, ("A whole RL step, over TRL", results["against_trl"]["ratio"], 3))
    shares = [
        ("FLOP limit, prompt of 600", short["share_of_limit"], 0.85),
        ("FLOP limit, prompt of 4,096", long["share_of_limit"], 0.85),
        ("The slowest stage's rate (stand-ins)", results["pipeline"]["ratio"], 0.9),
        ("16 verifiers, of linear (stand-ins)", results["verifier_scaling"]["ratio"], 0.85),
    ]
    return speed_ups, shares


def draw(axes: Axes, title: str, rows: list[Bar], form: str, start: float) -> None:
    labels, values, targets = zip(*rows, strict=True)
    colours = ["#2f6fb3" if v >= t else "#d98a2b" for v, t in zip(values, targets, strict=True)]
    drawn = axes.barh(labels, [v - start for v in values], 0.6, left=start, color=colours)
    axes.scatter(targets, labels, s=380, c="black", marker="|", label="target", zorder=3)
    for bar, value, target in zip(drawn, values, targets, strict=True):
        place = (max(value, target), bar.get_center()[1])
        axes.annotate(form.format(value), place, (6, 0), textcoords="offset points", va="center")
    axes.set_title(title, loc="left", fontweight="bold")
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)


def main(folder: str, out: str) -> None:
    rcParams.update({"svg.hashsalt": "", "svg.fonttype": "none", "font.size": 10})
    speed_ups, shares = bars(Path(folder))
    figure = Figure((8, 5), layout="constrained")
    upper, lower = figure.subplots(2, height_ratios=(len(speed_ups), len(shares)))
    upper.set_xscale("log")
    draw(upper, "Speed-up, on two CPU cores", speed_ups, "{:.3g}x", start=1)
    upper.xaxis.set_major_formatter("{x:g}x")
    upper.legend(frameon=False, markerscale=0.6, loc="upper right")
    draw(lower, "Share of the limit", shares, "{:.0%}", start=0)
    lower.xaxis.set_major_formatter("{x:.0%}")
    figure.savefig(out, metadata={"Date": None} if out.endswith(".svg") else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
