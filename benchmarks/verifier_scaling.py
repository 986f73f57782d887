"""Throughput with 1 to 16 actors of a stand-in verifier that waits, on the real driver and Ray.

    python benchmarks/verifier_scaling.py [--json]

`ratio` is the largest pool's rate as a share of one actor's rate times its size.
"""

import argparse
import json

from spread import shown, spread
from stand_ins import Costs, cluster, groups_per_second


def rate(count: int, wait: float) -> float:
    settings = [f"task.wait={wait}", f"verifiers.count={count}", "rl.max_staleness=1"]
    return groups_per_second(Costs(), [*settings, f"rl.groups_per_step={2 * count}", "rl.steps=10"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--counts", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--wait", type=float, default=0.25, help="seconds a group")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    counts = sorted({1, *options.counts})
    with cluster():
        rounds = [[rate(count, options.wait) for count in counts] for _ in range(options.runs)]
    results = dict(zip(counts, map(spread, zip(*rounds, strict=True)), strict=True))
    linear = {count: results[count]["median"] / (count * results[1]["median"]) for count in counts}
    ratio = linear[counts[-1]]

    if options.json:
        print(json.dumps({"ratio": ratio, "groups_per_s": results, "settings": vars(options)}))
        return
    for count in counts:
        print(
            f"{count:3} verifiers: {shown(results[count])} groups/s, {linear[count]:.0%} of linear"
        )
    print(f"ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
