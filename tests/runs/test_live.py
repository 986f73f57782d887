import threading
from datetime import UTC, datetime, timedelta

import pytest

from ecpo_ray.errors import InputError, RunError
from ecpo_ray.reports.status import status_report
from ecpo_ray.runs import live
from ecpo_ray.runs.live import ActorStatus, ScaleAnswer, ScaleRequest, StageStatus, Status
from ecpo_ray.runs.stores import Store
from tests.actors.runs import until
from tests.cli.commands import ecpo

NAMES = ("generators", "verifiers", "scorer", "learner")


def stage(busy, queue=0, states=("ready",)):
    actors = [ActorStatus(state=state, at=None) for state in states]
    return StageStatus(actors=actors, queue=queue, groups_per_s=2.5, busy_share=busy, restarts=0)


def status(**changes):
    slow = stage(0.99, 12, ("ready", "ready", "unplaced"))
    stages = dict(zip(NAMES, (stage(0.4), slow, stage(0.01), stage(0.3, 1)), strict=True))
    return Status(
        state="running",
        updated=datetime.now(UTC),
        activity="training",
        stage="rl",
        step=7,
        stages=stages,
        bottleneck=live.bottleneck(stages),
        verifier_range=(1, 8),
    ).model_copy(update=changes)


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        ([stage(0.6), stage(0.2, 9), stage(0), stage(0.9)], "learner"),
        ([stage(1.0), stage(0.97, 9), stage(0), stage(0.2)], "verifiers"),
        ([stage(0.9), stage(0), stage(0, 3, ["starting"]), stage(0)], "scorer"),
        ([stage(0.3), stage(0.1), stage(0), stage(0.4)], None),
    ],
)
def test_the_bottleneck(stages, expected):
    assert live.bottleneck(dict(zip(NAMES, stages, strict=True))) == expected


def test_news_is_written_at_once_and_a_mere_change_of_load_later():
    written = status()

    def due(seconds=1, **changes):
        updated = written.updated + timedelta(seconds=seconds)
        return live.is_due(status(updated=updated, **changes), written, refresh_seconds=5)

    def scorer(*arguments):
        return written.stages | {"scorer": stage(*arguments)}

    assert not due()
    assert not due(stages=scorer(0.3, 7))
    assert due(stages=scorer(0.01, 0, ["starting"]))
    assert due(step=8)
    assert due(state="stopped")
    assert due(seconds=5)
    assert due(seconds=-3600)  # the clock was set back


def test_the_report():
    assert status_report(status()).splitlines() == [
        "At rl step 7: training",
        "stage              actors  queue  groups/s  busy  restarts",
        "generators              1      0      2.50   40%         0",
        "verifiers   2, 1 unplaced     12      2.50   99%         0",
        "scorer                  1      0      2.50    1%         0",
        "learner                 1      1      2.50   30%         0",
        "Bottleneck: verifiers. More are on their way.",
        "The verifiers follow their backlog, from 1 to 8.",
    ]


def test_a_job_that_fell_silent_is_not_shown_as_alive():
    old = status(updated=datetime.now(UTC) - timedelta(minutes=5))
    assert "may have been killed" in status_report(old).splitlines()[0]


def test_a_request_that_nobody_answers_is_withdrawn(tmp_path, monkeypatch):
    monkeypatch.setattr(live, "ANSWER_SECONDS", 0.1)
    store = Store(tmp_path)
    live.write_live(store, live.STATUS, status(scale=ScaleAnswer(id="an earlier one")))
    with pytest.raises(RunError, match="did not answer"):
        live.request_scale(store, ScaleRequest(generators=2))
    assert store.read(live.SCALE) is None


def test_a_jobs_refusal_is_passed_on(tmp_path):
    store = Store(tmp_path)
    live.write_live(store, live.STATUS, status())

    def job():
        request = until(lambda: live.read_live(store, live.SCALE, ScaleRequest))
        answer = ScaleAnswer(id=request.id, refusal=f"not {request.generators}")
        live.write_live(store, live.STATUS, status(scale=answer))

    threading.Thread(target=job, daemon=True).start()
    with pytest.raises(InputError, match="not 9"):
        live.request_scale(store, ScaleRequest(generators=9))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["status", "nowhere"], "no job has reported here"),
        (["status", "damaged"], "is damaged"),
        (["scale", "ended"], "give --verifiers"),
        (["scale", "ended", "--verifiers", "8:2"], "a range such as 2:16"),
        (["scale", "ended", "--verifiers", "0"], "from 1 up"),
        (["scale", "ended", "--verifiers", "2"], "the job here has finished"),
    ],
)
def test_the_commands_refuse_what_they_cannot_do(tmp_path, words, message):
    live.write_live(Store(tmp_path / "ended"), live.STATUS, status(state="finished"))
    Store(tmp_path / "damaged").write(live.STATUS, b"{")
    assert message in ecpo(words[0], tmp_path / words[1], *words[2:], status=2).stderr
    assert not (tmp_path / "nowhere").exists()
