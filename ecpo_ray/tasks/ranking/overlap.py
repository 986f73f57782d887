"""When two spans count as the same, and how to find such spans without comparing all pairs."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping

from ecpo_ray.tasks.ranking.outputs import Citation

Interval = tuple[int, int]


def iou(start: int, end: int, other_start: int, other_end: int) -> float:
    """ECPO eq. 10. An empty or reversed span overlaps nothing."""
    shared = min(end, other_end) - max(start, other_start)
    if shared <= 0:
        return 0.0
    return shared / (max(end, other_end) - min(start, other_start))


def is_inside(citation: Citation, doc_lengths: Mapping[str, int]) -> bool:
    doc_id, start, end, _ = citation
    return 0 <= start < end <= doc_lengths.get(doc_id, 0)


class Intervals:
    """A fixed, non-empty set of intervals of one document."""

    def __init__(self, intervals: Iterable[Interval]) -> None:
        self._sorted = sorted(intervals)
        self._longest = max(end - start for start, end in self._sorted)

    def overlapping(self, start: int, end: int, threshold: float) -> list[Interval]:
        """Those whose IoU with a non-empty [start, end) is above `threshold`."""
        length = end - start
        if self._longest < length and self._longest / length <= threshold:
            return []
        # The union is shorter than length / threshold, which bounds how early a match starts.
        reach = min(length / threshold, self._longest + length)
        first = bisect_left(self._sorted, (end - reach - 1,))
        last = bisect_left(self._sorted, (end,), first)
        return [other for other in self._sorted[first:last] if iou(start, end, *other) > threshold]
