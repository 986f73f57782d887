"""The ranking task with its real prompts and scorer, and a verifier that only waits."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from ecpo_ray import Verdict
from ecpo_ray.tasks.ranking.task import RankingSettings, RankingTask


class WaitingSettings(RankingSettings):
    wait: float = 0
    """Seconds that the verifier takes for a group."""


@dataclass(frozen=True)
class WaitingVerifier:
    seconds: float

    def __call__(self, context: object, answers: Sequence[str]) -> Verdict:
        time.sleep(self.seconds)
        rewards = dict.fromkeys(("cert", "cycle", "invalid", "missing"), [0.0] * len(answers))
        return Verdict(rewards, [True] * len(answers), findings=[()] * len(answers))


class WaitingTask(RankingTask):
    settings_class = WaitingSettings

    def verifier(self):
        return WaitingVerifier(self._settings.wait)

    def baselines(self, split):
        return {}
