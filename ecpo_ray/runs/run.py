"""A run under way: its progress, and the books that the driver keeps."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ecpo_ray.errors import RunError
from ecpo_ray.files import write_json_lines
from ecpo_ray.policy.adapters import Adapter
from ecpo_ray.reports.progress import stage_progress
from ecpo_ray.runs.checkpoints import Checkpoint, Progress, Selection, save_checkpoint
from ecpo_ray.runs.folder import RunFolder
from ecpo_ray.runs.preflight import Job
from ecpo_ray.runs.sinks import MetricSinks
from ecpo_ray.runs.summary import Summary
from ecpo_ray.tasks.protocol import Prediction

log = logging.getLogger(__name__)

SFT = "SFT"

_MAX_SKIPS_IN_A_ROW = 5
_SHOWN = {
    "sft": ("loss", "tokens_per_s"),
    "rl": ("reward", "valid", "kl", "sampler_gap", "tokens_per_s"),
}


class Run:
    def __init__(self, job: Job, folder: RunFolder, checkpoint: Checkpoint | None) -> None:
        self.job, self.folder = job, folder
        fresh = Progress(data_digest=job.task.data_digest, beta=job.recipe.rl.kl.beta)
        self.progress = checkpoint.progress if checkpoint else fresh
        self.best = checkpoint.best if checkpoint else None
        self._sinks = MetricSinks(folder, self.progress.metric_lines)
        self._clock = time.monotonic()
        self._skips = 0
        self._alarmed = False

    @contextmanager
    def stage(self, steps: int) -> Iterator[None]:
        with stage_progress(self.progress.stage, self.progress.step, steps) as self._show:
            self.lap()
            yield

    def lap(self, name: str = "other") -> float:
        """The seconds since the last lap, which are booked under `name`."""
        self._clock, before = time.monotonic(), self._clock
        seconds = self.progress.seconds
        seconds[name] = seconds.get(name, 0.0) + self._clock - before
        return self._clock - before

    def log_step(self, metrics: Mapping[str, float], applied: bool) -> None:
        progress = self.progress
        self._sinks.log(progress.stage, progress.step, {**metrics, "skipped": int(not applied)})
        shown = [name for name in _SHOWN[progress.stage] if name in metrics]
        self._show(progress.step, {name: metrics[name] for name in shown})

        gap = metrics.get("sampler_gap", 0.0)
        alarmed = gap > self.job.recipe.rl.sampler_gap_alarm
        if alarmed and not self._alarmed:
            log.warning("warning: the sampler is %.2f nats a token from the learner", gap)
        self._alarmed = alarmed

        self._skips = 0 if applied else self._skips + 1
        if not applied:
            log.warning("warning: step %d was skipped: its gradient is not finite", progress.step)
        if self._skips >= _MAX_SKIPS_IN_A_ROW:
            raise RunError(f"{self._skips} steps in a row had no finite gradient; lower the lr")

    def log_dev(self, metrics: Mapping[str, float], adapter: Adapter) -> None:
        """Keep the RL step that does best on dev; of equals, the earliest."""
        progress, name = self.progress, self.job.task.selection_metric
        self._sinks.log("dev", progress.step, metrics)
        log.info("dev at step %d: %s %.3f", progress.step, name, metrics[name])
        progress.evaluated = progress.step
        if progress.step == 0:
            progress.start_score = metrics[name]
        elif progress.best is None or metrics[name] > progress.best.score:
            progress.best, self.best = Selection(step=progress.step, score=metrics[name]), adapter
        self.lap("dev")

    def checkpoint_due(self) -> bool:
        return self.progress.step % self.job.recipe.checkpoint.every == 0

    def save(self, learner_state: bytes) -> None:
        self.progress.metric_lines = self._sinks.lines
        checkpoint = Checkpoint(self.progress, learner_state, self.best)
        save_checkpoint(self.folder, checkpoint, self.job.recipe.checkpoint.keep)
        self.lap()

    def finish(self, policies: Mapping[str, Sequence[Prediction]], shared_prompt: bool) -> Summary:
        """Score the policies' test predictions beside the task's baselines. The last one ships."""
        job, progress, task = self.job, self.progress, self.job.task
        methods = {**policies, **task.baselines("test")}
        test = {name: dict(task.evaluate("test", lines)) for name, lines in methods.items()}
        for name, lines in methods.items():
            write_json_lines(self.folder.predictions / f"test-{name.lower()}.jsonl", lines)

        shipped = list(policies)[-1]
        selected = progress.best.step if progress.best else 0
        self._sinks.log("test", selected, test[shipped])
        dev = {SFT: progress.start_score, task.method: progress.best and progress.best.score}
        self.lap("test")
        summary = Summary(
            provenance=task.provenance,
            examples=dict(job.survey.examples),
            trimmed=job.survey.trimmed,
            shared_prompt=shared_prompt,
            sft_steps=job.sft_steps,
            rl_steps=progress.step,
            selected_step=selected,
            selection_metric=task.selection_metric,
            dev={name: score for name, score in dev.items() if score is not None},
            test=test,
            seconds={name: round(seconds, 1) for name, seconds in progress.seconds.items()},
            showcase=task.showcase(policies[shipped]),
        )
        if summary.dev.get(task.method, float("inf")) < summary.dev[SFT]:
            log.warning("warning: on dev, %s is better than any RL step", self.folder.sft_adapter)
        self.folder.write(self.folder.summary, f"{summary.model_dump_json(indent=2)}\n".encode())
        return summary

    def close(self) -> None:
        self._sinks.close()
