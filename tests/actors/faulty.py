"""Real actors, each with one fault of the kind that other systems have had."""

from actors.generator import Generator
from actors.learner import LearnerRank


class DeafGenerator(Generator):
    """Acknowledges every adapter, but keeps the first."""

    loaded = False

    async def load(self, adapter):
        if not self.loaded:
            await super().load(adapter)
        self.loaded = True


class RankOutOfMemory(LearnerRank):
    def rl_step(self, *arguments):
        raise MemoryError("the batch does not fit")


class RankWithOneNan(LearnerRank):
    """On rank 1, the second RL step has a NaN gradient."""

    steps = 0

    def rl_step(self, *arguments):
        self.steps += 1
        factor = float("nan") if (self._rank, self.steps) == (1, 2) else 1.0
        parameter = next(iter(self.learner.lora.parameters.values()))
        with parameter.register_hook(lambda gradient: gradient * factor):
            return super().rl_step(*arguments)
