"""What a running job says of itself, and what it can be asked.

Both go through the run folder, so they need no open port and no access to the cluster.
"""

import secrets
import time
from datetime import UTC, datetime
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from ecpo_ray.errors import InputError, RunError
from ecpo_ray.runs.stores import Store

Model = TypeVar("Model", bound=BaseModel)

ActorState = Literal["unplaced", "starting", "ready", "draining"]
JobState = Literal["running", "finished", "stopped", "failed"]

STATUS, SCALE = "live/status.json", "live/scale.json"
ANSWER_SECONDS = 60

_IDLE_BELOW = 0.5
_AS_BUSY = 0.05
_SILENT_AFTER_SECONDS = 60


class Whereabouts(BaseModel):
    address: str
    node: str
    pid: int
    gpus: list[str]


class ActorStatus(BaseModel):
    state: ActorState
    at: Whereabouts | None


class StageStatus(BaseModel):
    actors: list[ActorStatus]
    queue: int
    """Calls that wait for an actor; for the learner, groups."""
    groups_per_s: float
    busy_share: float
    restarts: int

    @property
    def ready(self) -> int:
        return sum(actor.state == "ready" for actor in self.actors)


class ScaleRequest(BaseModel):
    version: Literal[1] = 1
    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    verifiers: tuple[int, int] | None = None
    """The fewest and the most."""
    generators: int | None = None


class ScaleAnswer(BaseModel):
    id: str
    refusal: str = ""


class Status(BaseModel):
    version: Literal[1] = 1
    state: JobState
    updated: datetime
    activity: str
    stage: str
    step: int
    stages: dict[str, StageStatus]
    bottleneck: str | None
    verifier_range: tuple[int, int]
    scale: ScaleAnswer | None = None

    @property
    def silent_for(self) -> float:
        """Seconds since the last report of a job that should have made another; else 0."""
        age = (datetime.now(UTC) - self.updated).total_seconds()
        return age if self.state == "running" and age > _SILENT_AFTER_SECONDS else 0


def bottleneck(stages: dict[str, StageStatus]) -> str | None:
    """One with work but no actor; else the busiest, and of those as busy, the longest queue."""
    for name, stage in stages.items():
        if stage.queue and not stage.ready:
            return name
    highest = max(stage.busy_share for stage in stages.values())
    busiest = [name for name in stages if stages[name].busy_share >= highest - _AS_BUSY]
    return max(busiest, key=lambda name: stages[name].queue) if highest >= _IDLE_BELOW else None


def is_due(status: Status, written: Status | None, refresh_seconds: float) -> bool:
    """News is written at once. The load, which never holds still, can wait."""
    if (
        written is None
        or not 0 <= (status.updated - written.updated).total_seconds() < refresh_seconds
    ):
        return True
    load = {"queue", "groups_per_s", "busy_share"}
    drifting: dict[str, Any] = {"updated": True, "stages": {"__all__": load}}
    return status.model_dump(exclude=drifting) != written.model_dump(exclude=drifting)


def read_status(store: Store) -> Status:
    status = read_live(store, STATUS, Status)
    if status is None:
        raise InputError("no job has reported here yet; name a run's run_dir", str(store))
    return status


def request_scale(store: Store, request: ScaleRequest) -> None:
    """Returns when the job has accepted."""
    if (state := read_status(store).state) != "running":
        raise InputError(f"the job here has {state}; set the counts when you resume", str(store))
    write_live(store, SCALE, request)
    deadline = time.monotonic() + ANSWER_SECONDS
    while not ((answer := read_status(store).scale) and answer.id == request.id):
        if time.monotonic() > deadline:
            store.remove(SCALE)
            raise RunError(f"the job in {store} did not answer in {ANSWER_SECONDS} s; is it alive?")
        time.sleep(0.2)
    if answer.refusal:
        raise InputError(answer.refusal)


def read_live(store: Store, name: str, model: type[Model]) -> Model | None:
    content = store.read(name)
    try:
        return None if content is None else model.model_validate_json(content)
    except ValidationError:
        problem = f"{name} is damaged, or comes from a newer release of ecpo-ray"
        raise InputError(problem, str(store)) from None


def write_live(store: Store, name: str, record: BaseModel) -> None:
    store.write(name, f"{record.model_dump_json(indent=2)}\n".encode())
