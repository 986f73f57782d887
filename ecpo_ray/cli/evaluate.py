"""`ecpo evaluate`: score anyone's predictions."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

from ecpo_ray.errors import InputError

log = logging.getLogger(__name__)

_EXAMPLE = "verifier.margin=0.05"


def evaluate(
    data: Annotated[str, typer.Option(metavar="DIR", help="The data set's folder or URI.")],
    split: Annotated[str, typer.Option(metavar="S", help="train, dev, test or all.")],
    predictions: Annotated[Path, typer.Option(metavar="FILE", help="One JSON line a window.")],
    changes: Annotated[
        list[str] | None,
        typer.Argument(metavar="[key=value]...", help="Settings, such as verifier.margin=0.05."),
    ] = None,
    verifier: Annotated[
        str | None,
        typer.Option(metavar="a|b|c|two-hop", help="By default a, or two-hop for HotpotQA."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    per_window: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write each window's metrics here.")
    ] = None,
) -> None:
    """Score a predictions file on the eleven ranking and evidence metrics."""
    from ecpo_ray.cli.changes import with_changes
    from ecpo_ray.files import write_json_lines
    from ecpo_ray.reports.tables import metrics_table, verifier_title
    from ecpo_ray.runs.fetching import fetched
    from ecpo_ray.tasks.ranking import evaluation
    from ecpo_ray.tasks.ranking.dataset import load_dataset
    from ecpo_ray.tasks.ranking.hotpot.evaluation import (
        TWO_HOP_NAME,
        TwoHopSettings,
        evaluate_two_hop,
    )
    from ecpo_ray.tasks.ranking.hotpot.skeleton import is_two_hop
    from ecpo_ray.tasks.ranking.verifier import AnyVerifier, VerifierSettings
    from ecpo_ray.tasks.ranking.verifiers import any_verifier_beside, verifier_letter

    name = "a" if verifier is None else verifier
    letter = TWO_HOP_NAME if name.lower() == TWO_HOP_NAME else verifier_letter(name)
    if per_window is not None and per_window.resolve() == predictions.resolve():
        raise InputError("--per-window would overwrite the predictions; name another", per_window)
    settings: AnyVerifier
    with fetched(data) as folder:
        dataset = load_dataset(folder)
        answers = evaluation.read_predictions(predictions, dataset)
        if letter == TWO_HOP_NAME or (verifier is None and is_two_hop(dataset)):
            letter, title = TWO_HOP_NAME, "the two-hop evaluator"
            settings = two_hop = with_changes(TwoHopSettings(), changes or [], _EXAMPLE)
            result = evaluate_two_hop(dataset, split, answers, two_hop)
        else:
            title = verifier_title(letter)
            ready = any_verifier_beside(VerifierSettings(), letter, dataset)
            settings = with_changes(ready, changes or [], _EXAMPLE)
            result = evaluation.evaluate(dataset, split, answers, settings)

    if per_window is not None:
        rows = ({"window_id": name, **metrics} for name, metrics in result.per_window.items())
        write_json_lines(per_window, rows)
    count = len(result.per_window)
    for fault, names in result.faults.items():
        log.warning("%d of %d windows, the first %r: %s", len(names), count, names[0], fault)
    if as_json:
        context = {
            "split": split,
            "windows": count,
            "missing": result.missing,
            "provenance": dataset.provenance,
            "verifier": {"name": letter, **settings.model_dump()},
        }
        print(json.dumps({**result.means, **context}))
    else:
        print(metrics_table({split: result.means}), end="\n\n")
        print(f"Windows: {count}. Missing from the predictions, and scored zero: {result.missing}.")
        print(" ".join(["Scored by", title, *(["with", *changes] if changes else [])]) + ".")
        print(dataset.provenance)
