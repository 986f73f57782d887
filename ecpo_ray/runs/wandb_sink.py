"""A run's numbers in Weights & Biases. Training never depends on it."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ecpo_ray.errors import InputError
from ecpo_ray.runs.recipe import Recipe, WandbSettings

if TYPE_CHECKING:
    import wandb

log = logging.getLogger(__name__)

_WITHOUT_A_SERVER = ("offline", "dryrun", "disabled")
_FINISH_S = 20


def check_wandb(settings: WandbSettings) -> None:
    """The key is not verified, so that an outage at W&B cannot keep a job from starting."""
    if settings.project is None:
        return
    if find_spec("wandb") is None:
        problem = "wandb is not installed; install ecpo-ray with the `wandb` extra"
        raise InputError(problem, field="wandb.project")
    import wandb

    try:
        wandb.Settings(project=settings.project)
        given = wandb.setup().settings
        ready = (
            given.mode in _WITHOUT_A_SERVER
            or given.api_key
            or wandb.login(prompt=False, verify=False)
        )
    except (wandb.Error, ValueError) as error:
        raise InputError(f"W&B refuses its settings: {error}", field="wandb.project") from error
    if not ready:
        problem = "W&B has no key; set WANDB_API_KEY, run `wandb login`, or set WANDB_MODE=offline"
        raise InputError(problem, field="wandb.project")


class WandbSink:
    """The same `run_id` continues a run. W&B keeps its own files in `directory`."""

    def __init__(
        self, settings: WandbSettings, recipe: Recipe, run_id: str, directory: Path
    ) -> None:
        self._run: wandb.Run | None = None
        self._stages: set[str] = set()
        self._failed = False
        with self._warning_once():
            check_wandb(settings)  # or `init` would ask for a key
            self._run = _open(settings, recipe, run_id, directory)

    def log(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        if self._run is None or self._failed:
            return
        axis = f"{stage}/step"
        with self._warning_once():
            if stage not in self._stages:
                self._run.define_metric(axis, hidden=True)
                self._run.define_metric(f"{stage}/*", step_metric=axis)
                self._stages.add(stage)
            # W&B drops a row whose own step does not rise, as ours may not after a restart.
            self._run.log({f"{stage}/{name}": metrics[name] for name in metrics} | {axis: step})

    def close(self) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        import wandb

        with self._warning_once():
            run.finish()
        if self._failed:
            with self._warning_once():
                wandb.teardown()  # or it would fail again at exit, with a traceback

    @contextmanager
    def _warning_once(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._failed:
                log.warning("warning: W&B failed, and the run goes on without it: %s", error)
            self._failed = True


def _open(settings: WandbSettings, recipe: Recipe, run_id: str, directory: Path) -> "wandb.Run":
    import wandb

    directory.mkdir(parents=True, exist_ok=True)
    return wandb.init(
        project=settings.project,
        entity=settings.entity,
        id=run_id,
        resume="allow",
        dir=directory,
        config=recipe.resolved(),
        allow_val_change=True,  # a resumed recipe may have more steps or other pools
        reinit="create_new",
        settings=wandb.Settings(
            console="off",
            quiet=True,
            finish_timeout=_FINISH_S,
            # They would describe the driver's node, which does none of the work.
            x_disable_stats=True,
            x_disable_machine_info=True,
        ),
    )
