"""The six rewards of EAGER's appendix F. On none of them can an answer beat the gold one."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from pydantic import Field

from ecpo_ray.corpora.tokens import tokenise
from ecpo_ray.settings import Settings
from ecpo_ray.tasks.extraction.code import gold_code, read_answer
from ecpo_ray.tasks.extraction.metrics import KEYS, window_f1
from ecpo_ray.tasks.extraction.parser import ParseError
from ecpo_ray.tasks.extraction.schemas import Ontology
from ecpo_ray.tasks.extraction.window import Events, Span, Window, arguments_of
from ecpo_ray.tasks.protocol import Verdict


class Weights(Settings):
    format: float = Field(1.0, ge=0)
    """The weight of the answer's parsing (eq. 9)."""
    extraction: float = Field(1.0, ge=0)
    """Of the sum of the six F1 scores (eq. 10)."""
    grounded: float = Field(1.0, ge=0)
    """Of the share of its strings that the text has (eq. 13)."""
    restraint: float = Field(1.0, ge=0)
    """Of having no more events and arguments than the gold: over-generation (eq. 14)."""
    coverage: float = Field(1.0, ge=0)
    """Of having as many (eq. 15)."""
    span: float = Field(1.0, ge=0)
    """Of the arguments' overlap with gold ones, less what they add to them (eq. 16)."""


@dataclass(frozen=True)
class Context:
    window: Window
    ontology: Ontology


@dataclass(frozen=True)
class Rewards:
    span_gate: bool = False

    def __call__(self, context: Context, answers: Sequence[str]) -> Verdict:
        window, ontology = context.window, context.ontology
        # As the gold code reads back, since no answer can name one of two equal strings.
        gold = read_answer(gold_code(window, ontology), window, ontology)
        rows = [self._judge(answer, gold, context) for answer in answers]
        rewards = {name: [row.get(name, 0.0) for row in rows] for name in Weights.model_fields}
        return Verdict(rewards, valid=list(map(bool, rows)))

    def _judge(self, answer: str, gold: Events, context: Context) -> dict[str, float]:
        try:
            events = read_answer(answer, context.window, context.ontology)
        except ParseError:
            return {}
        return {
            "format": 1.0,
            "extraction": extraction(gold, events),
            "grounded": grounded(gold, events),
            "restraint": restraint(gold, events),
            "coverage": coverage(gold, [e for e in events if e.etype in context.ontology]),
            "span": span_precision(gold, events, context.window, self.span_gate),
        }


def extraction(gold: Events, events: Events) -> float:
    scores = window_f1(gold, events)
    return sum(scores[key] for key in KEYS.values()) / 100


def grounded(gold: Events, events: Events) -> float:
    """Having no triggers, or no arguments, earns that half only if the gold has none either."""
    triggers = [event.trigger.placed for event in events] or [not gold]
    arguments = [span.placed for _, span in arguments_of(events)] or [not arguments_of(gold)]
    return (fmean(triggers) + fmean(arguments)) / 2


def restraint(gold: Events, events: Events) -> float:
    excess = sum(max(0, found - wanted) for wanted, found in _counts(gold, events))
    return max(0.0, 1 - excess / max(1, len(gold) + len(arguments_of(gold))))


def coverage(gold: Events, known: Events) -> float:
    """`known` are the events whose type the corpus has."""
    return fmean(min(1, found / wanted) if wanted else 1 for wanted, found in _counts(gold, known))


def span_precision(gold: Events, events: Events, window: Window, gate: bool) -> float:
    """An argument is aligned if the gold has its role. The gate pays only for an overlong one."""

    def tokens(span: Span) -> list[str]:
        if span.placed:
            return window.tokens[span.start : span.end]
        return [token.of(span.words) for token in tokenise(span.words).tokens]

    rivals: dict[str, list[list[str]]] = {}
    for role, span in arguments_of(gold):
        rivals.setdefault(role, []).append(tokens(span))
    aligned = [
        max(_span_score(tokens(span), rival) for rival in rivals[role])
        for role, span in arguments_of(events)
        if role in rivals
    ]
    if gate and not any(overlong for *_, overlong in aligned):
        return 0.0
    if not aligned:
        return float(not rivals and not arguments_of(events))
    return fmean(score for _, score, _ in aligned)


def _span_score(found: Sequence[str], wanted: Sequence[str]) -> tuple[float, float, bool]:
    """The Jaccard similarity, eq. 16's score, and whether `found` holds `wanted` and more."""
    jaccard = len({*found} & {*wanted}) / len({*found, *wanted})
    if overlong := {*found} >= {*wanted} and len(found) > len(wanted):
        return jaccard, max(0.0, jaccard - (len(found) - len(wanted)) / len(wanted)), overlong
    return jaccard, jaccard, overlong


def _counts(gold: Events, events: Events) -> list[tuple[int, int]]:
    return [(len(gold), len(events)), (len(arguments_of(gold)), len(arguments_of(events)))]
