import socket
import threading
import time
from contextlib import suppress

import pytest

from ecpo_ray.errors import InputError, RunError
from ecpo_ray.runs import stores
from ecpo_ray.runs.folder import RunFolder
from ecpo_ray.runs.stores import Store
from tests.s3 import free_ports


def reads_writes_and_removes(store):
    assert (store.read("live/status.json"), store.files()) == (None, [])
    store.write("live/status.json", b"old")
    store.write("live/status.json", b"new")
    store.write("a b/é#1%.gz", b"not gzip")
    store.write("empty", b"")
    assert [store.read(name) for name in store.files()] == [b"not gzip", b"", b"new"]
    assert store.children() == {"a b": False, "empty": True, "live": False}
    for name in ("live/status.json", "a b", "never there"):
        store.remove(name)
    assert store.files() == ["empty"]


def test_a_store_reads_writes_and_removes(location):
    reads_writes_and_removes(Store(location))


def test_so_does_one_that_needs_folders_and_renames():
    reads_writes_and_removes(Store("mock:///bucket/run"))


@pytest.mark.parametrize("form", ["{}/a b/", "{}//a b", " {}/./a b ", "{}/a%20b"])
def test_a_uri_names_the_same_folder_however_it_is_typed(uri, form):
    Store(f"{uri}/a b").write("file", b"1")
    assert Store(form.format(uri)).read("file") == b"1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, InputError, "refused access"),
        ({"bucket": "s3://missing/run"}, InputError, "s3://missing/run.*bucket"),
        ({"bucket": "s4://tests/run"}, InputError, "Unrecognized filesystem"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:{port}"}, RunError, "does not answer"),
    ],
)
def test_a_store_that_cannot_be_used_fails_at_once(bucket, monkeypatch, change, kind, message):
    for name in filter(str.isupper, change):
        monkeypatch.setenv(name, change[name].format(port=free_ports(1)[0]))
    began = time.monotonic()
    with pytest.raises(kind, match=message), RunFolder(change.get("bucket", bucket)).claimed():
        pass
    assert time.monotonic() - began < 10


class Relay:
    """Passes connections on to the server, or drops them while it is `down`."""

    def __init__(self, port):
        self.listener, self.down = socket.create_server(("127.0.0.1", 0)), False
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def _accept(self, port):
        with suppress(OSError):
            while True:
                client = self.listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", port))
                for pair in ((client, server), (server, client)):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, sink):
        with source, suppress(OSError):
            while (chunk := source.recv(65536)) and not self.down:
                sink.sendall(chunk)
            sink.shutdown(socket.SHUT_RDWR)


@pytest.mark.slow
def test_an_outage_is_outlasted_and_a_lasting_one_reported(bucket, s3_server, monkeypatch):
    monkeypatch.setattr(stores, "RETRY_PAUSES", (0.01, 0.01))
    relay, warnings = Relay(s3_server.port), []
    store = Store(f"{bucket}?endpoint_override=http://127.0.0.1:{relay.listener.getsockname()[1]}")
    with relay.listener:
        store.write("file", b"1")
        relay.down = True
        monkeypatch.setattr(stores.log, "warning", lambda *_: setattr(relay, "down", False))
        store.write("file", b"2")
        assert not relay.down

        relay.down = True
        monkeypatch.setattr(stores.log, "warning", lambda *parts: warnings.append(parts))
        with pytest.raises(RunError, match=f"cannot write {bucket}/file.*does not answer"):
            store.write("file", b"3")
    assert len(warnings) == 2
    assert Store(bucket).read("file") == b"2"
