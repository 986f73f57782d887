"""`ecpo check`."""

from pathlib import Path
from typing import Annotated

import typer

from ecpo_ray.errors import InputError


def check(
    target: Annotated[str, typer.Argument(metavar="DIR", help="A data set's folder.")],
    overrides: Annotated[list[str] | None, typer.Argument(hidden=True)] = None,
) -> None:
    """Validate a data set and summarise it."""
    if overrides:
        raise InputError(f"a data set takes no settings; leave out {overrides[0]!r}")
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
