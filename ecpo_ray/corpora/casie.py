"""CASIE: one JSON file a news article, with character offsets that sometimes miss their text."""

from collections import Counter
from pathlib import Path

from pydantic import Field

from ecpo_ray.corpora.linking import link_by_name
from ecpo_ray.corpora.model import Corpus, Document, EventMention, Mention, Participant
from ecpo_ray.corpora.offsets import realign
from ecpo_ray.corpora.release import SourceRecord, find_files, stem
from ecpo_ray.files import read_record

CREDIT = "Satyapanich, Ferraro and Finin (2020)"


class _Span(SourceRecord):
    start: int = Field(alias="startOffset")
    end: int = Field(alias="endOffset")
    text: str


class _Role(SourceRecord):
    type: str


class _Argument(_Span):
    role: _Role


class _Event(SourceRecord):
    subtype: str
    nugget: _Span
    argument: list[_Argument] | None = None


class _Hopper(SourceRecord):
    events: list[_Event]


class _Annotations(SourceRecord):
    hopper: list[_Hopper] = Field(default_factory=list)


class _Info(SourceRecord):
    link: str | None = None


class _Article(SourceRecord):
    content: str
    cyberevent: _Annotations
    info: _Info | None = None


def read_casie(source: Path) -> Corpus:
    paths = find_files(
        source,
        lambda path: path.parent.name == "annotation",
        lambda path: True,
        expected="CASIE annotation file, such as 4.json,",
    )
    notes = Counter[str]()
    documents = [_document(stem(path), read_record(path, _Article), notes) for path in paths]
    return Corpus("CASIE", CREDIT, tuple(documents), notes)


def _document(doc_id: str, article: _Article, notes: Counter[str]) -> Document:
    def mention(span: _Span) -> Mention | None:
        return realign(article.content, span.start, span.end, span.text, notes)

    events = []
    for hopper in article.cyberevent.hopper:
        for event in hopper.events:
            participants = tuple(
                Participant(argument.role.type, found, link_by_name(doc_id, argument.text))
                for argument in event.argument or ()
                if (found := mention(argument))
            )
            if trigger := mention(event.nugget):
                events.append(EventMention(event.subtype, trigger, participants))
    # A few web pages are in the corpus more than once.
    link = article.info.link if article.info else None
    return Document(doc_id, article.content, tuple(events), article=link or doc_id)
