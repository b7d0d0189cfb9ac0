"""torchrun's agent and the parent of `torch.multiprocessing.spawn`, when they are told to stop.

Stock, one kills its ranks after 30 s, and the other takes them with it at once. Here they pass the
request on through the run's log, and wait for the ranks that save. Then they go on as in stock.
"""

import signal
import sys
import time
from functools import partial
from types import ModuleType
from typing import Any

from suresave.protection import hooking
from suresave.protection.hooking import Call
from suresave.protection.protected_run import Run
from suresave.signals import stop_requests

_POLL_SECONDS = 0.05

_waiting_since: list[float] = []


def patch_agent(module: ModuleType, run: Run) -> list[Any]:
    agent = module.SimpleElasticAgent
    return [
        (hooking.find(agent, "run", "self"), _waiting_at_a_signal),
        (hooking.find(agent, "_restart_workers", "self"), _restart),
    ]


def patch_spawn(module: ModuleType, run: Run) -> list[Any]:
    return [(hooking.find(module.ProcessContext, "join", "self"), _join)]


def _waiting_at_a_signal(run: Run, call: Call) -> Any:
    with stop_requests.doing_first(partial(_wait_for_ranks, run)):
        return call.proceed()


def _restart(run: Run, call: Call) -> Any:
    """Ranks that were told to stop have not failed. Those on the other machines have."""
    if run.log.was_told_to_stop() and run.log.of_kind("stopped"):
        signal.raise_signal(signal.SIGTERM)
    return call.proceed()


def _join(run: Run, call: Call) -> Any:
    earlier = len(run.log.of_kind("stopped"))
    try:
        return _waiting_at_a_signal(run, call)
    except sys.modules["torch.multiprocessing.spawn"].ProcessExitedException:
        for stopped in run.log.of_kind("stopped")[earlier:]:
            raise SystemExit(128 + stopped["signal"]) from None
        raise


def _wait_for_ranks(run: Run, number: int) -> bool:
    """In the signal's handler. False for a copy of the signal that it is waiting with."""
    if _waiting_since:
        if time.monotonic() - _waiting_since[0] < stop_requests.SAME_REQUEST_SECONDS:
            return False
        if run.log.would_wait(number):
            run.log.note_second_signal()
        return True
    _waiting_since.append(time.monotonic())
    try:
        if run.log.would_wait(number):
            run.log.note_stop(number)
        while run.log.would_wait(number):
            time.sleep(_POLL_SECONDS)
    finally:
        _waiting_since.clear()
    return True
