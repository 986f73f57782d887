"""`ecpo compare`: methods side by side, with paired intervals."""

from typing import Annotated

import typer

Methods = Annotated[
    list[str],
    typer.Argument(
        metavar="[NAME=]PATH...",
        help="Runs or predictions files. Those with one NAME are seeds of one method.",
    ),
]
Data = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="The data set's folder or URI; by default the first run's."),
]
Split = Annotated[str, typer.Option(metavar="S", help="train, dev, test or all.")]
Verifiers = Annotated[
    list[str] | None,
    typer.Option(metavar="a|b|c", help="The verifier to score with. Repeat it to have several."),
]
Draws = Annotated[int, typer.Option(metavar="N", min=100, max=100_000, help="Bootstrap draws.")]
Seed = Annotated[int, typer.Option(metavar="N", min=0, help="Seeds what is drawn.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

DRAWS, SEED = 2000, 42


def compare(
    methods: Methods,
    data: Data = None,
    split: Split = "test",
    verifier: Verifiers = None,
    draws: Draws = DRAWS,
    seed: Seed = SEED,
    as_json: AsJson = False,
) -> None:
    """Compare the first method with each of the others, by a paired bootstrap."""
    from ecpo_ray.reports.bootstrap import Resampling
    from ecpo_ray.reports.sources import opened_sources
    from ecpo_ray.reports.study import opened_study

    with opened_sources(methods) as sources, opened_study(sources, data, split) as study:
        comparison = study.comparison(study.scored(verifier or []), Resampling(draws, seed))
    print(comparison.model_dump_json() if as_json else comparison)
