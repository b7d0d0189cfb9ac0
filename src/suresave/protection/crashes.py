"""Explains the error that ends a trainer's process, and records it for the launcher."""

import sys
import traceback
from contextlib import suppress
from types import TracebackType

from suresave import diagnosis, events
from suresave.errors import CheckpointError, own_error_in
from suresave.protection.protected_run import Run

_MOST_CHARACTERS = 30_000

_reported: BaseException | None = None


def watch(run: Run) -> None:
    earlier_hook = sys.excepthook

    def excepthook(
        kind: type[BaseException], error: BaseException, where: TracebackType | None
    ) -> None:
        earlier_hook(kind, error, where)
        is_interactive = sys.flags.inspect or hasattr(sys, "ps1")
        rescuing = sys.modules.get("suresave.protection.state_rescue")  # only once there was a save
        if rescuing is not None and not is_interactive:
            rescuing.take(error)
        _report(error, explains=True)

    sys.excepthook = excepthook
    if run.settings.launched and run.settings.goes_on:
        from suresave.distributed.guard import exits

        # Hydra prints the error and calls sys.exit; rich and typer replace the hook.
        exits.listen(lambda end: _report(end.exception if end else None, explains=False))


def _report(error: BaseException | None, *, explains: bool) -> None:
    global _reported
    if not isinstance(error, Exception) or error is _reported:
        return
    _reported = error
    with suppress(Exception):
        own = own_error_in(error)
        text = "".join(traceback.format_exception(error))[-_MOST_CHARACTERS:]
        cause, says_it = own.cause if own else None, isinstance(error, CheckpointError)
        why = diagnosis.explain_error(error) if explains and not says_it else None
        events.error("crashed", why or "", cause=cause, traceback=text)
