"""Parsing, validating, scoring and assigning one group: the verifier against its plain twin.

    python benchmarks/verifier.py [--json]

Windows are synthetic, at the paper's size: 10 candidates of 25 events, and four steps. A group is
eight different answers in the paper's JSON, each with a random valid chain for every candidate, so
that they share few bundles. `ratio` is the speed-up; the growth is at ten times the events or the
roster.
"""

import argparse
import gc
import json
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

from spread import shown, spread

from ecpo_ray.tasks.ranking.aligner import AlignerSettings
from ecpo_ray.tasks.ranking.dataset import load_dataset
from ecpo_ray.tasks.ranking.outputs import parse_text
from ecpo_ray.tasks.ranking.rankers import rm_det
from ecpo_ray.tasks.ranking.reward import RewardSettings, evidence_rewards
from ecpo_ray.tasks.ranking.reward_model import RewardModel
from ecpo_ray.tasks.ranking.synthetic import SyntheticSettings, write_synthetic
from ecpo_ray.tasks.ranking.verifier import VerifierSettings
from ecpo_ray.tasks.ranking.window import Window

sys.path.append(str(Path(__file__).parents[1]))
from tests.tasks.ranking import plain_twin

SETTINGS = VerifierSettings()
SIZES = {"paper": (10, 25), "events": (10, 250), "roster": (100, 25)}

Case = tuple[Window, list[str]]


def cases(candidates: int, events: int, windows: int) -> list[Case]:
    sizes = {"candidates": (candidates, candidates), "events": (events, events), "steps": (4, 4)}
    with tempfile.TemporaryDirectory() as folder:
        write_synthetic(
            Path(folder, "data"), SyntheticSettings(train=windows, dev=0, test=0, **sizes)
        )
        made = load_dataset(Path(folder, "data")).split("train")
    model, rng = RewardModel.label_free(AlignerSettings()), Random(0)

    def answer(window: Window) -> str:
        some = {
            name: tuple(event for event in trajectory if rng.random() < 0.6)
            for name, trajectory in window.trajectories.items()
        }
        return json.dumps(rm_det(replace(window, trajectories=some), model, SETTINGS))

    return [(window, [answer(window) for _ in range(8)]) for window in made]


def fast(window: Window, texts: Sequence[str]) -> list[float]:
    rewards = evidence_rewards(window, list(map(parse_text, texts)), SETTINGS, RewardSettings())
    return [reward.cycle for reward in rewards]


def plain(window: Window, texts: Sequence[str]) -> list[float]:
    answers = map(json.loads, texts)
    return [plain_twin.evidence_reward(window, one, SETTINGS, False)["cycle"] for one in answers]


def milliseconds(verify: Callable[[Window, Sequence[str]], object], groups: list[Case]) -> float:
    start = time.perf_counter()
    for group in groups:
        verify(*group)
    return 1000 * (time.perf_counter() - start) / len(groups)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--windows", type=int, default=3)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    groups = {name: cases(*size, options.windows) for name, size in SIZES.items()}
    assert all(fast(*group) == plain(*group) for group in groups["paper"])  # also the warm-up
    gc.freeze()  # or a collection would charge one group for walking every window
    sides = {name: (fast, groups[name]) for name in SIZES} | {"twin": (plain, groups["paper"])}
    rounds = [[milliseconds(*side) for side in sides.values()] for _ in range(options.runs)]
    results = dict(zip(sides, map(spread, zip(*rounds, strict=True)), strict=True))
    relative = {name: results[name]["median"] / results["paper"]["median"] for name in results}

    if options.json:
        growth = {name: relative[name] for name in ("events", "roster")}
        print(json.dumps({"ratio": relative["twin"], "growth": growth, "milliseconds": results}))
        return
    for name, figures in results.items():
        print(f"{name:7}{shown(figures)} ms a group, {relative[name]:.1f} times the paper's size")
    print(f"ratio {relative['twin']:.0f}")


if __name__ == "__main__":
    main()
