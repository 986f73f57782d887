"""Where a run's numbers go: metrics.jsonl and TensorBoard."""

import json
import math
import time
from collections.abc import Mapping

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from ecpo_ray.runs.folder import RunFolder


class MetricSinks:
    def __init__(self, folder: RunFolder, keep_lines: int) -> None:
        """Lines past `keep_lines` come from after the checkpoint, and will be made again."""
        old = (
            folder.metrics.read_bytes().splitlines(keepends=True)
            if keep_lines and folder.metrics.exists()
            else []
        )
        kept = old[:keep_lines]
        folder.write(folder.metrics, b"".join(kept))
        self.lines = len(kept)
        self._file = folder.metrics.open("a", encoding="utf-8", buffering=1)
        self._events = EventFileWriter(str(folder.tensorboard), flush_secs=10)

    def log(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._file.write(json.dumps({"stage": stage, "step": step, **finite}) + "\n")
        self.lines += 1
        values = [
            Summary.Value(tag=f"{stage}/{name}", simple_value=metrics[name]) for name in metrics
        ]
        self._events.add_event(
            Event(wall_time=time.time(), step=step, summary=Summary(value=values))
        )

    def close(self) -> None:
        self._file.close()
        self._events.close()
