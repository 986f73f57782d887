"""The verifiers, by the letters that commands and recipes know them by."""

from collections.abc import Callable, Mapping

from ecpo_ray.errors import InputError
from ecpo_ray.tasks.ranking.dataset import RankingData
from ecpo_ray.tasks.ranking.verifier import AnyVerifier, VerifierSettings
from ecpo_ray.tasks.ranking.verifier_b import calibrate
from ecpo_ray.tasks.ranking.verifier_c.stored import load_verifier_c


def _verifier_a(data: RankingData) -> VerifierSettings:
    return VerifierSettings()


def _verifier_b(data: RankingData) -> VerifierSettings:
    return calibrate(data.split("train") if data.has_split("train") else [])


VERIFIERS: Mapping[str, Callable[[RankingData], VerifierSettings]] = {
    "a": _verifier_a,
    "b": _verifier_b,
}
"""Those that trust a data set's events, and can give a reward. Each reads only the train split."""

LETTERS = (*VERIFIERS, "c")

OF_ANY_VERIFIER = {"validator_overlap", "all_edges"}


def verifier_beside(a: VerifierSettings, letter: str, data: RankingData) -> VerifierSettings:
    """A as it is given, or another with those of A's settings that hold for any."""
    if letter == "a":
        return a
    return VERIFIERS[letter](data).model_copy(update=a.model_dump(include=OF_ANY_VERIFIER))


def any_verifier_beside(a: VerifierSettings, letter: str, data: RankingData) -> AnyVerifier:
    """The same, but also for Verifier-C."""
    if letter in VERIFIERS:
        return verifier_beside(a, letter, data)
    return load_verifier_c(data).model_copy(update=a.model_dump(include=OF_ANY_VERIFIER))


def verifier_letter(name: str) -> str:
    """The one of `LETTERS` that a user means."""
    if name.lower() not in LETTERS:
        raise InputError(f"there is no verifier {name!r}; give --verifier {' or '.join(LETTERS)}")
    return name.lower()
