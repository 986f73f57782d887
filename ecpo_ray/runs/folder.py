"""A run folder: where each thing lies, and writing that is whole or absent."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel

from ecpo_ray.errors import InputError
from ecpo_ray.files import read_record
from ecpo_ray.policy.adapters import Adapter
from ecpo_ray.policy.settings import TINY, ModelSettings
from ecpo_ray.runs.stores import Store

VERSION = 1


class _Marker(BaseModel):
    version: int


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.store = Store(path)
        self.path = path
        self.marker = path / "run.json"
        self.recipe = path / "recipe.yaml"
        self.data = path / "data"
        self.base = path / "base"
        self.reward_model = path / "reward_model.json"
        self.model_commit = path / "model_commit.txt"
        self.groups = path / "groups.jsonl"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.rollouts = path / "rollouts"
        self.checkpoints = path / "checkpoints"
        self.sft_adapter = path / "sft_adapter"
        self.adapter = path / "adapter"
        self.predictions = path / "predictions"
        self.summary = path / "summary.json"

    def require_run(self) -> None:
        if not self.marker.is_file():
            raise InputError("this is not a run folder: it has no run.json", self.path)
        if (version := read_record(self.marker, _Marker).version) > VERSION:
            problem = f"a newer release wrote this run, in format {version}; upgrade ecpo-ray"
            raise InputError(problem, self.marker, field="version")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder if need be, and keep every other job out of it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not self.marker.exists():
                if any(self.path.iterdir()):
                    problem = f"{self.path} holds other files; name a new or empty folder"
                    raise InputError(problem, field="run_dir")
                self.marker.write_text(_Marker(version=VERSION).model_dump_json() + "\n")
            lock = self.marker.open("a")
        except OSError as error:
            problem = f"cannot write to {self.path}: {error.strerror}"
            raise InputError(problem, field="run_dir") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another job is using {self.path}", field="run_dir") from None
            self.require_run()
            yield

    def locate_model(self, model: ModelSettings) -> ModelSettings:
        """`model`, or for `tiny` the folder in which it is built."""
        if model.name == TINY:
            return model.model_copy(update={"name": str(self.base.resolve())})
        return model

    def note_generated(self, path: Path) -> None:
        """Only what a run generated may be thrown away with an attempt that failed."""
        _generated_mark(path).touch()

    def remove_generated(self, path: Path) -> None:
        if _generated_mark(path).exists():
            remove(path)
            remove(_generated_mark(path))

    def write(self, path: Path, content: bytes) -> None:
        with self.replacing(path) as partial:
            partial.write_bytes(content)

    def write_adapter(self, path: Path, adapter: Adapter, model: ModelSettings) -> None:
        with self.replacing(path) as partial:
            adapter.write(partial, model)

    @contextmanager
    def replacing(self, path: Path) -> Iterator[Path]:
        """A place to write a file or a folder, which becomes `path` only once it is whole."""
        partial = path.with_name(f".{path.name}.partial")
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(partial)
        try:
            yield partial
            for written in (*(partial.rglob("*") if partial.is_dir() else ()), partial):
                _flush(written)
            if path.is_dir():
                remove(path)
            partial.replace(path)
            _flush(path.parent)
        finally:
            remove(partial)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _generated_mark(path: Path) -> Path:
    return path.with_name(f".{path.name}.generated")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
