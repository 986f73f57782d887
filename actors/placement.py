"""Reserves a plan's resources, and starts actors on them."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors.calls import Handle
from actors.cluster import live_nodes
from ecpo_ray.errors import RunError
from ecpo_ray.quiet import quiet_variables
from ecpo_ray.runs.launch import Plan, Role, Supply, counted
from ecpo_ray.runs.pool_settings import TimeoutSettings

log = logging.getLogger("ecpo_ray.placement")

_POLL_SECONDS = 0.1
_SECONDS_ON_ONE_MACHINE = 10
_SECONDS_BEFORE_A_NOTICE = 3
_SECONDS_BETWEEN_NOTICES = 60


class Placement:
    """The ranks hold a placement group, as they start all or none, and restart where they were.

    Other actors hold only what they use, so that a pool that shrinks lets its nodes go.
    """

    def __init__(self, plan: Plan, supply: Supply, timeouts: TimeoutSettings) -> None:
        self.plan, self._supply, self._timeouts = plan, supply, timeouts
        self._ranks: PlacementGroup | None = None
        self.waiting_for = ""

    async def reserve(self, only: Role | None = None) -> None:
        """Returns once the whole plan, or its one role, has fitted at the same time."""
        plan, held, trials = self.plan, [], []
        if only in (None, plan.learner):
            self._ranks = _group(plan.learner, self._rank_bundles(), spread=plan.spread)
            held.append((plan.learner, self._ranks))
        try:
            for role in plan.roles[2 if plan.colocated else 1 :]:
                if only in (None, role):
                    trials.append((role, _group(role, [_bundle(role)] * role.count)))
            key = "start" if self._supply.autoscales else "placement"
            await self._await_groups([*held, *trials], key)
        finally:
            for _, trial in trials:
                ray.util.remove_placement_group(trial)

    async def await_ranks(self) -> None:
        """After a node is lost, Ray looks for another place for its ranks."""
        assert self._ranks is not None
        await self._await_groups([(self.plan.learner, self._ranks)], "start")

    def launch(self, role: Role, kind: type, slot: int) -> Handle:
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(role.threads))
        options: dict[str, Any] = {
            "num_cpus": role.cpus,
            "num_gpus": role.gpus,
            "runtime_env": {"env_vars": quiet_variables() | threads},
        }
        if role is self.plan.learner or (role is self.plan.generators and self.plan.colocated):
            assert self._ranks is not None
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(self._ranks, slot)
        else:
            options["label_selector"] = dict(role.labels)
        remote: Any = ray.remote(kind)
        return remote.options(**options).remote()

    def release(self) -> None:
        if self._ranks is not None:
            ray.util.remove_placement_group(self._ranks)

    def supply(self) -> Supply:
        return replace(self._supply, nodes=live_nodes())

    def shortfall(self, role: Role) -> str:
        free = ray.available_resources()
        gpus, cpus = (counted(round(free.get(kind, 0), 2), kind) for kind in ("GPU", "CPU"))
        has = role.supply(self.supply())
        return f"{role}. The cluster has {has}. Other roles and jobs leave {gpus} and {cpus}"

    def _rank_bundles(self) -> list[dict[str, float]]:
        rank, generator = _bundle(self.plan.learner), _bundle(self.plan.generators)
        if self.plan.colocated:
            rank = {resource: rank[resource] + generator[resource] for resource in rank}
        return [rank] * self.plan.learner.count

    async def _await_groups(self, groups: Sequence[tuple[Role, PlacementGroup]], key: str) -> None:
        seconds = getattr(self._timeouts, key)
        if self._supply.private:
            seconds = min(seconds, _SECONDS_ON_ONE_MACHINE)
        notice_due, started = notices(), time.monotonic()
        try:
            while short := [role for role, group in groups if not _is_placed(group)]:
                self.waiting_for = "; ".join(map(str, short))
                if time.monotonic() - started > seconds:
                    raise RunError(self._refusal(short[0], key, seconds))
                if notice_due() and not self._supply.private:
                    whom = "the autoscaler" if self._supply.autoscales else "room"
                    for role in short:
                        log.info("Waiting for %s: %s", whom, self.shortfall(role))
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self.waiting_for = ""

    def _refusal(self, role: Role, key: str, seconds: float) -> str:
        fixes = ["Ask for fewer actors"]
        if role.gpus:
            fixes += ["share GPUs with generators.colocate=true", "set device=cpu"]
        if not self._supply.private:
            fixes += ["add nodes", f"wait longer than timeouts.{key} ({seconds:g} s)"]
        return f"there is no room for {self.shortfall(role)}. {', or '.join(fixes)}."


def notices() -> Callable[[], bool]:
    """Whether it is time to say again what is being waited for."""
    due = time.monotonic() + _SECONDS_BEFORE_A_NOTICE

    def notice_due() -> bool:
        nonlocal due
        if time.monotonic() < due:
            return False
        due = time.monotonic() + _SECONDS_BETWEEN_NOTICES
        return True

    return notice_due


def _bundle(role: Role) -> dict[str, float]:
    return {"CPU": role.cpus} | ({"GPU": role.gpus} if role.gpus else {})


def _group(role: Role, bundles: list[dict[str, float]], spread: bool = False) -> PlacementGroup:
    group: PlacementGroup = ray.util.placement_group(
        bundles,
        strategy="SPREAD" if spread else "PACK",
        bundle_label_selector=[dict(role.labels)] * len(bundles),
    )
    return group


def _is_placed(group: PlacementGroup) -> bool:
    return bool(ray.util.placement_group_table(group)["state"] == "CREATED")
