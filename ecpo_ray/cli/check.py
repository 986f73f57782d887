"""`ecpo check`: find what is wrong with a data set or a recipe, without starting anything."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from ecpo_ray.errors import InputError


def check(
    target: Annotated[
        str, typer.Argument(metavar="DIR | RECIPE", help="A data set's folder, or a recipe.")
    ],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[key=value]...", help="For a recipe.")
    ] = None,
) -> None:
    """Validate a data set; or a recipe, with its data, its model and every prompt's length."""
    if not Path(target).is_dir():
        _check_recipe(target, overrides or [])
    elif overrides:
        raise InputError(f"a data set takes no settings; leave out {overrides[0]!r}")
    else:
        report(Path(target))


def report(folder: Path) -> None:
    """Validate every file of a data set, then print what it holds and any warnings."""
    from ecpo_ray.tasks.ranking.dataset import load_dataset, read_audit_refs
    from ecpo_ray.tasks.ranking.overview import describe, find_warnings

    data = load_dataset(folder)
    read_audit_refs(data)
    typer.echo(describe(data))
    for warning in find_warnings(data):
        typer.echo(f"warning: {warning}", err=True)


def _check_recipe(name: str, overrides: list[str]) -> None:
    from ecpo_ray.runs.opening import opened_run

    with (
        tempfile.TemporaryDirectory() as scratch,
        opened_run(name, overrides, Path(scratch)) as run,
    ):
        job = run.prepare()
    recipe, rl = job.recipe, job.recipe.rl
    typer.echo(
        f"Model: {recipe.model.name}, on {recipe.device}\n"
        f"SFT: {job.sft_steps} steps of {recipe.sft.batch_size} demonstrations\n"
        f"RL: {rl.steps} steps of {rl.groups_per_step} groups of {rl.group_size}\n"
        f"Actors: generators {recipe.generators.count} ({recipe.generators.backend}), "
        f"verifiers {recipe.verifiers.count}, scorer 1, learner ranks {recipe.learner.ranks}\n"
        f"Run folder: {recipe.run_dir}"
    )
