"""Train language models whose answers come with evidence that a program can check.

The names here are what a task of one's own needs. Everything below them is internal.
"""

from ecpo_ray.errors import InputError
from ecpo_ray.settings import Settings
from ecpo_ray.tasks.protocol import Problem, Prompt, Task, Verdict

__version__ = "0.1.0"
__all__ = ["InputError", "Problem", "Prompt", "Settings", "Task", "Verdict"]
