"""Which events of which candidates a citation points at."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ecpo_ray.tasks.ranking.outputs import Citation
from ecpo_ray.tasks.ranking.overlap import Interval, Intervals, is_inside
from ecpo_ray.tasks.ranking.window import Window


class Hit(NamedTuple):
    """A trigger or argument in one candidate's trajectory."""

    position: int
    stages: tuple[str, ...]
    role: str | None
    """None for a trigger."""
    own_mention: bool
    """It is an argument, and its entity is the candidate."""


@dataclass(frozen=True, slots=True, eq=False)
class Trace:
    """What a citation overlaps. Citations that overlap the same things share one object."""

    hits: Mapping[int, Sequence[Hit]]
    """For each roster position that the citation is traceable to."""


_UNTRACEABLE = Trace({})

_Mention = tuple[int, int, tuple[str, ...], bool]
"""Roster position, trajectory position, stages and `own_mention`."""
_Place = tuple[str, Interval, str | None]
"""A document, an interval of it, and a role or None."""


class SpanIndex:
    """Built once a window. A look-up then costs what it finds, whatever the window's size."""

    def __init__(self, window: Window, overlap: float) -> None:
        self._doc_lengths = window.doc_lengths
        self._overlap = overlap
        self._mentions = _mentions_by_place(window)
        by_document: dict[str, set[Interval]] = defaultdict(set)
        for doc_id, interval, _ in self._mentions:
            by_document[doc_id].add(interval)
        self._intervals = {doc_id: Intervals(spans) for doc_id, spans in by_document.items()}
        self._traces: dict[tuple[_Place, ...], Trace] = {(): _UNTRACEABLE}
        self._known: dict[Citation, Trace] = {}

    def trace(self, citation: Citation) -> Trace:
        if citation not in self._known:
            places = self._places(citation)
            if places not in self._traces:
                self._traces[places] = self._gather(places)
            self._known[citation] = self._traces[places]
        return self._known[citation]

    def _places(self, citation: Citation) -> tuple[_Place, ...]:
        """The triggers, and the arguments in its own role, that a citation overlaps."""
        doc_id, start, end, cited_role = citation
        if doc_id not in self._intervals or not is_inside(citation, self._doc_lengths):
            return ()
        return tuple(
            (doc_id, interval, role)
            for interval in self._intervals[doc_id].overlapping(start, end, self._overlap)
            for role in ([None] if cited_role is None else [None, cited_role])
            if (doc_id, interval, role) in self._mentions
        )

    def _gather(self, places: Sequence[_Place]) -> Trace:
        hits: dict[int, list[Hit]] = {}
        for place in places:
            for candidate, position, stages, own in self._mentions[place]:
                hits.setdefault(candidate, []).append(Hit(position, stages, place[2], own))
        return Trace(hits)


def _mentions_by_place(window: Window) -> Mapping[_Place, Sequence[_Mention]]:
    mentions: dict[_Place, list[_Mention]] = defaultdict(list)
    for c, (candidate, trajectory) in enumerate(window.trajectories.items()):
        for t, event in enumerate(trajectory):
            span = event.trigger
            mentions[span.doc_id, (span.start, span.end), None].append((c, t, event.stages, False))
            for argument in event.arguments:
                span = argument.span
                mention = c, t, event.stages, argument.entity_id == candidate
                mentions[span.doc_id, (span.start, span.end), argument.role].append(mention)
    return mentions
