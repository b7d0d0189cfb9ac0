"""All that suresave does with a trainer's signals.

`stop_requests` makes SIGTERM and SIGUSR1 wait, and `loader_workers` keeps a DataLoader alive for
that time. They stand on `handlers`, which are the program's, and on `wakeup`, which hears a signal
on a thread. `relay` keeps what a handler raises from being taken for a fault of a save.
"""

from suresave.signals.relay import got_sigterm, transparent

__all__ = ["got_sigterm", "transparent"]
