"""The field types of the ranking records, in each spelling that a data set may use."""

import math
import re
import warnings
from datetime import UTC, datetime
from typing import Annotated

from dateutil import parser
from pydantic import BeforeValidator, PlainValidator, WithJsonSchema

_SPAN_TEXT = re.compile(r"\s*([0-9]{1,18})\s*-\s*([0-9]{1,18})\s*")
_NUMBER_TEXT = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_COMPACT_DATE = re.compile(r"(19|20)[0-9]{2}(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])")
_YEAR = re.compile(r"(?<![0-9])[0-9]{4}")
_SECONDS_A_DAY = 86_400
_DATE_FIX = "write it as YYYY-MM-DD"


def parse_id(value: object) -> str:
    """A number counts as its text. Data frames write the id 7 as 7.0."""
    if isinstance(value, str):
        if not value:
            raise ValueError("this is empty; give it a value")
        return value
    if (number := _whole_number(value)) is None:
        raise ValueError(f"expected text or a whole number, but it is {value!r:.60}")
    return str(number)


def parse_span(value: object) -> tuple[int, int]:
    start = end = None
    if isinstance(value, list | tuple) and len(value) == 2:
        start, end = _offset(value[0]), _offset(value[1])
    elif isinstance(value, str) and (match := _SPAN_TEXT.fullmatch(value)):
        start, end = int(match[1]), int(match[2])
    if start is None or end is None:
        raise ValueError(f'{value!r:.60} is no span; write two whole numbers, as [4, 9] or "4-9"')
    if not 0 <= start < end:
        raise ValueError(f"[{start}, {end}] holds no text; a span needs 0 <= start < end")
    return start, end


def parse_time(value: object) -> float | datetime | None:
    """A number, or a date in any spelling that has only one reading."""
    if isinstance(value, str):
        value = value.strip()
        if value and (_COMPACT_DATE.fullmatch(value) or not _NUMBER_TEXT.fullmatch(value)):
            return _parse_date(value)
    if value is None or value == "":
        return None
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        number = float(str(value))
        if math.isfinite(number):
            return number
    raise ValueError(f"expected a date, a finite number or null, but it is {value!r:.60}")


def as_number(time: float | datetime | None) -> float | None:
    """A date becomes days since 1970."""
    return time.timestamp() / _SECONDS_A_DAY if isinstance(time, datetime) else time


def _parse_date(text: str) -> datetime:
    try:
        date = datetime.fromisoformat(text)
    except ValueError:
        date = _only_reading(text)
    return date if date.tzinfo else date.replace(tzinfo=UTC)


def _only_reading(text: str) -> datetime:
    def read(default: datetime, dayfirst: bool = False) -> datetime:
        with warnings.catch_warnings(action="error", category=parser.UnknownTimezoneWarning):
            return parser.parse(text, default=default, dayfirst=dayfirst)

    # dateutil fills whatever is missing from its default, so two defaults expose the gaps.
    one, other = datetime(2000, 1, 1), datetime(2004, 3, 3)
    try:
        date, refilled, day_first = read(one), read(other), read(one, dayfirst=True)
    except parser.UnknownTimezoneWarning:
        raise ValueError(f"the time zone of {text!r} is ambiguous; write it as +01:00") from None
    except (ValueError, ArithmeticError):
        raise ValueError(f"{text!r:.60} is neither a date nor a number; {_DATE_FIX}") from None
    if date != refilled:
        raise ValueError(f"{text!r} lacks a year, a month or a day; {_DATE_FIX}")
    if str(date.year) not in _YEAR.findall(text):
        raise ValueError(f"{text!r} is ambiguous without a four-digit year; {_DATE_FIX}")
    if date != day_first and not text.startswith(str(date.year)):
        readings = f"{date:%Y-%m-%d} or {day_first:%Y-%m-%d}"
        raise ValueError(f"{text!r} is ambiguous: it may be {readings}; {_DATE_FIX}")
    return date


def _offset(value: object) -> int | None:
    if isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    return _whole_number(value)


def _whole_number(value: object) -> int | None:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if type(value) is int else None


_ID_SCHEMA = {"type": ["string", "integer"], "minLength": 1}
_SPAN_SCHEMA = {
    "description": "Half-open, in Unicode code points.",
    "anyOf": [
        {"type": "array", "items": {"type": "integer", "minimum": 0}, "minItems": 2, "maxItems": 2},
        {"type": "string", "pattern": "^[0-9]+-[0-9]+$"},
    ],
}

Id = Annotated[str, BeforeValidator(parse_id), WithJsonSchema(_ID_SCHEMA)]
OptionalId = Annotated[Id | None, BeforeValidator(lambda value: None if value == "" else value)]
Offsets = Annotated[tuple[int, int], PlainValidator(parse_span), WithJsonSchema(_SPAN_SCHEMA)]
Time = Annotated[
    float | datetime | None,
    PlainValidator(parse_time),
    WithJsonSchema({"type": ["string", "number", "null"]}),
]
