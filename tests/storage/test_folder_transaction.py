import errno
import itertools
import os
import signal
from pathlib import Path

import pytest

from suresave.storage import failed_saves, folder_transaction
from suresave.storage.folder_transaction import PointerTransaction, TrainerTransaction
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
    staging = TrainerTransaction.begin(str(home), str(home / "step"))
    put(Path(staging.path), files)
    return staging


def test_a_folder_appears_only_at_its_commit(tmp_path):
    staging = staged(tmp_path, NEW)
    assert not (tmp_path / "step").exists()
    staging.commit()
    assert contents(tmp_path / "step") == NEW
    assert os.listdir(tmp_path) == ["step"]


@pytest.mark.parametrize("others", [{}, {"notes": "mine"}, {"logs/x": "mine", "sub/d": "mine"}])
def test_files_without_a_successor_stay(tmp_path, others):
    put(tmp_path / "step", {**OLD, **others})
    staged(tmp_path, NEW).commit()
    assert contents(tmp_path / "step") == {**NEW, **others}
    assert os.listdir(tmp_path) == ["step"]


def test_what_a_trainer_writes_beside_the_folder_lands_beside_it(tmp_path):
    staging = staged(tmp_path, NEW)
    put(staging.hidden, {"projector/step.bin": "new"})
    staging.commit()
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
        staging.commit()

    seen = []
    for number in range(1, 100):
        put(home := tmp_path / str(number), {f"step/{k}": v for k, v in {**OLD, **others}.items()})
        (child := rigs.forked(commit, home, number)).join()
        folder_transaction.recover(str(home))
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
    os.utime(Path(staging.path, "a"), (0, 0))
    os.rename(staging.hidden, Path(staging.hidden).with_suffix(".ready"))
    put(tmp_path / "step", {"a": "newer"})
    folder_transaction.finish_commits(str(tmp_path))
    assert contents(tmp_path / "step") == {**NEW, "a": "newer"}


def test_a_live_writers_folder_is_not_swept(tmp_path):
    staging = staged(tmp_path, NEW)
    folder_transaction.recover(str(tmp_path))
    assert contents(Path(staging.path)) == NEW


def test_a_staging_folder_that_a_cleaner_took_is_no_success(tmp_path):
    (staging := staged(tmp_path, NEW)).discard()
    with pytest.raises(FileNotFoundError):
        staging.commit()


@rigs.linux_only
def test_a_target_that_is_mounted_is_refused_before_anything_is_written(tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (home := tmp_path / "home").mkdir()
    with rigs.mounted(home / "step", "--bind", elsewhere):
        with pytest.raises(OSError, match="a mount of its own"):
            TrainerTransaction.begin(str(home), str(home / "step"))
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
        staging.commit()
    except OSError:
        staging.commit()
    assert contents(tmp_path / "step") == {**NEW, **others}
    assert os.listdir(tmp_path) == ["step"]


def test_a_pointer_leads_to_a_whole_set_after_a_kill_at_any_point(tmp_path):
    def commit(home, number):
        def point_into(hidden):
            (home / "next").write_text(hidden)
            os.replace(home / "next", home / "latest")

        transaction = PointerTransaction.numbered(str(home), 1)
        put(transaction.path, {"a": "new", "b": "new"})
        transaction.prepare("ab")
        kill_at_change(number)
        transaction.commit("ab", point_into)

    seen = []
    for number in range(1, 100):
        put(home := tmp_path / str(number), {"a": "old", "b": "old", "latest": ""})
        (child := rigs.forked(commit, home, number)).join()
        hidden = (home / "latest").read_text()
        folder_transaction.recover(str(home), is_pointed_to=lambda t, name=hidden: t.name == name)
        seen.append(" ".join((home / hidden / name).read_text() for name in "ab"))
        if child.exitcode == 0:
            break
    assert seen == ["old old"] + ["new new"] * (len(seen) - 1) and len(seen) > 6
    assert sorted(os.listdir(home)) == ["a", "b", "latest"]


def test_an_abort_that_can_rename_nothing_deletes_nothing(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.EIO, "Input/output error")

    staging = staged(tmp_path, NEW)
    monkeypatch.setattr(os, "rename", refuse)
    staging.abort()
    assert NEW.items() <= contents(Path(staging.path)).items()
    assert f"had written is in {staging.path}" in caplog.text


def test_a_repeated_commit_flushes_what_the_first_had_moved_in(tmp_path, monkeypatch):
    put(step := tmp_path / "step", {"a": "old", "logs/x": "mine"})
    staging, flushes = staged(tmp_path, {"a": "new"}), []

    def flush(folder):
        if folder == str(step):
            flushes.append((step / "a").read_text())
            if len(flushes) == 1:
                raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(system, "flush_folder", flush)
    with pytest.raises(OSError, match="No space"):
        staging.commit()
    staging.commit()
    assert flushes == ["new", "new"]
