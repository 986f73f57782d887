"""Seeds that depend on what is being drawn, never on the order in which work happens."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed, the same in every process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
