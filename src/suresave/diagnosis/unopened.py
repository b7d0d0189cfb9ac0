"""torch's "File ... cannot be opened" drops the errno, so only the circumstances hint at why."""

from suresave.diagnosis.events import Event, Log, search
from suresave.diagnosis.rules import Role
from suresave.errors import Cause

SAVED_AGAIN_AND_AGAIN = r"(?:last|best|latest|checkpoint(?=\.))[\w.-]{0,40}\s*$"


def unopened_path(event: Event) -> str:
    found = event.saving and event.says(r"File (.{1,600}) cannot be opened")
    return found[1] if found else ""


def on_windows(event: Event, log: Log) -> bool:
    return log.windows or "\\" in unopened_path(event)


def role_of(cause: Cause, event: Event, log: Log) -> Role:
    """Several rules read this error. The one that the circumstances favour leads."""
    in_mid_run = bool(log.progress) and log.progress[0] < event.line
    favoured: Cause = "disk-full" if in_mid_run else "bad-path"
    if on_windows(event, log) and search(SAVED_AGAIN_AND_AGAIN, unopened_path(event)):
        favoured = "file-locked"
    return "failure" if cause == favoured else "fallback"
