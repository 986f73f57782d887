from ecpo_ray.api import Candidate, Evidence, rank
from ecpo_ray.errors import InputError
from ecpo_ray.settings import Settings
from ecpo_ray.tasks.protocol import Problem, Prompt, Task, Verdict

__version__: str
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
