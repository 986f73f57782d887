"""The learner actor, one a DeepSpeed rank, and the driver's side of all the ranks."""

import logging
import os
import socket
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import ray

from actors.models import ShippedModel
from actors.pool import Pool
from ecpo_ray.policy.adapters import Adapter
from ecpo_ray.quiet import quieten_libraries
from ecpo_ray.rl.batching import share_between_ranks
from ecpo_ray.rl.groups import Group, Member, Rewards, Sample, Update
from ecpo_ray.rl.settings import RLSettings
from ecpo_ray.runs.outcomes import Outcome
from ecpo_ray.runs.recipe import Recipe
from ecpo_ray.seeds import derive_seed

if TYPE_CHECKING:
    from ecpo_ray.policy.learner import Learner

log = logging.getLogger("ecpo_ray.learner")


class LearnerRank:
    learner: "Learner"

    def rendezvous(self) -> tuple[str, int]:
        with socket.socket() as probe:
            probe.bind(("", 0))
            return ray.util.get_node_ip_address(), probe.getsockname()[1]

    def start(
        self, recipe: Recipe, model: ShippedModel, rank: int, master: tuple[str, int]
    ) -> str | None:
        """Returns why prompts cannot be shared, if they cannot."""
        quieten_libraries()
        os.environ.update(
            RANK=str(rank),
            WORLD_SIZE=str(recipe.learner.ranks),
            LOCAL_RANK="0",  # Ray shows an actor only its own GPU
            MASTER_ADDR=master[0],
            MASTER_PORT=str(master[1]),
            DS_ACCELERATOR=recipe.device,
        )
        from ecpo_ray.policy.learner import Learner
        from ecpo_ray.policy.optimizer import join_ranks

        join_ranks(recipe.device, recipe.timeouts.learn)
        self._rank = rank
        self.learner = Learner(model.unpack(), recipe.learner, recipe.device, recipe.seed)
        return self.learner.logprob_pass.fallback_reason

    def sft_step(self, samples: Sequence[Sample], lr: float, seed: int) -> Update:
        return self.learner.sft_step(samples, lr, derive_seed(seed, self._rank))

    def rl_step(
        self,
        rewards: Sequence[tuple[Rewards, Mapping[str, float]]],
        rl: RLSettings,
        beta: float,
        lr: float,
        *members: Sequence[Member],
    ) -> Update:
        groups = [Group(group, *earned) for group, earned in zip(members, rewards, strict=True)]
        return self.learner.rl_step(groups, rl, beta, lr)

    def begin_rl(self) -> None:
        self.learner.begin_rl()

    def adapter(self) -> Adapter:
        return self.learner.lora.export()

    def load(self, adapter: Adapter) -> None:
        self.learner.load(adapter)

    def state(self) -> bytes | None:
        state = self.learner.state()
        return state if self._rank == 0 else None

    def restore(self, state: bytes) -> None:
        self.learner.restore(state)


class Learners:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.shares_prompts = False

    async def start(self, recipe: Recipe, model: ShippedModel) -> None:
        ranks = self.pool.actors
        master = await self.pool.wait(ranks[0].rendezvous.remote(), "start")
        starts = [rank.start.remote(recipe, model, n, master) for n, rank in enumerate(ranks)]
        fallback, *_ = await self.pool.wait_all(starts, "start")
        if fallback:
            log.warning("warning: the learner takes the slower plain pass, as %s", fallback)
        self.shares_prompts = recipe.learner.shared_prompt and not fallback

    async def sft_step(self, samples: Sequence[Sample], lr: float, seed: int) -> Update:
        shares = self._share(samples, [len(s.prompt) + len(s.completion) for s in samples])
        return await self._step([rank.sft_step.remote(own, lr, seed) for rank, own in shares])

    async def rl_step(
        self, batch: Sequence[Outcome], rl: RLSettings, beta: float, lr: float
    ) -> Update:
        # References are top-level arguments, so Ray takes the tokens straight to each rank.
        return await self._step(
            [
                rank.rl_step.remote(
                    [(g.rewards, g.weights) for g in own], rl, beta, lr, *(g.members for g in own)
                )
                for rank, own in self._share(batch, [group.tally.tokens for group in batch])
            ]
        )

    async def begin_rl(self) -> None:
        await self.pool.call_all("begin_rl")

    async def adapter(self) -> Adapter:
        adapter: Adapter = await self.pool.wait(self.pool.actors[0].adapter.remote())
        return adapter

    async def load(self, adapter: Adapter) -> None:
        await self.pool.call_all("load", ray.put(adapter))

    async def state(self) -> bytes:
        state: bytes = (await self.pool.call_all("state"))[0]
        return state

    async def restore(self, state: bytes) -> None:
        await self.pool.call_all("restore", ray.put(state))

    def _share(self, items: Sequence[Any], costs: Sequence[int]) -> list[tuple[Any, list[Any]]]:
        shares = share_between_ranks(costs, len(self.pool.actors))
        return [
            (rank, [items[position] for position in share])
            for rank, share in zip(self.pool.actors, shares, strict=True)
        ]

    async def _step(self, calls: list[Any]) -> Update:
        update: Update = (await self.pool.wait_all(calls))[0]
        return update
