"""A checkpoint's file or folder that this user may not touch."""

from suresave.diagnosis.failed_operation import file_call, touches_a_checkpoint
from suresave.diagnosis.parsed_log import Event, Log
from suresave.diagnosis.rules import Clue, unopened_path

_GUARDED_ON_WINDOWS = r"'C:[/\\]+(?:Program Files|Windows[/\\]|[^/\\']{1,100}')"


def detect(event: Event, log: Log) -> Clue | None:
    if event.saving and log.windows and file_call(event) == "sync" and event.os_error:
        return Clue(
            "likely",
            "The saving code syncs a folder or a read-only handle, which Windows does not allow.",
            advice="The data was written. Upgrade the trainer, or skip that fsync on Windows.",
        )
    if event.os_error in ("EACCES", "EPERM", "EROFS", "DENIED") and touches_a_checkpoint(event):
        if event.os_error == "EROFS":
            return Clue("certain", "The file system is mounted read-only.")
        if log.windows:
            guarded = file_call(event) == "mkdir" or event.says(_GUARDED_ON_WINDOWS)
            return Clue(
                "likely" if guarded else "possible",
                "Windows denied access. It says the same when the path is a folder, or when "
                "another program has the file open.",
                role="failure" if guarded else "fallback",
            )
        sure = event.saving or event.loading
        return Clue("certain" if sure else "likely", "The system denied access to the path.")
    if unopened_path(event):
        return Clue("possible", "A folder that may not be written gives it too.", role="fallback")
    return None


def advise(log: Log) -> str:
    if log.windows:
        return (
            "Save to a folder of your own, outside Program Files and folders that ransomware "
            "protection guards. Check that the path names a file, and that it is not read-only."
        )
    return (
        "Compare `ls -ld` of the folder and of the file with `id`; a container or an earlier run "
        "under sudo may own them. Change the permissions, or save to another folder."
    )
