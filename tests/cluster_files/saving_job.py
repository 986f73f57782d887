"""A driver that, like ecpo's, needs an actor on another node in order to save after SIGTERM."""

import signal
import sys
import threading
import time
from pathlib import Path

import ray


@ray.remote(num_cpus=1)
class Learner:
    def state(self):
        return "weights"


folder = Path(sys.argv[1])
ray.init()
stopped = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stopped.set())
learner = Learner.remote()
ray.get(learner.state.remote())
(folder / "started").touch()
stopped.wait(120)
time.sleep(2)  # the rest of a step
(folder / "checkpoint").write_text(ray.get(learner.state.remote()))
sys.exit(143)
