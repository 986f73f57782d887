"""Joins the Ray cluster that is there, or starts a private one that contacts nothing."""

import logging
import os
import secrets
import signal
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType

import ray
from ray._private import ray_constants, services, state

from ecpo_ray.errors import RunError
from ecpo_ray.runs.launch import Node, Supply

log = logging.getLogger("ecpo_ray.cluster")

_MAX_TEMP_PREFIX = 30  # Ray's socket paths must stay under 108 bytes
_TOKEN = secrets.token_hex(32)  # Ray reads its token once a process


@contextmanager
def connected() -> Iterator[Supply]:
    private = False
    with ExitStack() as cleanup:
        # The driver reports a failed call itself, and need not fetch each of its results.
        cleanup.enter_context(_environment({"RAY_IGNORE_UNHANDLED_ERRORS": "1"}))
        if not ray.is_initialized():
            on_sigterm = signal.getsignal(signal.SIGTERM)  # Ray puts its own in place
            # RAY_ADDRESS, or what `ray start` noted. "auto" would also join another job's
            # private cluster.
            address = services.get_ray_address_from_environment(None, None)  # type: ignore[arg-type]
            if private := address in (None, "local"):
                _start_private(cleanup)
            else:
                _join(address, cleanup)
            signal.signal(signal.SIGTERM, on_sigterm)
        yield Supply(live_nodes(), private)


def live_nodes() -> list[Node]:
    return [
        Node(node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0), node["Labels"])
        for node in ray.nodes()
        if node["Alive"]
    ]


def draining_nodes() -> set[str]:
    try:
        return set(state.state.get_draining_nodes())
    except ray.exceptions.RayError:  # the head is going; the calls that matter will say so
        return set()


def _join(address: str, cleanup: ExitStack) -> None:
    log.info("Joining the Ray cluster at %s", address)
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise RunError(
            f"cannot join the Ray cluster at {address}: {error}\n"
            "Set RAY_ADDRESS=local to run on a private cluster instead."
        ) from error
    cleanup.callback(ray.shutdown)


def _start_private(cleanup: ExitStack) -> None:
    log.info("Starting a private Ray cluster")
    short = len(tempfile.gettempdir()) <= _MAX_TEMP_PREFIX - len("/ecpo-12345678")
    folder = cleanup.enter_context(
        tempfile.TemporaryDirectory(
            prefix="ecpo-", dir=None if short else "/tmp", ignore_cleanup_errors=True
        )
    )
    # A Ray head asks the cloud metadata addresses which cloud it is on, even with usage
    # statistics off, unless it finds this file in its home. The actors get the real home back.
    Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    for_actors = {"HOME": str(Path.home()), "TMPDIR": folder}
    for_ray = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_TOKEN": _TOKEN,
        # Listen on loopback alone.
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONUSERBASE": site.getuserbase(),
    }
    cleanup.enter_context(_environment(for_ray))

    def override(module: ModuleType, name: str, value: object) -> None:
        cleanup.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, value)

    override(ray_constants, "ENABLE_RAY_CLUSTER", False)  # this process read the variable on import
    override(ray_constants, "AUTOSCALER_EVENTS", 0)  # hints at node types that cannot be added
    # `timeout` and the like signal a whole process group, and Ray must outlast the driver's save.
    # Its processes still end with the driver, whom the kernel watches for them.
    override(services, "ConsolePopen", partial(services.ConsolePopen, process_group=0))
    cleanup.callback(ray.shutdown)
    with _environment({"HOME": folder}):
        ray.init(
            "local",
            include_dashboard=False,
            logging_level=logging.WARNING,
            runtime_env={"env_vars": for_actors},
            _temp_dir=folder,
        )


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
