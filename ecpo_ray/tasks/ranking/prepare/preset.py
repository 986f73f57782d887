"""A corpus's stage map, role map and skeleton bank: the shipped ones, or the user's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import RootModel

from ecpo_ray.errors import InputError
from ecpo_ray.files import read_record, read_records
from ecpo_ray.tasks.ranking.dataset import read_skeletons
from ecpo_ray.tasks.ranking.prepare.maps import AGENT, CONTEXT, STAGES, TARGET, Maps
from ecpo_ray.tasks.ranking.records import DistinctIds, SkeletonRecord
from ecpo_ray.tasks.ranking.window import Skeleton

PRESETS = Path(__file__).with_name("presets")

_SHARED = {"maven-ere": "maven-arg"}


class _StageMap(RootModel[dict[str, DistinctIds]]):
    pass


class _RoleMap(RootModel[dict[str, Literal["Agent", "Target", "Context"]]]):
    pass


@dataclass(frozen=True)
class Overrides:
    """Each file replaces the shipped one whole."""

    stage_map: Path | None = None
    role_map: Path | None = None
    skeletons: Path | None = None
    preset: str | None = None
    """Whose shipped files to use, if not the format's own."""

    def preset_for(self, format_name: str) -> str:
        return self.preset or _SHARED.get(format_name, format_name)


def load_preset(
    format_name: str, corpus: str, overrides: Overrides
) -> tuple[Maps, tuple[Skeleton, ...]]:
    name = overrides.preset_for(format_name)
    _require_files(name, overrides)
    shipped = PRESETS / name
    maps = read_maps(
        corpus,
        overrides.stage_map or shipped / "event2skeleton.json",
        overrides.role_map or shipped / "role2norm.json",
    )
    bank = overrides.skeletons or shipped / "skeleton.jsonl"
    _require_reachable(bank, maps)
    return maps, tuple(read_skeletons(bank).values())


def read_maps(corpus: str, stage_map: Path, role_map: Path) -> Maps:
    stages, roles = read_record(stage_map, _StageMap).root, read_record(role_map, _RoleMap).root
    return Maps(corpus, {etype: tuple(hits) for etype, hits in stages.items()}, roles)


def _require_files(name: str, overrides: Overrides) -> None:
    names = sorted(path.name for path in PRESETS.iterdir() if path.is_dir())
    given = {
        "--stage-map": overrides.stage_map,
        "--role-map": overrides.role_map,
        "--skeletons": overrides.skeletons,
    }
    missing = [flag for flag, path in given.items() if path is None]
    if name not in names and overrides.preset is not None:
        raise InputError(f"there is no preset {name!r}; use {', '.join(names)}")
    if name not in names and missing:
        raise InputError(
            f"{name} has no maps or skeletons of its own; give {' and '.join(missing)}, "
            f"or --preset with one of {', '.join(names)}"
        )


def _require_reachable(bank: Path, maps: Maps) -> None:
    """A misspelt stage or role would otherwise just yield no windows."""
    stages = sorted({*STAGES, *(stage for hits in maps.stages.values() for stage in hits)})
    roles = [AGENT, TARGET, CONTEXT]
    for line, skeleton in read_records(bank, SkeletonRecord):
        for i, step in enumerate(skeleton.steps):
            for field, names, known in (
                ("etype", [step.etype], stages),
                ("required_roles", step.required_roles, roles),
            ):
                for name in names:
                    if name not in known:
                        problem = f"the maps never give {name!r}; use {', '.join(known)}"
                        raise InputError(problem, bank, line, f"steps[{i}].{field}")
