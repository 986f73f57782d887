"""The text of a prompt. It is made from a Window, which cannot hold a label."""

import json
from collections import Counter
from collections.abc import Callable, Iterable

from ecpo_ray.tasks.protocol import Prompt
from ecpo_ray.tasks.ranking.prompts.deal import Deal, Hand
from ecpo_ray.tasks.ranking.window import Event, Step

_LEGEND = (
    "Rank the candidates by how fully each carried out the plan. An event reads STAGE:own "
    "roles+other roles; * means that another candidate shares it."
)


def render(deal: Deal, instruction: str, details: Callable[[Hand, Event], str]) -> Prompt:
    """The plan, then a line a candidate. `details` adds what an output format needs of an event."""
    window = deal.window
    holders = Counter(
        trigger
        for events in window.trajectories.values()
        for trigger in {e.trigger for e in events}
    )
    required = {role for step in window.skeleton.steps for role in step.required_roles}

    def summary(hand: Hand, event: Event) -> str:
        own = {a.role for a in event.arguments if a.entity_id == hand.candidate}
        others = {a.role for a in event.arguments if a.role in required} - own
        shared = "*" if holders[event.trigger] > 1 else ""
        return _notation(event.stages, sorted(own), sorted(others)) + shared + details(hand, event)

    lines = [f"Top {window.k}. Plan: {' '.join(map(_step, window.skeleton.steps))}"]
    for name, hand in deal.hands.items():
        events = (f" {pointer} {summary(hand, event)}" for pointer, event in hand.events.items())
        lines.append(name + "".join(events))
    return Prompt(system=f"{_LEGEND} {instruction}", user="".join(f"{line}\n" for line in lines))


def word(name: str) -> str:
    """Stage and role names are data. One with spaces or line breaks must not break the layout."""
    return name if name.isprintable() and " " not in name else json.dumps(name, ensure_ascii=False)


def _step(step: Step) -> str:
    own = [step.key_role] if step.key_role else []
    return _notation([step.stage], own, [role for role in step.required_roles if role not in own])


def _notation(stages: Iterable[str], own: Iterable[str], others: Iterable[str]) -> str:
    other_roles = "".join(f"+{word(role)}" for role in others)
    return f"{'/'.join(map(word, stages))}:{'/'.join(map(word, own))}{other_roles}"
