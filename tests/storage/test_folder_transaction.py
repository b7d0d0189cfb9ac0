import errno
import itertools
import os
import signal
from pathlib import Path

import pytest

from suresave.storage import failed_saves, folders, temporary_files
from suresave.storage.os import system
from tests import rigs

OLD = {"a": "old", "b": "old", "sub/c": "old"}
NEW = dict.fromkeys(OLD, "new")


def put(folder, files):
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def staged(home, files):
    staging = folders.create_staging(str(home), "step")
    put(Path(staging, "step"), files)
    folders.flush_tree(staging)
    return staging


def test_a_folder_appears_only_at_its_commit(tmp_path):
    staging = staged(tmp_path, NEW)
    assert not (tmp_path / "step").exists()
    folders.commit(staging, "step")
    assert contents(tmp_path / "step") == NEW
    assert os.listdir(tmp_path) == ["step"]


@pytest.mark.parametrize("others", [{}, {"notes": "mine"}, {"logs/x": "mine", "sub/d": "mine"}])
def test_files_without_a_successor_stay(tmp_path, others):
    put(tmp_path / "step", {**OLD, **others})
    folders.commit(staged(tmp_path, NEW), "step")
    assert contents(tmp_path / "step") == {**NEW, **others}
    assert os.listdir(tmp_path) == ["step"]


def test_what_a_trainer_writes_beside_the_folder_lands_beside_it(tmp_path):
    staging = staged(tmp_path, NEW)
    put(staging, {"projector/step.bin": "new"})
    folders.commit(staging, "step")
    assert sorted(os.listdir(tmp_path)) == ["projector", "step"]
    assert contents(tmp_path / "projector") == {"step.bin": "new"}


def kill_at_change(number):
    """Dies just before this process's nth change of a name."""
    count = 0

    def counting(function):
        def change(*args, **kwargs):
            nonlocal count
            if (count := count + 1) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return change

    for name in ("rename", "replace", "link", "unlink", "rmdir"):
        setattr(os, name, counting(getattr(os, name)))
    system.exchange = counting(system.exchange)


@pytest.mark.parametrize("others", [{"notes": "mine"}, {"logs/x": "mine"}], ids=["swap", "merge"])
def test_a_kill_at_any_point_of_a_commit_gives_the_old_or_the_new(tmp_path, others):
    def commit(home, number):
        staging = staged(home, NEW)
        kill_at_change(number)
        folders.commit(staging, "step")

    seen = []
    for number in range(1, 100):
        put(home := tmp_path / str(number), {f"step/{k}": v for k, v in {**OLD, **others}.items()})
        (child := rigs.forked(commit, home, number)).join()
        failed_saves.recover(str(home))
        failed_saves.note_commit(str(home))
        seen.append(contents(home / "step"))
        assert os.listdir(home) == ["step"]
        if child.exitcode == 0:
            break
    old, new = {**OLD, **others}, {**NEW, **others}
    assert seen == [old] * seen.count(old) + [new] * seen.count(new)
    assert seen.count(old) > 0 and seen.count(new) > 1


def test_a_commit_that_is_finished_late_spares_newer_files(tmp_path):
    staging = staged(tmp_path, NEW)
    os.utime(Path(staging, "step", "a"), (0, 0))
    os.rename(
        staging, staging.removesuffix(temporary_files.STAGED_SUFFIX) + temporary_files.READY_SUFFIX
    )
    put(tmp_path / "step", {"a": "newer"})
    folders.finish_commits(str(tmp_path))
    assert contents(tmp_path / "step") == {**NEW, "a": "newer"}


def test_a_live_writers_folder_is_not_swept(tmp_path):
    staging = staged(tmp_path, NEW)
    failed_saves.recover(str(tmp_path))
    assert contents(Path(staging, "step")) == NEW


def test_a_staging_folder_that_a_cleaner_took_is_no_success(tmp_path):
    folders.discard(staging := staged(tmp_path, NEW))
    with pytest.raises(FileNotFoundError):
        folders.commit(staging, "step")


@rigs.linux_only
def test_a_target_that_is_mounted_is_refused_before_anything_is_written(tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (home := tmp_path / "home").mkdir()
    with rigs.mounted(home / "step", "--bind", elsewhere):
        with pytest.raises(OSError, match="a mount of its own"):
            folders.create_staging(str(home), "step")
        assert os.listdir(home) == ["step"]


@pytest.mark.parametrize("others", [{}, {"logs/x": "mine"}], ids=["swap", "merge"])
@pytest.mark.parametrize("failing", range(1, 5))
def test_a_commit_that_failed_can_be_repeated(tmp_path, monkeypatch, others, failing):
    put(tmp_path / "step", {**OLD, **others})
    staging, calls = staged(tmp_path, NEW), itertools.count(1)

    def flush_or_fail(folder):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(system, "flush_folder", flush_or_fail)
    try:
        folders.commit(staging, "step")
    except OSError:
        folders.commit(staging, "step")
    assert contents(tmp_path / "step") == {**NEW, **others}
    assert os.listdir(tmp_path) == ["step"]
