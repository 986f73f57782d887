"""What each actor asks of the cluster, as a pure function of the recipe and the supply."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ecpo_ray.errors import InputError
from ecpo_ray.policy.sampler import SamplerSpec
from ecpo_ray.policy.settings import ModelSettings
from ecpo_ray.runs.live import ScaleRequest
from ecpo_ray.runs.recipe import Recipe

_SLIVER = 0.01
_THREADS_BESIDE_A_GPU = 4


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float = 0
    labels: Mapping[str, str] = field(default_factory=dict)

    def matches(self, selector: Mapping[str, str]) -> bool:
        """Ray's label selectors: `a` or `in(a,b)`, either of which `!` negates."""
        for key, value in selector.items():
            words = value.removeprefix("!").removeprefix("in(").removesuffix(")").split(",")
            if (self.labels.get(key) in words) == value.startswith("!"):
                return False
        return True


@dataclass(frozen=True)
class Supply:
    nodes: Sequence[Node]
    private: bool = False
    """The job has one machine to itself, and no other will come."""

    @property
    def autoscales(self) -> bool:
        # KubeRay and `ray up` name each node's group.
        return not self.private and any(n.labels.get("ray.io/node-group") for n in self.nodes)

    def matching(self, selector: Mapping[str, str]) -> list[Node]:
        return [node for node in self.nodes if node.matches(selector)]


@dataclass(frozen=True)
class Role:
    name: str
    count: int
    cpus: float
    """Reserved for each actor. Where cores are few, actors share them."""
    gpus: float
    threads: int
    labels: Mapping[str, str]

    def __str__(self) -> str:
        gpus = f"{counted(self.gpus, 'GPU')} and " if self.gpus else ""
        each = " each" if self.count > 1 else ""
        labels = ", ".join(f"{key}={value}" for key, value in self.labels.items())
        where = f", on nodes labelled {labels}" if labels else ""
        needs = f"{gpus}{counted(self.cpus, 'CPU')}{each}{where}"
        return f"{counted(self.count, self.name)} with {needs}"

    def supply(self, supply: Supply) -> str:
        nodes = supply.matching(self.labels)
        kind = "such node" if self.labels else "node"
        gpus, cpus = sum(node.gpus for node in nodes), sum(node.cpus for node in nodes)
        total = f"{counted(len(nodes), kind)}, {counted(gpus, 'GPU')} and {counted(cpus, 'CPU')}"
        if self.gpus > 1 and nodes:
            total += f", with at most {counted(max(n.gpus for n in nodes), 'GPU')} on one node"
        return total


@dataclass(frozen=True)
class Plan:
    generators: Role
    verifiers: Role
    scorer: Role
    learner: Role
    colocated: bool
    """Generator n has the place, and the GPU, of learner rank n."""
    spread: bool

    @property
    def roles(self) -> list[Role]:
        return [self.learner, self.generators, self.scorer, self.verifiers]

    def __str__(self) -> str:
        gpus = sum(role.count * role.gpus for role in self.roles)
        lines = {role.name: f"  {role}" for role in self.roles}
        if self.learner.count > 1:
            how = "spread over the nodes" if self.spread else "on as few nodes as hold them"
            lines[self.learner.name] += f", {how}"
        if self.colocated:
            lines[self.generators.name] += ", beside a learner rank"
            gpus = self.learner.count * math.ceil(self.learner.gpus) + self.scorer.gpus
        return "\n".join([f"Placement, on {counted(gpus, 'GPU')} in all:", *lines.values()])


def check_placement(recipe: Recipe) -> None:
    generators = recipe.generators
    if generators.colocate and generators.tensor_parallel > 1:
        problem = "a generator that is split over GPUs cannot be colocated; set one of the two"
        raise InputError(problem, field="generators.tensor_parallel")
    if problem := _too_many_to_colocate(recipe, generators.count):
        raise InputError(problem, field="generators.count")


