"""Link mentions to entities where a corpus has no coreference."""

import re
import unicodedata
from dataclasses import replace

from ecpo_ray.corpora.model import Document, Participant

_DETERMINERS = frozenset(
    "a an the this that these those its his her their our your my".split()  # noqa: SIM905
)
_PRONOUNS = _DETERMINERS | frozenset(
    """
    i me mine myself we us ours ourselves you yours yourself yourselves he him himself she hers
    herself it itself they them theirs themselves who whom whose which what whoever one ones
    someone somebody something anyone anybody anything everyone everybody everything nobody
    nothing none some any all both each either neither many most few several other others another
    """.split()  # noqa: SIM905
)
_POSSESSIVE = re.compile("['\u2019]s\\b")


def link_by_name(doc_id: str, mention: str) -> str | None:
    """Mentions in one document are one entity if they have the same `plain_name`.

    A pronoun is no entity at all, since the `they` of one sentence is seldom that of the next.
    """
    return None if is_pronoun(mention) else f"{doc_id}/{plain_name(mention)}"


def plain_name(mention: str) -> str:
    """The words, without case, punctuation, a leading determiner or a possessive ending."""
    words = _words(mention)
    if len(words) > 1 and words[0].casefold() in _DETERMINERS and not _is_acronym(words[0]):
        words = words[1:]
    return " ".join(words).casefold()


def is_pronoun(mention: str) -> bool:
    # Capitals tell the US and the WHO from `us` and `who`.
    return all(word.casefold() in _PRONOUNS and not _is_acronym(word) for word in _words(mention))


def link_to(document: Document, reference: Document) -> Document:
    """Give the document's mentions the entities of another reading of the same text.

    A mention takes the entity of the one that it overlaps most (by more than half), or else of
    one with its name. Failing both, it keeps its own.
    """
    known = [p for event in reference.events for p in event.participants if p.entity is not None]
    known.sort(key=lambda participant: participant.mention, reverse=True)
    named = {link_by_name("", p.mention.of(document.text)): p.entity for p in known}
    named.pop(None, None)

    def linked(own: Participant) -> Participant:
        nearest = max(known, key=lambda other: other.mention.overlap(own.mention), default=None)
        if nearest is not None and nearest.mention.overlap(own.mention) > 0.5:
            return replace(own, entity=nearest.entity)
        name = link_by_name("", own.mention.of(document.text))
        return replace(own, entity=named.get(name, own.entity))

    events = (replace(e, participants=tuple(map(linked, e.participants))) for e in document.events)
    return replace(document, events=tuple(events))


def _words(mention: str) -> list[str]:
    text = _POSSESSIVE.sub("", unicodedata.normalize("NFKC", mention)).replace(".", "")
    return "".join(" " if unicodedata.category(c).startswith("P") else c for c in text).split()


def _is_acronym(word: str) -> bool:
    return len(word) > 1 and word.isupper()
