"""What the guard makes of a main thread, the waits of a GPU job included."""

import sys
import threading
import time
from types import SimpleNamespace

import pytest

from suresave.distributed.guard import main_thread


def place_inside(call, on_accelerator):
    """The place as seen from inside a method, as if that were native code and had no frame."""
    seen = []

    def native(*arguments):
        seen.append(main_thread.classify(main_thread.stack_of(sys._getframe(1)), on_accelerator))

    call(SimpleNamespace(item=native, to=native, wait=native, sleep=native))
    return seen[0]


# Outside any call, as Python 3.10 tells only the line that a frame is at.
CALLS = [
    (lambda loss: loss.item(), "device sync", "working"),
    (lambda loss: print(loss.item()), "device sync", "working"),
    (lambda loss: loss.to("cpu"), "device sync", "working"),
    (lambda work: work.wait(), "collective", "collective"),
    (lambda store: store.wait(["key"]), "working", "working"),
    (lambda time: time.sleep(float("9")), "working", "working"),
]


@pytest.mark.parametrize(("call", "with_gpu", "without"), CALLS)
def test_a_native_call_is_known_by_its_name(call, with_gpu, without):
    assert (place_inside(call, True), place_inside(call, False)) == (with_gpu, without)


def stillness_during(work):
    done, seen = threading.Event(), []
    watching = main_thread.Sampler(0)

    def watch():
        while not done.wait(0.25):
            seen.append(watching.sample().still_seconds)

    thread = threading.Thread(target=watch)
    thread.start()
    work()
    done.set()
    thread.join()
    return max(seen)


def test_a_loop_that_is_in_the_same_call_at_every_glance_is_moving(monkeypatch):
    monkeypatch.setattr(main_thread, "_has_gpu", lambda: True)  # so that CPU time is no help

    def loop():
        for _ in range(15):
            time.sleep(0.1)

    assert stillness_during(loop) < 0.7
    assert stillness_during(lambda: time.sleep(1.5)) > 0.7
