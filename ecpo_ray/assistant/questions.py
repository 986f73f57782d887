"""What can be asked of an assistant. Nothing here needs torch or a network."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Question:
    text: str
    schema: Mapping[str, Any] | None = None
    """A JSON schema to which the reply is held."""


@dataclass(frozen=True)
class Reply:
    text: str = ""
    cut_off: bool = False
    """It reached the limit on tokens, or was filtered."""
    failure: str | None = None
    """Why there is no reply."""


Ask = Callable[[Sequence[Question]], list[Reply]]
Note = Callable[[Question, Reply], None]
"""Told of each reply as it comes."""
