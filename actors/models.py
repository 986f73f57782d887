"""Carries a model that was built for the run to the actors, which cannot see the run folder."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ecpo_ray.policy.settings import TINY, ModelSettings
from ecpo_ray.runs.preflight import Job


@dataclass(frozen=True)
class ShippedModel:
    settings: ModelSettings
    files: Mapping[str, bytes]
    """Empty for a model that each node can load by its name."""

    @classmethod
    def of(cls, job: Job) -> "ShippedModel":
        built = Path(job.model.name).iterdir() if job.recipe.model.name == TINY else ()
        return cls(job.model, {path.name: path.read_bytes() for path in built})

    def unpack(self) -> ModelSettings:
        if not self.files:
            return self.settings
        folder = Path(tempfile.mkdtemp(prefix="ecpo-model-"))
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        return self.settings.model_copy(update={"name": str(folder)})
