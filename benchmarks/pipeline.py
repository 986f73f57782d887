"""The real driver and Ray around stand-in stages of fixed, uneven cost.

    python benchmarks/pipeline.py [--json]

Each stage is the slowest in turn. `ratio` is the lowest share of the slowest stage's own rate that
streaming reaches. Lockstep is shown beside it.
"""

import argparse
import json

from spread import shown, spread
from stand_ins import Costs, cluster, groups_per_second

# Seconds a group, in the generator, the verifier and the learner.
CASES = {
    "generator": (0.08, 0.02, 0.04),
    "verifier": (0.04, 0.08, 0.02),
    "learner": (0.04, 0.02, 0.08),
}


def rate(costs: tuple[float, float, float], staleness: int, steps: int) -> float:
    generator, verifier, learner = costs
    settings = [f"task.wait={verifier}", "verifiers.count=1", "rl.groups_per_step=8"]
    settings += [f"rl.max_staleness={staleness}", f"rl.steps={steps}"]
    return groups_per_second(Costs(generator, learner), settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--staleness", type=int, default=1)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    results = {}
    with cluster():
        for name, costs in CASES.items():
            rounds = [
                [rate(costs, staleness, options.steps) for staleness in (options.staleness, 0)]
                for _ in range(options.runs)
            ]
            streaming, lockstep = map(spread, zip(*rounds, strict=True))
            results[name] = {"limit": 1 / max(costs), "streaming": streaming, "lockstep": lockstep}
    ratio = min(case["streaming"]["median"] / case["limit"] for case in results.values())

    if options.json:
        print(json.dumps({"ratio": ratio, **results, "settings": vars(options)}))
        return
    for name, case in results.items():
        rates = f"streaming {shown(case['streaming'])}, lockstep {shown(case['lockstep'])}"
        print(f"slowest {name}: groups/s alone {case['limit']:.3g}, {rates}")
    print(f"ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
