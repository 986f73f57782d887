"""Warrants, as `ecpo evaluate`, `ecpo compare` and `ecpo report` see them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, JsonValue

from ecpo_ray.errors import InputError
from ecpo_ray.files import read_records
from ecpo_ray.reports.estimates import Scores
from ecpo_ray.reports.templates import render
from ecpo_ray.reports.views import Answers, Example, Flag, PooledView
from ecpo_ray.runs.responses import is_parquet
from ecpo_ray.tasks.warrants import metrics
from ecpo_ray.tasks.warrants.cases import Case
from ecpo_ray.tasks.warrants.dataset import load_dataset
from ecpo_ray.tasks.warrants.labels import Extracted, read_responses
from ecpo_ray.tasks.warrants.verifier import LAYERS, PROCESS, Ruling

_JUDGE = "warrant"
_FAILED = {layer: Flag(layer.replace("_", " "), failure=True) for layer in LAYERS}
_GAP = Flag("correct but incomplete", failure=True)
_UNREAD = Flag("not evaluable", failure=True)
_SCOPE = Flag("rules out of scope", failure=False)


class _Prediction(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    case_id: str
    probe: str = "P1"
    answer: str


class WarrantView(PooledView):
    noun = "case"
    headline = ("accuracy", metrics.COMPLETENESS)
    default_verifiers = (_JUDGE,)
    flags = (_GAP, *_FAILED.values(), _UNREAD, _SCOPE)
    notes = ("Metrics are in per cent, and each track and probe counts equally.",)
    meanings: ClassVar[Mapping[str, str]] = {
        "accuracy": "Responses with the right decision",
        metrics.COMPLETENESS: "Responses that pass all five checks",
        "cwg": "Of the correct and evaluable ones, those that are incomplete",
        "cwg_prime": "The same, without the check of aggregation",
        "evaluable": "Responses whose claims could be extracted",
        "in_scope": "Of those that apply rules, those that apply no others",
        **{f"{layer}_share": "This layer's share of the gaps" for layer in PROCESS},
    }

    def __init__(self, data: Path, split: str, runs: Sequence[Mapping[str, Any]]) -> None:
        self._data = load_dataset(data)
        self._cases = self._data.split(split)
        self.data_digest, self.provenance = self._data.digest, self._data.provenance
        self.credit = "; ".join(source.credit for source in self._data.manifest.corpora) or None
        self.clusters = {case.id: case.group for case in self._cases}
        self.parts = {case.id: case.track for case in self._cases}

    @classmethod
    def trained_by(cls, run: Mapping[str, Any]) -> str:
        """Whatever the reward was, it chose the adapter on dev."""
        return _JUDGE

    def verifier_settings(self, verifier: str) -> JsonValue:
        if verifier != _JUDGE:
            raise InputError("warrants have one verifier; leave out --verifier")
        return {}

    def read(self, predictions: Path) -> Answers:
        """A line a case, or Parquet with any number of responses to each."""
        answers, cases = defaultdict(list), self._data.cases
        if is_parquet(predictions):
            for row in read_responses(predictions, cases):
                answers[row.example_id].append(row)
            return dict(answers)
        for line, record in read_records(predictions, _Prediction):
            if (name := f"{record.case_id}/{record.probe}") not in cases or name in answers:
                problem = "has an earlier line" if name in cases else "is not in the data set"
                raise InputError(f"{name!r:.80} {problem}", predictions, line, "case_id")
            answers[name].append(_response(name, record.answer))
        return dict(answers)

    def scores(self, answers: Answers, verifier: str) -> Scores:
        self.verifier_settings(verifier)
        return {
            case.id: {
                "accuracy": 100 * fmean(ruling.correct for ruling in rulings),
                metrics.COMPLETENESS: 100 * fmean(ruling.complete for ruling in rulings),
            }
            for case, _, rulings in self._ruled(answers)
        }

    def tallies(self, answers: Answers) -> Scores:
        return {case.id: metrics.tally(case, rulings) for case, _, rulings in self._ruled(answers)}

    def pooled(self, totals: Mapping[str, float]) -> dict[str, float]:
        return metrics.pooled(totals)

    def examples(self, answers: Answers, verifiers: Sequence[str]) -> Iterator[Example]:
        for case, responses, rulings in self._ruled(answers):
            needed = defaultdict(list)
            for name, one in case.references[rulings[0].reference].judgments.items():
                for passage in set(one.subject).union(*one.rules, *one.evidence):
                    needed[passage].append(name)
            body = render(
                "ecpo_ray.tasks.warrants",
                "case.html",
                case=case,
                warrant=case.references[rulings[0].reference],
                needed=needed,
                responses=list(zip(responses, rulings, strict=True)),
                layers=LAYERS,
            )
            raised = {flag for ruling in rulings for flag in _flags(ruling)}
            yield Example(case.id, case.question, [f for f in self.flags if f in raised], body)

    def _ruled(self, answers: Answers) -> Iterator[tuple[Case, list[Extracted], list[Ruling]]]:
        for case in self._cases:
            responses = answers.get(case.id) or [_response(case.id, "")]
            yield case, responses, [response.ruling(case) for response in responses]


def _response(case: str, answer: str) -> Extracted:
    return Extracted(generator="", example_id=case, sample=0, answer=answer)


def _flags(ruling: Ruling) -> Iterator[Flag]:
    yield from (_FAILED[layer] for layer in ruling.faults)
    if not ruling.evaluable:
        yield _UNREAD
    elif ruling.correct and not ruling.complete:
        yield _GAP
    if ruling.in_scope is False:
        yield _SCOPE
