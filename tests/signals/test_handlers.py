"""A program's own handlers, with ours beneath them."""

import asyncio
import os
import signal
import threading

import pytest

from suresave.signals import stop_requests, wakeup
from tests import rigs

pytestmark = rigs.posix_only


class Ticks:
    count = 0

    def changed(self, numbers):
        pass

    def tick(self):
        self.count += 1


def beneath_ours(program):
    def main():
        stop_requests.enable(ticks := Ticks())
        return program(ticks)

    return rigs.in_child(main)


def test_it_sees_only_its_own():
    def program(_):
        with stop_requests.Hold():
            seen = [signal.getsignal(signal.SIGUSR1), signal.signal(signal.SIGUSR1, print)]
            seen += [signal.signal(signal.SIGUSR1, signal.SIG_IGN)]
            with pytest.raises(TypeError):
                signal.signal(signal.SIGUSR1, "no handler")
            return [*seen, signal.getsignal(signal.SIGUSR1)]

    assert beneath_ours(program) == [signal.SIG_DFL, signal.SIG_DFL, print, signal.SIG_IGN]


def test_a_handler_that_leaves_the_next_signal_to_the_default_outlives_the_first():
    def program(ticks):
        stop_requests.SAME_REQUEST_SECONDS = 100
        stop_requests._state.handled_at = -100
        signal.signal(signal.SIGTERM, lambda number, _: signal.signal(number, signal.SIG_DFL))
        with wakeup._listener._lock:  # so that the thread hears of it late
            signal.raise_signal(signal.SIGTERM)
        before = ticks.count
        rigs.wait_until(lambda: ticks.count > before + 1)
        return signal.getsignal(signal.SIGTERM)

    assert beneath_ours(program) is signal.SIG_DFL


def test_it_runs_on_the_main_thread_after_a_save_on_another():
    def program(_):
        calls, hold = [], stop_requests.Hold()
        signal.signal(signal.SIGTERM, lambda *_: calls.append(wakeup.is_main_thread()))
        signal.raise_signal(signal.SIGTERM)
        before = list(calls)
        threading.Thread(target=hold.release).start()
        return before, rigs.wait_until(lambda: calls)

    assert beneath_ours(program) == ([], [True])


def test_asyncio_gets_its_signal():
    async def wait_for_it():
        arrived = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, arrived.set)
        os.kill(os.getpid(), signal.SIGTERM)
        return await asyncio.wait_for(arrived.wait(), 100)

    assert beneath_ours(lambda _: asyncio.run(wait_for_it()))
