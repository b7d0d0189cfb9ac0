"""What `--resume-from` and `--resume-with` append to the trainer's command."""

import os
import re

from suresave import events, phrasing
from suresave.errors import CheckpointError
from suresave.protection import auto_resume, resume_arguments
from suresave.protection.settings import Settings

# cmd.exe acts on these, some of them even between quotes, and no escape holds in every batch file.
_UNSAFE_IN_A_BATCH_FILE = re.compile(r'[&|<>^%!"\r\n]')


def arguments(settings: Settings, program: str = "") -> list[str]:
    """Nothing if no checkpoint matches. Raises `CheckpointError` where the run must not start."""
    if (taken := resume_arguments.newest(settings)) is None:
        pattern = phrasing.printable(settings.resume_from or "")
        events.info(
            "remark", f"No checkpoint matches {pattern}, so the trainer starts without one."
        )
        return []
    is_batch = os.name == "nt" and program.lower().endswith((".bat", ".cmd"))
    is_named = any("{}" in word for word in settings.resume_with)
    if is_batch and is_named and (unsafe := _UNSAFE_IN_A_BATCH_FILE.search(taken.path)):
        raise CheckpointError(
            "bad-path",
            f"Cannot hand {phrasing.printable(taken.path)} to {os.path.basename(program)}: "
            f"cmd.exe would act on the {phrasing.printable(unsafe[0])} in that path.\n"
            "Rename what has it, or run the Python script in place of the batch file.",
        )
    auto_resume.announce(taken, handed_at=settings.attempt)
    return resume_arguments.words_for(settings, taken.path)
