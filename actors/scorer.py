"""The scorer actor: serves the task's reward model, and a sequence classifier if one is named."""

from collections.abc import Sequence
from typing import Any

from actors.calls import Actor
from ecpo_ray.rl.groups import Member
from ecpo_ray.tasks import protocol
from ecpo_ray.tasks.protocol import Components, Prompt, Verdict

CLASSIFIER = "classifier"


class Scorer(Actor):
    def start(self, scorer: protocol.Scorer[Any] | None, classifier: str | None) -> None:
        self._scorer = scorer
        self._classifier = None
        if classifier is not None:
            from ecpo_ray.policy.classifier import Classifier
            from ecpo_ray.policy.hub import fetch

            fetch(classifier, revision=None)
            self._classifier = Classifier(classifier)

    def score(
        self,
        context: object,
        prompts: Sequence[Prompt],
        members: Sequence[Member],
        verdict: Verdict,
    ) -> Components:
        answers = [member.answer for member in members]
        components = dict(self._scorer(context, answers, verdict)) if self._scorer else {}
        if self._classifier is not None:
            questions = [prompts[g % len(prompts)].user for g in range(len(answers))]
            components[CLASSIFIER] = self._classifier.scores(questions, answers).tolist()
        return components
