"""A folder for each auditor, and the key somewhere else."""

from collections.abc import Sequence
from pathlib import Path

from ecpo_ray.errors import InputError
from ecpo_ray.reports.spreadsheets import sheet_bytes
from ecpo_ray.tasks.ranking.report.blinding import Sheets
from ecpo_ray.tasks.ranking.report.instructions import INSTRUCTIONS
from ecpo_ray.tasks.ranking.report.sheet_key import Key
from ecpo_ray.writing import require_local, write_whole


def require_free(out: Path, key_file: Path) -> None:
    """Sheets may hold days of work, and are worth nothing without their key."""
    require_local(out)
    require_local(key_file)
    if key_file.resolve().is_relative_to(out.resolve()):
        raise InputError("the key must not go out with the sheets; put it outside --out", key_file)
    if key_file.exists():
        raise InputError(
            "this exists already, and may be an audit's key; name a new file", key_file
        )
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError("this may hold filled sheets; name a new or empty folder", out)


def write_sheets(
    out: Path, key_file: Path, key: Key, auditors: Sequence[Sheets], delimiter: str
) -> list[Path]:
    write_whole(key_file, f"{key.model_dump_json(indent=1)}\n".encode())
    folders = [out / f"auditor-{n}" for n in range(1, len(auditors) + 1)]
    try:
        for folder, sheets in zip(folders, auditors, strict=True):
            write_whole(folder / "instructions.txt", INSTRUCTIONS.encode())
            write_whole(folder / "bundles.csv", sheet_bytes(sheets.bundles, delimiter))
            write_whole(folder / "pairs.csv", sheet_bytes(sheets.pairs, delimiter))
    except InputError:
        key_file.unlink()
        raise
    return folders
