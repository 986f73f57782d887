"""`ray job submit` must not lose a run's output with its copy of the working directory."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.handwritten import save
from tests.s3 import free_ports

pytestmark = pytest.mark.slow

RAY = [sys.executable, "-m", "ray.scripts.scripts"]


@pytest.fixture(scope="module")
def submit():
    port, dashboard, agent = free_ports(3)
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        # With this file the head does not ask the cloud's metadata service where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = os.environ | {
            "HOME": home,
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "RAY_ADDRESS": f"http://127.0.0.1:{dashboard}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        start = [
            *("start", "--head", "--block", "--num-cpus=1", "--node-ip-address=127.0.0.1"),
            *(f"--port={port}", f"--dashboard-port={dashboard}", f"--temp-dir={home}/ray"),
            *(f"--dashboard-agent-listen-port={agent}", "--object-store-memory=100000000"),
        ]

        def submit(folder, *words):
            command = [
                "job",
                "submit",
                "--working-dir",
                ".",
                "--",
                sys.executable,
                "-m",
                "ecpo_ray",
            ]
            return subprocess.run(
                [*RAY, *command, *words],
                cwd=folder,
                env=environment,
                capture_output=True,
                text=True,
            )

        log = Path(home, "log")
        with log.open("w") as output:
            unjoined = {name: environment[name] for name in environment if name != "RAY_ADDRESS"}
            head = psutil.Popen([*RAY, *start], env=unjoined, stdout=output, stderr=output)
        try:
            while "Ray runtime started" not in log.read_text():
                assert head.poll() is None, log.read_text()
                time.sleep(0.2)
            yield submit
        finally:
            started = [head, *head.children(recursive=True)]
            for process in started:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(started, timeout=5)


def test_a_submitted_job_refuses_the_default_run_dir(submit, tmp_path):
    done = submit(save(tmp_path, {"notes.txt": "a project"}), "train", "smoke")
    assert done.returncode != 0
    assert "which Ray deletes. Set run_dir to a URI" in done.stdout, done.stderr
