"""A link such as `latest.pth`, on a file system or an account without links."""

from suresave.diagnosis.failed_operation import file_call, is_bare, touches_a_checkpoint
from suresave.diagnosis.parsed_log import Event, Log
from suresave.diagnosis.rules import Clue, for_frameworks, sentences

_REFUSALS = ("ENOTSUP", "ENOSYS", "EPERM", "EIO", "EINVAL", "EROFS")


def detect(event: Event, log: Log) -> Clue | None:
    if not touches_a_checkpoint(event):
        if event.os_error == "PRIVILEGE" and is_bare(event):
            return Clue("possible", "Windows refused a symbolic link; the log does not show which.")
        return None
    if event.os_error == "PRIVILEGE":
        return Clue("certain", "Windows does not let this account create symbolic links.")
    to_latest = (
        event.says(r"-> '[^']{0,300}(?:latest|last|best)[\w.]{0,20}(?:'|$)") and not event.frames
    )
    if event.os_error in _REFUSALS and (file_call(event) == "link" or to_latest):
        return Clue(
            "certain" if event.frames and event.os_error in ("ENOTSUP", "ENOSYS") else "likely",
            "Making a link to the checkpoint failed. Cloud drives, SMB shares, FAT and exFAT have "
            "no links.",
            overrides=("permission-denied", "storage-lost", "rename-refused", "bad-path"),
        )
    return None


def advise(log: Log) -> str:
    return sentences(
        "The checkpoint itself was written before the link.",
        for_frameworks(
            log,
            mmcv="Set `create_symlink=False` in `checkpoint_config`.",
            lightning="Use a current Lightning with `save_last=True`, which copies.",
        )
        or "Copy the file in place of linking it, or save to a file system that has links.",
        for_frameworks(log, mmcv="`suresave run` makes it a copy where there are no links."),
        log.windows and "Developer Mode lets an ordinary Windows account create them.",
    )
