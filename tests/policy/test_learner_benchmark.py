import json
import os
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, packages_distributions, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
WITHOUT = """
import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
runpy.run_path("benchmarks/learner.py", run_name="__main__")
"""


def installed_with(*names):
    found, waiting = set(), list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) in found:
            continue
        found.add(name)
        try:
            needs = map(Requirement, requires(name) or [])
        except PackageNotFoundError:
            continue
        waiting += [r.name for r in needs if not r.marker or r.marker.evaluate({"extra": ""})]
    return found


@pytest.mark.slow
def test_it_needs_only_torch_transformers_and_peft():
    kept = installed_with("torch", "transformers", "peft") | {"ecpo-ray"}
    kept.discard("pydantic")  # only some versions of Typer bring it
    hidden = [
        module
        for module, owners in packages_distributions().items()
        if not kept & set(map(canonicalize_name, owners))
    ]
    assert {"pydantic", "ray", "xgrammar"} <= set(hidden)
    sizes = ["--shape=small", "--prompt=64", "--completion=4", "--group=4", "--runs=1"]
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT, " ".join(hidden), *sizes, "--dtype=float32", "--json"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(ROOT / "benchmarks")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    (case,) = json.loads(done.stdout)["cases"]
    # 4 x 67 tokens against 63 + 4 x 4, less what the output layer costs on both sides.
    assert 3 < case["flop_limit"] < 268 / 79
