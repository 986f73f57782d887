"""How well predicted events match gold ones, by the six micro F1 scores of TextEE."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator

from ecpo_ray.corpora.model import Document
from ecpo_ray.corpora.offsets import TokenisedText
from ecpo_ray.corpora.tokens import covering, tokenise

TRIGGER_SCORES = ("TI", "TC")
ARGUMENT_SCORES = ("AI", "AC", "AI+", "AC+")


def f1_scores(pairs: Iterable[tuple[Document, Document]]) -> dict[str, float]:
    """Over gold and predicted readings of the same texts. Spans count as their whole words."""
    matched, total = Counter[str](), Counter[str]()
    for gold, predicted in pairs:
        text = tokenise(gold.text)
        wanted, found = set(_tuples(gold, text)), set(_tuples(predicted, text))
        matched.update(name for name, _ in wanted & found)
        total.update(name for name, _ in (*wanted, *found))
    return {
        name: 2 * matched[name] / total[name] if total[name] else 0.0
        for name in (*TRIGGER_SCORES, *ARGUMENT_SCORES)
    }


def _tuples(document: Document, text: TokenisedText) -> Iterator[tuple[str, Hashable]]:
    for event in document.events:
        trigger = covering(text, event.trigger)
        yield "TI", trigger
        yield "TC", (trigger, event.etype)
        for participant in event.participants:
            argument = event.etype, covering(text, participant.mention)
            yield "AI", argument
            yield "AC", (argument, participant.role)
            yield "AI+", (trigger, argument)
            yield "AC+", (trigger, argument, participant.role)
