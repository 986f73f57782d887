"""Checkpoints: JSON and safetensors with checksums, whole or absent, for any number of ranks."""

import hashlib
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from ecpo_ray.errors import InputError
from ecpo_ray.files import read_bytes, read_record
from ecpo_ray.policy.adapters import Adapter
from ecpo_ray.rl.stream import Position
from ecpo_ray.runs.folder import RunFolder, remove

log = logging.getLogger(__name__)

_NAME = re.compile(r"(sft|rl)-([0-9]{6,})")
_STATE, _LEARNER, _BEST = "state.json", "learner.safetensors", "best.safetensors"


class Selection(BaseModel):
    model_config = ConfigDict(frozen=True)

    step: int
    score: float


class Progress(BaseModel):
    """How far a run has come: all of its state that is not a tensor."""

    data_digest: str
    beta: float
    stage: Literal["sft", "rl"] = "sft"
    step: int = 0
    """Steps of the stage that are done."""
    updates: int = 0
    """RL steps that changed the weights: the policy's version."""
    position: Position = Position()
    evaluated: int | None = None
    """The last RL step that was scored on dev."""
    start_score: float | None = None
    """The dev score of the adapter that RL started from."""
    best: Selection | None = None
    metric_lines: int = 0
    seconds: dict[str, float] = {}
    """Spent in each stage."""


class _State(BaseModel):
    version: Literal[1] = 1
    progress: Progress
    sha256: dict[str, str]


@dataclass(frozen=True)
class Checkpoint:
    progress: Progress
    learner: bytes
    best: Adapter | None


def save_checkpoint(folder: RunFolder, checkpoint: Checkpoint, keep: int) -> None:
    progress = checkpoint.progress
    files = {_LEARNER: checkpoint.learner}
    if checkpoint.best is not None:
        files[_BEST] = checkpoint.best.weights
    state = _State(progress=progress, sha256={name: _sha256(files[name]) for name in files})
    path = folder.checkpoints / f"{progress.stage}-{progress.step:06}"
    with folder.replacing(path) as partial:
        partial.mkdir()
        for name, content in files.items():
            (partial / name).write_bytes(content)
        (partial / _STATE).write_text(state.model_dump_json(indent=2) + "\n")
    stored = stored_checkpoints(folder)
    for old in stored[stored.index(path) + keep :]:
        remove(old)


def latest_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """The newest whole one. A run whose checkpoints are all damaged is refused, not restarted."""
    stored = stored_checkpoints(folder)
    for path in stored:
        try:
            return _read(path)
        except InputError as error:
            log.warning("warning: passing over a damaged checkpoint: %s", error)
    if stored:
        problem = "no checkpoint here is whole; restore one, or train into a new run_dir"
        raise InputError(problem, folder.checkpoints)
    return None


def stored_checkpoints(folder: RunFolder) -> list[Path]:
    """Newest first. A copy under another name is its owner's: never read, never removed."""
    named = filter(None, (_NAME.fullmatch(path.name) for path in folder.checkpoints.glob("*")))
    ordered = sorted(named, key=lambda name: (name[1] == "rl", int(name[2])), reverse=True)
    return [folder.checkpoints / name[0] for name in ordered]


def _read(path: Path) -> Checkpoint:
    state = read_record(path / _STATE, _State)
    files = {name: read_bytes(path / name) for name in (_LEARNER, _BEST) if name in state.sha256}
    for name, content in files.items():
        if _sha256(content) != state.sha256[name]:
            raise InputError("its checksum does not match", path / name)
    best = Adapter(files[_BEST]) if _BEST in files else None
    return Checkpoint(state.progress, files[_LEARNER], best)


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
