"""The software on a node, and where it differs from the driver's."""

import hashlib
import platform
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

_EVERYWHERE = ("ray", "numpy", "pydantic", "torch", "transformers", "peft", "deepspeed", "xgrammar")
_WHERE_USED = ("vllm", "bitsandbytes")


def versions() -> dict[str, str]:
    found = {"Python": ".".join(platform.python_version_tuple()[:2]), "ecpo-ray": _source_digest()}
    for package in (*_EVERYWHERE, *_WHERE_USED):
        with suppress(PackageNotFoundError):
            # A CPU node may have the +cpu build of what a GPU node has as +cu130.
            found[package] = version(package).partition("+")[0]
    return found


def differences(driver: Mapping[str, str], node: Mapping[str, str]) -> Iterator[str]:
    for package, expected in driver.items():
        actual = node.get(package)
        if actual != expected and (actual or package not in _WHERE_USED):
            yield f"{package} is {actual or 'missing'}, and {expected} on the driver"


def _source_digest() -> str:
    """An image built from another commit has the same version number."""
    digest = hashlib.sha256()
    for package in ("ecpo_ray", "actors"):
        spec = find_spec(package)
        assert spec is not None
        for path in sorted(Path(str(spec.origin)).parent.rglob("*.py")):
            digest.update(path.read_bytes())
    return f"source {digest.hexdigest()[:8]}"
