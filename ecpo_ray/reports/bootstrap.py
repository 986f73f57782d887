"""Percentile intervals from resampling whole clusters of examples (ECPO appendix J.4)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CONFIDENCE = 0.95


class Resampling(NamedTuple):
    draws: int
    seed: int


def cluster_intervals(
    values_NK: NDArray[np.float64], clusters_N: Sequence[str], resampling: Resampling
) -> NDArray[np.float64]:
    """The low and the high end for the mean of each column, as two rows.

    All columns see the same draws, so a column of differences gives a paired interval. A NaN
    leaves an example out of its column. A column with under two clusters gets NaN ends.
    """
    number = {name: c for c, name in enumerate(sorted(set(clusters_N)))}
    cluster_N, count = [number[name] for name in clusters_N], len(number)
    sums_CK, sizes_CK = np.zeros((2, count, values_NK.shape[1]))
    np.add.at(sums_CK, cluster_N, np.nan_to_num(values_NK))
    np.add.at(sizes_CK, cluster_N, ~np.isnan(values_NK))

    rng = np.random.default_rng(resampling.seed)
    means_DK = np.full((resampling.draws, values_NK.shape[1]), np.nan)
    for means_K in means_DK:
        times_C = np.bincount(rng.integers(count, size=count), minlength=count).astype(float)
        sizes_K = times_C @ sizes_CK
        np.divide(times_C @ sums_CK, sizes_K, out=means_K, where=sizes_K > 0)

    ends = np.full((2, values_NK.shape[1]), np.nan)
    if (varies_K := np.count_nonzero(sizes_CK, axis=0) > 1).any():
        tail = (1 - CONFIDENCE) / 2
        ends[:, varies_K] = np.nanquantile(means_DK[:, varies_K], [tail, 1 - tail], axis=0)
    return ends
