"""`key=value` words, for commands whose settings are one flat section."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from ecpo_ray.errors import InputError

Section = TypeVar("Section", bound=BaseModel)


def with_changes(settings: Section, words: Sequence[str], example: str) -> Section:
    """`example` is a good word, and shows what the keys begin with."""
    prefix = "".join(example.partition("=")[0].rpartition(".")[:2])
    fields = type(settings).model_fields
    names = {prefix + name: name for name, field in fields.items() if not field.frozen}
    values = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            raise InputError(f"{word!r} is no setting; write key=value, as {example}")
        if key not in names:
            [nearest] = get_close_matches(key, names, n=1, cutoff=0)
            raise InputError(f"there is no such setting; did you mean {nearest}?", field=key)
        values[names[key]] = value
    try:
        return settings.model_validate(dict(settings) | values)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{first['msg'].lower()}, but it is {first['input']!r}"
        if first["type"] == "value_error":
            problem = first["msg"].removeprefix("Value error, ")
        field = f"{prefix}{first['loc'][0]}" if first["loc"] else None
        raise InputError(problem, field=field) from None
