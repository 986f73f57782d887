"""What each actor asks of the cluster, as a pure function of the recipe and the supply."""

import math
from dataclasses import dataclass

from ecpo_ray.errors import RunError
from ecpo_ray.policy.sampler import SamplerSpec
from ecpo_ray.policy.settings import ModelSettings
from ecpo_ray.runs.recipe import Recipe


@dataclass(frozen=True)
class Supply:
    cpus: float
    gpus: float
    largest_node_cpus: float


@dataclass(frozen=True)
class Role:
    count: int
    cpus: float
    """Reserved for each actor. Where cores are few, actors share them."""
    gpus: int
    threads: int


@dataclass(frozen=True)
class Plan:
    generators: Role
    verifiers: Role
    scorer: Role
    learner: Role


def plan_launch(recipe: Recipe, supply: Supply) -> Plan:
    generators, ranks = recipe.generators.count, recipe.learner.ranks
    gpus = int(recipe.device == "cuda")
    if gpus * (generators + ranks) > supply.gpus:
        raise RunError(
            f"{generators} generators and {ranks} learner ranks need {generators + ranks} GPUs, "
            f"but the cluster has {supply.gpus:g}. Lower generators.count or learner.ranks, or "
            "set device=cpu."
        )
    actors = generators + ranks + recipe.verifiers.count + 1
    cpus = min(1.0, math.floor(100 * supply.cpus / actors) / 100)

    def threads(count: int) -> int:
        # Oversubscribed OpenMP is many times slower. In lockstep the two roles take turns.
        busy = count if recipe.rl.max_staleness == 0 else generators + ranks
        return max(1, int(min(supply.cpus / busy, supply.largest_node_cpus, 4 if gpus else 64)))

    return Plan(
        generators=Role(generators, cpus, gpus, threads(generators)),
        verifiers=Role(recipe.verifiers.count, cpus, gpus=0, threads=1),
        scorer=Role(1, cpus, gpus=0, threads=1),
        learner=Role(ranks, cpus, gpus, threads(ranks)),
    )


def sampler_spec(recipe: Recipe, model: ModelSettings) -> SamplerSpec:
    return SamplerSpec(
        backend=recipe.generators.backend,
        model=model,
        device=recipe.device,
        live_adapters=recipe.rl.max_staleness + 2,
        gpu_memory_share=recipe.generators.memory_share,
    )
