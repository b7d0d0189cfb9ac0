"""An error of suresave's own that no other cause covers. It is read from that message alone."""

from suresave.diagnosis.parsed_log import Event, Log
from suresave.diagnosis.rules import Clue


def detect(event: Event, log: Log) -> Clue | None:
    return None


def advise(log: Log) -> str:
    return "Go by the error that the message quotes: suresave knows no more about it."
