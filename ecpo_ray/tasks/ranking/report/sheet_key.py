"""The key of a blinded audit: all that its sheets leave out."""

from pydantic import BaseModel, Field, field_validator

from ecpo_ray.runs.receipts import Receipt

VERSION = 1


class KeyedBundle(BaseModel):
    item: str
    rank: int
    alternative: str | None
    """The other candidate of its pair; None on a roster of one."""
    pair_item: str | None


class KeyedSet(BaseModel):
    """One method's answer for one window."""

    method: str
    seed: int
    """Its place among the method's seeds, from 1."""
    window_id: str
    ranking: list[str]
    """Empty if the list is not valid."""
    letters: dict[str, str]
    """The candidate behind each."""
    bundles: list[KeyedBundle]
    """Those that cite anything. The others fail without being shown."""


class Key(BaseModel):
    version: int = VERSION
    split: str
    provenance: str
    clusters: dict[str, str]
    """By window."""
    repeated: list[str]
    """The windows of the second auditor."""
    sets: list[KeyedSet] = Field(min_length=1)
    receipt: Receipt

    @field_validator("version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version > VERSION:
            raise ValueError(f"a newer release wrote this key, in format {version}; upgrade")
        return version
