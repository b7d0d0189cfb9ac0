"""Finds the checkpoints under a folder, and the folders among them that are incomplete."""

import os
import re
import tarfile
from collections.abc import Iterator

from suresave.errors import BadFileError, TruncatedFileError
from suresave.formats import legacy
from suresave.formats.identify import HEAD_BYTES, identify, is_torch_archive
from suresave.formats.layouts import RULES, Folder
from suresave.repair import shard_folders
from suresave.repair.checksums import Stages, no_progress
from suresave.repair.shard_reports import verify_shards
from suresave.repair.survey import Problem
from suresave.repair.surveying import problem_of
from suresave.repair.verdicts import Verdict, verify_file
from suresave.storage import failed_saves
from suresave.storage.reading import Reader

FOLDER_FORMAT = "directory"

# A file with such a name is meant as a checkpoint, whatever it holds. Others count by content.
_CHECKPOINT_NAME = re.compile(
    r".*\.(pt|pth|ckpt|safetensors|pth\.tar)"
    r"|(.*_model.*|optimizer.*|scheduler.*|training_args)\.bin"
    r"|random_states_\d+\.pkl",
    re.IGNORECASE | re.DOTALL,
)
_NOT_TORCH_NAME = re.compile(r"openvino_.*")


def verify_path(path: str, stages: Stages = no_progress) -> Iterator[Verdict]:
    for found in find_checkpoints(path):
        if isinstance(found, Verdict):
            yield found
        else:
            yield (verify_shards if os.path.isdir(found) else verify_file)(found, stages)


def find_checkpoints(path: str) -> list[str | Verdict]:
    """The files and sharded folders under `path`, and a verdict for each incomplete folder."""
    if problem := shard_folders.unfinished(path):
        return [Verdict.failing(path, None, [problem])]
    if not os.path.isdir(path):
        return [path]
    nothing = Problem("not-a-checkpoint", "It is a folder without checkpoints.")
    return list(_under(path)) or [Verdict.failing(path, FOLDER_FORMAT, [nothing])]


def _problems_of(folder: Folder) -> list[Problem]:
    return [Problem("incomplete-directory", text) for rule in RULES for text in rule(folder)]


def _under(top: str) -> Iterator[str | Verdict]:
    waiting = [top]
    while waiting:
        path = waiting.pop()
        try:
            with os.scandir(path) as listing:
                # Hidden ones are caches, and the temporary files of saves under way.
                entries = [entry for entry in listing if not entry.name.startswith(".")]
            failed = failed_saves.found_in(path)  # which say that they are no checkpoints
            entries = [entry for entry in entries if entry.path not in failed]
        except OSError as error:
            yield Verdict.failing(path, FOLDER_FORMAT, [problem_of(error)])
            continue
        entries.sort(key=lambda entry: _natural_order(entry.name))
        if shard_folders.is_sharded(path):
            yield path
            entries = [entry for entry in entries if not shard_folders.is_part(entry.name)]
        elif problems := _problems_of(Folder(path, frozenset(entry.name for entry in entries))):
            yield Verdict.failing(path, FOLDER_FORMAT, problems)
        # A link to a folder may lead anywhere, such as to a data set.
        waiting += [
            entry.path for entry in reversed(entries) if entry.is_dir(follow_symlinks=False)
        ]
        yield from (entry.path for entry in entries if _is_checkpoint(entry.path))


def _natural_order(name: str) -> list[int | str]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))]


def _is_checkpoint(path: str) -> bool:
    name = os.path.basename(path)
    if _CHECKPOINT_NAME.fullmatch(name) and not _NOT_TORCH_NAME.fullmatch(name):
        return not os.path.isdir(path)
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            reader = Reader(file)
            head = reader.read(0, HEAD_BYTES)
            if (kind := identify(head, reader.nbytes)) == "tar":
                legacy.check_tar_members(reader)
    except TruncatedFileError:
        return len(head) > tarfile.BLOCKSIZE  # else too little is left to tell what it was
    except (OSError, BadFileError):
        return False
    if kind == "safetensors":
        return head[8:10] == b'{"'  # raw data may start with a small number and a brace by chance
    return kind != "zip" or is_torch_archive(head)
