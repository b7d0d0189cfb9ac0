"""A save that `--strict` refused. It is read from suresave's own message alone."""

from suresave.diagnosis.parsed_log import Event, Log
from suresave.diagnosis.rules import Clue


def detect(event: Event, log: Log) -> Clue | None:
    return None


def advise(log: Log) -> str:
    return (
        "Remove the cause that the message names, or run without `--strict`, which then saves "
        "as stock torch does, after a warning."
    )
