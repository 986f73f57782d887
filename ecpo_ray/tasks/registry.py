"""Finds a task's class by the name in a recipe."""

from pkgutil import resolve_name
from typing import Any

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
    return found
