"""What can be asked of a trained extractor. Nothing here needs torch."""

from typing import NamedTuple, Protocol

from ecpo_ray.corpora.model import EventMention, Mention


class Reading(NamedTuple):
    event: EventMention
    confidence: float
    """The probability that the words in question are its trigger, or one of its arguments."""


class Reader(Protocol):
    def events(self, text: str) -> tuple[EventMention, ...]: ...

    def as_trigger(self, text: str, mention: Mention) -> list[Reading]: ...

    def as_argument(self, text: str, mention: Mention) -> list[Reading]: ...
