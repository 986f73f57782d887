"""A real S3 server on loopback: SeaweedFS, as `micromamba create -p .tools seaweedfs` installs it.

The `bucket` fixture gives the URI of an empty folder there, and sets the environment that this
process and its children need to reach it. The server takes 20 s to start, so mark its tests slow.
"""

import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

BUCKET = "tests"
S3 = pytest.param("s3", marks=pytest.mark.slow)
_ADMIN = "admin"
_SERVICES = ("master", "volume", "filer", "s3")


@dataclass(frozen=True)
class S3Server:
    process: subprocess.Popen
    port: int
    environment: dict[str, str]


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [one.getsockname()[1] for one in sockets]


@contextmanager
def running_s3(folder):
    tools = Path(__file__).resolve().parents[1] / ".tools" / "bin"
    weed = shutil.which("weed", path=f"{tools}{os.pathsep}{os.environ['PATH']}")
    if weed is None:
        pytest.skip("no SeaweedFS; run: micromamba create -y -p .tools -c conda-forge seaweedfs")

    key, secret = secrets.token_hex(8), secrets.token_hex(16)
    # An admin's write would create a missing bucket, which no real store does.
    users = [
        {"name": name, "credentials": [{"accessKey": name, "secretKey": secret}], "actions": rights}
        for name, rights in {_ADMIN: ["Admin"], key: ["Read", "Write", "List"]}.items()
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": users}))
    names = [f"{service}.{kind}" for service in _SERVICES for kind in ("port", "port.grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [
        *(weed, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=64"),
        *("-volume.max=100", "-volume.minFreeSpace=0", "-filer.localSocket=filer.sock"),
        *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        server = S3Server(process, ports["s3.port"], environment)
        with reaching(server):
            _make_bucket(server, folder / "log")
        yield server
    finally:
        process.kill()
        process.wait()
        for port in ports.values():
            for left in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                left.unlink()


@contextmanager
def reaching(server):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield


def _make_bucket(server, log):
    from pyarrow import fs

    deadline = time.monotonic() + 90
    system = fs.S3FileSystem(
        access_key=_ADMIN,
        secret_key=server.environment["AWS_SECRET_ACCESS_KEY"],
        endpoint_override=server.environment["AWS_ENDPOINT_URL"],
        allow_bucket_creation=True,
        request_timeout=60,
    )
    while True:
        try:
            system.create_dir(BUCKET)
            for _ in range(2):  # it takes one write, and stalls the next until it has warmed up
                with system.open_output_stream(f"{BUCKET}/ready") as stream:
                    stream.write(b"1")
            return
        except OSError as error:
            if server.process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"SeaweedFS did not start: {error}\n{log.read_text()[-3000:]}")
            time.sleep(0.2)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3_server):
    with reaching(s3_server):
        yield f"s3://{BUCKET}/{secrets.token_hex(4)}"


def upload(folder, uri):
    from ecpo_ray.runs.stores import Store
    from tests.handwritten import contents

    store = Store(uri)
    for name, content in contents(folder).items():
        store.write(name, content)
    return uri
