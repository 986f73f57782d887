from pathlib import Path

import pytest

from ecpo_ray.errors import RunError
from ecpo_ray.policy.vllm_launch import engine_arguments
from ecpo_ray.runs.launch import Role, Supply, plan_launch, sampler_spec
from ecpo_ray.runs.recipe_files import load_recipe

LAPTOP = Supply(cpus=2, gpus=0, largest_node_cpus=2)
FOUR_GPUS = Supply(cpus=48, gpus=4, largest_node_cpus=48)


@pytest.mark.parametrize(("staleness", "threads"), [(0, 2), (1, 1)])
def test_two_cores_hold_every_actor_and_are_not_oversubscribed(staleness, threads):
    recipe, _ = load_recipe("smoke", ["verifiers.count=4", f"rl.max_staleness={staleness}"])
    plan = plan_launch(recipe, LAPTOP)
    assert sum(role.count * role.cpus for role in vars(plan).values()) <= 2
    assert plan.generators.threads == plan.learner.threads == threads


def test_the_papers_recipe_takes_each_of_four_gpus_once():
    plan = plan_launch(load_recipe("qwen3-8b")[0], FOUR_GPUS)
    assert plan.generators == plan.learner == Role(count=2, cpus=1, gpus=1, threads=4)
    assert plan.verifiers.gpus == plan.scorer.gpus == 0


def test_too_few_gpus_is_an_error_that_names_need_and_supply():
    with pytest.raises(RunError, match=r"2 generators and 2 learner ranks need 4 GPUs.* has 0"):
        plan_launch(load_recipe("qwen3-8b")[0], LAPTOP)


def test_vllms_settings_for_the_papers_recipe():
    recipe, _ = load_recipe("qwen3-8b", ["rl.max_staleness=2", "model.revision=abc"])
    arguments = engine_arguments(sampler_spec(recipe, recipe.model), Path("/dequantised"))
    expected = {
        "model": "/dequantised",
        "revision": None,
        "tokenizer": "Qwen/Qwen3-8B",
        "tokenizer_revision": "abc",
        "max_lora_rank": 64,
        "max_loras": 4,
        "max_model_len": 4096 + 6144,
        "enable_prefix_caching": True,
        "gpu_memory_utilization": 0.9,
    }
    assert arguments.items() >= expected.items()
    assert "enforce_eager" not in arguments
