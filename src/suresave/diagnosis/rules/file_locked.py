"""A file that another program, or another part of this one, holds open."""

from suresave.diagnosis.failed_operation import file_call, is_bare, path_in, touches_a_checkpoint
from suresave.diagnosis.parsed_log import Event, Log, search
from suresave.diagnosis.rules import SAVED_AGAIN_AND_AGAIN, Clue, on_windows, role_of, unopened_path


def detect(event: Event, log: Log) -> Clue | None:
    if not touches_a_checkpoint(event):
        if event.os_error == "SHARING" and is_bare(event):
            return Clue("possible", "A file is open elsewhere; the log does not show which.")
        return None
    if event.os_error == "SHARING":
        if event.says(r"\b1224\b|user-mapped"):
            return Clue(
                "certain",
                "The file to be replaced is mapped into memory, often by this very program: a "
                "model loaded from a safetensors file keeps it mapped.",
                advice="Save under another name than the one that the model was loaded from.",
            )
        if event.says(r"\.(?:log|txt)'"):
            return None
        return Clue("certain", "Windows refused because the file is open elsewhere.")
    if event.os_error == "DENIED" and file_call(event) in ("rename", "delete"):
        return Clue(
            "likely",
            "Windows denies a rename or a deletion while the file, or one in the folder, is open.",
            overrides=("permission-denied",),
        )
    if event.os_error in ("EACCES", "DENIED") and log.windows and not event.loading:
        return _denied_on_windows(event, log)
    if unopened_path(event) and on_windows(event, log):
        role = role_of("file-locked", event, log)
        return Clue("possible", "torch says this of a file that is open elsewhere too.", role)
    if event.os_error == "EBUSY":
        return Clue("likely", "The file is in use. On NFS an open file lingers as .nfsXXXX.")
    return None


def _denied_on_windows(event: Event, log: Log) -> Clue | None:
    """Python reports a sharing violation as errno 13, so only the circumstances tell."""
    if file_call(event) in ("mkdir", "sync"):
        return None
    in_mid_run = bool(log.progress) and log.progress[0] < event.line
    if in_mid_run or search(SAVED_AGAIN_AND_AGAIN, path_in(event)):
        return Clue(
            "possible",
            "Windows denied access to a file that the run has probably written before. A scanner, "
            "a sync client or a viewer may have had it open at that moment.",
        )
    return Clue(
        "possible", "If earlier saves to this path worked, it is open elsewhere.", "fallback"
    )


def advise(log: Log) -> str:
    if log.windows:
        return (
            "Close whatever reads the folder (a viewer, another run), and exclude it from the "
            "virus scanner, the search index and sync clients such as OneDrive. `suresave run` "
            "retries a torch.save whose file is held briefly."
        )
    return "Find the holder with `lsof` or `fuser` and close it, or save under another name."
