"""The two ways in which a command fails without a traceback."""

from pathlib import Path


class InputError(Exception):
    """Something that the user supplied is wrong. Commands exit with status 2.

    `problem` says what is wrong and how to fix it; the other arguments say where.
    """

    def __init__(
        self,
        problem: str,
        file: Path | str | None = None,
        line: int | None = None,
        field: str | None = None,
    ) -> None:
        super().__init__(problem, file, line, field)
        self.problem, self.file, self.line, self.field = problem, file, line, field

    def __str__(self) -> str:
        place = [
            str(self.file) if self.file else "",
            f"line {self.line}" if self.line else "",
            f"field {self.field}" if self.field else "",
        ]
        where = ", ".join(filter(None, place))
        return f"{where}: {self.problem}" if where else self.problem


class RunError(Exception):
    """A run cannot go on, for a reason that the message explains. Commands exit with status 1."""
