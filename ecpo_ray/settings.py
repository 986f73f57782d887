"""The base of everything that a recipe can set."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationInfo, field_validator


class Settings(BaseModel):
    """Immutable, and strict about keys: a misspelt setting must never be ignored."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: object, info: ValidationInfo) -> object:
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and kind in (int, float, int | None, float | None):
            raise ValueError(f"write a number, not {str(value).lower()}")
        return value


def absolute(path: str | Path) -> Path:
    # Path.expanduser raises for an unknown user.
    return Path(os.path.expanduser(path)).resolve()  # noqa: PTH111


def _local_path(path: object) -> object:
    if isinstance(path, str) and ("://" in path or not path.strip()):
        raise ValueError(f"{path!r} is not a folder's path")
    return absolute(path) if isinstance(path, str | Path) else path


LocalPath = Annotated[Path, BeforeValidator(_local_path)]
