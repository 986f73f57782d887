"""Documents as TextEE lines, for an extractor to learn from and to read."""

from collections import Counter
from typing import Any

from ecpo_ray.corpora.model import Document, Mention
from ecpo_ray.corpora.offsets import TokenisedText
from ecpo_ray.corpora.tokens import covering, tokenise

WIDENED = "spans widened to whole tokens"
BLANK = "spans left out for holding only white space"

Json = dict[str, Any]


def whole_tokens(
    text: TokenisedText, mention: Mention, notes: Counter[str]
) -> tuple[int, int] | None:
    start, end = covering(text, mention)
    if start >= end:
        notes[BLANK] += 1
        return None
    whole = text.mention(start, end)
    notes[WIDENED] += whole.start < mention.start or whole.end > mention.end
    return start, end


def textee_line(document: Document, split: str, notes: Counter[str]) -> Json:
    """The whole document. Its tokens depend on the text alone, so they give no event away."""
    doc_id, text = document.doc_id, tokenise(document.text)

    def span(mention: Mention) -> Json | None:
        if (found := whole_tokens(text, mention, notes)) is None:
            return None
        return {"text": text.mention(*found).of(text.text), "start": found[0], "end": found[1]}

    entities: dict[tuple[int, int], Json] = {}

    def argument(role: str, found: Json) -> Json:
        new = {"id": f"{doc_id}_Ent{len(entities)}", "entity_type": "Entity", **found}
        entity = entities.setdefault((found["start"], found["end"]), new)
        return {"entity_id": entity["id"], "role": role, **found}

    events = [
        {
            "id": f"{doc_id}_Evt{number}",
            "event_type": event.etype,
            "trigger": trigger,
            "arguments": [
                argument(participant.role, found)
                for participant in event.participants
                if (found := span(participant.mention))
            ],
        }
        for number, event in enumerate(sorted(document.events, key=lambda event: event.trigger))
        if (trigger := span(event.trigger))
    ]
    return {
        "doc_id": doc_id,
        "wnd_id": f"{doc_id}_0",
        "split": split,
        "text": text.text,
        "tokens": [token.of(text.text) for token in text.tokens],
        "event_mentions": events,
        "entity_mentions": list(entities.values()),
    }
