"""Finds a task's class by the name in a recipe."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ecpo_ray.data_folders import digest_files
from ecpo_ray.errors import InputError
from ecpo_ray.settings import Settings
from ecpo_ray.tasks.protocol import Task

SHIPPED = {
    "ranking": "ecpo_ray.tasks.ranking.task:RankingTask",
    "hotpotqa": "ecpo_ray.tasks.ranking.hotpot.task:HotpotTask",
    "extraction": "ecpo_ray.tasks.extraction.task:ExtractionTask",
    "warrants": "ecpo_ray.tasks.warrants.task:WarrantTask",
}


def task_class(name: str) -> type[Task[Any]]:
    """`name` is a shipped task, or an import path such as `my_package.tasks:MyTask`."""
    try:
        found = resolve_name(SHIPPED.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"no such task ({error}). Use {', '.join(SHIPPED)}, or a class as module:Name"
        ) from error
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise ValueError(f"{name} is not a subclass of ecpo_ray.Task")
    if missing := ", ".join(sorted(found.__abstractmethods__)):
        raise ValueError(f"{name} lacks {missing}; define them")
    return found


def open_task(kind: type[Task[Any]], settings: Settings, data: Path) -> Task[Any]:
    task = kind(settings, data)
    for attribute in ("selection_metric", "reward_weights"):
        if not hasattr(task, attribute):
            raise InputError(f"{kind.__name__} has no {attribute}; set it", field="task.name")
    if not hasattr(task, "data_digest"):
        task.data_digest = digest_files(data, filter(Path.is_file, data.rglob("*")))
    return task
