"""Ctrl-C and SIGTERM: they interrupt any wait, but never a step of the learner."""

import asyncio
import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.signal = number


def exit_status(stop: KeyboardInterrupt) -> int:
    """As a shell reports a signal, so that no scheduler takes the run for finished."""
    return 128 + (stop.signal if isinstance(stop, Stopped) else signal.SIGINT)


@contextmanager
def resumable() -> Iterator[None]:
    """Around a command that goes on from where a signal stopped it."""
    unwind_on_sigterm()
    try:
        yield
    except KeyboardInterrupt as stop:
        log.info("Stopped. The same command resumes the run.")
        raise SystemExit(exit_status(stop)) from None


def unwind_on_sigterm() -> None:
    """So that locks and clusters are released, as they are after Ctrl-C."""

    def unwind(number: int, _: FrameType | None) -> None:
        signal.signal(number, signal.SIG_IGN)  # schedulers and shells repeat it
        raise Stopped(number)

    signal.signal(signal.SIGTERM, unwind)


class Stop:
    """Turns a signal into the cancellation of the task that is `listening`."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._deferred = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        before = {number: signal.getsignal(number) for number in _SIGNALS}
        for number in _SIGNALS:
            loop.add_signal_handler(number, self._receive, number, task)
        try:
            yield
        finally:
            for number in _SIGNALS:
                loop.remove_signal_handler(number)
                repeated = number == self.signal == signal.SIGTERM
                signal.signal(number, signal.SIG_IGN if repeated else before[number])

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferred = True
        try:
            yield
        finally:
            self._deferred = False
            if self.signal is not None:
                raise asyncio.CancelledError

    def _receive(self, number: int, task: asyncio.Task[object]) -> None:
        if self.signal is None:
            self.signal = number
            hurry = "; press Ctrl-C again not to wait" if number == signal.SIGINT else ""
            log.info("Stopping, once any step under way is saved%s", hurry)
            if not self._deferred:
                task.cancel()
        elif number == signal.SIGINT:
            task.cancel()
