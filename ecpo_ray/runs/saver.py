"""Writes checkpoints while training goes on, one at a time."""

import asyncio
import logging
from concurrent.futures import Future, ThreadPoolExecutor

from ecpo_ray.errors import RunError
from ecpo_ray.runs.checkpoints import Checkpoint, Progress, save_checkpoint
from ecpo_ray.runs.folder import RunFolder

log = logging.getLogger(__name__)


class Saver:
    """One save that fails is an outage, which the next may outlast. Two in a row stop the run."""

    def __init__(self, folder: RunFolder, keep: int) -> None:
        self._folder, self._keep = folder, keep
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._saving: Future[None] | None = None
        self._failures = 0
        self.holds: Progress | None = None
        """What the store has, or is about to have."""

    async def begin(self, checkpoint: Checkpoint) -> None:
        await self.settle()
        self._saving = self._thread.submit(save_checkpoint, self._folder, checkpoint, self._keep)
        self.holds = checkpoint.progress

    async def settle(self) -> None:
        """Wait for the save under way, which is allowed to fail if the one before it did not."""
        try:
            await self.finish()
        except RunError as error:
            if self._failures > 1:
                raise
            log.warning("warning: a checkpoint was not saved: %s", error)

    async def finish(self) -> None:
        """Wait for the save under way, which must succeed."""
        if self._saving is None:
            return
        try:
            await asyncio.shield(asyncio.wrap_future(self._saving))
            self._saving, self._failures = None, 0
        except Exception:
            self._saving, self.holds = None, None
            self._failures += 1
            raise

    def close(self) -> None:
        self._thread.shutdown()
