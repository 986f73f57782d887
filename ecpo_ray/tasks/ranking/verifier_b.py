"""Verifier-B (ECPO appendix K.1): another span rule, three terms, and a calibration of its own."""

import logging
from collections.abc import Iterator, Sequence
from itertools import product
from random import Random
from typing import NamedTuple

import numpy as np
from pydantic import Field

from ecpo_ray.seeds import derive_seed
from ecpo_ray.tasks.ranking import corruptions
from ecpo_ray.tasks.ranking.aligner import AlignerSettings, align
from ecpo_ray.tasks.ranking.assignment import TOLERANCE
from ecpo_ray.tasks.ranking.evidence import bundle_of, chain_at
from ecpo_ray.tasks.ranking.outputs import Bundle
from ecpo_ray.tasks.ranking.overlap import Intervals
from ecpo_ray.tasks.ranking.span_index import SpanIndex
from ecpo_ray.tasks.ranking.verifier import Verifier, VerifierSettings
from ecpo_ray.tasks.ranking.window import Window

log = logging.getLogger(__name__)

_CORRUPTIONS = (
    corruptions.random_spans,
    corruptions.random_documents,
    corruptions.wrong_roles,
    corruptions.wrong_stage,
    corruptions.same_candidate_random,
    corruptions.key_step_deleted,
    corruptions.padded,
)
_ENOUGH_CORRUPT_BUNDLES = 12_000
_LIMITS = [n / 20 for n in range(1, 21)]
"""What the threshold and the margin may each be."""


class VerifierBSettings(VerifierSettings):
    """Table 22. `overlap` is the share of a citation that an event's span must exceed."""

    step_cov_weight: float = Field(0.45, ge=0, le=100)
    role_sat_weight: float = Field(0.0, ge=0, le=0)
    trace_weight: float = Field(0.35, ge=0, le=100)
    prec_weight: float = Field(0.0, ge=0, le=0)
    bad_span_weight: float = Field(0.20, ge=0, le=100)

    def span_index(self, window: Window) -> SpanIndex:
        return SpanIndex(window, self.overlap, Intervals.covering)


class _Standing(NamedTuple):
    """How a bundle does for the candidate that it was made for."""

    score: float
    lead: float


def calibrate(train: Sequence[Window]) -> VerifierBSettings:
    """The threshold and margin that best tell whole chains from spoilt copies of them.

    A Window holds no label, so none is read. Ties go to the pair nearest to the paper's.
    """
    paper = VerifierBSettings()
    sound, corrupt = _standings(train, paper)
    if not (sound and corrupt):
        log.warning("No whole chain in a train split, so Verifier-B has the paper's thresholds.")
        return paper
    sound_N2, corrupt_N2 = np.array(sound), np.array(corrupt)

    def rates(limits: tuple[float, float]) -> tuple[float, float]:
        floor_2 = np.array(limits) - TOLERANCE
        accepted, missed = ((x >= floor_2).all(axis=1).mean() for x in (sound_N2, corrupt_N2))
        return accepted, 1 - missed

    def merit(limits: tuple[float, float]) -> tuple[float, float]:
        distance = abs(limits[0] - paper.threshold) + abs(limits[1] - paper.margin)
        return round(sum(rates(limits)), 12), -round(distance, 9)

    threshold, margin = max(product(_LIMITS, _LIMITS), key=merit)
    accepted, rejected = rates((threshold, margin))
    log.info(
        f"Verifier-B has threshold {threshold:.2f} and margin {margin:.2f}. On the train split it "
        f"accepts {accepted:.0%} of {len(sound)} whole chains, and rejects {rejected:.0%} of "
        f"{len(corrupt)} spoilt copies."
    )
    return VerifierBSettings(threshold=threshold, margin=margin)


def _standings(
    train: Sequence[Window], settings: VerifierBSettings
) -> tuple[list[_Standing], list[_Standing]]:
    """Of sound bundles, and of corrupt ones."""
    sound: list[_Standing] = []
    corrupt: list[_Standing] = []
    for window in sorted(train, key=lambda window: derive_seed("calibration", window.window_id)):
        verifier = Verifier(window, settings)
        for c, candidate, bundle in _whole_chains(window):
            rng = Random(derive_seed("corruptions", window.window_id, candidate))
            copies = (corruption(window, candidate, bundle, rng) for corruption in _CORRUPTIONS)
            sound.append(_standing(verifier, bundle, c))
            corrupt += [_standing(verifier, copy, c) for copy in copies if copy != bundle]
        if len(corrupt) >= _ENOUGH_CORRUPT_BUNDLES:
            break
    return sound, corrupt


def _whole_chains(window: Window) -> Iterator[tuple[int, str, Bundle]]:
    """The aligned evidence of each candidate that takes every step, in its key role."""
    skeleton, aligner = window.skeleton, AlignerSettings()
    for c, (candidate, trajectory) in enumerate(window.trajectories.items()):
        if len(trajectory) >= len(skeleton.steps):
            positions = align(skeleton, candidate, trajectory, aligner).positions
            bundle = bundle_of(chain_at(window, candidate, positions))
            # A trigger has no role, so a step without a key role needs only its trigger.
            if all(
                any(citation.role == step.key_role for citation in cited)
                for step, cited in zip(skeleton.steps, bundle, strict=True)
            ):
                yield c, candidate, bundle


def _standing(verifier: Verifier, bundle: Bundle, c: int) -> _Standing:
    others = list(verifier.verify(bundle).scores)
    score = others.pop(c)
    return _Standing(score, score - max(others, default=0.0))
