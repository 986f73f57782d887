"""What one train window teaches the reward model (ECPO appendix A.11)."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from random import Random

from ecpo_ray.tasks.ranking.aligner import AlignerSettings, align
from ecpo_ray.tasks.ranking.features import Features, features
from ecpo_ray.tasks.ranking.perturbations import PERTURBATIONS
from ecpo_ray.tasks.ranking.window import Window


@dataclass(frozen=True, slots=True)
class ComparisonSet:
    members: list[Features]
    """The roster, then the perturbed negatives."""
    roster_size: int
    positives: list[int]
    pairs: list[tuple[int, int]]
    """The better member, then the worse."""

    def rows(self, names: Sequence[str]) -> list[list[float]]:
        return [[getattr(phi, name) for name in names] for phi in self.members]


def roster_features(window: Window, aligner: AlignerSettings) -> list[Features]:
    skeleton = window.skeleton
    return [
        features(skeleton, candidate, trajectory, align(skeleton, candidate, trajectory, aligner))
        for candidate, trajectory in window.trajectories.items()
    ]


def comparison_set(
    window: Window,
    positive_ids: Collection[str],
    aligner: AlignerSettings,
    *,
    perturbations: int,
    hard_negatives: int,
    rng: Random,
) -> ComparisonSet:
    roster, members = window.roster, roster_features(window, aligner)
    positives = [c for c, candidate in enumerate(roster) if candidate in positive_ids]
    negatives = [c for c, candidate in enumerate(roster) if candidate not in positive_ids]
    negatives.sort(key=lambda c: -members[c].alignment_score)

    pairs = []
    for positive in positives:
        better = members[positive]
        # Where the extractor lost a positive's evidence, no feature can explain a preference.
        weaker = [c for c in negatives if members[c].alignment_score < better.alignment_score]
        pairs += [(positive, c) for c in weaker[:hard_negatives]]
        for spoilt in _perturbed(window, roster[positive], aligner, perturbations, rng):
            if _fit(spoilt) < _fit(better):  # a spare event may have taken the spoilt one's place
                pairs.append((positive, len(members)))
                members.append(spoilt)
    return ComparisonSet(members, len(roster), positives, pairs)


def _perturbed(
    window: Window, candidate: str, aligner: AlignerSettings, count: int, rng: Random
) -> Iterator[Features]:
    skeleton = window.skeleton
    positions = align(skeleton, candidate, window.trajectories[candidate], aligner).positions
    matched = [t for t in positions if t is not None]
    kinds = cycle(rng.sample(PERTURBATIONS, len(PERTURBATIONS)))
    for perturb in islice(kinds, count if matched else 0):
        spoilt = perturb(window, candidate, rng.choice(matched), rng)
        yield features(skeleton, candidate, spoilt, align(skeleton, candidate, spoilt, aligner))


def _fit(phi: Features) -> tuple[float, ...]:
    return phi.hits, phi.complete_steps, -phi.arg_viol, phi.role_sat
