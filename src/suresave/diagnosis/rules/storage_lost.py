"""A mount that dropped out, a stale handle, a failing disk."""

from suresave.diagnosis.failed_operation import file_call, is_bare, touches_a_checkpoint
from suresave.diagnosis.parsed_log import Event, Log
from suresave.diagnosis.rules import Clue, sentences


def detect(event: Event, log: Log) -> Clue | None:
    if not touches_a_checkpoint(event):
        is_open = is_bare(event) or (event.activity == "unknown" and log.cloud_drive)
        if event.os_error in ("ESTALE", "ENOTCONN", "EIO") and is_open:
            return Clue("possible", "A disk or a mount failed; the log does not show under what.")
        return None
    if event.os_error in ("ESTALE", "ENOTCONN"):
        return Clue(
            "certain" if event.saving or event.loading else "likely",
            "The mount or the share went away, or the file was replaced on the server.",
        )
    if event.os_error == "ENODEV":
        return Clue("possible", "The device is gone, or cannot map files.", role="fallback")
    if event.os_error == "EIO":
        return Clue(
            "likely" if event.loading else "possible",
            "The storage reported an I/O error. Network and cloud mounts also report a full "
            "volume in this way.",
        )
    if not event.saving or file_call(event):
        return None
    if event.os_error in ("ENOTSUP", "ENOSYS", "EINVAL") or event.says(r"Errno (?:11|110|121)\]"):
        return Clue(
            "possible", "The mount refused a write, as FUSE and network mounts may.", "fallback"
        )
    if event.kind and event.ends_in(r"/(?:s3fs|gcsfs|adlfs|botocore|aiobotocore|smart_open)/"):
        return Clue("possible", "The object store did not take the upload.", role="fallback")
    if event.os_error == "ENOENT" and log.cloud_drive:
        return Clue("possible", "A cloud drive that drops out takes its folders with it.")
    return None


def advise(log: Log) -> str:
    return sentences(
        "Mount the drive again, and check that it has room."
        if log.cloud_drive
        else "Check the mount or the cable, and "
        + ("the Event Viewer's System log." if log.windows else "`dmesg`."),
        "Save to a local disk and copy from there. For the files that it protects, `suresave run` "
        "takes a --rescue-dir on another disk. Check the newest one with `suresave verify`.",
    )
