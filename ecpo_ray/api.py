"""Ranking from Python: what `ecpo predict` does, with the cited text looked up."""

from asyncio import get_running_loop
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ecpo_ray.errors import InputError
from ecpo_ray.runs.fetching import fetched
from ecpo_ray.runs.folder import RunFolder
from ecpo_ray.runs.recipe import DEFAULT_SEED
from ecpo_ray.runs.stored_policy import by_policy, policy_recipe, reading_policy
from ecpo_ray.tasks.protocol import Prediction
from ecpo_ray.tasks.ranking.assignment import bundle_edges
from ecpo_ray.tasks.ranking.dataset import RankingData, load_dataset
from ecpo_ray.tasks.ranking.methods import by_method
from ecpo_ray.tasks.ranking.metrics import certified_slots
from ecpo_ray.tasks.ranking.validator import validate
from ecpo_ray.tasks.ranking.verifier import Verifier, VerifierSettings
from ecpo_ray.tasks.ranking.window import Window


@dataclass(frozen=True)
class Evidence:
    """A span that is cited for one step of the skeleton."""

    step_id: str
    role: str | None
    """None for the event's trigger."""
    doc_id: str
    start: int
    end: int
    """Exclusive. Offsets count Unicode code points, as Python's slices do."""
    text: str


@dataclass(frozen=True)
class Candidate:
    candidate_id: str
    evidence: tuple[Evidence, ...]
    """Empty if nothing was cited, or if the certificate is not valid."""
    certified: bool
    """Whether Verifier-A, shown only the citations, takes them to be about this candidate."""


def rank(
    data: str | Path,
    *,
    run: str | Path | None = None,
    method: str | None = None,
    split: str = "all",
) -> dict[str, list[Candidate]]:
    """Each window's top candidates, best first, by window id.

    Give a finished `run`, or a `method` that needs none: rm-align, rm-det or rm-cycle. A policy's
    answer is not repaired, so a list ends early where it went wrong.
    """
    if (run is None) == (method is None):
        raise InputError("give one of run= and method=")
    with fetched(data) as folder:
        dataset = load_dataset(folder)
        windows = dataset.split(split)
        answers = {line["window_id"]: line for line in _predict(dataset, split, run, method)}
    return {w.window_id: _candidates(w, answers[w.window_id], dataset.documents) for w in windows}


def _predict(
    data: RankingData, split: str, run: str | Path | None, method: str | None
) -> Sequence[Prediction]:
    if run is None:
        return by_method(str(method), data, split, DEFAULT_SEED)
    folder = RunFolder(run)
    with reading_policy(folder):
        recipe = policy_recipe(folder, overrides=())
        task = recipe.task.open(data.folder)
        if not _in_event_loop():
            return by_policy(folder, recipe, task, split)
        # Sampling starts a loop of its own, which cannot share a notebook's thread.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(by_policy, folder, recipe, task, split).result()


def _in_event_loop() -> bool:
    try:
        return get_running_loop().is_running()
    except RuntimeError:
        return False


def _candidates(window: Window, answer: Prediction, texts: Mapping[str, str]) -> list[Candidate]:
    settings = VerifierSettings()
    checked = validate(window, answer, settings.validator_overlap)
    verify = Verifier(window, settings).verify
    edges = [bundle_edges(verify(bundle).scores, settings) for bundle in checked.bundles]
    candidates = []
    for name, bundle, valid, certified in zip(
        checked.prefix,
        checked.bundles,
        checked.valid,
        certified_slots(window, checked, edges),
        strict=True,
    ):
        evidence = tuple(
            Evidence(step.step_id, role, doc_id, start, end, texts[doc_id][start:end])
            for step, cited in zip(window.skeleton.steps, bundle, strict=True)
            for doc_id, start, end, role in (cited if valid else ())
        )
        candidates.append(Candidate(name, evidence, certified))
    return candidates
