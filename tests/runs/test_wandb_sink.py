"""Real wandb, offline, read back from the file that `wandb sync` would upload."""

import json
import math
import os
import socket
import struct
import sys

import psutil
import pytest

from ecpo_ray.errors import InputError
from ecpo_ray.runs.recipe import WandbSettings
from ecpo_ray.runs.recipe_files import load_recipe
from ecpo_ray.runs.wandb_sink import WandbSink, check_wandb

SETTINGS = WandbSettings(project="trials", entity="team")


@pytest.fixture(autouse=True)
def _offline_and_without_the_users_account(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.chdir(tmp_path)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        yield
        if wandb := sys.modules.get("wandb"):
            wandb.teardown()


def opened(folder):
    return WandbSink(SETTINGS, load_recipe("smoke", ["rl.group_size=5"])[0], "run-1", folder)


def records(folder, kind):
    """The file is a LevelDB log: blocks of 32 KiB, and a header of 7 bytes on each piece."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, at, pieces, found = path.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        if (left := -at % 32768) < 7:
            at += left
        _, length, part = struct.unpack_from("<IHB", data, at)
        pieces += data[at + 7 : at + 7 + length]
        at += 7 + length
        if part in (1, 4):
            found.append(Record.FromString(pieces))
            pieces = b""
    return [getattr(record, kind) for record in found if record.HasField(kind)]


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def rows(folder):
    stored = [values(row.item) for row in records(folder, "history")]
    return [{key: row[key] for key in row if not key.startswith("_")} for row in stored]


def test_each_stage_has_its_own_axis_and_a_repeated_step_is_kept(tmp_path):
    logged = [("sft", 7, 2.5), ("rl", 1, 0.5), ("rl", 2, 0.25), ("rl", 1, math.inf)]
    sink = opened(tmp_path)
    for stage, step, loss in logged:
        sink.log(stage, step, {"loss": loss})
    sink.close()

    assert rows(tmp_path) == [{f"{s}/step": step, f"{s}/loss": loss} for s, step, loss in logged]
    axes = {m.glob_name: m.step_metric for m in records(tmp_path, "metric") if m.glob_name}
    assert axes == {"sft/*": "sft/step", "rl/*": "rl/step"}
    run = records(tmp_path, "run")[0]
    assert (run.entity, run.project, run.run_id) == ("team", "trials", "run-1")
    assert values(run.config.update)["rl"]["group_size"] == 5


def test_a_restart_asks_to_continue_the_same_run(tmp_path, monkeypatch):
    """Only a server joins the two parts, so the request is all that can be seen here."""
    import wandb

    asked, init = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **given: asked.append(given) or init(**given))
    for node, steps in (("first", [1, 2, 3]), ("second", [3, 4])):
        sink = opened(tmp_path / node)
        for step in steps:
            sink.log("rl", step, {"reward": 1.0})
        sink.close()
        assert [row["rl/step"] for row in rows(tmp_path / node)] == steps
        assert records(tmp_path / node, "run")[0].run_id == "run-1"
    assert asked[1]["resume"] == "allow"


def test_the_death_of_wandbs_service_warns_once_and_stops_nothing(tmp_path, caplog):
    others = set(psutil.Process().children())
    sink = opened(tmp_path)
    (service,) = set(psutil.Process().children()) - others
    service.kill()
    service.wait(10)
    for step in range(50):
        sink.log("rl", step, {"loss": 1.0})
    sink.close()
    assert caplog.text.count("W&B failed") == 1


def test_without_a_key_the_check_refuses_and_the_sink_does_not_ask(monkeypatch, tmp_path, caplog):
    monkeypatch.delenv("WANDB_MODE")
    with pytest.raises(InputError, match=r"wandb\.project: W&B has no key"):
        check_wandb(SETTINGS)
    sink = opened(tmp_path)
    sink.log("rl", 1, {"loss": 1.0})
    sink.close()
    assert caplog.text.count("W&B has no key") == 1


def test_a_key_in_the_environment_passes_and_is_not_stored(monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    check_wandb(SETTINGS)
    assert not (tmp_path / "NETRC").exists()


def test_a_project_name_that_wandb_would_refuse_is_bad_input():
    with pytest.raises(InputError, match=r"wandb\.project: .*team/trials"):
        check_wandb(WandbSettings(project="team/trials"))


def test_the_extra_is_needed_only_with_a_project(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    check_wandb(WandbSettings())
    with pytest.raises(InputError, match=r"wandb\.project: .*`wandb` extra"):
        check_wandb(SETTINGS)
