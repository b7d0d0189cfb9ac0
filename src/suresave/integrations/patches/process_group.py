"""Switches the hang guard on for each process group. Until there is one, nothing runs."""

from types import ModuleType

from suresave.distributed.guard import switch
from suresave.protection.protected_run import Run


def patch(module: ModuleType, run: Run) -> None:
    switch.turn_on(lambda: run.settings.grace, overrule=False)
