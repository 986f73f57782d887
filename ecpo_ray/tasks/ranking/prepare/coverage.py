"""How much of the positives' evidence reaches the ranker (ECPO tables 7 and 29)."""

from collections.abc import Sequence
from statistics import fmean

from ecpo_ray.tasks.ranking.prepare.windows import LabelledWindow, find_chain


def evidence_coverage(windows: Sequence[LabelledWindow]) -> dict[str, float]:
    """Shares of the positives. As in the paper, any event of a step's stage covers the step."""
    rows = []
    for item in windows:
        skeleton = item.window.skeleton
        for candidate in item.chains:
            trajectory = item.window.trajectories[candidate]
            stages = {stage for event in trajectory for stage in event.stages}
            covered = sum(step.stage in stages for step in skeleton.steps)
            rows.append(
                {
                    "one step covered": covered >= 1,
                    "two steps covered": covered >= 2,
                    "all steps covered": covered == len(skeleton.steps),
                    "whole chain kept": find_chain(candidate, trajectory, skeleton) is not None,
                }
            )
    return {name: fmean(row[name] for row in rows) for name in rows[0]} if rows else {}


def roster_recall(
    windows: Sequence[LabelledWindow], closed: Sequence[LabelledWindow]
) -> dict[str, float]:
    """What `windows` keep of the same groups' windows under the closed roster."""
    kept = {item.window.window_id: len(item.chains) for item in windows}
    wanted = {item.window.window_id: len(item.chains) for item in closed}
    if not wanted:
        return {}
    positives = sum(min(count, kept.get(name, 0)) for name, count in wanted.items())
    return {
        "windows kept": len(wanted.keys() & kept.keys()) / len(wanted),
        "positives kept": positives / sum(wanted.values()),
    }
