"""Whole runs of a toy task, on real Ray and DeepSpeed."""

import os
import subprocess
import sys

import pytest
import ray

from actors import team
from actors.generator import Generators
from ecpo_ray.errors import RunError
from ecpo_ray.policy.adapters import Adapter
from ecpo_ray.runs.checkpoints import latest_checkpoint
from ecpo_ray.runs.run import Run
from tests.actors.faulty import DeafGenerator, RankWithOneNan
from tests.models import save_classifier
from tests.toy import toy_recipe

pytestmark = pytest.mark.slow

DROPOUT = "model.lora.dropout=0.1"


@pytest.fixture(scope="module")
def lockstep(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("lockstep"), DROPOUT)


def untimed(lines):
    return [{key: line[key] for key in line if not key.endswith("_per_s")} for line in lines]


def assert_all_cpus_are_free():
    everything = ray.remote(num_cpus=ray.cluster_resources()["CPU"])(lambda: "free")
    assert ray.get(everything.remote(), timeout=60) == "free"


def first_draws(rollouts):
    rows = [row for row in rollouts if row["version"] == 0]
    return {(row["example_id"], row["member"]): row["answer"] for row in rows}


def test_reward_rises(lockstep):
    assert lockstep.rl[0]["reward"] < 0.5
    assert lockstep.rl[-1]["reward"] > 0.8
    assert lockstep.summary.test == {"SFT": {"accuracy": 0.0}, "RL": {"accuracy": 1.0}}


def test_lockstep_is_on_policy_and_its_kl_starts_at_zero(lockstep):
    assert {line["max_staleness"] for line in lockstep.rl} == {0}
    assert max(line["sampler_gap"] for line in lockstep.rl) < 1e-4
    assert lockstep.rl[0]["kl"] == 0 < lockstep.rl[-1]["kl"]
    assert lockstep.rl[1]["kl_beta"] == pytest.approx(0.05 * 0.9990005)


def test_the_adapter_that_ships_is_the_earliest_best_on_dev(lockstep):
    dev = {line["step"]: line["accuracy"] for line in lockstep.lines if line["stage"] == "dev"}
    assert list(dev) == [0, 2, 4, 6]
    assert lockstep.summary.selected_step == min(step for step in (2, 4, 6) if dev[step] == 1) < 6
    assert Adapter.read(lockstep.folder.adapter) == latest_checkpoint(lockstep.folder).best


def test_a_run_stopped_twice_and_given_more_verifiers_ends_bit_for_bit_the_same(
    lockstep, train, tmp_path, monkeypatch
):
    stops, log_step = [("sft", 3), ("rl", 3)], Run.log_step

    def stopping(run, *arguments):
        log_step(run, *arguments)
        if stops and (run.progress.stage, run.progress.step) == stops[0]:
            raise RunError(f"stopped at {stops.pop(0)}")

    monkeypatch.setattr(Run, "log_step", stopping)
    for _ in range(2):
        with pytest.raises(RunError, match="stopped at"):
            train(tmp_path, DROPOUT)
    resumed = train(tmp_path, DROPOUT, "verifiers.count=4")
    assert untimed(resumed.lines) == untimed(lockstep.lines)
    assert resumed.rollouts == lockstep.rollouts
    assert latest_checkpoint(resumed.folder).learner == latest_checkpoint(lockstep.folder).learner


def test_a_run_that_is_ended_early_still_ships_what_rl_learnt(train, tmp_path, monkeypatch):
    save = Run.save

    def stopping(run, state):
        save(run, state)
        if (run.progress.stage, run.progress.step) == ("rl", 2):
            raise RunError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(Run, "save", stopping)
        with pytest.raises(RunError, match="stopped"):
            train(tmp_path, "eval.every=50")
    ended = train(tmp_path, "eval.every=50", "rl.steps=2")
    assert ended.summary.selected_step == 2
    assert Adapter.read(ended.folder.adapter) != Adapter.read(ended.folder.sft_adapter)


def test_two_generators_stream_within_the_bound_with_retries_and_a_classifier(
    lockstep, train, tmp_path
):
    save_classifier(tmp_path / "classifier", "llama")
    run = train(
        tmp_path,
        f"model.init_adapter={lockstep.folder.sft_adapter}",
        "sft.steps=0",
        "generators.count=2",
        "generators.groups_per_call=2",
        "rl.max_staleness=2",
        "rl.retries=3",
        "rl.lr=2e-4",
        f"scorer.classifier={tmp_path / 'classifier'}",
        "scorer.classifier_weight=0.5",
    )
    assert Adapter.read(run.folder.sft_adapter) == Adapter.read(lockstep.folder.sft_adapter)
    assert 0 < max(line["max_staleness"] for line in run.rl) <= 2
    assert 0 < run.rl[0]["retries"] <= 3
    # The first three groups start as in the run without retries; only the invalid are redrawn.
    once, retried = (first_draws(rows) for rows in (lockstep.rollouts, run.rollouts))
    right = {key for key in once.keys() & retried.keys() if once[key] == "yes"}
    assert right < {key for key in once if retried.get(key) == "yes"}
    assert len({row["reward/classifier"] for row in run.rollouts}) > 1
    for row in run.rollouts:
        assert row["prompt"].strip() == row["example_id"]
        assert row["reward/yes"] == (row["answer"] == "yes")
        assert row["reward"] == pytest.approx(row["reward/yes"] + row["reward/classifier"] / 2)


def test_nan_on_one_of_two_ranks_skips_the_step_and_publishes_nothing(train, tmp_path, monkeypatch):
    published, publish = [], Generators.publish

    async def watched(generators, adapter, version):
        published.append(version)
        await publish(generators, adapter, version)

    monkeypatch.setattr(team, "LearnerRank", RankWithOneNan)
    monkeypatch.setattr(Generators, "publish", watched)
    run = train(tmp_path, "learner.ranks=2", "learner.zero_stage=2", "rl.steps=3")
    assert [line["skipped"] for line in run.rl] == [0, 1, 0]
    assert run.rl[1]["grad_norm"] is None
    assert published.count(1) == 1
    assert {row["step"]: row["version"] for row in run.rollouts} == {1: 0, 2: 1, 3: 1}


def test_the_command_joins_a_cluster_and_leaves_it_running(cluster, tmp_path, model_folder):
    address = ray.get_runtime_context().gcs_address
    command = ["-m", "ecpo_ray", "train", toy_recipe(tmp_path, model_folder), "rl.steps=1"]
    done = subprocess.run(
        [sys.executable, *command],
        env=os.environ | {"RAY_ADDRESS": address},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert f"Joining the Ray cluster at {address}" in done.stderr
    assert_all_cpus_are_free()


def test_a_sampler_that_ignores_updates_stops_the_run(train, tmp_path, monkeypatch):
    monkeypatch.setattr(team, "Generator", DeafGenerator)
    with pytest.raises(RunError, match="ignoring updates"):
        train(tmp_path, "rl.lr=1e-7")  # far below any difference in log-probs


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("constant", "dynamic sampling discarded 33 groups"),
        ("nan", "the reward 'yes' for 'train.' is .*nan"),
        ("raises", "(?s)a verifier failed.*the verifier's own mistake"),
        ("hangs", r"a verifier did not answer within timeouts\.call"),
    ],
)
def test_a_broken_reward_stops_the_run_and_leaves_no_actor(train, tmp_path, fault, message):
    deadline = f"timeouts.call={40 if fault == 'hangs' else 600}"
    with pytest.raises(RunError, match=message):
        train(tmp_path, f"task.fault={fault}", "rl.dynamic_sampling=true", deadline)
    assert_all_cpus_are_free()
