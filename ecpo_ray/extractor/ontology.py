"""The event types and roles that an extractor knows."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

from pydantic import BaseModel, ConfigDict

from ecpo_ray.corpora.model import Document


class Ontology(BaseModel):
    model_config = ConfigDict(frozen=True)

    roles_of: dict[str, list[str]]
    """For every type of the curriculum, the roles that it may have."""
    target_types: list[str]
    """Those of the last corpus. No other is ever predicted."""

    @classmethod
    def of(cls, corpora: Sequence[Sequence[Document]]) -> Self:
        """A type met only in corpora without arguments may have any role."""
        known: dict[str, set[str]] = {}
        for corpus in filter(has_arguments, corpora):
            for event in (event for document in corpus for event in document.events):
                known.setdefault(event.etype, set()).update(p.role for p in event.participants)
        every_role = set().union(*known.values())
        types = [sorted({e.etype for doc in corpus for e in doc.events}) for corpus in corpora]
        roles_of = {t: sorted(known.get(t, every_role)) for t in sorted(set().union(*types))}
        return cls(roles_of=roles_of, target_types=types[-1])

    @cached_property
    def types(self) -> list[str]:
        return list(self.roles_of)

    @cached_property
    def roles(self) -> list[str]:
        return sorted({role for roles in self.roles_of.values() for role in roles})

    def ancestry(self) -> list[list[bool]]:
        """By type and family: `conflict.attack` is in its own family, and in `conflict`."""
        families = sorted(
            {name.rsplit(".", up)[0] for name in self.types for up in range(name.count(".") + 1)}
        )
        return [[f"{name}.".startswith(f"{family}.") for family in families] for name in self.types]


def has_arguments(corpus: Sequence[Document]) -> bool:
    """MAVEN-ERE marks none, which does not mean that its events have none."""
    return any(event.participants for document in corpus for event in document.events)
