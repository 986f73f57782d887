"""A reward model's training on a cluster: learner ranks alone."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

import ray

from actors.calls import ActorFailed
from actors.cluster import connected
from actors.learner import LearnerRank
from actors.models import ShippedModel
from actors.placement import Placement
from actors.ranks import Learners
from ecpo_ray.errors import RunError
from ecpo_ray.policy.reward_model import Target
from ecpo_ray.reports.progress import stage_progress
from ecpo_ray.rl.groups import Sample, Update
from ecpo_ray.rl.schedule import learning_rate
from ecpo_ray.runs.launch import Supply, plan_launch
from ecpo_ray.runs.reward_fitting import Fitting
from ecpo_ray.seeds import derive_seed

if TYPE_CHECKING:
    from ecpo_ray.policy.reward_learner import RewardLearner

Item = TypeVar("Item")


class RewardRank(LearnerRank):
    learner: "RewardLearner"
    learner_class = "ecpo_ray.policy.reward_learner:RewardLearner"

    def fit_step(self, shares: Sequence[Sequence[Target]], lr: float, seed: int) -> Update:
        return self.learner.fit_step(shares[self._rank], lr, derive_seed(seed, self._rank))

    def scores(self, shares: Sequence[Sequence[Sample]]) -> list[float]:
        return self.learner.scores(shares[self._rank])


def fit(job: Fitting) -> None:
    with connected() as supply:
        asyncio.run(_on_ranks(job, supply))


async def _on_ranks(job: Fitting, supply: Supply) -> None:
    plan = plan_launch(job.recipe, supply)
    placement = Placement(plan, supply, job.recipe.timeouts)
    learner = Learners(placement, job.recipe, ray.put(ShippedModel(job.model, {})), RewardRank)
    try:
        await placement.reserve(only=plan.learner)
        await learner.start_first()
        if job.learner_state is not None:
            await learner.restore(job.learner_state)
        await _fit(job, learner)
    except ActorFailed as failure:
        raise RunError(f"{failure}. The same command goes on from the last checkpoint") from None
    finally:
        await learner.close()
        placement.release()


async def _fit(job: Fitting, learner: Learners) -> None:
    recipe, progress, ranks = job.recipe, job.progress, job.recipe.learner.ranks
    dev = _shares([target.sample for target in job.dev], ranks)
    with stage_progress("fitting", progress.step, job.steps) as show:
        for batch in job.batches()[progress.step :]:
            step = progress.step = progress.step + 1
            lr, seed = learning_rate(step, job.steps, recipe.sft), derive_seed(recipe.seed, step)
            update, *_ = await learner.call_all("fit_step", _shares(batch, ranks), lr, seed)
            if not update.applied:
                raise RunError(f"step {step} has no finite gradient; lower sft.lr")
            job.log("fit", {**update.metrics, "lr": lr})
            show(step, {"loss": update.metrics["loss"]})
            if step % recipe.eval.every == 0 or step == job.steps:
                scores = await learner.call_all("scores", ray.put(dev))
                job.validate([score for own in scores for score in own], await learner.adapter())
            if step % recipe.checkpoint.every == 0 or step == job.steps:
                job.save(await learner.state())


def _shares(items: Sequence[Item], ranks: int) -> list[Sequence[Item]]:
    """Neighbours stay together, since they may have one prompt."""
    return [items[len(items) * n // ranks : len(items) * (n + 1) // ranks] for n in range(ranks)]
