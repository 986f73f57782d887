"""`ecpo predict`: rank a split with a trained policy, or with a ranker that needs none."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ecpo_ray.errors import InputError
from ecpo_ray.tasks.protocol import Prediction, Task
from ecpo_ray.uris import redacted

if TYPE_CHECKING:
    from ecpo_ray.runs.folder import RunFolder
    from ecpo_ray.runs.recipe import Recipe

log = logging.getLogger(__name__)

_DECODING_KEYS = (
    "device",
    "generators.backend",
    "model.max_prompt_tokens",
    "model.max_completion_tokens",
    "task.constrained",
)
DecodingOverrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[key=value]...", help=f"With --run: {', '.join(_DECODING_KEYS)}."),
]


def predict(
    data: Annotated[str, typer.Option(metavar="DIR", help="The data set's folder or URI.")],
    split: Annotated[str, typer.Option(metavar="S", help="train, dev, test or all.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where the predictions go.")],
    overrides: DecodingOverrides = None,
    run: Annotated[
        str | None, typer.Option(metavar="RUN", help="A finished run's folder or URI.")
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="rm-align, rm-det or rm-cycle; on HotpotQA overlap, two-hop-search, gold-oracle.",
        ),
    ] = None,
) -> None:
    """Write a line a window, for `ecpo evaluate`. It needs no labels and no Ray."""
    from ecpo_ray.files import write_json_lines
    from ecpo_ray.runs.fetching import fetched
    from ecpo_ray.runs.folder import RunFolder

    if out.is_dir():
        raise InputError("this is a folder; name a file to write", out)
    check_overrides(overrides or [], decodes=run is not None)
    if run is not None and method is None:
        folder = RunFolder(run)
        needed = (folder.recipe, folder.adapter, folder.base, folder.model_commit)
        with folder.reading(*needed), fetched(data) as local:
            recipe = policy_recipe(folder, overrides or [])
            task = recipe.task.kind(recipe.task.settings, local)
            predictions = by_policy(folder, recipe, task, split)
    elif method is not None and run is None:
        with fetched(data) as local:
            predictions = _by_ranker(method, local, split)
    else:
        raise InputError("give one of --run RUN and --method NAME")
    write_json_lines(out, predictions)
    print(f"Wrote {len(predictions)} predictions to {out}")


def check_overrides(overrides: Sequence[str], decodes: bool) -> None:
    """`decodes` says whether a run's policy is going to answer."""
    for word in overrides:
        if not decodes or word.partition("=")[0] not in _DECODING_KEYS:
            keys = ", ".join(_DECODING_KEYS)
            raise InputError(f"cannot use {redacted(word)!r}; --run takes {keys}")


def _by_ranker(method: str, data: Path, split: str) -> Sequence[Prediction]:
    from ecpo_ray.runs.recipe import DEFAULT_SEED
    from ecpo_ray.tasks.ranking.dataset import load_dataset
    from ecpo_ray.tasks.ranking.hotpot.rankers import RANKERS, rank_split
    from ecpo_ray.tasks.ranking.rankers import ranker_named, reward_model_for
    from ecpo_ray.tasks.ranking.task import RankingSettings

    if method in RANKERS:
        return rank_split(method, load_dataset(data), split)
    ranker = ranker_named(method)
    dataset, settings = load_dataset(data), RankingSettings()
    windows = dataset.split(split)
    model = reward_model_for(dataset, settings.reward_model, DEFAULT_SEED)
    return [ranker(window, model, settings.verifier) for window in windows]


def policy_recipe(folder: "RunFolder", overrides: Sequence[str]) -> "Recipe":
    from ecpo_ray.policy.adapters import WEIGHTS_FILE
    from ecpo_ray.runs.recipe_files import load_recipe

    if not (folder.adapter / WEIGHTS_FILE).is_file():
        raise InputError("this run has no adapter yet; finish it with `ecpo train`", str(folder))
    return load_recipe(str(folder.recipe), overrides)[0]


def by_policy(
    folder: "RunFolder", recipe: "Recipe", task: Task[Any], split: str
) -> Sequence[Prediction]:
    examples = task.examples(split)

    from ecpo_ray.policy.adapters import Adapter
    from ecpo_ray.runs.launch import sampler_spec
    from ecpo_ray.runs.model_checks import check_policy
    from ecpo_ray.runs.predicting import predict_here
    from ecpo_ray.runs.problems import Problems

    model = folder.locate_model(recipe.model).model_copy(update={"init_adapter": folder.adapter})
    adapter = Adapter.read(folder.adapter)
    if folder.store.is_uri:  # the copy of the adapter belongs on the copy of its base
        adapter.write(folder.adapter, model)
    check_policy(model)
    problems = Problems(task, model)
    posed = [problems.held_out(example) for example in examples]
    if trimmed := sum(one.problem.trimmed for one in posed):
        log.warning("%d of %d prompts were trimmed to fit", trimmed, len(posed))
    return predict_here(task, posed, recipe, sampler_spec(recipe, model), adapter)
