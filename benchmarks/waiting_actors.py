"""The stand-ins that need no torch, so that many of them start quickly."""

import asyncio
import shutil
import time
from dataclasses import dataclass

from actors.calls import Actor
from actors.scorer import Scorer
from actors.verifier import Verifier
from ecpo_ray.policy.adapters import Adapter, stored_digest
from ecpo_ray.scratch import Scratch


@dataclass(frozen=True)
class Costs:
    """Seconds for one group."""

    generator: float = 0
    verifier: float = 0
    learner: float = 0
    real_scorer: bool = True
    adapter_bytes: int = 8


class Waiting:
    costs = Costs()

    def set_costs(self, costs: Costs) -> None:
        self.costs = costs


class WaitingVerifier(Waiting, Verifier):
    """Repeats its first verdict, which fits any group of empty answers."""

    verdict = None

    def verify(self, context, members):
        self.verdict = self.verdict or super().verify(context, members)
        time.sleep(self.costs.verifier)
        return self.verdict


class OptionalScorer(Waiting, Scorer):
    scores = None

    def score(self, *arguments):
        if self.costs.real_scorer or self.scores is None:
            self.scores = super().score(*arguments)
        return self.scores


class Receiver(Actor):
    """Does with an adapter what the vLLM sampler does, short of handing it to an engine."""

    async def start(self, model) -> None:
        self._model, self._scratch = model, Scratch()

    async def load(self, adapter: Adapter) -> None:
        folder = self._scratch.path / "adapter"
        await asyncio.to_thread(adapter.write, folder, self._model)
        if await asyncio.to_thread(stored_digest, folder) != adapter.digest:
            raise ValueError("the adapter changed on its way")
        await asyncio.to_thread(shutil.rmtree, folder)

    async def close(self) -> None:
        self._scratch.remove()
