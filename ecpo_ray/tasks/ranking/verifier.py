"""Verifier-A: how well stripped evidence supports each candidate (ECPO section 4.2)."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import Field

from ecpo_ray.settings import Settings
from ecpo_ray.tasks.ranking.outputs import Bundle, Citation
from ecpo_ray.tasks.ranking.overlap import Interval, Intervals
from ecpo_ray.tasks.ranking.span_index import Hit, SpanIndex
from ecpo_ray.tasks.ranking.window import Window


class VerifierSettings(Settings):
    step_cov_weight: float = Field(0.30, ge=0, le=100)
    """Weight of StepCov, the share of steps that the evidence supports."""
    role_sat_weight: float = Field(0.20, ge=0, le=100)
    """Weight of RoleSat, the share of required roles that the evidence supports."""
    trace_weight: float = Field(0.25, ge=0, le=100)
    """Weight of Trace, the share of citations that lead to the candidate."""
    prec_weight: float = Field(0.10, ge=0, le=100)
    """Weight of Prec, the share of evaluable precedence edges that are in order."""
    bad_span_weight: float = Field(0.15, ge=0, le=100)
    """Weight subtracted for BadSpan, the share of defective citations."""
    overlap: float = Field(0.5, gt=0, lt=1)
    """The IoU that two spans must exceed for the verifier to match them."""
    validator_overlap: float = Field(0.5, gt=0, lt=1)
    """The same for the validator; apart, so that varying a verifier leaves feasibility alone."""
    threshold: float = Field(0.55, ge=0)
    """The score that a bundle's best candidate must reach, or the bundle abstains."""
    margin: float = Field(0.10, ge=0)
    """The lead that it must have over the second candidate."""
    all_edges: bool = False
    """Let a bundle go to any candidate that reaches the threshold, not only to its best.
    A Target can then be certified with the Agent's evidence."""


class Support(NamedTuple):
    """The terms of ECPO eq. 11 for one bundle and one candidate."""

    step_cov: float
    role_sat: float
    trace: float
    prec: float
    bad_span: float

    def score(self, settings: VerifierSettings) -> float:
        return (
            settings.step_cov_weight * self.step_cov
            + settings.role_sat_weight * self.role_sat
            + settings.trace_weight * self.trace
            + settings.prec_weight * self.prec
            - settings.bad_span_weight * self.bad_span
        )


class Verdict(NamedTuple):
    """One bundle against every candidate, in roster order."""

    supports: Sequence[Support]
    scores: Sequence[float]


_Traced = tuple[Sequence[Hit], bool, int]
"""Citations of one step that lead to a candidate alike: their hits there, whether they are clean
(neither repeats nor traceable to anyone else), and how many they are."""


class Verifier:
    """Scores bundles against one window. Keep it for as long as the window is being scored."""

    def __init__(self, window: Window, settings: VerifierSettings) -> None:
        self._settings = settings
        self._skeleton = window.skeleton
        self._roster_size = len(window.trajectories)
        self._required_roles = sum(len(set(s.required_roles)) for s in window.skeleton.steps)
        self._index = SpanIndex(window, settings.overlap)

    def verify(self, bundle: Bundle) -> Verdict:
        citations = [citation for cited in bundle for citation in cited]
        traces = [self._index.trace(citation) for citation in citations]
        steps = [i for i, cited in enumerate(bundle) for _ in cited]
        # A citation that leads to nobody or to several is defective whether or not it repeats.
        unambiguous = [n for n, trace in enumerate(traces) if len(trace.hits) == 1]
        clean = _first_mentions(citations, unambiguous, self._settings.overlap)
        alike = Counter((steps[n], trace, n in clean) for n, trace in enumerate(traces))

        traced: dict[int, dict[int, list[_Traced]]] = defaultdict(lambda: defaultdict(list))
        for (i, trace, is_clean), count in alike.items():
            for candidate, hits in trace.hits.items():
                traced[candidate][i].append((hits, is_clean, count))

        unrelated = self._support({}, len(citations))
        supports = [unrelated] * self._roster_size
        scores = [unrelated.score(self._settings)] * self._roster_size
        for candidate, by_step in traced.items():
            supports[candidate] = self._support(by_step, len(citations))
            scores[candidate] = supports[candidate].score(self._settings)
        return Verdict(supports, scores)

    def _support(self, by_step: dict[int, list[_Traced]], citation_count: int) -> Support:
        anchors: dict[int, int] = {}
        traceable = sound = supported_roles = 0
        for i, citations in by_step.items():
            step, taken = self._skeleton.steps[i], anchors.values()
            by_trigger: list[int] = []
            by_argument: list[int] = []
            roles: set[str | None] = set()
            for hits, clean, count in citations:
                usable = [h for h in hits if step.stage in h.stages and h.position not in taken]
                if triggers := [hit.position for hit in usable if hit.role is None]:
                    by_trigger += triggers
                else:
                    by_argument += [hit.position for hit in usable]
                    roles.update(h.role for h in usable if h.role != step.key_role or h.own_mention)
                traceable += count
                sound += count if clean and usable else 0
            supported_roles += len(roles.intersection(step.required_roles))
            if by_trigger or by_argument:
                anchors[i] = min(by_trigger or by_argument)

        in_order = [
            anchors[before] < anchors[after]
            for before, after in self._skeleton.precedence
            if before in anchors and after in anchors
        ]
        return Support(
            step_cov=_share(len(anchors), len(self._skeleton.steps)),
            role_sat=_share(supported_roles, self._required_roles, of_nothing=1.0),
            trace=_share(traceable, citation_count),
            prec=_share(sum(in_order), len(in_order)),
            bad_span=_share(citation_count - sound, citation_count),
        )


def _share(part: int, whole: int, of_nothing: float = 0.0) -> float:
    return part / whole if whole else of_nothing


def _first_mentions(citations: Sequence[Citation], among: list[int], overlap: float) -> set[int]:
    """The places in `among` whose citation overlaps no earlier one with the same role, or none.

    A search also settles the later citations that it meets. So those that do search never overlap
    each other, and a crowd of citations around one span costs a few passes, not one a citation.
    """
    first_at: dict[tuple[str, str | None], dict[Interval, int]] = defaultdict(dict)
    for n, (doc_id, start, end, role) in enumerate(citations):
        first_at[doc_id, role].setdefault((start, end), n)

    searchable: dict[tuple[str, str | None], Intervals] = {}
    repeats: set[int] = set()
    firsts: set[int] = set()
    for n in among:
        doc_id, start, end, role = citations[n]
        peers = first_at[doc_id, role]
        if n in repeats or peers[start, end] < n:
            continue
        if (doc_id, role) not in searchable:
            searchable[doc_id, role] = Intervals(peers)
        met = [peers[span] for span in searchable[doc_id, role].overlapping(start, end, overlap)]
        repeats.update(met)
        if min(met) == n:
            firsts.add(n)
    return firsts
