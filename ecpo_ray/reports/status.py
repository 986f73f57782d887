"""A job's status, as `ecpo status` prints it."""

from collections import Counter

from ecpo_ray.reports.tables import text_table
from ecpo_ray.runs.live import StageStatus, Status

_ADVICE = {
    "generators": "`ecpo scale --generators` adds more.",
    "verifiers": "`ecpo scale --verifiers` adds more.",
    "scorer": "A smaller scorer.classifier is faster.",
    "learner": "Stop the job, and resume it with more learner.ranks.",
}


def status_report(status: Status) -> str:
    reached = f"{status.stage} step {status.step}"
    when = f"{status.updated:%Y-%m-%d %H:%M:%S} UTC"
    if status.state != "running":
        return f"The job {status.state} at {reached}, on {when}."
    rows = [
        [
            name,
            _actors(stage),
            str(stage.queue),
            f"{stage.groups_per_s:.2f}",
            f"{stage.busy_share:.0%}",
            str(stage.restarts),
        ]
        for name, stage in status.stages.items()
    ]
    lines = [
        f"At {reached}: {status.activity}",
        text_table([["stage", "actors", "queue", "groups/s", "busy", "restarts"], *rows]),
        _verdict(status),
    ]
    fewest, most = status.verifier_range
    if fewest < most:
        lines.append(f"The verifiers follow their backlog, from {fewest} to {most}.")
    if status.silent_for:
        lines.insert(0, f"The job has not reported since {when}, and may have been killed.")
    return "\n".join(lines)


def _actors(stage: StageStatus) -> str:
    others = Counter(actor.state for actor in stage.actors if actor.state != "ready")
    return ", ".join([str(stage.ready), *(f"{count} {state}" for state, count in others.items())])


def _verdict(status: Status) -> str:
    if status.bottleneck is None:
        return "Bottleneck: none; every stage is idle more than half of the time."
    stage = status.stages[status.bottleneck]
    coming = any(actor.state in ("unplaced", "starting") for actor in stage.actors)
    advice = "More are on their way." if coming else _ADVICE[status.bottleneck]
    return f"Bottleneck: {status.bottleneck}. {advice}"
