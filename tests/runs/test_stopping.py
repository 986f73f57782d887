import asyncio
import signal

import pytest

from ecpo_ray.runs.stopping import Stop


def stopped_by(*signals):
    """What gets done, when the signals arrive during a step."""
    done, stop = [], Stop()

    async def job():
        with stop.listening():
            with stop.deferred():
                for number in signals:
                    signal.raise_signal(number)
                    await asyncio.sleep(0.05)
                done.append("the step")
            done.append("the next step")

    before = signal.getsignal(signal.SIGTERM)
    try:
        with pytest.raises(asyncio.CancelledError):
            asyncio.run(job())
    finally:
        signal.signal(signal.SIGTERM, before)
    assert stop.signal == signals[0]
    return done


@pytest.mark.parametrize("signals", [[signal.SIGINT], [signal.SIGTERM, signal.SIGTERM]])
def test_a_step_is_finished_first(signals):
    assert stopped_by(*signals) == ["the step"]


def test_a_second_ctrl_c_does_not_wait():
    assert stopped_by(signal.SIGINT, signal.SIGINT) == []
