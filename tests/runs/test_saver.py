import asyncio
from contextlib import closing

import pytest

from ecpo_ray.errors import RunError
from ecpo_ray.runs import saver
from ecpo_ray.runs.checkpoints import Checkpoint, Progress, latest_checkpoint, save_checkpoint
from ecpo_ray.runs.folder import RunFolder


def save_steps(folder, monkeypatch, steps, failing):
    def save(folder, checkpoint, keep):
        if checkpoint.progress.step in failing:
            raise RunError("the store does not answer")
        save_checkpoint(folder, checkpoint, keep)

    async def train():
        with closing(saver.Saver(folder, keep=1)) as saves:
            for step in steps:
                await saves.begin(
                    Checkpoint(Progress(data_digest="", beta=0, step=step), b"", None)
                )
            await saves.settle()
            return saves.holds

    monkeypatch.setattr(saver, "save_checkpoint", save)
    return asyncio.run(train())


def test_a_save_after_an_outage_goes_through(tmp_path, monkeypatch):
    folder = RunFolder(tmp_path)
    assert save_steps(folder, monkeypatch, [1, 2, 3, 4], failing={1, 3}).step == 4
    assert latest_checkpoint(folder).progress.step == 4


def test_what_failed_to_be_saved_does_not_count_as_held(tmp_path, monkeypatch):
    assert save_steps(RunFolder(tmp_path), monkeypatch, [1, 2], failing={2}) is None


def test_two_failures_in_a_row_stop_the_run(tmp_path, monkeypatch):
    with pytest.raises(RunError, match="does not answer"):
        save_steps(RunFolder(tmp_path), monkeypatch, [1, 2, 3, 4], failing={2, 3})
