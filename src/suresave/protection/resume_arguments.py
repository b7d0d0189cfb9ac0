"""`--resume-from GLOB --resume-with ARGS`: the words that hand a trainer its newest checkpoint.

The launcher appends them at each start, and torchrun's agent renews them at each of its restarts.
"""

import glob
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from suresave import events, phrasing
from suresave.errors import CheckpointError
from suresave.formats.checkpoint import Checkpoint
from suresave.formats.names import read_name
from suresave.protection import auto_resume
from suresave.protection.settings import Settings
from suresave.repair import candidates
from suresave.repair.damage import refusing
from suresave.storage import folder_transaction, targets

if TYPE_CHECKING:
    from suresave.protection.hooking import Call
    from suresave.protection.protected_run import Run


def newest(settings: Settings) -> Checkpoint | None:
    """None if nothing matches. Raises where the run must not start."""
    assert settings.resume_from is not None
    return auto_resume.decide(_candidates(settings), settings.resume_from).taken


def words_for(settings: Settings, path: str) -> list[str]:
    """The path is absolute: a trainer may change its folder, and a name may start with a dash."""
    return [word.replace("{}", path) for word in settings.resume_with]


def _candidates(settings: Settings) -> list[Checkpoint]:
    pattern = settings.resume_from or ""
    if targets.is_url(pattern):
        raise CheckpointError(
            "bad-path",
            f"Cannot resume from {phrasing.printable(pattern)}: --resume-from takes a local or "
            "mounted path, not a URL.",
        )
    path = os.path.abspath(os.path.join(settings.folder, os.path.expanduser(pattern)))
    if os.path.isdir(path):  # a run's folder, or the one folder that each save replaces
        folder_transaction.recover(os.path.dirname(path))
        folder_transaction.recover(path)
        name = read_name(os.path.basename(path))
        is_one = (name.labelled or not name.step) and candidates.is_one_checkpoint(path)
        return candidates.candidates_among([path] if is_one else candidates.paths_in(path))
    return candidates.candidates_among(_matches(path))


def _matches(pattern: str) -> list[str]:
    root, parts = pattern, list[str]()
    # What exists is no pattern, whatever brackets its name has.
    while not parts or not (os.path.isdir(root) or root == os.path.dirname(root)):
        root, part = os.path.split(root)
        parts.insert(0, part)
    found = [root]
    for part in parts:
        homes = list(filter(os.path.isdir, found))
        for home in homes:
            folder_transaction.recover(home)
        found = [path for home in homes for path in _below(home, part, is_named=len(homes) == 1)]
    if parts[-1] in ("*", "**"):  # which says nothing of what a checkpoint is called
        homes = found if parts[-1] == "**" else homes
        return [path for home in homes for path in candidates.paths_in(home, 0)]
    return [path for path in found if candidates.is_note(pattern) or not candidates.is_note(path)]


def _below(home: str, part: str, *, is_named: bool) -> list[str]:
    # glob takes a folder that it cannot read for an empty one, and the run would go back.
    if is_named or read_name(os.path.basename(home)).step:
        with refusing("resume from", home):
            os.listdir(home) if glob.has_magic(part) else os.stat(os.path.join(home, os.curdir))
    if part == "**":
        below = glob.glob(os.path.join("**", ""), root_dir=home, recursive=True)
        return [home, *(os.path.normpath(os.path.join(home, name)) for name in below)]
    names = glob.glob(part.replace("[", "[[]"), root_dir=home) or glob.glob(part, root_dir=home)
    return [os.path.join(home, name) for name in names]


def start_workers(run: "Run", call: "Call") -> Any:
    """In torchrun's agent, at each start of its workers."""
    group = call["worker_group"]
    spec, given = group.spec, group.spec.args
    # Any other entry point is a function, whose arguments are no command line.
    if not isinstance(spec.entrypoint, str) and spec.entrypoint.__name__ != "run_script_path":
        return call.proceed()
    try:
        spec.args = _renewed(run, list(given), group)
    except CheckpointError as error:
        events.error("crashed", str(error), cause=error.cause)
        raise SystemExit(1) from None
    try:
        return call.proceed()
    finally:
        spec.args = given


def _renewed(run: "Run", given: list[str], group: Any) -> Sequence[str]:
    settings = run.settings
    handed = [e for e in run.log.of_kind("resumed") if e.get("handed_at") == settings.attempt]
    path = handed[-1]["path"] if handed else None
    stale = words_for(settings, path) if path else []
    places = (at for at in range(len(given), -1, -1) if given[at : at + len(stale)] == stale)
    if (at := next(places, None)) is None:  # a script in between has made other use of them
        return given
    is_stale = group.state.name != "INIT"  # a restart
    if not is_stale and group.group_world_size > 1:  # others may have trained while this one joined
        judged = {
            e.get("path") for e in run.log.entries() if e["kind"] in ("resumed", "passed-over")
        }
        is_stale = any(each.path not in judged for each in _candidates(settings)[-1:])
    if is_stale and (taken := newest(settings)):
        auto_resume.announce(taken)
        path = taken.path
    # The agent takes a dollar sign for the start of a macro.
    words = words_for(settings, path.replace("$", "$$")) if path else []
    return (*given[:at], *words, *given[at + len(stale) :])
