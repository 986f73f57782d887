"""Names for texts and files, the same in every process and release."""

import hashlib
from pathlib import Path

from ecpo_ray.files import read_bytes


def digest(text: str) -> str:
    """A short one."""
    return content_digest(text.encode(errors="surrogatepass"))[:24]


def file_digest(path: Path) -> str:
    """What `sha256sum` prints for the file."""
    return content_digest(read_bytes(path))


def content_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
