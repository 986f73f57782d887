"""What a store's failure means: whether to try again, and what to tell the user."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ecpo_ray.errors import InputError, RunError

_FULL = (errno.ENOSPC, errno.EDQUOT)
_PASSING = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN)
_MISTAKES = {
    "NO_SUCH_BUCKET|InvalidBucketName|Bucket '.*' not found|ContainerNotFound": (
        "there is no such bucket; check its name, or create it"
    ),
    "ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|PERMISSION_DENIED|"
    "UNAUTHENTICATED|AuthorizationFailure|AuthenticationFailed": (
        "the store refused access; check the bucket's name and the environment's credentials"
    ),
}


class StoreError(RunError):
    """`mistake`: the location or the credentials are wrong. `passing`: trying again may help."""

    def __init__(self, message: str, mistake: bool = False, passing: bool = False) -> None:
        super().__init__(message)
        self.mistake, self.passing = mistake, passing


def explained(action: str, error: Exception, on_disk: bool) -> StoreError:
    number = getattr(error, "errno", None)
    if number in _FULL:
        cause = "the disk is full. Free some space; the same command then resumes the run."
        return StoreError(f"cannot {action}: {cause}")
    if on_disk and number:
        passing = number in _PASSING
        return StoreError(f"cannot {action}: {os.strerror(number)}", not passing, passing)
    detail = str(error).strip().partition("\n")[0]
    if not isinstance(error, OSError):
        return StoreError(f"cannot {action}: {detail}", mistake=True)
    for pattern, cause in _MISTAKES.items():
        if re.search(pattern, detail):
            return StoreError(f"cannot {action}: {cause}", mistake=True)
    if found := re.search(
        r"(?:curlCode: \d+, |CURL error \[\d+\]=)([^;{]+?)(;|$| error_info)", detail
    ):
        reason = found[1]
        detail = f"the store does not answer; check its endpoint and the network ({reason})"
    return StoreError(f"cannot {action}: {detail}", passing=True)


@contextmanager
def blaming_location(field: str | None = None) -> Iterator[None]:
    """At a command's start, a wrong bucket or key is bad input and not a run that failed."""
    try:
        yield
    except StoreError as error:
        if error.mistake:
            raise InputError(str(error), field=field) from None
        raise


@contextmanager
def reporting_full_disk(place: object) -> Iterator[None]:
    """`place` is named if the error itself names no file."""
    try:
        yield
    except OSError as error:
        if error.errno not in _FULL:
            raise
        raise explained(f"write to {error.filename or place}", error, on_disk=True) from None
