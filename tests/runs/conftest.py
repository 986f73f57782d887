import pytest

from tests.s3 import S3


@pytest.fixture(params=["path", "file", S3])
def location(request, tmp_path):
    """A run_dir that does not exist yet, in each kind of store."""
    if request.param == "s3":
        return f"{request.getfixturevalue('bucket')}/a run"
    return tmp_path / "a run" if request.param == "path" else f"file://{tmp_path}/a run"


@pytest.fixture(params=["file", S3])
def uri(request, tmp_path):
    root = request.getfixturevalue("bucket") if request.param == "s3" else f"file://{tmp_path}"
    return f"{root}/a run"


@pytest.fixture
def logged(monkeypatch):
    """The messages of a module's logger, whichever handlers an earlier test has left on it."""

    def logged(module):
        messages = []
        for level in ("info", "warning"):
            monkeypatch.setattr(
                module.log, level, lambda text, *parts: messages.append(text % parts)
            )
        return messages

    return logged
