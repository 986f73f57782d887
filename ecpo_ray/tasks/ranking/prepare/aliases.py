"""Whom a mention in one's own documents names: by its words, unless an alias file says."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from pydantic import ConfigDict, Field

from ecpo_ray.corpora.linking import is_pronoun, plain_name
from ecpo_ray.corpora.model import Document, Participant
from ecpo_ray.errors import InputError
from ecpo_ray.files import read_records
from ecpo_ray.tasks.ranking.prepare.quoted_events import require_document
from ecpo_ray.tasks.ranking.records import Record
from ecpo_ray.tasks.ranking.values import Id


class _AliasLine(Record):
    # A misspelt `doc_ids` would otherwise apply the aliases everywhere.
    model_config = ConfigDict(extra="forbid")

    name: Id | None
    aliases: list[Id] = Field(default_factory=list)
    doc_ids: list[Id] = Field(default_factory=list)


class _Rule(NamedTuple):
    name: str | None
    """None for words that name nobody."""
    line: int


@dataclass(frozen=True)
class Aliases:
    rules: Mapping[tuple[str | None, str], _Rule] = field(default_factory=dict)
    """By document (None for all) and plain name."""

    def rule(self, doc_id: str | None, words: str) -> _Rule | None:
        name = plain_name(words)
        return self.rules.get((doc_id, name)) or self.rules.get((None, name))

    def link(self, documents: Sequence[Document]) -> tuple[Document, ...]:
        """Within one group. An entity is called what its alias or first mention calls it."""
        names: dict[str, str] = {}

        def linked(document: Document, participant: Participant) -> Participant:
            words = " ".join(participant.mention.of(document.text).split())
            if rule := self.rule(document.doc_id, words):
                return replace(participant, entity=rule.name)
            entity = None if is_pronoun(words) else names.setdefault(plain_name(words), words)
            return replace(participant, entity=entity)

        return tuple(
            replace(
                document,
                events=tuple(
                    replace(e, participants=tuple(linked(document, p) for p in e.participants))
                    for e in sorted(document.events, key=lambda event: event.trigger)
                ),
            )
            for document in documents
        )

    def unused_lines(self, documents: Sequence[Document]) -> list[int]:
        used = {
            rule.line
            for document in documents
            for event in document.events
            for participant in event.participants
            if (rule := self.rule(document.doc_id, participant.mention.of(document.text)))
        }
        return sorted({rule.line for rule in self.rules.values()} - used)


def read_aliases(path: Path, documents: Mapping[str, Document]) -> Aliases:
    rules: dict[tuple[str | None, str], _Rule] = {}
    for line, record in read_records(path, _AliasLine):
        for i, doc_id in enumerate(record.doc_ids):
            require_document(doc_id, documents, path, line, f"doc_ids[{i}]")
        scopes: list[str | None] = [*record.doc_ids] or [None]
        claims = [("aliases", scope, alias) for scope in scopes for alias in record.aliases]
        name = " ".join((record.name or "").split()) or None
        if name is not None:
            claims.append(("name", None, name))
        for key, scope, words in claims:
            rule = rules.setdefault((scope, plain_name(words)), _Rule(name, line))
            if rule.name != name:
                owner = repr(rule.name) if rule.name else "nobody"
                raise InputError(
                    f"line {rule.line} already gives {words!r} to {owner}; "
                    "keep one of the two, or limit an alias with doc_ids",
                    path,
                    line,
                    key,
                )
    return Aliases(rules)
