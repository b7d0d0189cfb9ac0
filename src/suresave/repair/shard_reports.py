"""What `verify` and `inspect` say of a sharded folder."""

import os
from collections import defaultdict
from contextlib import suppress
from itertools import islice

from suresave.errors import BadFileError
from suresave.formats.dcp_metadata import Shard
from suresave.formats.pickled_tensors import children, outline
from suresave.repair import inspection, weights_only
from suresave.repair.checksums import Stages, no_progress
from suresave.repair.inspection import Inspection, refusal
from suresave.repair.shard_folders import (
    NO_FILE,
    OPAQUE,
    SHARDED_FORMAT,
    ShardedFolder,
    examine,
    open_folder,
)
from suresave.repair.shard_trees import Tree, grow
from suresave.repair.survey import Damage, Problem, Survey
from suresave.repair.verdicts import Verdict
from suresave.storage.folders import files_in

_OPAQUE_REMARK = "Its shards are compressed or not torch archives. Only their sizes are checked."


def verify_shards(path: str, stages: Stages = no_progress) -> Verdict:
    with open_folder(path) as folder:
        if (tree := tree_of(folder)) is None:
            return Verdict.failing(path, SHARDED_FORMAT, folder.problems)
        shards = [shard for item in folder.items for shard in item.shards]
        name = os.path.basename(os.path.abspath(path))
        progress = stages(name, sum(shard.nbytes for shard in shards))
        damaged: dict[str, list[tuple[Shard, Damage]]] = defaultdict(list)
        is_checked, is_opaque = True, False
        for shard, found in examine(folder, shards, progress, direct=True):
            if isinstance(found, Survey):
                is_checked = is_checked and found.has_all_checksums
            elif found is OPAQUE:
                is_checked, is_opaque = False, True
            else:
                damaged[shard.name].append((shard, found))
        if problems := _problems(folder, tree, damaged):
            return Verdict.failing(path, SHARDED_FORMAT, problems)
    remarks = [_OPAQUE_REMARK] if is_opaque else []
    return Verdict(path, SHARDED_FORMAT, "ok" if is_checked else "unverified", None, remarks)


def inspect_shards(path: str) -> Inspection:
    with open_folder(path) as folder:
        if (tree := tree_of(folder)) is None:
            raise refusal("inspect", path, folder.problems)
        try:
            entries = outline(tree.root)
        except BadFileError as error:
            raise refusal("inspect", path, [Problem(error.cause, str(error))]) from error
    damaged = {
        item.name: [
            (shard, found) for shard in item.shards if (found := folder.damage_by_size(shard))
        ]
        for item in folder.items
    }
    damaged |= {name: lost for name, lost in tree.lost.items() if lost[0][1] is not OPAQUE}
    worst = {name: found[0][1] for name, found in damaged.items() if found}
    worst |= dict.fromkeys(folder.uncovered, NO_FILE)
    items = (tree.items.get(id(entry.node)) for entry in entries)
    pickles = [survey.pickle for survey in tree.surveys if survey.pickle]
    obstacles = (name for pickle in pickles for name in weights_only.obstacles(pickle))
    return Inspection(
        format=SHARDED_FORMAT,
        nbytes=size_of(path),
        lists_tensors=True,
        entries=entries,
        damage=[worst.get(item.name) if item else None for item in items],
        values=list(islice(children(tree.root), inspection.MOST_VALUES)),
        room=inspection.room_of(entries, sum(pickle.nbytes for pickle in pickles)),
        unused_bytes=0,
        dropped=inspection.dropped_from(folder.frame) if folder.frame else [],
        weights_only_obstacles=list(dict.fromkeys(obstacles)),
        problems=_problems(folder, tree, damaged),
        remarks=[],
    )


def tree_of(folder: ShardedFolder) -> Tree | None:
    """None where the folder does not tell what it should hold. Its problems then say why."""
    try:
        return grow(folder) if folder.is_described else None
    except BadFileError as error:
        folder.problems.append(Problem(error.cause, str(error)))
        return None


def size_of(path: str) -> int:
    """Of a file, or of all files under a folder."""
    nbytes = 0
    for file in files_in(path) if os.path.isdir(path) else [path]:
        with suppress(OSError):  # a live run deletes its old checkpoints
            nbytes += os.path.getsize(file)
    return nbytes


def _problems(
    folder: ShardedFolder, tree: Tree, damaged: dict[str, list[tuple[Shard, Damage]]]
) -> list[Problem]:
    return folder.problems + [
        problem
        for item in folder.items
        for problem in tree.problems_of(folder, item, damaged.get(item.name, ()))
    ]
