"""`ecpo status`: what each stage of a job is doing, and which one holds the others up."""

from typing import Annotated

import typer


def status(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The job's run_dir.")],
    as_json: Annotated[
        bool, typer.Option("--json", help="One object, which also says where each actor is.")
    ] = False,
) -> None:
    """Show each stage's queue, rate and busy share, and name the bottleneck."""
    from ecpo_ray.reports.status import status_report
    from ecpo_ray.runs.live import read_status
    from ecpo_ray.runs.store_errors import blaming_location
    from ecpo_ray.runs.stores import Store

    with blaming_location():
        latest = read_status(Store(run))
    print(latest.model_dump_json() if as_json else status_report(latest))
