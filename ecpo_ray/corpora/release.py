"""Find the data in a corpus as it was downloaded: a release folder, or any one file of it."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from ecpo_ray.errors import InputError

SPLIT_NAMES = {"train": "train", "dev": "dev", "valid": "dev", "validation": "dev", "test": "test"}
_JSON_ENDING = re.compile(r"\.(json|jsonl|jsonlines)(\.gz)?$", re.IGNORECASE)
_DEEPEST = 4


class SourceRecord(BaseModel):
    """The base of a corpus's own records. They declare only the keys that a reader uses."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, defer_build=True)


def stem(path: Path) -> str:
    return _JSON_ENDING.sub("", path.name)


def native_split(path: Path) -> str | None:
    """The split that a file is named for, as in `valid.jsonl` or `rams_dev.jsonlines`."""
    named = {
        SPLIT_NAMES[word]
        for word in re.findall("[a-z]+", stem(path).lower())
        if word in SPLIT_NAMES
    }
    return named.pop() if len(named) == 1 else None


def split_files(source: Path) -> list[Path]:
    """The files of a release that has one for each split."""
    return find_files(
        source,
        lambda path: stem(path).lower() in SPLIT_NAMES,
        lambda path: ".jsonl" in path.name.lower(),
        expected="train, dev or test file of JSON lines",
    )


def find_files(source: Path, *preferences: Callable[[Path], bool], expected: str) -> list[Path]:
    """The JSON files that meet the first preference that any meets, at their shallowest depth.

    Depth matters, since releases keep namesakes below the data, such as `coref/dev.jsonlines`.
    """
    if not source.exists():
        raise InputError("there is no such file or folder; check the path", source)
    if not source.is_dir():
        return [source]
    levels = list(_json_files_by_depth(source))
    for wanted in preferences:
        for level in levels:
            found = list(filter(wanted, level))
            if len(folders := sorted({str(path.parent) for path in found})) > 1:
                raise InputError(f"both {folders[0]} and {folders[1]} hold data; name one", source)
            if found:
                return found
    raise InputError(f"there is no {expected} here; name the unpacked release or a file", source)


def _json_files_by_depth(folder: Path) -> Iterator[list[Path]]:
    for depth in range(_DEEPEST):
        yield sorted(
            path
            for path in folder.glob("*/" * depth + "*")
            if _JSON_ENDING.search(path.name)
            and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        )
