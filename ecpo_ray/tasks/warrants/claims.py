"""What a response states, and the plain parser for responses in the structured form."""

import re
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from ecpo_ray.tasks.warrants.cases import Case, Warrant
from ecpo_ray.tasks.warrants.logic import Decision, Finding, LogicError

_DECORATION = re.compile(r"[*`#>]|^\s*-")
_DECISION = re.compile(r"(?:final )?decision ?: ?(yes|no|unknown)\.?", re.IGNORECASE)
_CONDITION = re.compile(r"(C[0-9]+) ?:(.*)", re.IGNORECASE)
_FINDING = re.compile(r" ?(met|unmet|not met|unresolved)\b(.*)", re.IGNORECASE)
_LOGIC = re.compile(r"logic ?:(.*?)(?:\u2192 ?(yes|no|unknown))?\.?", re.IGNORECASE)
_CITATION = re.compile(r"\b[RE][0-9]+\b", re.IGNORECASE)
_DECISIONS: dict[str, Decision] = {"yes": "yes", "no": "no", "unknown": "unknown"}
_FINDINGS: dict[str, Finding] = {
    "met": "met",
    "unmet": "unmet",
    "not met": "unmet",
    "unresolved": "unresolved",
}


class NotEvaluable(Exception):
    """No claims could be extracted. That says nothing on whether the warrant is complete."""


class Claim(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    condition: str
    finding: Finding
    rules: tuple[str, ...]
    evidence: tuple[str, ...]


class Claims(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    judgments: tuple[Claim, ...]
    logic: str | None
    """How the trace combines them."""
    decision: Decision | None
    """As the trace itself concludes."""


class Response(NamedTuple):
    trace: str
    decision: Decision | None
    """The terminal one."""


def split_response(answer: str) -> Response:
    """The terminal decision is the last line, and no part of the trace."""
    trace, _, last = answer.rstrip().rpartition("\n")
    if stated := _DECISION.fullmatch(_plain(last)):
        return Response(trace, _DECISIONS.get(stated[1].casefold()))
    return Response(answer, None)


def parse_trace(trace: str, case: Case) -> Claims:
    """Other lines are free text. Raises NotEvaluable for one of its own that it cannot read."""
    judgments, logics = [], []
    for line in map(_plain, trace.splitlines()):
        if start := _CONDITION.fullmatch(line):
            rest = _FINDING.fullmatch(start[2])
            if rest is None or (finding := _FINDINGS.get(rest[1].lower())) is None:
                raise NotEvaluable(f"{line!r:.60} has no met, unmet or unresolved")
            cited = dict.fromkeys(name.upper() for name in _CITATION.findall(rest[2]))
            rules, evidence = (tuple(c for c in cited if c[0] == letter) for letter in "RE")
            judgments.append(
                Claim(condition=start[1].upper(), finding=finding, rules=rules, evidence=evidence)
            )
        elif stated := _LOGIC.fullmatch(line):
            logics.append((stated[1].strip(), _DECISIONS.get((stated[2] or "").lower())))
    if not (judgments or logics):
        raise NotEvaluable("no line is in the structured form")
    logic, decision = logics[-1] if logics else (None, None)
    return readable(Claims(judgments=tuple(judgments), logic=logic, decision=decision), case)


def readable(claims: Claims, case: Case) -> Claims:
    if claims.logic is not None:
        try:
            case.logic(claims.logic)
        except LogicError as error:
            raise NotEvaluable(str(error)) from None
    return claims


def reference_claims(case: Case, warrant: Warrant) -> Claims:
    """With the first accepted alternative of each support."""
    judgments = (
        Claim(
            condition=name,
            finding=one.finding,
            rules=next(iter(one.rules), ()),
            evidence=tuple(dict.fromkeys((*next(iter(one.evidence), ()), *one.subject))),
        )
        for name, one in warrant.judgments.items()
    )
    return Claims(judgments=tuple(judgments), logic=warrant.logic, decision=case.decision)


def write_response(claims: Claims, decision: Decision) -> str:
    lines = []
    for claim in claims.judgments:
        support = {"rules": claim.rules, "evidence": claim.evidence}
        cited = [f"{kind} {' '.join(ids)}" for kind, ids in support.items() if ids]
        lines.append("; ".join([f"{claim.condition}: {claim.finding}", *cited]))
    if claims.logic is not None:
        lines.append(" -> ".join(filter(None, [f"Logic: {claims.logic}", claims.decision])))
    return "\n".join([*lines, f"Decision: {decision}"])


def _plain(line: str) -> str:
    """Without Markdown's marks."""
    return " ".join(_DECORATION.sub("", line.replace("->", "\u2192")).split())
