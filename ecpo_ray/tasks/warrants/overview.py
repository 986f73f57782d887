"""What `ecpo check` says of a data set."""

from collections import Counter
from pathlib import Path
from statistics import median

from ecpo_ray.reports.tables import text_table
from ecpo_ray.tasks.warrants.dataset import load_dataset

_DECISIONS = ("yes", "no", "unknown")


def describe(folder: Path) -> str:
    data = load_dataset(folder)
    lines = [["track", "probe", *data.splits, "groups", *_DECISIONS, "median words"]]
    for cell in sorted({(case.track, case.probe) for case in data.cases.values()}):
        splits = [[c for c in own if (c.track, c.probe) == cell] for own in data.splits.values()]
        cases = [case for own in splits for case in own]
        decisions = Counter[str](case.decision for case in cases)
        counts = [
            *map(len, splits),
            len({case.group for case in cases}),
            *(decisions[decision] for decision in _DECISIONS),
            round(median(case.words for case in cases)),
        ]
        lines.append([*cell, *(f"{count:,}" for count in counts)])
    return f"{text_table(lines, left=2)}\n\n{data.provenance}"
