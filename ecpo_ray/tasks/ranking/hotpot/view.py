"""HotpotQA, as `ecpo compare` and `ecpo report` see it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from markupsafe import Markup

from ecpo_ray.reports.estimates import Scores
from ecpo_ray.reports.views import Answers, Example
from ecpo_ray.tasks.ranking.hotpot.context import Context
from ecpo_ray.tasks.ranking.hotpot.evaluation import (
    TWO_HOP_NAME,
    TwoHopSettings,
    evaluate_two_hop,
    read_answer,
)
from ecpo_ray.tasks.ranking.hotpot.skeleton import require_two_hop
from ecpo_ray.tasks.ranking.hotpot.task import NOT_RIVALS, digest_with_gold
from ecpo_ray.tasks.ranking.report.view import RankingView
from ecpo_ray.tasks.ranking.verifier import AnyVerifier
from ecpo_ray.tasks.ranking.window import Window


class HotpotView(RankingView):
    noun = "question"

    def __init__(self, data: Path, split: str, runs: Sequence[Mapping[str, Any]]) -> None:
        super().__init__(data, split, runs)
        require_two_hop(self.data, "the task hotpotqa")
        self.data_digest = digest_with_gold(self.data)
        self.default_verifiers = [TWO_HOP_NAME, "a"]
        self.notes = [*self.notes, NOT_RIVALS]
        self._two_hop = TwoHopSettings(validator_overlap=self.verifier_a.validator_overlap)

    def verifier(self, name: str) -> AnyVerifier:
        return self._two_hop if name == TWO_HOP_NAME else super().verifier(name)

    def scores(self, answers: Answers, verifier: str) -> Scores:
        if verifier != TWO_HOP_NAME:
            return super().scores(answers, verifier)
        parsed = {name: output.answer for name, output in answers.items()}
        return evaluate_two_hop(self.data, self.split, parsed, self._two_hop).per_window

    def examples(self, answers: Answers, verifiers: Sequence[str]) -> Iterator[Example]:
        """Each slot has the rulings of a verifier of events, under the evaluator's own findings."""
        of_events = [name for name in verifiers if name != TWO_HOP_NAME] or ["a"]
        for example in super().examples(answers, of_events):
            window, output = self.data.windows[example.id], answers.get(example.id)
            findings = self._findings(window, output.answer if output else None)
            question = Context(window.doc_lengths, self.data.documents).question
            yield replace(example, subtitle=question, body=findings + example.body)

    def _findings(self, window: Window, answer: Mapping[str, Any] | None) -> Markup:
        settings = self._two_hop
        checked, readings = read_answer(self.data, window, answer, settings)
        items = Markup().join(
            Markup("<li><bdi>{}</bdi>: {}.</li>").format(
                candidate, reading.fault or f"{reading.score:.2f} for \u201c{reading.answer}\u201d"
            )
            for candidate, reading in zip(checked.prefix, readings, strict=True)
        )
        summary = f"The two-hop evaluator, whose threshold is {settings.threshold:.2f}"
        block = Markup('<details class="more" open><summary>{}</summary><ol>{}</ol></details>')
        return block.format(summary, items) if readings else Markup()
