"""Object-store URIs as users write them. One that passes `checked_uri` is safe to show."""

import re
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote

from ecpo_ray.errors import InputError

_URI = re.compile(
    r"(?P<scheme>[A-Za-z][\w+.-]*)://(?P<host>[^/?]*)(?P<path>[^?]*)(\?(?P<query>.*))?"
)
_ONE_SLASH = re.compile(r"(s3|gs|gcs|abfss?|hdfs|file):/", re.IGNORECASE)
# A secret key may hold a slash, and Azure's container@account holds no colon.
_PASSWORD = re.compile(r"(://|=)[^/@]*:[^@]*@|^s3://[^/]*@", re.IGNORECASE)
_GCS = ("endpoint_override", "scheme", "project_id", "retry_limit_seconds")
_AZURE = ("blob_storage_authority", "dfs_storage_authority", "enable_tls", "credential_kind")
_OPTIONS = {
    "s3": ("endpoint_override", "scheme", "region", "tls_ca_file_path"),
    "gs": _GCS,
    "gcs": _GCS,
    "abfs": _AZURE,
    "abfss": _AZURE,
}


def is_uri(location: str | Path) -> bool:
    """With a slash missing it still counts, or it would name a local folder called `s3:`."""
    return isinstance(location, str) and bool("://" in location or _ONE_SLASH.match(location))


def checked_uri(text: str) -> str:
    """The URI in its plain form. No message repeats it, as it may hold a secret."""
    found = _URI.fullmatch(text.strip())
    if found is None:
        raise InputError("this is neither a path nor a URI; write one as s3://bucket/folder")
    if _PASSWORD.search(unquote(found[0])):
        raise InputError(
            "take the credentials out of the URI, which is stored and shown; set them in the "
            "environment, as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    scheme, host, query = found["scheme"].lower(), found["host"], found["query"]
    allowed = _OPTIONS.get(scheme, ())
    if any(key not in allowed for key, _ in parse_qsl(query or "", keep_blank_values=True)):
        takes = f"only {', '.join(allowed)}" if allowed else "nothing"
        raise InputError(f"after its ? this URI takes {takes}; credentials go in the environment")
    parts = [part for part in found["path"].split("/") if part not in ("", ".")]
    if ".." in parts:
        raise InputError("a URI cannot hold '..'; write the folder in full")
    if scheme == "file" and (host or not parts):
        raise InputError("a file URI takes three slashes and a whole path, as file:///mnt/runs/a")
    if scheme in _OPTIONS and not host:
        raise InputError(f"the URI names no bucket; write {scheme}://bucket/folder")
    return "/".join([f"{scheme}://{host}", *parts]) + (f"?{query}" if query else "")


def joined(location: str | Path, name: str) -> str:
    folder, mark, query = str(location).partition("?") if is_uri(location) else (location, "", "")
    return f"{folder}/{name}{mark}{query}" if name not in ("", ".") else str(location)


def escaped(uri: str) -> str:
    """As pyarrow needs it: people write spaces and other letters as they are."""
    found = _URI.fullmatch(uri)
    assert found is not None
    start, end = found.span("path")
    return uri[:start] + quote(unquote(found["path"])) + uri[end:]


def redacted(text: str) -> str:
    """For repeating a word that has not been checked."""
    return re.sub(r"(://[^?]*\?).*", r"\1...", re.sub(r"://.*@", "://...@", text))
