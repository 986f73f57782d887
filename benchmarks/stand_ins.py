"""Stages that only wait, for measuring the real driver, pools and Ray around them."""

import asyncio
import json
import logging
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import harmonic_mean
from unittest.mock import patch

import numpy as np

from actors import driver, ranks, team
from actors.cluster import connected
from actors.generator import Generator
from actors.learner import LearnerRank
from ecpo_ray.policy.adapters import Adapter
from ecpo_ray.policy.sampler import Sampled
from ecpo_ray.quiet import quieten_libraries
from ecpo_ray.rl.groups import Member, Sample, Update
from ecpo_ray.runs.opening import opened_run

WARM_UP_STEPS = 3
_COMPLETION = tuple(range(40))


@dataclass(frozen=True)
class Costs:
    """Seconds for one group. The verifier's is the task's `wait`."""

    generator: float = 0
    learner: float = 0


class WaitingSampler:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._turn = seconds, asyncio.Lock()

    async def load(self, adapter: Adapter) -> None:
        self._digest = adapter.digest

    async def sample(self, requests, decoding) -> Sampled:
        async with self._turn:
            digest = self._digest
            await asyncio.sleep(self._seconds)
        logprobs = np.zeros(len(_COMPLETION), np.float32)
        drawn = [Member(Sample(r.prompt, _COMPLETION), logprobs, False, "") for r in requests]
        return Sampled(drawn, digest)

    def close(self) -> None:
        pass


def waiting_actors(costs: Costs) -> tuple[type, type]:
    class WaitingGenerator(Generator):
        async def start(self, spec, model) -> None:
            self._sampler = WaitingSampler(costs.generator)

    class WaitingRank(LearnerRank):
        updates = 0

        def start(self, *arguments) -> None:
            pass

        def begin_rl(self) -> None:
            pass

        def rl_step(self, rl, beta, lr) -> Update:
            time.sleep(costs.learner * len(self._groups))
            self.updates += 1
            return Update(applied=True)

        def adapter(self) -> Adapter:
            return Adapter(str(self.updates).encode())

        def state(self) -> bytes:
            return b""

    return WaitingGenerator, WaitingRank


@contextmanager
def cluster() -> Iterator[None]:
    """One for all of a benchmark's runs."""
    quieten_libraries()
    logging.getLogger("ecpo_ray").setLevel(logging.ERROR)
    with connected() as supply:

        @contextmanager
        def same() -> Iterator[object]:
            yield supply

        with patch.object(driver, "connected", same):
            yield


def groups_per_second(costs: Costs, settings: Sequence[str]) -> float:
    """Over one whole run of `smoke` with these settings, after its first steps."""
    generator, rank = waiting_actors(costs)
    rarely = [f"{key}.every=1000000" for key in ("eval", "checkpoint", "rollouts")]
    fixed = ["task.name=waiting_task:WaitingTask", "sft.steps=0", "generators.groups_per_call=1"]
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(team, "Generator", generator),
        patch.object(ranks, "LearnerRank", rank),
        # As many calls at once as vLLM takes.
        patch.dict(team.CALLS_AT_ONCE, transformers=team.CALLS_AT_ONCE["vllm"]),
    ):
        with opened_run("smoke", [f"run_dir={folder}", *fixed, *rarely, *settings]) as run:
            driver.train(run.prepare(), run.folder, run.checkpoint)
            ahead = run.recipe.rl.max_staleness
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        rates = [line["groups_per_s"] for line in lines if line["stage"] == "rl"]
    # The last steps only empty the pipeline.
    return harmonic_mean(rates[WARM_UP_STEPS : len(rates) - ahead])
