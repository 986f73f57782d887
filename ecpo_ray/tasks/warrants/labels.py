"""Responses with their extracted claims and the verifier's findings."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import Field

from ecpo_ray.assistant.questions import Ask, Reply
from ecpo_ray.errors import InputError
from ecpo_ray.runs.responses import Response, read_rows
from ecpo_ray.tasks.warrants.assistants import extracted_claims, extraction_question
from ecpo_ray.tasks.warrants.cases import Case
from ecpo_ray.tasks.warrants.claims import Claims, NotEvaluable, parse_trace, split_response
from ecpo_ray.tasks.warrants.dataset import Dataset
from ecpo_ray.tasks.warrants.prompts import materials, prompt
from ecpo_ray.tasks.warrants.verifier import Ruling, unevaluated, verify

PARSER = "the plain parser"


class Extracted(Response):
    claims: str | None = None
    """As JSON."""
    not_evaluable: str | None = None
    """Why there are none."""
    extracted_by: str | None = None

    def ruling(self, case: Case) -> Ruling:
        """One that nothing has been extracted from yet goes to the plain parser."""
        own = self if self.extracted_by else _extracted(self, case, None, PARSER)
        decision = split_response(self.answer).decision
        if own.claims is None:
            return unevaluated(case, decision, own.not_evaluable or "no claims were stored")
        return verify(case, Claims.model_validate_json(own.claims), decision)


class Labelled(Extracted):
    split: str
    track: str
    probe: str
    group: str
    correct: bool
    complete: bool | None = None
    """None if it is not evaluable."""
    failed: list[str] = Field(default_factory=list)
    in_scope: bool | None = None

    @property
    def cell(self) -> tuple[str, str]:
        return self.track, self.probe


def read_responses(path: Path, cases: Mapping[str, Case]) -> list[Extracted]:
    rows = read_rows(path, Extracted)
    for number, row in enumerate(rows, start=1):
        if (case := cases.get(row.example_id)) is None:
            problem = f"the data set lacks {row.example_id!r:.80}; its ids are like {min(cases)!r}"
            raise InputError(problem, path, number, "example_id")
        if row.prompt and materials(case) not in row.prompt:
            problem = "this is not the data set's case, so its ids mean other passages"
            raise InputError(
                f"{problem}; name the data it was collected on", path, number, "prompt"
            )
        try:
            row.ruling(case)
        except ValueError:
            problem = "these are no claims; label the responses again"
            raise InputError(problem, path, number, "claims") from None
    return rows


def label(rows: Sequence[Response], data: Dataset, ask: Ask | None, by: str) -> list[Labelled]:
    """Without `ask`, by the plain parser."""
    cases = [data.cases[row.example_id] for row in rows]
    replies: Sequence[Reply | None] = [None] * len(rows)
    if ask is not None:
        traces = ("\n\n".join([r.thinking, split_response(r.answer).trace]).strip() for r in rows)
        replies = ask(list(map(extraction_question, cases, traces)))
    splits = {case.id: split for split, own in data.splits.items() for case in own}
    labelled = []
    for row, case, reply in zip(rows, cases, replies, strict=True):
        own = _extracted(row, case, reply, by)
        ruling = own.ruling(case)
        labelled.append(
            Labelled(
                **own.model_dump() | {"prompt": row.prompt or prompt(case, structured=ask is None)},
                split=splits[case.id],
                track=case.track,
                probe=case.probe,
                group=case.group,
                correct=ruling.correct,
                complete=ruling.complete if ruling.evaluable else None,
                failed=list(ruling.faults),
                in_scope=ruling.in_scope,
            )
        )
    return labelled


def _extracted(row: Response, case: Case, reply: Reply | None, by: str) -> Extracted:
    own = {**row.model_dump(include=set(Response.model_fields)), "extracted_by": by}
    try:
        if reply is None:
            claims = parse_trace(split_response(row.answer).trace, case)
        else:
            claims = extracted_claims(reply, case)
    except NotEvaluable as failure:
        return Extracted(**own, not_evaluable=str(failure))
    return Extracted(**own, claims=claims.model_dump_json())
