"""Learning curves, drawn from runs' metrics.jsonl as SVG images."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from math import isfinite
from typing import NamedTuple

import numpy as np

from ecpo_ray.reports.stored_run import LoggedStep, StoredRun

MOST_POINTS = 300

_COLOURS = ("#2457c5", "#d9730d", "#14866d", "#b4339c", "#6b7280", "#c22f2f", "#1596c4", "#8a6d00")
_GREY, _GRID = "#5b6472", "#e6e9ee"
_COMPONENT = "reward/"
_TRAINING = (
    ("sft", "loss", "SFT loss"),
    ("rl", "reward", "Reward"),
    ("rl", "valid", "Share of valid answers"),
    ("rl", "collapse_rate", "Share of groups with no advantage"),
    ("rl", "kl", "KL from the SFT adapter"),
    ("rl", "completion_tokens", "Tokens an answer"),
    ("rl", "sampler_gap", "Gap between sampler and learner"),
)


class Line(NamedTuple):
    label: str
    colour: str
    points: Sequence[tuple[float, float]]
    ringed: int | None = None
    """A step to draw a ring around."""


class Curve(NamedTuple):
    title: str
    axis: str
    lines: Sequence[Line]

    @property
    def averaged(self) -> bool:
        return any(len(line.points) > MOST_POINTS for line in self.lines)

    @property
    def image(self) -> str:
        """A data URI. All names stay outside it, in the page, where they are escaped."""
        return f"data:image/svg+xml;base64,{base64.b64encode(_svg(self)).decode()}"


def curves(runs: Sequence[StoredRun]) -> list[Curve]:
    """A line a run, except that the reward's components are those of the first run."""
    if not runs:
        return []
    logs = [run.steps() for run in runs]

    def across_runs(stage: str, key: str, title: str) -> Curve:
        lines = []
        for run, steps, colour in zip(runs, logs, cycle(_COLOURS)):
            chosen = run.summary.selected_step if run.summary and stage == "dev" else None
            lines.append(Line(run.name, colour, _points(steps, stage, key), chosen))
        return Curve(title, "SFT step" if stage == "sft" else "RL step", lines)

    summary = runs[0].summary
    on_dev = [summary.selection_metric] if summary else list(_keys(logs[0], "dev"))
    found = [across_runs("dev", key, f"{key} on dev") for key in on_dev]
    found += [across_runs(*chart) for chart in _TRAINING]
    names = [key for key in _keys(logs[0], "rl") if key.startswith(_COMPONENT)]
    components = [
        Line(name.removeprefix(_COMPONENT), colour, _points(logs[0], "rl", name))
        for name, colour in zip(names, cycle(_COLOURS))
    ]
    title = "Reward components, unweighted" + (f", of {runs[0].name}" if len(runs) > 1 else "")
    found.insert(len(on_dev) + 2, Curve(title, "RL step", components))
    drawn = (c._replace(lines=[line for line in c.lines if line.points]) for c in found)
    return [curve for curve in drawn if curve.lines]


def thinned(points: Sequence[tuple[float, float]]) -> Sequence[tuple[float, float]]:
    """Means of neighbouring steps, where there are too many to tell apart."""
    if len(points) <= MOST_POINTS:
        return points
    return [tuple(part.mean(axis=0)) for part in np.array_split(np.array(points), MOST_POINTS)]


def _logged(steps: Sequence[LoggedStep], stage: str) -> Iterator[tuple[int, Mapping[str, float]]]:
    return ((line.step, line.model_extra or {}) for line in steps if line.stage == stage)


def _keys(steps: Sequence[LoggedStep], stage: str) -> dict[str, None]:
    return dict.fromkeys(key for _, metrics in _logged(steps, stage) for key in metrics)


def _points(steps: Sequence[LoggedStep], stage: str, key: str) -> list[tuple[float, float]]:
    values = ((step, metrics.get(key)) for step, metrics in _logged(steps, stage))
    return [(step, value) for step, value in values if value is not None and isfinite(value)]


def _svg(curve: Curve) -> bytes:
    # It takes a second to import, and a report without a run has no curves.
    from matplotlib import style
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    # A fixed salt gives the same bytes each time, and the user's matplotlibrc has no say.
    with style.context(["default", {"svg.hashsalt": "ecpo", "font.size": 8}]):
        figure = Figure(figsize=(3.4, 2.0))
        axes = figure.add_axes((0.17, 0.2, 0.79, 0.72))
        for line in curve.lines:
            marker = "." if len(line.points) <= 30 else ""
            axes.plot(*np.transpose(thinned(line.points)), c=line.colour, lw=1.3, marker=marker)
            for step, value in line.points:
                if step == line.ringed:
                    axes.plot(step, value, "o", ms=9, mfc="none", mec=line.colour, clip_on=False)
        axes.set_xlabel(curve.axis, color=_GREY)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(4))
        axes.ticklabel_format(axis="y", scilimits=(-3, 5), useOffset=False)
        axes.tick_params(length=0, labelcolor=_GREY)
        axes.grid(axis="y", color=_GRID)
        axes.spines[:].set_visible(False)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return image.getvalue()
