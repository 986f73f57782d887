"""The one place that reads users' JSON, JSON-lines and id-list files, however they were saved."""

import codecs
import gzip
import json
import os
import re
import reprlib
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ecpo_ray.errors import InputError

Model = TypeVar("Model", bound=BaseModel)

_GZIP_MAGIC = b"\x1f\x8b"
_ENCODINGS = {
    # UTF-32's little-endian mark begins with UTF-16's, so it has to be tried first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Joining files with `cat` leaves byte-order marks between records, and `copy` a final Ctrl-Z.
_GAP = re.compile("[ \t\n\ufeff\x1a]*")
# Legal inside a JSON string, but many other readers break lines at them.
_UNICODE_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")
_HABITS = {
    ("#", "//", "/*"): "remove the comment",
    ("`",): "remove the Markdown fence",
    ("'", "\u201c"): "use straight double quotes",
}
_DECODER = json.JSONDecoder()


def read_records(path: Path, model: type[Model]) -> Iterator[tuple[int, Model]]:
    """Each record of a JSON-lines file, with the line on which it starts."""
    for line, value in read_json_lines(path):
        yield line, parse_record(value, model, path, line)


def read_record(path: Path, model: type[Model]) -> Model:
    """The record of a file that holds just one."""
    values = list(read_json_lines(path))
    if len(values) != 1:
        problem = f"expected one JSON object, but found {len(values)} values; is it the right file?"
        raise InputError(problem, path)
    line, value = values[0]
    return parse_record(value, model, path, line)


def parse_record(value: object, model: type[Model], path: Path, line: int) -> Model:
    """Validate a value from `read_json_lines`, and blame its place in the file if it is wrong."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        field = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"])
        problem = _explain(first["type"], first["msg"], first["input"])
        raise InputError(problem, path, line, field.removeprefix(".")) from None


def read_json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Each value of a JSON-lines file, with the line on which it starts.

    A value may span lines, and a file that is one JSON array yields its items.
    """
    scanner = _Scanner(path)
    if scanner.take("["):
        closed = scanner.take("]")
        while not closed:
            yield scanner.line, scanner.value()
            comma, closed = scanner.take(","), scanner.take("]")
            if not (comma or closed):
                raise InputError("expected a comma or the array's closing ]", path, scanner.line)
        if not scanner.done:
            problem = "there is more after the array; write one array, or one JSON object a line"
            raise InputError(problem, path, scanner.line)
    while not scanner.done:
        yield scanner.line, scanner.value()


def read_ids(path: Path) -> Iterator[tuple[int, str]]:
    """Each id of a file that has one a line, with its line."""
    for line, text in enumerate(_with_newlines(read_text(path)).split("\n"), start=1):
        if identifier := text.strip().strip("\ufeff\x1a"):
            yield line, identifier


def read_text(path: Path) -> str:
    """A file's exact text: UTF-8 unless a byte-order mark says otherwise, gzipped or not."""
    content = read_bytes(path)
    if content.startswith(_GZIP_MAGIC):
        try:
            content = gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"damaged gzip data ({error}); copy the file again", path) from None
    encoding = next((name for bom, name in _ENCODINGS.items() if content.startswith(bom)), "utf-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, errors="replace").count("\n") + 1
        problem = f"byte 0x{content[error.start]:02x} is not {encoding.upper()}"
        raise InputError(f"{problem}; save the file as UTF-8", path, line) from None
    if "\0" in text[:4]:
        raise InputError("this is binary, or UTF-16 with no byte-order mark; save as UTF-8", path)
    return text.removeprefix("\ufeff")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise InputError("there is no such file; check the path", path) from None
    except IsADirectoryError:
        raise InputError("this is a folder; name a file", path) from None
    except OSError as error:
        raise InputError(f"cannot read this file: {error.strerror}", path) from None


def write_json_lines(path: Path, objects: Iterable[Mapping[str, Any]]) -> None:
    """Write one object a line. The file appears whole or not at all."""
    if path.is_dir():
        raise InputError("this is a folder; name a file to write", path)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # UTF-8 cannot hold a lone surrogate, and its backslash form is its JSON escape.
        stream = partial.open("w", encoding="utf-8", errors="backslashreplace", newline="\n")
    except OSError as error:
        raise InputError(f"cannot write here: {error.strerror}", path) from None
    try:
        with stream:
            stream.writelines(map(_json_line, objects))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class _Scanner:
    """A position in a file of JSON values, always at something that is not white space."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._text = _with_newlines(read_text(path))
        self._at = 0
        self.line = 1
        self._advance(0)

    @property
    def done(self) -> bool:
        return self._at == len(self._text)

    def take(self, symbol: str) -> bool:
        found = self._text.startswith(symbol, self._at)
        if found:
            self._advance(self._at + len(symbol))
        return found

    def value(self) -> Any:
        try:
            value, end = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            raise self._syntax_error(error) from None
        except RecursionError:
            problem = "this JSON is nested too deeply to read; flatten it"
            raise InputError(problem, self._path, self.line) from None
        except ValueError:
            problem = "a number here has too many digits; put it in quotes"
            raise InputError(problem, self._path, self.line) from None
        self._advance(end)
        return value

    def _advance(self, to: int) -> None:
        gap = _GAP.match(self._text, to)
        assert gap is not None
        self.line += self._text.count("\n", self._at, gap.end())
        self._at = gap.end()

    def _syntax_error(self, error: json.JSONDecodeError) -> InputError:
        first_line = self._text[self._at : error.pos].partition("\n")[0]
        indented = first_line.strip() in ("{", "[")
        # The parser notices that a line was cut short only on a later one.
        if error.pos == len(self._text) or (error.lineno > self.line and not indented):
            problem = "the JSON that starts here is incomplete; close its brackets and quotes"
            return InputError(problem, self._path, self.line)
        found = self._text[error.pos : error.pos + 2]
        if found.startswith(("}", "]")) and self._text[: error.pos].rstrip().endswith(","):
            cause = "remove the comma before the closing bracket"
        else:
            habit = next((fix for start, fix in _HABITS.items() if found.startswith(start)), None)
            cause = habit or error.msg.removesuffix(" at").lower()
        problem = f"not valid JSON at column {error.colno}; {cause}"
        return InputError(problem, self._path, error.lineno)


def _with_newlines(text: str) -> str:
    """Safe for JSON, whose strings cannot hold a raw carriage return."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _json_line(value: Mapping[str, Any]) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return _UNICODE_LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def _explain(kind: str, message: str, found: object) -> str:
    if kind == "missing":
        return "this field is required; add it"
    if kind == "extra_forbidden":
        return "there is no such field; correct its name, or remove it"
    if kind == "value_error":
        return message.removeprefix("Value error, ")
    if kind == "too_short":
        return "this list is too short; " + message.partition(" after validation")[0].lower()
    if kind in ("model_type", "dict_type"):
        message = "Input should be a JSON object"
    if kind in ("list_type", "tuple_type"):
        message = "Input should be a list"
    shown = "null" if found is None else reprlib.repr(found)
    return f"{message[0].lower()}{message[1:]}, but it is {shown}"
