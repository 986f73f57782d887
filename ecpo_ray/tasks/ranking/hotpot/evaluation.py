"""The ranking contract's metrics, with the two-hop evaluator in the verifier's place."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from pydantic import Field

from ecpo_ray.tasks.ranking.assignment import bundle_edges
from ecpo_ray.tasks.ranking.dataset import RankingData
from ecpo_ray.tasks.ranking.evaluation import Answers, Evaluation, evaluate_by
from ecpo_ray.tasks.ranking.hotpot.context import Context
from ecpo_ray.tasks.ranking.hotpot.evaluator import Reading, read_bundle
from ecpo_ray.tasks.ranking.hotpot.skeleton import require_two_hop
from ecpo_ray.tasks.ranking.metrics import checked_metrics
from ecpo_ray.tasks.ranking.validator import Validation, validate
from ecpo_ray.tasks.ranking.verifier import VerifierSettings
from ecpo_ray.tasks.ranking.window import Window

TWO_HOP_NAME = "two-hop"
"""What `--verifier` calls the evaluator."""


class TwoHopSettings(VerifierSettings):
    """It has none of the terms of ECPO eq. 11, so they can have no weight."""

    step_cov_weight: float = Field(0.0, ge=0, le=0)
    role_sat_weight: float = Field(0.0, ge=0, le=0)
    trace_weight: float = Field(0.0, ge=0, le=0)
    prec_weight: float = Field(0.0, ge=0, le=0)
    bad_span_weight: float = Field(0.0, ge=0, le=0)


def evaluate_two_hop(
    data: RankingData, split: str, answers: Answers, settings: VerifierSettings
) -> Evaluation:
    require_two_hop(data, "the two-hop evaluator")
    return evaluate_by(partial(_metrics, data), data, split, answers, settings)


def _metrics(
    data: RankingData,
    window: Window,
    positives: Collection[str],
    answer: Mapping[str, Any] | None,
    settings: VerifierSettings,
) -> dict[str, float]:
    checked, readings = read_answer(data, window, answer, settings)
    edges = [bundle_edges(reading.scores(window.roster), settings) for reading in readings]
    return checked_metrics(window, positives, checked, edges)


def read_answer(
    data: RankingData, window: Window, answer: Mapping[str, Any] | None, settings: VerifierSettings
) -> tuple[Validation, list[Reading]]:
    checked = validate(window, answer, settings.validator_overlap)
    context = Context(window.doc_lengths, data.documents)
    return checked, [read_bundle(context, bundle, settings.overlap) for bundle in checked.bundles]
