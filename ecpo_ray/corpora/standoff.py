"""BioNLP standoff, as GENIA 2011, GENIA 2013 and MLEE have it: text, and notes beside it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from ecpo_ray.corpora.linking import link_by_name
from ecpo_ray.corpora.model import Corpus, Document, EventMention, Mention, Participant
from ecpo_ray.corpora.offsets import realign
from ecpo_ray.corpora.release import SPLIT_NAMES
from ecpo_ray.errors import InputError
from ecpo_ray.files import read_ids, read_text

NESTED = "arguments left out for being events"
UNLABELLED = "texts left out for having no .a2 or .ann file"
COPIES = "further copies of a text in other folders"

_SPLITS = {**SPLIT_NAMES, "devel": "dev", "development": "dev", "training": "train"}
_MOST_HELD_OUT = ("test", "dev", "train", None)
_TEXT_BOUND = re.compile(r"(T\S+)\s+\S+ ([0-9]{1,9} [0-9]{1,9}(?:;[0-9]{1,9} [0-9]{1,9})*)\t?(.*)")
_EVENT = re.compile(r"E\S+((?:\s+[^\s:]+:\S+)+)")
_OTHER_LINES = ("R", "M", "A", "N", "*", "#")
_ARTICLE = re.compile(r"PMC-?[0-9]+")


def read_standoff(source: Path) -> Corpus:
    if not source.exists():
        raise InputError("there is no such file or folder; check the path", source)
    root = source if source.is_dir() else source.parent
    texts = sorted(source.rglob("*.txt")) if source.is_dir() else [source.with_suffix(".txt")]
    notes, copies = Counter[str](), defaultdict(list)
    for path in (path for path in texts if not path.name.startswith(".")):
        if any(path.with_suffix(ending).is_file() for ending in (".a2", ".ann")):
            copies[path.stem].append((_split(path, root), path))
        elif path.with_suffix(".a1").is_file():
            notes[UNLABELLED] += 1

    documents = []
    for doc_id, found in copies.items():
        split, path = min(found, key=lambda copy: _MOST_HELD_OUT.index(copy[0]))
        text = read_text(path)
        if other := next((p for _, p in found if read_text(p) != text), None):
            raise InputError(f"{other} has this name and another text; name one corpus", path)
        notes[COPIES] += len(found) - 1
        article = named[0] if (named := _ARTICLE.match(doc_id)) else doc_id
        documents.append(Document(doc_id, text, tuple(_events(path, text, notes)), article, split))
    return Corpus("a standoff corpus", "its own authors", tuple(documents), +notes)


def _split(path: Path, root: Path) -> str | None:
    """By the folders' names. MLEE keeps its dev set in `development/test`."""
    folders = path.resolve().parent.parts[max(1, len(root.resolve().parts) - 1) :]
    words = (word for folder in folders for word in re.findall("[a-z]+", folder.lower()))
    named = [_SPLITS[word] for word in words if word in _SPLITS]
    return "dev" if named[-2:] == ["dev", "test"] else next(reversed(named), None)


def _events(path: Path, text: str, notes: Counter[str]) -> Iterator[EventMention]:
    endings = (".ann",) if path.with_suffix(".ann").is_file() else (".a1", ".a2")
    spans: dict[str, list[Mention]] = {}
    events = []
    for file in filter(Path.is_file, map(path.with_suffix, endings)):
        for number, line in read_ids(file):
            if bound := _TEXT_BOUND.fullmatch(line):
                spans[bound[1]] = _fragments(text, bound[2], bound[3], notes)
            elif event := _EVENT.fullmatch(line):
                events.append((file, number, [pair.split(":", 1) for pair in event[1].split()]))
            elif not line.startswith(_OTHER_LINES):
                problem = "expected `T1<tab>Type 0 5<tab>words` or `E1<tab>Type:T1 Role:T2`"
                raise InputError(problem, file, number)

    for file, number, ((etype, trigger), *arguments) in events:
        named = [(role, name) for role, name in arguments if not name.startswith("E")]
        notes[NESTED] += len(arguments) - len(named)
        for name in {trigger, *(name for _, name in named)} - spans.keys():
            raise InputError(f"no line defines {name}; is the .a1 file missing?", file, number)
        participants = tuple(
            # Repeated roles are numbered, as in Theme2.
            Participant(role.rstrip("0123456789") or role, m, link_by_name(path.stem, m.of(text)))
            for role, name in named
            for m in spans[name]
        )
        if spans[trigger]:
            yield EventMention(etype, spans[trigger][0], participants)


def _fragments(text: str, offsets: str, words: str, notes: Counter[str]) -> list[Mention]:
    """The words of a discontinuous span are joined by single spaces."""
    mentions, at = [], 0
    for start, end in (map(int, pair.split()) for pair in offsets.split(";")):
        own = words[at : at + end - start] if ";" in offsets else words
        mentions.append(realign(text, start, end, own or text[start:end], notes))
        at += end - start + 1
    return list(filter(None, mentions))
