"""Ctrl+C at every point where Python can deliver it, while other threads are at work."""

import itertools
import os
import signal
import sys
import threading

import pytest

import suresave
from suresave.storage import threads
from tests import rigs
from tests.states import value_in, weights

THREADED = {"threading.py", "threads.py", "workers.py", "background.py"}


def is_interrupted_at(number, action):
    """Python runs a signal's handler as a function begins, and after a call into C."""
    points = []

    def profile(frame, event, argument):
        code = frame.f_code
        if event not in ("call", "c_return") or os.path.basename(code.co_filename) not in THREADED:
            return
        if code is threading.Condition.__enter__.__code__ and is_in_thread_start(frame):
            return  # which no program can guard against
        points.append(code)
        if len(points) == number:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert len(points) < number, f"Ctrl+C was lost in {points[-1]}"
    return False


def is_in_thread_start(frame):
    return frame.f_back.f_back.f_code is threading.Thread.start.__code__


@pytest.mark.parametrize(
    "call", ["save", "load", pytest.param("save_async", marks=pytest.mark.slow)]
)
def test_ctrl_c_anywhere_arrives_and_hangs_nothing(call, small_disk):
    path, old, new = small_disk(64) / "a.pt", weights(9, 1), weights(9, 2)
    action = {
        "save": lambda: suresave.save(old, path),
        "save_async": lambda: suresave.save_async(old, path).result(),
        "load": lambda: suresave.load(path),
    }[call]

    def sweep():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        suresave.save(old, path)
        for number in itertools.count(1):
            signal.alarm(30)
            if not is_interrupted_at(number, action):
                break
            if call == "save_async":  # as a handler would, and nothing may overwrite that
                suresave.save(new, path)
            for thread in threading.enumerate():
                if thread.is_alive() and not thread.daemon and thread.name.startswith("suresave"):
                    thread.join()
            assert os.listdir(path.parent) == ["a.pt"]
            assert call != "save_async" or value_in(path) == 2
        return number

    assert rigs.in_child(sweep) > 40


def test_a_wait_ends_with_the_event_or_with_its_time():
    event = threads.Event()
    assert not event.wait(0.01)
    threading.Thread(target=event.set).start()
    assert event.wait() and event.wait(0)
    event.clear()
    assert not event.wait(0)
