"""Has the product write a sample of each stored format, for a release that changes one.

    python -m tests.formats.write /runs/v2 && cp -r /runs/v2 tests/formats

A run records where it was written, so choose a path that may be published. Old samples stay.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from tests.cli.commands import ecpo
from tests.releases import casie_release
from tests.tasks.extraction.worked import release
from tests.tasks.warrants.worked import doors, responses

SMALL = [
    *("task.synthetic.train=20", "task.synthetic.dev=3", "task.synthetic.test=3"),
    *("model.tiny.layers=1", "model.lora.rank=2", "sft.steps=30", "sft.lr=1e-2"),
    *("rl.steps=2", "rl.max_staleness=0", "checkpoint.keep=1", "verifiers.count=1"),
]


def write(out, scratch):
    ecpo("prepare", "casie", casie_release(scratch / "casie", size=10), "--out", out / "ranking")
    shop = release(scratch / "shop", sizes=(4, 2, 2))
    ecpo("prepare", "textee", shop, "--task", "extraction", "--out", out / "extraction")
    given = responses(scratch / "given.parquet", doors(out / "warrants"))
    labels = ["--data", out / "warrants", "--out", out / "labels.parquet"]
    ecpo("warrants", "label", "--responses", given, *labels)
    ecpo("train", "smoke", f"run_dir={out / 'run'}", *SMALL)
    for name in ("live", "tensorboard"):  # they name the host
        shutil.rmtree(out / "run" / name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write(Path(sys.argv[1]), Path(folder))
