"""The names of the files in a data set's folder."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from ecpo_ray.files import read_bytes

DOCUMENTS = "documents.jsonl"
SKELETONS = "skeleton.jsonl"
WINDOWS = "window_input.jsonl"
TRAJECTORIES = "traj_pred.jsonl"
LABELS = "window_label.jsonl"
AUDIT_REFS = "audit_ref.jsonl"
STAGE_MAP = "mapping/event2skeleton.json"
ROLE_MAP = "mapping/role2norm.json"
VERIFIER_C = "verifier_c"

REQUIRED = (DOCUMENTS, SKELETONS, WINDOWS, TRAJECTORIES)
SPLITS = ("train", "dev", "test")


def window_list(split: str) -> str:
    return f"splits/window_{split}.txt"


def document_list(split: str) -> str:
    return f"splits/doc_{split}.txt"


def locate(folder: Path, name: str) -> Path:
    """The file `name`, or failing that its `.json` or gzipped form. It may not exist."""
    names = (name, name.replace(".jsonl", ".json"))
    forms = (folder / f"{form}{ending}" for ending in ("", ".gz") for form in names)
    return next((path for path in forms if path.exists()), folder / name)


def digest_files(folder: Path, paths: Iterable[Path]) -> str:
    """A hash of the files' names and bytes, which survives moving the folder."""
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(folder).as_posix() for path in paths):
        digest.update(name.encode(errors="backslashreplace"))
        digest.update(hashlib.sha256(read_bytes(folder / name)).digest())
    return digest.hexdigest()
