"""Which documents each model may learn from, so that none meets a text that it will predict."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Self

from ecpo_ray.corpora.model import Document
from ecpo_ray.corpora.stitching import passages
from ecpo_ray.corpora.tokens import tokenise
from ecpo_ray.errors import InputError
from ecpo_ray.extractor.settings import ExtractorSettings

Documents = Sequence[Document]

_CALIBRATION_SHARE, _MOST_FOR_CALIBRATION = 0.1, 200
_FEW = 0.1


@dataclass(frozen=True)
class Lesson:
    """One model's diet."""

    earlier: Sequence[Documents]
    """The curriculum's corpora, in order."""
    own: Documents
    held_out: Documents
    """What it is to predict. Empty for the model that is kept."""


@dataclass(frozen=True)
class Plan:
    final: Lesson
    folds: Sequence[Lesson]
    calibration: Documents
    """Train documents on which every model's thresholds are chosen, and from which none learns."""

    @classmethod
    def of(
        cls,
        train: Documents,
        held_out_texts: Iterable[str],
        curriculum: Sequence[Documents],
        settings: ExtractorSettings,
    ) -> Self:
        """Of dev and test it is given the texts alone, to keep them out of the curriculum."""
        articles = sorted({document.article for document in train})
        if len(articles) < (needed := 1 + max(1, settings.folds)):
            problem = f"{settings.folds} folds need {needed} train articles, and there are"
            raise InputError(f"{problem} {len(articles)}; give more documents, or fewer folds")
        Random(f"{settings.training_seed}/folds").shuffle(articles)
        count = min(max(1, round(_CALIBRATION_SHARE * len(articles))), _MOST_FOR_CALIBRATION)
        place = {article: n - count for n, article in enumerate(articles)}
        calibration = [doc for doc in train if place[doc.article] < 0]
        own = [doc for doc in train if place[doc.article] >= 0]

        earlier = _apart(curriculum, [*held_out_texts, *_texts(calibration)])
        # The folds can share one pass through the curriculum if it holds none of their texts. That
        # is worth a few documents, but not MAVEN-Arg, whose texts are those of MAVEN-ERE.
        earlier = [
            fewer if len(fewer) >= (1 - _FEW) * len(corpus) else corpus
            for corpus, fewer in zip(earlier, _apart(earlier, _texts(own)), strict=True)
        ]
        folds = []
        for fold in range(settings.folds):
            held_out = [doc for doc in own if place[doc.article] % settings.folds == fold]
            rest = [doc for doc in own if place[doc.article] % settings.folds != fold]
            folds.append(Lesson(_apart(earlier, _texts(held_out)), rest, held_out))
        return cls(Lesson(earlier, own, []), folds, calibration)


def _texts(documents: Documents) -> list[str]:
    return [document.text for document in documents]


def _apart(corpora: Sequence[Documents], texts: Iterable[str]) -> list[Documents]:
    """Each corpus without the documents that share a passage with one of the texts."""
    taken = {passage for text in texts for passage in _passages(text)} if corpora else set()
    return [[doc for doc in corpus if taken.isdisjoint(_passages(doc.text))] for corpus in corpora]


def _passages(text: str) -> Iterator[str]:
    """Of words alone, since two releases of a text may differ in case and punctuation."""
    words = (token.of(text) for token in tokenise(text).tokens)
    return passages([word.casefold() for word in words if word[0].isalnum()])
