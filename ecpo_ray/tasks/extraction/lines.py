"""Windows and predictions as TextEE's JSON lines."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from ecpo_ray.corpora.offsets import TokenisedText
from ecpo_ray.corpora.textee_lines import Annotations, Line, TokenEvent
from ecpo_ray.errors import InputError
from ecpo_ray.files import parse_record, read_json_lines
from ecpo_ray.tasks.extraction.window import Argument, Event, Events, Span, Window, window_id

Json = dict[str, Any]


class _Prediction(Annotations):
    wnd_id: str = Field(min_length=1)
    tokens: list[str] | None = None
    answer: str | None = None
    parse_error: str | None = None


@dataclass(frozen=True)
class Answer:
    events: Events = ()
    code: str | None = None
    """What the policy wrote."""
    parse_error: str | None = None


def window_of(line: Line, corpus: str) -> Window:
    record = line.record
    if not record.wnd_id:
        raise line.error("wnd_id", "this field is required; add it")
    events = _events(line.events())
    spans = (span for e in events for span in (e.trigger, *(span for _, span in e.arguments)))
    if not all(span.placed for span in spans):
        raise line.error("event_mentions", "a gold span has negative offsets; correct them")
    located = TokenisedText.locate(record.text or "", record.tokens)
    text = located or TokenisedText.join([record.tokens])
    return Window(corpus, record.doc_id, record.wnd_id, text, distinct(events))


def distinct(events: Iterable[Event]) -> tuple[Event, ...]:
    """Each event and argument once, as the scores count them."""
    own = (Event(e.etype, e.trigger, tuple(sorted(set(e.arguments)))) for e in events)
    return tuple(dict.fromkeys(own))


def line_of(window: Window, events: Events) -> Json:
    entities: dict[Span, Json] = {}

    def located(span: Span) -> Json:
        return {"text": window.words(span), "start": span.start, "end": span.end}

    def argument(role: str, span: Span) -> Json:
        new = {"id": f"{window.wnd_id}_Ent{len(entities)}", "entity_type": "Entity"}
        entity = entities.setdefault(span, new | located(span))
        return {"entity_id": entity["id"], "role": role, **located(span)}

    mentions = [
        {
            "id": f"{window.wnd_id}_Evt{number}",
            "event_type": event.etype,
            "trigger": located(event.trigger),
            "arguments": [argument(*one) for one in event.arguments],
        }
        for number, event in enumerate(events)
    ]
    return {
        "doc_id": window.doc_id,
        "wnd_id": window.wnd_id,
        "corpus": window.corpus,
        "text": window.text.text,
        "tokens": window.tokens,
        "event_mentions": mentions,
        "entity_mentions": list(entities.values()),
    }


def read_predictions(path: Path, windows: Mapping[str, Window]) -> dict[str, Answer]:
    return answers_of(read_json_lines(path), windows, path)


def answers_of(
    lines: Iterable[tuple[int, object]], windows: Mapping[str, Window], path: Path
) -> dict[str, Answer]:
    """By the window's id. Each line comes after its number."""
    answers = {}
    for number, value in lines:
        record = parse_record(value, _Prediction, path, number)
        window = windows.get(window_id(record.doc_id, record.wnd_id))
        if window is None or window.doc_id != record.doc_id:
            like = next(iter(windows.values()))
            problem = (
                f"the data set has no window {record.wnd_id!r:.80} of {record.doc_id!r:.80}; "
                f"its ids are like {like.wnd_id!r} of {like.doc_id!r}"
            )
            raise InputError(problem, path, number, "wnd_id")
        if window.id in answers:
            raise InputError("this window has an earlier line; keep one", path, number, "wnd_id")
        if record.tokens not in (None, window.tokens):
            problem = "these differ from the data set's, so the offsets mean other words"
            raise InputError(f"{problem}; predict on its lines", path, number, "tokens")
        events = _events(record.events(window.tokens, path, number))
        answers[window.id] = Answer(events, record.answer, record.parse_error)
    return answers


def _events(found: Iterable[TokenEvent]) -> list[Event]:
    def span(record: Any) -> Span:
        return Span(record.start, record.end, "" if record.placed else record.text or "")

    return [
        Event(etype, span(trigger), tuple(Argument(role, span(own)) for role, own in arguments))
        for etype, trigger, arguments in found
    ]
