"""A stock call under `install()`, in a child, which spares a new process its import of torch."""

import suresave
from suresave import events
from suresave.integrations import installation
from tests import rigs


def protected(function, **options):
    """What `function` returns or the CheckpointError that it raises, and what was said."""

    def call():
        said = []
        suresave.install(wait_for_space=0, **options)
        listen_to(said)
        try:
            return function(), "\n".join(said)
        except suresave.CheckpointError as error:
            return error, "\n".join(said)
        finally:
            installation._run.log.remove()  # a forked child runs no exit hook

    return rigs.in_child(call)


def listen_to(said):
    """Collects the words of the events from now on, in place of whoever did."""
    events.listeners[:] = [each for each in events.listeners if not hasattr(each, "said")]

    def listener(event):
        if event.message:
            said.append(event.message)

    listener.said = said
    events.listeners.append(listener)
