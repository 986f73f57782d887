"""Opens pyarrow's file systems with deadlines, as their defaults wait for many minutes."""

import os
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from pyarrow import fs

from ecpo_ray.uris import escaped

_SILENCE_SECONDS = 10


def open_file_system(uri: str) -> tuple[Any, str]:
    """The file system, and the URI's path in it."""
    parts = urlsplit(escaped(uri))
    options = dict(parse_qsl(parts.query))
    if parts.scheme == "s3":
        return _s3(parts.netloc, options), parts.netloc + unquote(parts.path)
    if parts.scheme in ("gs", "gcs") and "retry_limit_seconds" not in options:
        uri += f"{'&' if options else '?'}retry_limit_seconds={_SILENCE_SECONDS}"
    system, path = fs.FileSystem.from_uri(escaped(uri))
    return system, path


def _s3(bucket: str, options: dict[str, str]) -> Any:
    from_environment = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if from_environment:
        options.setdefault("endpoint_override", from_environment)
    if not options.keys() & {"endpoint_override", "region"}:
        options["region"] = fs.resolve_s3_region(bucket)
    return fs.S3FileSystem(
        **options,
        connect_timeout=_SILENCE_SECONDS,
        request_timeout=_SILENCE_SECONDS,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=2),
        allow_delayed_open=True,  # a small file takes one request, not three
    )
