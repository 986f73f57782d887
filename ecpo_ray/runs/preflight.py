"""Everything that happens before an actor starts, so that bad input costs seconds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ecpo_ray.errors import InputError
from ecpo_ray.policy.hub import resolve_commit
from ecpo_ray.policy.settings import TINY, ModelSettings
from ecpo_ray.policy.tiny import build_tiny_model
from ecpo_ray.runs.fitted import restore_fitted
from ecpo_ray.runs.folder import RunFolder
from ecpo_ray.runs.launch import check_placement
from ecpo_ray.runs.model_checks import check_classifier, check_policy, check_sampler
from ecpo_ray.runs.problems import Posed, Problems
from ecpo_ray.runs.recipe import Recipe
from ecpo_ray.runs.wandb_sink import check_wandb
from ecpo_ray.tasks.protocol import Task

_TOKENIZER_EXAMPLES = 1000


@dataclass(frozen=True)
class Survey:
    """The lengths of all examples, in tokens."""

    examples: Mapping[str, int]
    trimmed: int
    longest_prompt: int
    longest_example: str
    """Of the train split."""
    longest_demonstration: int

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {split}" for split, count in self.examples.items())
        return (
            f"Examples: {counts}; {self.trimmed} trimmed to fit. Longest prompt: "
            f"{self.longest_prompt} tokens; longest demonstration: {self.longest_demonstration}."
        )


@dataclass(frozen=True)
class Job:
    """A recipe that has passed every check that needs no cluster."""

    recipe: Recipe
    task: Task[Any]
    model: ModelSettings
    """The recipe's, but naming the folder of a model that was built for the run."""
    problems: Problems
    train: Sequence[str]
    held_out: Mapping[str, Sequence[Posed]]
    survey: Survey

    @property
    def method(self) -> str:
        """What the results call the policy after RL."""
        return overlay.title if (overlay := self.recipe.overlay) else self.task.method

    @property
    def sft_steps(self) -> int:
        return self.recipe.sft.steps_over(len(self.train))


def prepare_job(recipe: Recipe, task: Task[Any], folder: RunFolder) -> Job:
    """Fits the reward model and builds a tiny model, unless the folder has them from before."""
    check_placement(recipe)
    check_sampler(recipe)
    check_wandb(recipe.wandb)
    if recipe.scorer.classifier:
        check_classifier(recipe.scorer.classifier)
    train = task.examples("train")
    task.check_trainable()
    learned = recipe.scorer.classifier and recipe.scorer.classifier_weight
    if recipe.rl.steps and not (learned or any(task.reward_weights.values())):
        raise InputError("every reward has the weight 0, so RL would learn nothing", field="task")
    if not folder.reward_model.exists():
        folder.write(folder.reward_model, task.fit(recipe.seed).encode())
    restore_fitted(task, folder)

    model = folder.locate_model(recipe.model)
    if recipe.model.name == TINY and not folder.base.exists():
        _build_tiny(recipe, task, folder)
    check_policy(model)
    # A branch can move between one node's download and another's, or before a resume.
    if not folder.model_commit.exists() and (commit := resolve_commit(model)):
        folder.write(folder.model_commit, f"{commit}\n".encode())
        model = folder.locate_model(recipe.model)

    problems = Problems(task, model)
    held_out = {s: [problems.held_out(e) for e in task.examples(s)] for s in ("dev", "test")}
    survey = _survey(recipe, problems, train, held_out)
    return Job(recipe, task, model, problems, train, held_out, survey)


def _build_tiny(recipe: Recipe, task: Task[Any], folder: RunFolder) -> None:
    def texts() -> Iterator[str]:
        for example in islice(task.examples("train"), _TOKENIZER_EXAMPLES):
            problem = task.problem(example, seed=0, members=1, fits=lambda _: True)
            yield problem.prompts[0].user
            yield task.demonstration(problem)

    # The seed is fixed, so that runs with the same prompts and demonstrations have the same base.
    with folder.replacing(folder.base) as partial:
        build_tiny_model(partial, list(texts()), recipe.model.tiny, seed=0)
    folder.note_generated(folder.base)


def _survey(
    recipe: Recipe,
    problems: Problems,
    train: Sequence[str],
    held_out: Mapping[str, Sequence[Posed]],
) -> Survey:
    posed = {"train": [problems.held_out(example) for example in train], **held_out}
    everything = [one for split in posed.values() for one in split]
    if recipe.model.thinking and any(one.problem.grammar for one in everything):
        problem = "a decoding constraint would forbid the thinking; turn one of the two off"
        raise InputError(problem, field="model.thinking")

    length, example = max(
        (len(problems.demonstration(one).completion), one.example_id) for one in posed["train"]
    )
    if length > recipe.model.max_completion_tokens:
        problem = f"a right answer to {example!r} takes {length} tokens; raise this limit"
        raise InputError(problem, field="model.max_completion_tokens")
    return Survey(
        examples={split: len(examples) for split, examples in posed.items()},
        trimmed=sum(one.problem.trimmed for one in everything),
        longest_prompt=max(len(one.prompts[0]) for one in everything),
        longest_example=max(posed["train"], key=lambda one: len(one.prompts[0])).example_id,
        longest_demonstration=length,
    )
