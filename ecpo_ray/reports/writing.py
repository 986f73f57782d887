"""Writing a file that the user named."""

import os
from contextlib import suppress
from pathlib import Path

from ecpo_ray.errors import InputError
from ecpo_ray.uris import is_uri


def require_local(path: Path) -> None:
    if is_uri(str(path)):
        raise InputError("this command writes to a local path, not to a URI")


def write_whole(path: Path, content: bytes) -> None:
    """The file appears whole or not at all."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write here: {error.strerror}", path) from None
    finally:
        with suppress(OSError):
            partial.unlink()
