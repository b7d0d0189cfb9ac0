"""Refuses a job whose hosts would each mirror a disk of their own to one URL."""

import os
import sys

from suresave import events
from suresave.distributed import internals
from suresave.distributed.guard import exits
from suresave.distributed.job_store import JobStore
from suresave.protection.protected_run import Run


def require(run: Run) -> None:
    """When the process group is made, so before any save. No rank waits for another."""
    if sys.modules["torch.distributed"].get_world_size() == 1 or not internals.has_real_store():
        return
    store = JobStore(internals.default_store(), "suresave/mirror/")
    for folder, _, shown, disk in run.settings.mirrors:
        if store.put_if_absent(shown, disk).decode() != disk:
            events.error(
                "crashed",
                f"Cannot mirror {folder} to {shown}: the hosts of this job do not share that "
                "folder, so no launcher would see whole checkpoints.\n"
                "Put it on a disk that all of them have mounted.",
                cause="bad-path",
                traceback="",
            )
            exits.flush_output()
            os._exit(1)
