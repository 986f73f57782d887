"""The generator actor, and the driver's side of a pool of them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import ray

from actors.models import ShippedModel
from actors.pool import Pool
from ecpo_ray.errors import RunError
from ecpo_ray.policy.adapters import Adapter
from ecpo_ray.policy.distribution import GREEDY, Decoding
from ecpo_ray.policy.sampler import Request, SamplerSpec, open_sampler
from ecpo_ray.policy.settings import Backend
from ecpo_ray.quiet import quieten_libraries
from ecpo_ray.rl.groups import Member
from ecpo_ray.runs.outcomes import Tally

_CALLS_AT_ONCE = {"transformers": 2, "vllm": 32}


class Generator:
    async def start(self, spec: SamplerSpec, model: ShippedModel) -> None:
        quieten_libraries()
        self._sampler = open_sampler(replace(spec, model=model.unpack()))

    async def load(self, adapter: Adapter) -> None:
        await self._sampler.load(adapter)

    async def sample(self, groups: Sequence[Sequence[Request]], decoding: Decoding) -> list[Any]:
        """The digest and tallies, then each group's members as an object of its own."""
        sampled = await self._sampler.sample([r for group in groups for r in group], decoding)
        members = iter(sampled.members)
        drawn = [list(islice(members, len(group))) for group in groups]
        return [(sampled.digest, list(map(Tally.of, drawn))), *drawn]

    async def resample(
        self, members: Sequence[Member], requests: dict[int, Request], decoding: Decoding
    ) -> list[Any]:
        """As `sample`, for one group of which only some members are replaced."""
        sampled = await self._sampler.sample(list(requests.values()), decoding)
        new = dict(zip(requests, sampled.members, strict=True))
        group = [new.get(g, member) for g, member in enumerate(members)]
        return [(sampled.digest, [Tally.of(group)]), group]

    async def answer(self, requests: Sequence[Request]) -> tuple[str, list[str]]:
        sampled = await self._sampler.sample(requests, GREEDY)
        return sampled.digest, [member.answer for member in sampled.members]

    async def close(self) -> None:
        self._sampler.close()


@dataclass(frozen=True)
class Drawn:
    members: Any
    """A reference."""
    tally: Tally
    version: int


class Generators:
    """Checks by its digest that every completion came from an adapter that was current."""

    def __init__(self, pool: Pool, backend: Backend) -> None:
        self.pool = pool
        # A deadline runs from when a call is sent, so a split is not sent all at once.
        self._room = asyncio.Semaphore(_CALLS_AT_ONCE[backend] * len(pool.actors))
        self._published: list[tuple[str, int]] = []
        self._loaded = 0
        """How many of those publications every generator has acknowledged."""

    async def publish(self, adapter: Adapter, version: int) -> None:
        self._published.append((adapter.digest, version))
        await self.pool.call_all("load", ray.put(adapter))
        self._loaded = len(self._published)

    async def sample(self, groups: Sequence[Sequence[Request]], decoding: Decoding) -> list[Drawn]:
        return await self._draw("sample", len(groups), groups, decoding)

    async def resample(
        self, drawn: Drawn, requests: dict[int, Request], decoding: Decoding
    ) -> Drawn:
        (again,) = await self._draw("resample", 1, drawn.members, requests, decoding)
        return replace(again, version=drawn.version)

    async def answers(self, calls: Sequence[Sequence[Request]]) -> list[str]:
        """Greedy answers from the adapter that was published last, in the order of the calls."""
        loaded = self._loaded

        async def answer(call: Sequence[Request]) -> Any:
            async with self._room:
                return await self.pool.call("answer", call)

        replies = await asyncio.gather(*map(answer, calls))
        for digest, _ in replies:
            self._version_of(digest, loaded)
        return [answer for _, answers in replies for answer in answers]

    async def _draw(self, method: str, groups: int, *arguments: object) -> list[Drawn]:
        loaded = self._loaded
        with self.pool.least_busy() as actor:
            call = getattr(actor, method).options(num_returns=1 + groups)
            receipt, *members = call.remote(*arguments)
            digest, tallies = await self.pool.wait(receipt)
        version = self._version_of(digest, loaded)
        return [Drawn(*group, version) for group in zip(members, tallies, strict=True)]

    def _version_of(self, digest: str, loaded: int) -> int:
        current = dict(self._published[loaded - 1 :])
        if digest not in current:
            raise RunError(
                f"a generator sampled from the adapter {digest}, after it had acknowledged "
                f"{self._published[loaded - 1][0]}. It is ignoring updates."
            )
        return current[digest]
