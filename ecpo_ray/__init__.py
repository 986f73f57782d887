"""Train language models whose answers come with evidence that a program can check.

`rank` ranks a data set from Python, and gives each `Candidate` with its `Evidence`. The other names
are what a task of one's own needs. Everything below them is internal.
"""

from importlib import import_module

from ecpo_ray.errors import InputError
from ecpo_ray.settings import Settings
from ecpo_ray.tasks.protocol import Problem, Prompt, Task, Verdict

__version__ = "0.1.0"
__all__ = [
    "Candidate",
    "Evidence",
    "InputError",
    "Problem",
    "Prompt",
    "Settings",
    "Task",
    "Verdict",
    "rank",
]


def __getattr__(name: str) -> object:
    # The engine imports this package, and must not come to depend on ranking by doing so.
    # `__init__.pyi` gives these names their types.
    if name in __all__:
        return getattr(import_module("ecpo_ray.api"), name)
    raise AttributeError(f"module 'ecpo_ray' has no attribute {name!r}")
