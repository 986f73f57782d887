"""All the actors of a run: started together, and never left behind."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from actors.generator import Generator, Generators
from actors.learner import LearnerRank, Learners
from actors.models import ShippedModel
from actors.pool import Pool
from actors.scorer import Scorer
from actors.verifier import Verifier
from ecpo_ray.errors import RunError
from ecpo_ray.runs.launch import Plan, Role, sampler_spec
from ecpo_ray.runs.preflight import Job

_CLOSE_SECONDS = 15


@dataclass(frozen=True)
class Team:
    generators: Generators
    verifiers: Pool
    scorer: Pool
    learner: Learners


@asynccontextmanager
async def assembled(job: Job, plan: Plan) -> AsyncIterator[Team]:
    recipe, model = job.recipe, ShippedModel.of(job)
    with ExitStack() as cleanup:

        def pool(name: str, kind: type, role: Role) -> Pool:
            started = Pool(name, kind, role, recipe.timeouts)
            cleanup.callback(started.kill)
            return started

        team = Team(
            Generators(pool("generator", Generator, plan.generators), recipe.generators.backend),
            pool("verifier", Verifier, plan.verifiers),
            pool("scorer", Scorer, plan.scorer),
            Learners(pool("learner rank", LearnerRank, plan.learner)),
        )
        await asyncio.gather(
            team.generators.pool.call_all("start", sampler_spec(recipe, job.model), model),
            team.verifiers.call_all("start", job.task.verifier()),
            team.scorer.call_all("start", job.task.scorer(), recipe.scorer.classifier),
            team.learner.start(recipe, model),
        )
        try:
            yield team
        finally:
            # vLLM has processes and files of its own to clear away.
            with suppress(RunError, TimeoutError):
                await asyncio.wait_for(team.generators.pool.call_all("close"), _CLOSE_SECONDS)
