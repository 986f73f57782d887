"""A user's own text files. A subfolder's files are read together; any other file stands alone."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ecpo_ray.corpora.model import Corpus, Document
from ecpo_ray.corpora.release import SPLIT_NAMES
from ecpo_ray.corpora.stitching import families
from ecpo_ray.corpora.tokens import squeeze
from ecpo_ray.errors import InputError
from ecpo_ray.files import read_text

NOT_TEXT = "files skipped for ending in neither .txt nor .md"
EMPTY = "files skipped for being empty"
CROSSES_SPLITS = "texts that are in more than one of your splits"

_ENDINGS = (".txt", ".md")


def read_text_folder(folder: Path) -> Corpus:
    """A document's id is its path, below any top folder that is named for a split."""
    if not folder.is_dir():
        problem = "this is a file" if folder.exists() else "there is no such folder"
        raise InputError(f"{problem}; name a folder of text files", folder)
    notes = Counter[str]()
    found: dict[str, tuple[str, str | None]] = {}
    splits: dict[str, str | None] = {}
    for path in _files(folder):
        if path.suffix.lower() not in _ENDINGS:
            notes[NOT_TEXT] += 1
        elif not squeeze(text := read_text(path)):
            notes[EMPTY] += 1
        else:
            doc_id, split = _name(path, folder)
            if doc_id in found or splits.setdefault(group_of(doc_id), split) != split:
                problem = f"another split has a {group_of(doc_id)!r} too; rename one of the two"
                raise InputError(problem, path)
            found[doc_id] = text, split
    if not found:
        raise InputError("there is no .txt or .md file with any text here; add some", folder)

    texts, homes = defaultdict(set), defaultdict(set)
    for doc_id, (text, split) in found.items():
        texts[group_of(doc_id)].add(squeeze(text))
        homes[squeeze(text)].add(split)
    notes[CROSSES_SPLITS] = sum(len(of_text) > 1 for of_text in homes.values())
    articles = families(texts)
    documents = tuple(
        Document(doc_id, found[doc_id][0], (), articles[group_of(doc_id)], found[doc_id][1])
        for doc_id in sorted(found, key=_counting_order)
    )
    return Corpus("your documents", "", documents, +notes)


def group_of(doc_id: str) -> str:
    return doc_id.partition("/")[0]


def _files(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read this folder: {error.strerror}", error.filename)

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _name(path: Path, folder: Path) -> tuple[str, str | None]:
    parts = path.relative_to(folder).parts
    split = SPLIT_NAMES.get(parts[0].lower()) if len(parts) > 1 else None
    doc_id = str(PurePosixPath(*parts[bool(split) :]))
    # An id is a line of the split lists.
    if doc_id != doc_id.strip() or re.search("[\n\r\ud800-\udfff]", doc_id):
        problem = f"{doc_id!a} starts with a space, has a line break or is not UTF-8; rename it"
        raise InputError(problem, folder)
    return doc_id, split


def _counting_order(doc_id: str) -> tuple[list[str | int], str]:
    """`day2` comes before `day10`."""
    pieces = re.split("([0-9]+)", doc_id)
    return [int(piece) if i % 2 else piece.casefold() for i, piece in enumerate(pieces)], doc_id
