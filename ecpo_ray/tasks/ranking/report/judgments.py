"""Reading the sheets that auditors have filled in."""

import re
from collections.abc import Mapping
from pathlib import Path
from unicodedata import normalize

from ecpo_ray.errors import InputError
from ecpo_ray.reports.spreadsheets import read_sheet
from ecpo_ray.tasks.ranking.report.sheet_key import Key, KeyedBundle, KeyedSet

QUESTIONS = ("supported", "candidate", "order", "stronger")
AMBIGUOUS = "ambiguous"

Judgments = Mapping[tuple[str, str], str]
"""By a bundle's item and a question: AMBIGUOUS, yes, no, a letter, or a place's digits."""

_WORDS = {
    **dict.fromkeys(("yes", "y", "true", "1"), "yes"),
    **dict.fromkeys(("no", "n", "false", "0"), "no"),
}
# A spreadsheet may give a column of whole numbers decimals.
_WHOLE = re.compile(r"0*([0-9]{1,3})(?:[.,]0*)?")


def read_judgments(path: Path, key: Key) -> Judgments:
    """One auditor's answers. A blank cell, like a row that is not there, is no answer."""
    items: dict[str, tuple[KeyedSet, KeyedBundle]] = {
        item: (keyed, bundle)
        for keyed in key.sets
        for bundle in keyed.bundles
        for item in filter(None, (bundle.item, bundle.pair_item))
    }
    judgments, lines = {}, dict[str, int]()
    for line, row in read_sheet(path, "item"):
        item = row["item"].lower()
        if not item and not any(map(row.get, QUESTIONS)):
            continue
        if item not in items:
            problem = f"{item!r:.40} is no item of this key; restore the cell, or check --key"
            raise InputError(problem, path, line, "item")
        if lines.setdefault(item, line) != line:
            problem = f"{item} is already on line {lines[item]}; give each auditor a file apiece"
            raise InputError(problem, path, line, "item")
        keyed, bundle = items[item]
        for question in QUESTIONS[:3] if item == bundle.item else QUESTIONS[3:]:
            if question not in row:
                raise InputError("the header has no such column; restore it", path, line, question)
            if cell := row[question]:
                try:
                    judgments[bundle.item, question] = _answer(cell, question, keyed, bundle)
                except ValueError as allowed:
                    problem = f"write {allowed} or {AMBIGUOUS}, not {cell!r:.40}"
                    raise InputError(problem, path, line, question) from None
    if not judgments:
        raise InputError("this sheet has no answers; name one that is filled in", path)
    return judgments


def _answer(cell: str, question: str, keyed: KeyedSet, bundle: KeyedBundle) -> str:
    """Raises ValueError with the answers that there are."""
    cell = normalize("NFKC", cell).removesuffix(".")
    if cell.lower() in (AMBIGUOUS, "?"):
        return AMBIGUOUS
    number = _WHOLE.fullmatch(cell)
    if question == "supported":
        if word := _WORDS.get(number[1] if number else cell.lower()):
            return word
        raise ValueError("yes, no")
    if question == "order":
        if number and 1 <= int(number[1]) <= len(keyed.bundles):
            return number[1]
        raise ValueError(f"a whole number from 1 to {len(keyed.bundles)}")
    pair = (keyed.ranking[bundle.rank - 1], bundle.alternative)
    letters = [k for k, c in keyed.letters.items() if question == "candidate" or c in pair]
    if cell.upper() in letters:
        return cell.upper()
    raise ValueError(", ".join(letters) if len(letters) < 5 else f"a letter, A to {letters[-1]},")
