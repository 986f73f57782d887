"""Stored formats have versions, and a release refuses those that are newer than it."""

from pydantic import AfterValidator


def at_most(newest: int, thing: str) -> AfterValidator:
    """For the version field of a stored `thing`."""

    def known(version: int) -> int:
        if version > newest:
            raise ValueError(
                f"the {thing} has format {version}, but this release reads up to {newest}; "
                "upgrade ecpo-ray"
            )
        return version

    return AfterValidator(known)
