"""A task's examples as token ids: for sampling, and for SFT."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ecpo_ray.errors import InputError, RunError
from ecpo_ray.policy.chat import Chat
from ecpo_ray.policy.sampler import Request
from ecpo_ray.policy.settings import ModelSettings
from ecpo_ray.rl.groups import Sample, Tokens
from ecpo_ray.seeds import derive_seed
from ecpo_ray.tasks.protocol import Problem, Prompt, Task


@dataclass(frozen=True)
class Posed:
    """A problem with its prompts encoded, one for each member."""

    example_id: str
    seed: int
    problem: Problem[Any]
    prompts: Sequence[Tokens]

    def requests(self, attempt: int = 0) -> list[Request]:
        return [
            Request(prompt, derive_seed(self.seed, member, attempt), self.problem.grammar)
            for member, prompt in enumerate(self.prompts)
        ]


class Problems:
    def __init__(self, task: Task[Any], model: ModelSettings) -> None:
        self._task, self._limit = task, model.max_prompt_tokens
        self.chat = Chat(model)

    def pose(self, example_id: str, seed: int, members: int = 1) -> Posed:
        problem = self._task.problem(example_id, seed, members, self._fits)
        return self._encoded(example_id, seed, problem, members)

    def held_out(self, example_id: str) -> Posed:
        """The same for every run and seed, so that their results can be paired."""
        seed = derive_seed("held out", example_id)
        problem = self._task.held_out_problem(example_id, seed, self._fits)
        return self._encoded(example_id, seed, problem, members=1)

    def demonstration(self, posed: Posed) -> Sample:
        answer = self._task.demonstration(posed.problem)
        return Sample(posed.prompts[0], self.chat.demonstration(posed.problem.prompts[0], answer))

    def _encoded(self, example_id: str, seed: int, problem: Problem[Any], members: int) -> Posed:
        if len(problem.prompts) not in (1, members):
            raise RunError(f"the task gave {len(problem.prompts)} prompts for {members} members")
        prompts = [self.chat.encode(prompt) for prompt in problem.prompts]
        if (longest := max(map(len, prompts))) > self._limit:
            raise InputError(
                f"the prompt of {example_id!r} takes {longest} tokens, even at its shortest; "
                f"raise this limit from {self._limit}",
                field="model.max_prompt_tokens",
            )
        return Posed(example_id, seed, problem, prompts * members if len(prompts) == 1 else prompts)

    def _fits(self, prompt: Prompt) -> bool:
        return len(self.chat.encode(prompt)) <= self._limit
