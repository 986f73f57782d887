"""Turns groups that finish in any order into batches of bounded staleness."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from ecpo_ray.errors import RunError
from ecpo_ray.rl.settings import RLSettings


class Finished(Protocol):
    """What the stream needs to know of a group that has its rewards."""

    @property
    def version(self) -> int: ...

    @property
    def tied(self) -> bool: ...


G = TypeVar("G", bound=Finished)


@dataclass(frozen=True)
class Position:
    """A place in the endless order of examples, from which a stream can go on."""

    next: int = 0
    unfinished: tuple[int, ...] = ()
    """Admitted before `next`, but neither trained on nor dropped."""


class GroupStream(Generic[G]):
    """Bounds staleness twice: by admitting few groups ahead, and by dropping late ones.

    `launch` starts the groups with the given indices in the order of examples. `version` gives
    the number of updates that the learner has made.
    """

    def __init__(
        self,
        launch: Callable[[Sequence[int]], Sequence[Awaitable[G]]],
        version: Callable[[], int],
        settings: RLSettings,
        position: Position,
    ) -> None:
        self._launch, self._version, self._settings = launch, version, settings
        self._next, self._redo = position.next, list(position.unfinished)
        self._in_flight: dict[int, asyncio.Future[G]] = {}
        self._ready: dict[int, G] = {}
        self.dropped = Counter[str]()
        """Groups dropped while the latest batch filled, by reason: `stale` or `tied`."""

    @property
    def position(self) -> Position:
        return Position(self._next, tuple(sorted([*self._redo, *self._in_flight, *self._ready])))

    async def batches(self, count: int) -> AsyncGenerator[list[G], None]:
        """Asking for a batch says that the update from the one before has been published."""
        try:
            for remaining in range(count, 0, -1):
                yield await self._fill(ahead=min(self._settings.max_staleness + 1, remaining))
        finally:
            for future in self._in_flight.values():
                future.cancel()
            await asyncio.gather(*self._in_flight.values(), return_exceptions=True)

    async def _fill(self, ahead: int) -> list[G]:
        size = self._settings.groups_per_step
        self.dropped.clear()
        while True:
            self._collect()
            self._admit(ahead * size - len(self._in_flight) - len(self._ready))
            if len(self._ready) >= size:
                return [self._ready.pop(index) for index in sorted(self._ready)[:size]]
            # Lockstep replaces dropped groups in whole rounds, so that timing changes nothing.
            lockstep = self._settings.max_staleness == 0
            await asyncio.wait(
                self._in_flight.values(),
                return_when=asyncio.FIRST_EXCEPTION if lockstep else asyncio.FIRST_COMPLETED,
            )

    def _admit(self, count: int) -> None:
        if count <= 0:
            return
        redone, self._redo = self._redo[:count], self._redo[count:]
        fresh = range(self._next, self._next + count - len(redone))
        self._next = fresh.stop
        indices = [*redone, *fresh]
        for index, group in zip(indices, self._launch(indices), strict=True):
            self._in_flight[index] = asyncio.ensure_future(group)

    def _collect(self) -> None:
        settings = self._settings
        for index, future in list(self._in_flight.items()):
            if future.done():
                self._ready[index] = future.result()
                del self._in_flight[index]

        for index, group in list(self._ready.items()):
            stale = self._version() - group.version > settings.max_staleness
            if stale or (settings.dynamic_sampling and group.tied):
                self.dropped["stale" if stale else "tied"] += 1
                del self._ready[index]

        if self.dropped["tied"] > settings.dynamic_sampling_cap * settings.groups_per_step:
            raise RunError(
                f"dynamic sampling discarded {self.dropped['tied']} groups in one step because "
                "all their completions had the same reward. The policy solves every example or "
                "none, or the reward is constant: check the rollouts, or raise "
                "rl.temperature or rl.dynamic_sampling_cap."
            )
