"""CSV that goes to people's spreadsheets, and comes back from them."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ecpo_ray.errors import InputError
from ecpo_ray.files import read_bytes, read_text

_DELIMITERS = ",;\t|"
_LONGEST_CELL = 30_000
"""Excel's limit is 32,767 UTF-16 units."""
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff]")


def sheet_bytes(rows: Iterable[Sequence[str]], delimiter: str = ",") -> bytes:
    """With a byte-order mark, or Excel would not take it for UTF-8. No cell is a formula."""
    # A spreadsheet that expects another delimiter ignores the quotes, and starts cells there too.
    breaks = ",;\t\r\n".replace(delimiter, "")
    formula = re.compile(rf"""((?:^|[{breaks}])[ "]*)(?=[=+\-@\uff1d\uff0b\uff0d\uff20])""")
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [formula.sub(r"\1'", _fitted(_CONTROLS.sub("\ufffd", cell))) for cell in row]
        for row in rows
    )
    return text.getvalue().encode("utf-8-sig")


def read_sheet(path: Path, key_column: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not empty, with the line on which it starts.

    The header is the first row with `key_column`. Its names are put in lower case, cells are
    stripped, and a short row gets blank ones.
    """
    if read_bytes(path).startswith(_WORKBOOKS):
        raise InputError("this is a workbook; save the sheet as CSV UTF-8, and name that", path)
    lines = io.StringIO(read_text(path), newline="").readlines()
    above, delimiter, header = _header(lines, key_column, path)
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise InputError("two columns have this name; keep one", path, above, twice[0])

    reader = csv.reader(lines[above:], delimiter=delimiter, strict=True, skipinitialspace=True)
    line = above + 1
    try:
        for row in reader:
            cells = [cell.strip().strip("\ufeff\x1a") for cell in row]
            if any(cells[len(header) :]):
                problem = "this row has more cells than the header has columns; move or remove them"
                raise InputError(problem, path, line)
            if any(cells) and [cell.lower() for cell in cells] != header:
                yield line, dict(zip(header, cells + [""] * len(header), strict=False))
            line = above + reader.line_num + 1
    except csv.Error as error:
        problem = f"the row that starts here is not CSV ({error}); save the sheet again"
        raise InputError(problem, path, line) from None


def _header(lines: Sequence[str], key_column: str, path: Path) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines, start=1):
        for delimiter in _DELIMITERS:
            names = [name.strip().strip('"').strip().lower() for name in line.split(delimiter)]
            if key_column in names and len(names) > 1:
                return number, delimiter, names
    raise InputError(f"no header row has the column {key_column!r}; is it the right file?", path)


def _fitted(cell: str) -> str:
    units = cell.encode("utf-16-le")
    if len(units) <= 2 * _LONGEST_CELL:
        return cell
    return units[: 2 * _LONGEST_CELL].decode("utf-16-le", "ignore") + "\n[cut here: too long]"
