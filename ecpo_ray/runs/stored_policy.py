"""A finished run's policy, answering in this process."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from ecpo_ray.errors import InputError
from ecpo_ray.policy.adapters import WEIGHTS_FILE, Adapter
from ecpo_ray.runs.folder import RunFolder
from ecpo_ray.runs.recipe import Recipe
from ecpo_ray.runs.recipe_files import load_recipe
from ecpo_ray.tasks.protocol import Prediction, Task

log = logging.getLogger(__name__)


def reading_policy(folder: RunFolder) -> AbstractContextManager[None]:
    """The two functions below work inside this."""
    return folder.reading(folder.recipe, folder.adapter, folder.base, folder.model_commit)


def policy_recipe(folder: RunFolder, overrides: Sequence[str]) -> Recipe:
    if not (folder.adapter / WEIGHTS_FILE).is_file():
        raise InputError("this run has no adapter yet; finish it with `ecpo train`", str(folder))
    return load_recipe(str(folder.recipe), overrides)[0]


def by_policy(
    folder: RunFolder, recipe: Recipe, task: Task[Any], split: str
) -> Sequence[Prediction]:
    examples = task.examples(split)

    # These import torch, which an unknown split should not have to wait for.
    from ecpo_ray.runs.launch import sampler_spec
    from ecpo_ray.runs.model_checks import check_policy
    from ecpo_ray.runs.predicting import predict_here
    from ecpo_ray.runs.problems import Problems

    model = folder.locate_model(recipe.model).model_copy(update={"init_adapter": folder.adapter})
    adapter = Adapter.read(folder.adapter)
    if folder.store.is_uri:  # the copy of the adapter belongs on the copy of its base
        adapter.write(folder.adapter, model)
    check_policy(model)
    problems = Problems(task, model)
    posed = [problems.held_out(example) for example in examples]
    if trimmed := sum(one.problem.trimmed for one in posed):
        log.warning("%d of %d prompts were trimmed to fit", trimmed, len(posed))
    return predict_here(task, posed, recipe, sampler_spec(recipe, model), adapter)
