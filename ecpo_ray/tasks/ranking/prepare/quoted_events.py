"""Events that a person, or a prompted model, wrote down by quoting the text."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated
from unicodedata import normalize

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from ecpo_ray.corpora.model import Document, EventMention, Mention, Participant
from ecpo_ray.corpora.tokens import Finder, squeeze, tokenise
from ecpo_ray.errors import InputError
from ecpo_ray.files import read_records
from ecpo_ray.tasks.ranking.records import Record
from ecpo_ray.tasks.ranking.values import Id, Time, as_number

_SENTENCE_END = re.compile(r"[.!?]\s|\u3002|\n\s*\n")


class _Quote(Record):
    model_config = ConfigDict(extra="forbid")

    text: Id
    start: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _may_be_bare(cls, value: object) -> object:
        return value if isinstance(value, dict) else {"text": value}


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [] if value in (None, "") else [value]


class _EventLine(Record):
    # A misspelt `arguments` would otherwise give an event with nobody in it.
    model_config = ConfigDict(extra="forbid")

    doc_id: Id
    type: Id
    trigger: _Quote
    arguments: dict[str, Annotated[list[_Quote], BeforeValidator(_listed)]] = Field(
        default_factory=dict
    )
    time: Time = None


class _MisquotedError(Exception):
    pass


class _Text:
    def __init__(self, document: Document) -> None:
        self._doc_id, self._text = document.doc_id, document.text
        self._finder = Finder(document.text)
        tokens = tokenise(document.text).tokens
        self._starts, self._ends = {t.start for t in tokens}, {t.end for t in tokens}

    def find(self, quote: _Quote, near: Mention | None) -> Mention:
        """The only such words, or those nearest to `near`, in its sentence if they are there."""
        # A keyboard and a file may encode one accent in different ways.
        forms = {quote.text, normalize("NFC", quote.text), normalize("NFD", quote.text)}
        anywhere = sorted(
            self._finder.mention(place, len(words))
            for words in filter(None, set(map(squeeze, forms)))
            for place in self._finder.places(words)
        )
        whole = [m for m in anywhere if m.start in self._starts and m.end in self._ends]
        if exact := [mention for mention in anywhere if mention.start == quote.start]:
            return exact[0]
        if not whole:
            raise _MisquotedError(
                f"{self._doc_id} does not have the words {quote.text!r:.60}; "
                "copy whole words from it, with their capitals and punctuation"
            )
        if quote.start is None and near is not None:
            return min(whole, key=lambda mention: self._distance(mention, near))
        if quote.start is None and len(whole) == 1:
            return whole[0]
        starts = " and ".join(str(mention.start) for mention in whole[:8])
        raise _MisquotedError(
            f"in {self._doc_id}, {quote.text!r:.60} starts at {starts}; "
            f'choose, as in {{"text": "...", "start": {whole[0].start}}}'
        )

    def _distance(self, one: Mention, other: Mention) -> tuple[int, int]:
        first, second = sorted((one, other))
        between = self._text[first.end : second.start]
        return len(_SENTENCE_END.findall(between)), len(between)


def read_quoted_events(path: Path, documents: Sequence[Document]) -> dict[str, Document]:
    """Each document with its events. Their mentions are not yet linked to entities."""
    by_id = {document.doc_id: document for document in documents}
    texts: dict[str, _Text] = {}
    lines: dict[str, dict[EventMention, int]] = {doc_id: {} for doc_id in by_id}
    kinds = set()
    for line, record in read_records(path, _EventLine):
        require_document(record.doc_id, by_id, path, line, "doc_id")
        if record.time is not None:
            kinds.add(type(record.time))
        if len(kinds) > 1:
            problem = "some times are dates and some are numbers; use one kind"
            raise InputError(problem, path, line, "time")
        if record.doc_id not in texts:
            texts[record.doc_id] = _Text(by_id[record.doc_id])
        event = _event(record, texts[record.doc_id], path, line)
        if event in lines[record.doc_id]:
            problem = f"this event is already on line {lines[record.doc_id][event]}; keep one"
            raise InputError(problem, path, line)
        lines[record.doc_id][event] = line
    return {doc_id: replace(doc, events=tuple(lines[doc_id])) for doc_id, doc in by_id.items()}


def require_document(
    doc_id: str, known: Mapping[str, object], path: Path, line: int, field: str
) -> None:
    if doc_id not in known:
        [nearest] = get_close_matches(doc_id, known, n=1, cutoff=0)
        problem = f"there is no document {doc_id!r:.80}; did you mean {nearest!r}?"
        raise InputError(problem, path, line, field)


def _event(record: _EventLine, text: _Text, path: Path, line: int) -> EventMention:
    def find(field: str, quote: _Quote, near: Mention | None = None) -> Mention:
        try:
            return text.find(quote, near)
        except _MisquotedError as error:
            raise InputError(str(error), path, line, field) from None

    trigger = find("trigger", record.trigger)
    participants = dict.fromkeys(
        Participant(role, find(f"arguments.{role}", quote, trigger), None)
        for role in sorted(record.arguments)
        for quote in record.arguments[role]
    )
    return EventMention(record.type, trigger, tuple(participants), as_number(record.time))
