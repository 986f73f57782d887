"""Sampled responses, and whatever is later learnt of them, as Parquet with a row each."""

import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, ConfigDict

from ecpo_ray.digests import digest
from ecpo_ray.errors import InputError
from ecpo_ray.files import parse_record, read_bytes
from ecpo_ray.versions import require_known
from ecpo_ray.writing import write_whole

VERSION = 1

_MAGIC = b"PAR1"


class Row(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    generator: str
    example_id: str
    sample: int

    @property
    def key(self) -> tuple[str, str, int]:
        return self.generator, self.example_id, self.sample


class Response(Row):
    answer: str
    thinking: str = ""
    truncated: bool = False
    prompt: str = ""

    @property
    def text(self) -> str:
        """All that the generator wrote."""
        return "\n\n".join(filter(None, [self.thinking, self.answer]))

    @property
    def digest(self) -> str:
        return digest(self.prompt + self.text)


Kind = TypeVar("Kind", bound=Row)


def is_parquet(path: Path) -> bool:
    return read_bytes(path).startswith(_MAGIC)


def read_rows(path: Path, kind: type[Kind]) -> list[Kind]:
    """A row's number stands for a line in messages."""
    try:
        table = pq.read_table(io.BytesIO(read_bytes(path)))
    except (pa.ArrowException, OSError):
        raise InputError("this is no whole Parquet file; is it the right one?", path) from None
    version = (table.schema.metadata or {}).get(b"version", b"1")
    require_known(int(version) if version.isdigit() else VERSION, VERSION, "file", path)
    rows: dict[tuple[str, str, int], Kind] = {}
    for number, values in enumerate(table.to_pylist(), start=1):
        given = {name: value for name, value in values.items() if value is not None}
        row = parse_record(given, kind, path, number)
        if rows.setdefault(row.key, row) is not row:
            problem = "an earlier row has this generator, example and sample; keep one"
            raise InputError(problem, path, number, "sample")
    if not rows:
        raise InputError("there are no rows here", path)
    return list(rows.values())


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    lines = [_storable(row.model_dump()) for row in rows]
    content = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(lines, metadata={"version": str(VERSION)}), content)
    write_whole(path, content.getvalue())


def _storable(values: Mapping[str, object]) -> dict[str, object]:
    """UTF-8 cannot hold a lone surrogate."""
    return {
        name: value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
        for name, value in values.items()
    }
