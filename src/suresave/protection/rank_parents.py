"""torchrun's agent and the parent of `torch.multiprocessing.spawn`, when they are told to stop.

Stock, one kills its ranks after 30 s, and the other takes them with it at once. Here they pass the
request on through the run's log, and wait for the ranks that save. Then they go on as in stock.
"""

import signal
import sys
import time
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

import psutil

from suresave.protection import hooking
from suresave.protection.hooking import Call
from suresave.protection.protected_run import Run
from suresave.signals import handlers, stop_requests
from suresave.signals.stop_requests import SAME_REQUEST_SECONDS

_POLL_SECONDS = 0.05

_waiting_since: list[float] = []
_earlier_stops = 0


def patch_agent(module: ModuleType, run: Run) -> list[Any]:
    agent = module.SimpleElasticAgent
    return [
        (hooking.find(agent, "run", "self"), _run_agent),
        (hooking.find(agent, "_restart_workers", "self"), _restart),
    ]


def patch_spawn(module: ModuleType, run: Run) -> list[Any]:
    return [(hooking.find(module.ProcessContext, "join", "self"), _join)]


def _run_agent(run: Run, call: Call) -> Any:
    def wait_and_pass_on(number: int) -> bool:
        if not _wait_for_ranks(run, number):
            return False
        if handlers.of_the_program(number) is None:
            _outlive_the_ranks(number)
        return True

    with stop_requests.doing_first(wait_and_pass_on):
        return call.proceed()


def _outlive_the_ranks(number: int) -> None:
    """The agent is about to die of a signal that it does not pass on, and the store with it."""
    ranks = psutil.Process().children()
    for rank in ranks:
        with suppress(psutil.Error):
            rank.send_signal(number)
    for rank in ranks:
        with suppress(psutil.Error):
            while rank.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL_SECONDS)


def _restart(run: Run, call: Call) -> Any:
    """Ranks that were told to stop have not failed. Those on the other machines have."""
    global _earlier_stops
    if any(each.get("was_told_here") for each in run.log.of_kind("stopped")[_earlier_stops:]):
        signal.raise_signal(signal.SIGTERM)
    try:
        return call.proceed()
    finally:  # when machines come or go, the agent itself tells its ranks to stop
        _earlier_stops = len(run.log.of_kind("stopped"))


def _join(run: Run, call: Call) -> Any:
    try:
        with stop_requests.doing_first(partial(_wait_for_ranks, run)):
            return call.proceed()
    except sys.modules["torch.multiprocessing.spawn"].ProcessExitedException:
        for stopped in run.log.of_kind("stopped"):
            is_of_a_loop = "was_told_here" in stopped  # and not of a Checkpointer
            if is_of_a_loop and stopped["pid"] in call["self"].pids():
                raise SystemExit(128 + stopped["signal"]) from None
        raise


def _wait_for_ranks(run: Run, number: int) -> bool:
    """In the signal's handler. False for a copy of the signal that it is waiting with."""
    if _waiting_since and time.monotonic() - _waiting_since[0] < SAME_REQUEST_SECONDS:
        return False
    is_second = bool(_waiting_since)
    _waiting_since.append(time.monotonic())
    try:
        family = psutil.Process().children(recursive=True)
        with run.log.asking_children_to_stop(number):
            while busy := [each for each in family if run.log.would_wait(number, each.pid)]:
                for process in busy if is_second else ():
                    with suppress(psutil.Error):
                        process.kill()
                time.sleep(_POLL_SECONDS)
    finally:
        _waiting_since.pop()
    return True
