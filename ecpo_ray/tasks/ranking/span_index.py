"""Which events of which candidates a citation points at."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ecpo_ray.tasks.ranking.outputs import Citation
from ecpo_ray.tasks.ranking.overlap import Interval, Intervals, is_inside
from ecpo_ray.tasks.ranking.window import Window


class Hit(NamedTuple):
    """A trigger or argument that a citation overlaps, in one candidate's trajectory."""

    position: int
    stages: tuple[str, ...]
    by_trigger: bool
    own_mention: bool
    """It is an argument, and its entity is the candidate."""


Trace = Mapping[int, Sequence[Hit]]
"""The hits of one citation, for each roster position that it is traceable to."""

_Mention = tuple[int, int, tuple[str, ...], str | None, bool]
"""Roster position, trajectory position, stages, role (None for a trigger), and `own_mention`."""


class SpanIndex:
    """Built once a window. A look-up then costs what it finds, whatever the window's size."""

    def __init__(self, window: Window, overlap: float) -> None:
        self._doc_lengths = window.doc_lengths
        self._overlap = overlap
        self._mentions = _mentions_by_place(window)
        self._intervals = {doc_id: Intervals(spans) for doc_id, spans in self._mentions.items()}
        self._traces: dict[Citation, Trace] = {}

    def trace(self, citation: Citation) -> Trace:
        trace = self._traces.get(citation)
        if trace is None:
            trace = self._traces[citation] = self._look_up(citation)
        return trace

    def _look_up(self, citation: Citation) -> Trace:
        doc_id, start, end, cited_role = citation
        if doc_id not in self._intervals or not is_inside(citation, self._doc_lengths):
            return {}
        trace: dict[int, list[Hit]] = {}
        for interval in self._intervals[doc_id].overlapping(start, end, self._overlap):
            for candidate, position, stages, role, own in self._mentions[doc_id][interval]:
                if role is None or role == cited_role:
                    trace.setdefault(candidate, []).append(Hit(position, stages, role is None, own))
        return trace


def _mentions_by_place(window: Window) -> Mapping[str, Mapping[Interval, Sequence[_Mention]]]:
    places: dict[str, dict[Interval, list[_Mention]]] = defaultdict(lambda: defaultdict(list))
    for c, (candidate, trajectory) in enumerate(window.trajectories.items()):
        for t, event in enumerate(trajectory):
            span = event.trigger
            places[span.doc_id][span.start, span.end].append((c, t, event.stages, None, False))
            for argument in event.arguments:
                span = argument.span
                mention = c, t, event.stages, argument.role, argument.entity_id == candidate
                places[span.doc_id][span.start, span.end].append(mention)
    return dict(places)
