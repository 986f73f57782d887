"""Short names for texts, the same in every process and release."""

import hashlib


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]