def scale_refusal(recipe: Recipe, request: ScaleRequest, supply: Supply) -> str:
    """Why a running job will not take these sizes; empty if it will."""
    generators, rl = request.generators or 0, recipe.rl
    under_way = rl.most_under_way
    if max(generators, request.verifiers[0] if request.verifiers else 0) > under_way:
        return f"at most {under_way} groups are ever under way, so more actors would be idle"
    if recipe.device == "cuda" and not (recipe.generators.colocate or supply.autoscales):
        needed = recipe.learner.ranks + generators * recipe.generators.tensor_parallel
        needed += recipe.scorer_gpus
        if generators and needed > (gpus := sum(node.gpus for node in supply.nodes)):
            return f"that takes {needed} GPUs with the learner's, and the cluster has {gpus:g}"
    return _too_many_to_colocate(recipe, generators)


def _too_many_to_colocate(recipe: Recipe, count: int) -> str:
    if recipe.generators.colocate and count > (ranks := recipe.learner.ranks):
        return f"each colocated generator needs a learner rank, and learner.ranks is {ranks}"
    return ""


def plan_launch(recipe: Recipe, supply: Supply | None = None) -> Plan:
    """Without a supply, for a cluster that has room."""
    generators, verifiers, learner = recipe.generators, recipe.verifiers, recipe.learner
    generator_labels = learner.node_labels if generators.colocate else generators.node_labels
    crowd = [
        (generator_labels, generators.count),
        (verifiers.node_labels, verifiers.most),
        (recipe.scorer.node_labels, 1),
        (learner.node_labels, learner.ranks),
    ]

    def with_model(name: str, count: int, width: int, labels: Mapping[str, str]) -> Role:
        gpus = 0 if recipe.device == "cpu" else 0.5 if generators.colocate else width
        # Oversubscribed OpenMP is many times slower. In lockstep the two roles take turns.
        busy = count if recipe.rl.max_staleness == 0 else generators.count + learner.ranks
        cores = [node.cpus for node in supply.matching(labels)] if supply else []
        threads = _THREADS_BESIDE_A_GPU if gpus else min(sum(cores) / busy, max([0, *cores]), 64)
        return Role(name, count, _cpus(labels, crowd, supply), gpus, max(1, int(threads)), labels)

    def on_cpus(name: str, count: int, cpus: float | None, labels: Mapping[str, str]) -> Role:
        cpus = cpus or _cpus(labels, crowd, supply)
        return Role(name, count, cpus, 0, max(1, int(cpus)), labels)

    return Plan(
        with_model("generator", generators.count, generators.tensor_parallel, generator_labels),
        on_cpus("verifier", verifiers.count, verifiers.cpus, verifiers.node_labels),
        replace(on_cpus("scorer", 1, None, recipe.scorer.node_labels), gpus=recipe.scorer_gpus),
        with_model("learner rank", learner.ranks, 1, learner.node_labels),
        colocated=generators.colocate,
        spread=learner.placement == "spread",
    )


def _cpus(
    labels: Mapping[str, str], crowd: Sequence[tuple[Mapping[str, str], int]], supply: Supply | None
) -> float:
    """A whole core, unless a cluster that cannot grow has fewer than the actors that want them."""
    if supply is None or supply.autoscales:
        return 1
    if supply.private:
        return _SLIVER
    nodes = supply.matching(labels)
    cores = sum(node.cpus for node in nodes)
    actors = sum(count for theirs, count in crowd if any(node.matches(theirs) for node in nodes))
    if cores >= actors or not cores:
        return 1
    # Ray fills a node halfway before it takes the next. The other half is left for `ecpo scale`.
    return max(_SLIVER, math.floor(50 * cores / actors) / 100)


def sampler_spec(recipe: Recipe, model: ModelSettings) -> SamplerSpec:
    return SamplerSpec(
        backend=recipe.generators.backend,
        model=model,
        device=recipe.device,
        live_adapters=recipe.rl.max_staleness + 2,
        gpu_memory_share=recipe.generators.memory_share,
        tensor_parallel=recipe.generators.tensor_parallel,
        colocated=recipe.generators.colocate,
    )


def counted(number: float, noun: str) -> str:
    return f"{number:g} {noun}{'' if 0 < number <= 1 else 's'}"
