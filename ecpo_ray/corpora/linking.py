"""Link mentions to entities where a corpus has no coreference."""

import re
import unicodedata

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
    """Mentions in one document are one entity if they have the same words.

    Case, punctuation, a leading determiner and a possessive ending do not count. A pronoun is no
    entity at all, since the `they` of one sentence is seldom the `they` of the next.
    """
    words = _words(mention)
    # Capitals tell the US and the WHO from `us` and `who`.
    if all(word.casefold() in _PRONOUNS and not _is_acronym(word) for word in words):
        return None
    if words[0].casefold() in _DETERMINERS and not _is_acronym(words[0]):
        words = words[1:]
    return f"{doc_id}/{' '.join(words).casefold()}"


def _words(mention: str) -> list[str]:
    text = _POSSESSIVE.sub("", unicodedata.normalize("NFKC", mention)).replace(".", "")
    return "".join(" " if unicodedata.category(c).startswith("P") else c for c in text).split()


def _is_acronym(word: str) -> bool:
    return len(word) > 1 and word.isupper()
