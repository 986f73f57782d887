"""The verifiers, by the letters that commands and recipes know them by."""

from collections.abc import Callable, Mapping

from ecpo_ray.errors import InputError
from ecpo_ray.tasks.ranking.dataset import RankingData
from ecpo_ray.tasks.ranking.verifier import VerifierSettings
from ecpo_ray.tasks.ranking.verifier_b import calibrate


def _verifier_a(data: RankingData) -> VerifierSettings:
    return VerifierSettings()


def _verifier_b(data: RankingData) -> VerifierSettings:
    return calibrate(data.split("train") if data.has_split("train") else [])


VERIFIERS: Mapping[str, Callable[[RankingData], VerifierSettings]] = {
    "a": _verifier_a,
    "b": _verifier_b,
}
"""Each makes its verifier ready for a data set, and reads no more than the train split."""

OF_ANY_VERIFIER = {"validator_overlap", "all_edges"}


def verifier_beside(a: VerifierSettings, letter: str, data: RankingData) -> VerifierSettings:
    """A as it is given, or another with those of A's settings that hold for any."""
    if letter == "a":
        return a
    return VERIFIERS[letter](data).model_copy(update=a.model_dump(include=OF_ANY_VERIFIER))


def verifier_letter(name: str) -> str:
    """The key of `VERIFIERS` that a user means."""
    if name.lower() not in VERIFIERS:
        choices = " or ".join(f"--verifier {letter}" for letter in VERIFIERS)
        raise InputError(f"this release has two verifiers, and {name!r} is neither; use {choices}")
    return name.lower()
