"""Several processes that rename, delete or create the same path."""

from suresave.diagnosis.failed_operation import file_call, lacks_its_folder, touches_a_checkpoint
from suresave.diagnosis.parsed_log import Event, Log
from suresave.diagnosis.rules import Clue, for_frameworks, sentences


def detect(event: Event, log: Log) -> Clue | None:
    if not (touches_a_checkpoint(event) or event.says(r"[/']weights")) or event.loading:
        return None
    call = file_call(event)
    staged = event.says(r"tmp-checkpoint-") or event.passes(r"staging_output_dir")
    if lacks_its_folder(event) and event.says(r"'(?:rng_state|optimizer\.pt|scheduler\.pt)"):
        call = call or "delete"
    if event.os_error == "ENOENT" and (call in ("rename", "delete") or staged):
        return Clue(
            "likely" if log.distributed or staged or event.saving else "possible",
            "The path vanished between two steps of a save. Another rank, or another run in the "
            "same folder, had probably moved or deleted it.",
            overrides=("bad-path",),
        )
    if event.os_error in ("EEXIST", "ENOTEMPTY") and call and not log.windows:
        if log.distributed or staged:
            return Clue(
                "likely",
                "Another rank had probably just created or filled the same path.",
                overrides=("bad-path", "rename-refused"),
            )
        if call != "rename":
            return Clue("possible", "Another process may have been using the same path.")
    if (
        event.saving
        and log.distributed
        and event.says(r"Checkpoint (?:directory .{0,300})?already exists")
    ):
        return Clue("possible", "Another rank, or an earlier attempt, created the folder.")
    return None


def advise(log: Log) -> str:
    return sentences(
        "Let one rank write, rename and delete each path, with a barrier afterwards, and give "
        "each run a folder of its own.",
        for_frameworks(
            log,
            transformers="Upgrade transformers, since several releases had this race, and leave "
            "`save_on_each_node` off where the nodes share a file system.",
        ),
    )
