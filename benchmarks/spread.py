"""How the benchmarks report several runs."""

from collections.abc import Sequence
from statistics import median


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": median(values), "low": min(values), "high": max(values)}


def shown(figures: dict[str, float]) -> str:
    return "{median:.3g} ({low:.3g} to {high:.3g})".format_map(figures)
