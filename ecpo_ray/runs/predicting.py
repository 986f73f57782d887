"""Greedy predictions from a policy: one decode an example, with no retry and no repair."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch

from ecpo_ray.policy.adapters import Adapter
from ecpo_ray.policy.distribution import GREEDY
from ecpo_ray.policy.sampler import Request, SamplerSpec, open_sampler
from ecpo_ray.runs.problems import Posed
from ecpo_ray.runs.recipe import Recipe
from ecpo_ray.tasks.protocol import Prediction, Task

log = logging.getLogger(__name__)

Answers = Callable[[Sequence[Sequence[Request]]], Awaitable[list[str]]]
"""From the requests of several calls to all their answers, in order."""


async def predict(
    task: Task[Any], posed: Sequence[Posed], recipe: Recipe, answers: Answers
) -> list[Prediction]:
    # As many completions a call as in training, and of like length, so that little is padding.
    size = recipe.generators.groups_per_call * recipe.rl.group_size
    order = sorted(range(len(posed)), key=lambda n: len(posed[n].prompts[0]))
    requests = [posed[n].requests()[0] for n in order]
    calls = [requests[first : first + size] for first in range(0, len(requests), size)]
    answered = dict(zip(order, await answers(calls), strict=True))
    return [task.prediction(one.problem, answered[n]) for n, one in enumerate(posed)]


def predict_here(
    task: Task[Any], posed: Sequence[Posed], recipe: Recipe, spec: SamplerSpec, adapter: Adapter
) -> list[Prediction]:
    """In this process, with no Ray: on the run's device and sampler if this machine has them."""
    no_gpu = spec.device == "cuda" and not torch.cuda.is_available()
    if no_gpu or (spec.backend == "vllm" and find_spec("vllm") is None):
        spec = replace(spec, device="cpu" if no_gpu else spec.device, backend="transformers")
        log.warning("warning: this machine differs, so transformers samples, on %s", spec.device)

    async def answers(calls: Sequence[Sequence[Request]]) -> list[str]:
        with closing(open_sampler(spec)) as sampler:
            await sampler.load(adapter)
            replies = await asyncio.gather(*(sampler.sample(call, GREEDY) for call in calls))
        return [member.answer for reply in replies for member in reply.members]

    return asyncio.run(predict(task, posed, recipe, answers))
