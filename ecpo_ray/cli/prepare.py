"""`ecpo prepare`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from ecpo_ray.errors import InputError


def prepare(
    format_name: Annotated[
        str, typer.Argument(metavar="FORMAT", help="casie, maven-arg, rams or wikievents.")
    ],
    source: Annotated[
        Path, typer.Argument(metavar="SOURCE", help="The release's folder, or one file of it.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the data set.")],
    task: Annotated[str, typer.Option(help="What the data set is for.")] = "ranking",
    seed: Annotated[int, typer.Option(help="Seeds the splits, the noise and the ids.")] = 0,
    noise: Annotated[
        float, typer.Option(help="Scales the rate of every extractor mistake; 0 keeps gold events.")
    ] = 1.0,
    stage_map: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Replaces the map from types to stages.")
    ] = None,
    role_map: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Replaces the map to Agent, Target and Context."),
    ] = None,
    skeletons: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Replaces the skeleton bank.")
    ] = None,
) -> None:
    """Turn a public corpus into a data set."""
    from ecpo_ray.cli.check import report
    from ecpo_ray.tasks.ranking.prepare.noise import Noise
    from ecpo_ray.tasks.ranking.prepare.pipeline import prepare_ranking
    from ecpo_ray.tasks.ranking.prepare.preset import Overrides

    if task != "ranking":
        raise InputError(f"this release cannot prepare the task {task!r}; use --task ranking")
    if not 0 <= noise < math.inf:
        raise InputError(f"--noise is {noise}; give a finite number, 0 or more")
    overrides = Overrides(stage_map, role_map, skeletons)
    done = prepare_ranking(format_name, source, out, seed, Noise().scaled(noise), overrides)

    typer.echo(f"{done.corpus}, by {done.credit}")
    typer.echo(f"  splits: {done.split_rule}")
    counts = {"distinct documents": done.documents, "gold events": done.events, **done.notes}
    for what, count in counts.items():
        typer.echo(f"  {what}: {count:,}")
    typer.echo()
    report(out)
    for split in done.empty_splits:
        typer.echo(f"warning: the {split} split has no windows; give more of the corpus", err=True)
