"""The `[NAME=]PATH` words that name methods: runs, and predictions files."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ecpo_ray.errors import InputError
from ecpo_ray.reports.stored_run import StoredRun, stored_run
from ecpo_ray.runs.folder import MARKER
from ecpo_ray.settings import absolute
from ecpo_ray.uris import checked_uri, is_uri

_NAMED = re.compile(r"([^=/]+)=(.+)", re.DOTALL)
_IN_A_RUN = re.compile(r"(.*)/predictions/(test-[^/?]+\.jsonl)(\?.*)?", re.DOTALL)


@dataclass(frozen=True)
class Source:
    """One seed of one method."""

    method: str
    file: Path | None
    """Its predictions; None for a run that has not finished."""
    run: StoredRun | None = None

    def __str__(self) -> str:
        if self.run is None:
            return str(self.file)
        return str(self.run.folder) if self.file is None else self.run.folder.shown(self.file)


@contextmanager
def opened_sources(words: Sequence[str]) -> Iterator[list[Source]]:
    """A run stands for the adapter that it ships or, alone and unnamed, for all of its methods."""
    with ExitStack() as stack:
        runs: dict[str, StoredRun] = {}

        def run_at(location: str) -> StoredRun:
            key = checked_uri(location) if is_uri(location) else str(Path(location).resolve())
            if key not in runs:
                runs[key] = stack.enter_context(stored_run(location))
            return runs[key]

        sources: list[Source] = []
        given = [_name_and_path(word) for word in words]
        for name, path in given:
            if inside := _in_a_run(path):
                run = run_at(inside[0])
                file = run.folder.predictions / inside[1]
                sources.append(Source(name or _stem(file), file, run))
            elif is_uri(path) or Path(path).is_dir():
                run = run_at(path)
                if len(words) == 1 and name is None and run.predictions:
                    sources += [Source(m, file, run) for m, file in run.predictions.items()]
                else:
                    shipped = next(iter(run.predictions.values()), None)
                    sources.append(Source(name or run.name, shipped, run))
            elif Path(path).exists():
                sources.append(Source(name or _stem(Path(path)), Path(path)))
            else:
                raise InputError("there is no such run or predictions file; check the path", path)
        _require_distinct(sources, {name for name, _ in given if name})
        yield sources


def _name_and_path(word: str) -> tuple[str | None, str]:
    named = _NAMED.fullmatch(word)
    if named is None or (not is_uri(word) and Path(word).exists()):
        return None, word
    return named[1], str(absolute(named[2])) if named[2].startswith("~") else named[2]


def _in_a_run(path: str) -> tuple[str, str] | None:
    """The run that stored this file, and the file's name."""
    found = _IN_A_RUN.fullmatch(path if is_uri(path) else Path(path).resolve().as_posix())
    if found and (is_uri(path) or Path(found[1], MARKER).is_file()):
        return found[1] + (found[3] or ""), found[2]
    return None


def _stem(file: Path) -> str:
    return re.sub(r"(\.jsonl?|\.parquet)?(\.gz)?$", "", file.name) or file.name


def _require_distinct(sources: Sequence[Source], chosen_names: set[str]) -> None:
    for n, source in enumerate(sources):
        for other in sources[:n]:
            if source.method != other.method:
                continue
            if source.file and other.file and source.file.resolve() == other.file.resolve():
                raise InputError("this is given twice for one method; give it once", str(source))
            if source.method not in chosen_names:
                raise InputError(
                    f"{other} and {source} would both be called {source.method!r}. Write each as "
                    "NAME=PATH: with one name if they are seeds of a method, or else with two"
                )
