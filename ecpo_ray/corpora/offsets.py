"""Turn a corpus's offsets into mentions that really index the text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from ecpo_ray.corpora.model import Mention

REALIGNED = "spans realigned with their text"
NOT_FOUND = "spans dropped because their text is not near their offsets"

_REACH = 50


def realign(text: str, start: int, end: int, words: str, notes: Counter[str]) -> Mention | None:
    """Where `words` are in `text`: at the given offsets, or failing that as near as possible."""
    if words and start >= 0 and text[start:end] == words:
        return Mention(start, start + len(words))
    nearby = sorted(range(max(0, start - _REACH), start + _REACH), key=lambda at: abs(at - start))
    # An annotation may have taken in a space or a full stop that the text has since lost.
    for wanted in filter(None, (words.strip(), words.strip(" .,"))):
        for at in nearby:
            if text.startswith(wanted, at):
                notes[REALIGNED] += 1
                return Mention(at, at + len(wanted))
    notes[NOT_FOUND] += 1
    return None


@dataclass(frozen=True, slots=True)
class TokenisedText:
    text: str
    tokens: Sequence[Mention]

    @classmethod
    def join(cls, paragraphs: Iterable[Iterable[str]]) -> Self:
        """A space between tokens, and a blank line between paragraphs."""
        lines, mentions, at = [], [], 0
        for paragraph in map(list, paragraphs):
            line_start = at
            for token in paragraph:
                mentions.append(Mention(at, at + len(token)))
                at += len(token) + 1
            lines.append(" ".join(paragraph))
            at = line_start + len(lines[-1]) + 2
        return cls("\n\n".join(lines), mentions)

    @classmethod
    def locate(cls, text: str, tokens: Iterable[str]) -> Self | None:
        """None unless the tokens are the text, in order, with only white space left out."""
        mentions, at = [], 0
        for token in tokens:
            start = text.find(token, at)
            if start < 0 or any(c.isprintable() and not c.isspace() for c in text[at:start]):
                return None
            at = start + len(token)
            mentions.append(Mention(start, at))
        return cls(text, mentions)

    def mention(self, first: int, stop: int) -> Mention:
        return Mention(self.tokens[first].start, self.tokens[stop - 1].end)
