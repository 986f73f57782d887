import json
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from ecpo_ray.runs.opening import opened_run
from tests.toy import toy_recipe


@pytest.fixture(scope="module")
def cluster():
    """A private cluster, which the runs then find and join."""
    from actors.cluster import connected

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ADDRESS", "local")
        with connected():
            yield


@pytest.fixture(scope="module")
def train(cluster, model_folder):
    """Trains the toy task in a folder, and returns what the run left there."""
    from actors import driver

    def train(folder, *overrides):
        with opened_run(toy_recipe(folder, model_folder), overrides) as opened:
            summary = driver.train(opened.prepare(), opened.folder, opened.checkpoint)
        lines = list(map(json.loads, opened.folder.metrics.read_text().splitlines()))
        return SimpleNamespace(
            folder=opened.folder,
            summary=summary,
            lines=lines,
            rl=[line for line in lines if line["stage"] == "rl"],
            rollouts=pq.read_table(opened.folder.rollouts).to_pylist(),
        )

    return train
