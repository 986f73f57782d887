"""Generators side by side, as in the paper's Table 1, with intervals over source groups."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ecpo_ray.reports.bootstrap import Resampling
from ecpo_ray.reports.estimates import Estimates, Scores
from ecpo_ray.reports.pooling import pooled_estimate
from ecpo_ray.tasks.warrants.cases import Case
from ecpo_ray.tasks.warrants.labels import Labelled
from ecpo_ray.tasks.warrants.metrics import family_weights, pooled, tally

MEAN = "mean of the families"


def compare_generators(
    rows: Sequence[Labelled], cases: Mapping[str, Case], resampling: Resampling
) -> Estimates:
    rulings = defaultdict(list)
    for row in rows:
        rulings[row.generator, row.example_id].append(row.ruling(cases[row.example_id]))
    tallies: dict[str, dict[str, dict[str, float]]] = defaultdict(dict)
    for (generator, example), own in rulings.items():
        tallies[generator][example] = tally(cases[example], own)
    methods: dict[str, list[Scores]] = {name: [own] for name, own in tallies.items()}
    clusters = {row.example_id: row.group for row in rows}
    strata = {row.example_id: row.track for row in rows}
    means = {MEAN: family_weights(methods)} if len(methods) > 1 else {}
    return pooled_estimate(methods, pooled, clusters, strata, resampling, means)
