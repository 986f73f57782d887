"""The actors of one role: starting them, choosing the least busy, and waiting with a deadline."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from ecpo_ray.errors import RunError
from ecpo_ray.quiet import quiet_variables
from ecpo_ray.runs.launch import Role
from ecpo_ray.runs.pool_settings import TimeoutSettings

Handle = Any
"""A Ray actor. Its methods are made at run time."""


class Pool:
    def __init__(self, name: str, kind: type, role: Role, timeouts: TimeoutSettings) -> None:
        """Constructors do nothing; each actor's `start` does, so that its error is raised here."""
        self._name, self._timeouts = name, timeouts
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(role.threads))
        remote: Any = ray.remote(kind)
        placed = remote.options(
            num_cpus=role.cpus,
            num_gpus=role.gpus,
            runtime_env={"env_vars": quiet_variables() | threads},
        )
        self.actors: list[Handle] = [placed.remote() for _ in range(role.count)]
        self._calls = [0] * role.count

    @contextmanager
    def least_busy(self) -> Iterator[Handle]:
        chosen = self._calls.index(min(self._calls))
        self._calls[chosen] += 1
        try:
            yield self.actors[chosen]
        finally:
            self._calls[chosen] -= 1

    async def call(self, method: str, *arguments: object) -> Any:
        """On the least busy actor."""
        with self.least_busy() as actor:
            return await self.wait(getattr(actor, method).remote(*arguments))

    async def call_all(self, method: str, *arguments: object) -> list[Any]:
        calls = [getattr(actor, method).remote(*arguments) for actor in self.actors]
        return await self.wait_all(calls, "start" if method == "start" else "call")

    async def wait_all(self, references: list[Any], timeout: str = "call") -> list[Any]:
        return await asyncio.gather(*(self.wait(reference, timeout) for reference in references))

    async def wait(self, reference: Any, timeout: str = "call") -> Any:
        seconds = getattr(self._timeouts, "learn" if timeout == "call" else timeout)
        try:
            return await asyncio.wait_for(reference, seconds)
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else None
            problem = cause if isinstance(cause, RunError) else f"a {self._name} failed: {error}"
            raise RunError(str(problem)) from error
        except TimeoutError:
            raise RunError(
                f"a {self._name} did not answer within timeouts.{timeout} ({seconds:g} s). "
                "`ray status` shows whether it is still waiting for resources."
            ) from None

    def kill(self) -> None:
        for actor in self.actors:
            ray.kill(actor)
