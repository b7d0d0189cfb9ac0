import errno
import itertools
import os
import shutil
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from suresave.storage import atomic_file, failed_saves, folder_transaction, folders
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


def without_swaps(monkeypatch):
    """As on Windows, macOS and NFS."""
    monkeypatch.setattr(system, "exchange", lambda one, other: False)


@pytest.fixture(params=["swap", "merge"])
def can_swap(request, monkeypatch):
    if request.param == "merge":
        without_swaps(monkeypatch)
    elif sys.platform != "linux":
        pytest.skip("only Linux swaps folders")
    return request.param == "swap"


def test_a_kill_at_any_point_of_a_commit_gives_the_old_or_the_new(tmp_path, can_swap):
    others = {"notes": "mine", "logs/x": "mine", "sub/d": "mine"}
    old = {**OLD, "config.json": "old", "stale": "old", **others}
    new = {**NEW, "config.json": "new", **others}

    def commit(home, number):
        staging = staged(home, {**NEW, "config.json": "new"})
        kill_at_change(number)
        staging.commit(stale=["stale"])

    seen = []
    for number in range(1, 100):
        put((home := tmp_path / str(number)) / "step", old)
        (child := rigs.forked(commit, home, number)).join()
        left = contents(home / "step")
        assert others.items() <= left.items()
        if can_swap:
            assert left in (old, new)
        elif left.keys() & NEW.keys():  # a gap, but no mix
            assert left.items() <= old.items() or left.items() <= new.items()
        folder_transaction.recover(str(home))
        failed_saves.note_commit(str(home))
        seen.append(contents(home / "step"))
        assert os.listdir(home) == ["step"]
        if child.exitcode == 0:
            break
    assert seen == [old] * seen.count(old) + [new] * seen.count(new)
    assert seen.count(old) > 3 and seen.count(new) > 3


def test_a_commit_goes_on_after_a_kill_also_if_its_folder_could_not_be_renamed(
    tmp_path, monkeypatch
):
    """Windows refuses that while a virus scanner has a file in it open."""

    def commit():
        staging, replace = staged(tmp_path, NEW), system.replace

        def replace_or_die(source, target):
            if target == str(tmp_path / "step" / "b"):
                os.kill(os.getpid(), signal.SIGKILL)
            replace(source, target)

        folders.rename, system.replace = lambda source, target: False, replace_or_die
        staging.commit()

    without_swaps(monkeypatch)
    put(tmp_path / "step", OLD)
    rigs.forked(commit).join()
    assert contents(tmp_path / "step") == {"a": "new"}
    folder_transaction.recover(str(tmp_path))
    assert contents(tmp_path) == {f"step/{name}": "new" for name in NEW}


def test_the_folder_and_all_else_in_it_stay_the_same_ones(tmp_path, can_swap):
    put(step := tmp_path / "step", {**OLD, "logs/x": "mine", ".git/HEAD": "mine"})
    paths = [step, *(step / name for name in ("sub", "logs", "logs/x", ".git"))]
    before, warnings = [path.stat().st_ino for path in paths], []
    staged(tmp_path, NEW).commit(lambda: warnings.append("one by one"))
    assert [path.stat().st_ino for path in paths] == before
    assert len(warnings) == (not can_swap)


@rigs.linux_only
def test_what_others_do_in_the_folder_during_a_swap_is_kept(tmp_path, monkeypatch):
    mine = dict.fromkeys(["logs/x", "logs/lock", "logs/moved", "gone/y"], "mine")
    put(step := tmp_path / "step", {**OLD, **mine})
    exchange, calls = system.exchange, itertools.count(1)

    def exchange_and_meddle(one, other):
        result = exchange(one, other)
        if other == str(step) and next(calls) == 1:
            put(step, {"logs/next": "later", "made/z": "later"})
            os.replace(step / "logs/next", step / "logs/x")
            os.rename(step / "logs/moved", step / "moved")
            os.unlink(step / "logs/lock")
            shutil.rmtree(step / "gone")
        return result

    monkeypatch.setattr(system, "exchange", exchange_and_meddle)
    staged(tmp_path, NEW).commit()
    assert contents(step) == {**NEW, "logs/x": "later", "made/z": "later", "moved": "mine"}
    assert not (step / "gone").exists()


@pytest.mark.parametrize(
    "old", [{"logs/x": "mine"}, {**NEW, "a": "old"}], ids=["first", "one file"]
)
def test_without_swaps_nothing_is_at_risk_if_one_file_changes_or_none_is_there(
    tmp_path, monkeypatch, old
):
    without_swaps(monkeypatch)
    put(tmp_path / "step", old)
    staged(tmp_path, NEW).commit(pytest.fail)
    assert contents(tmp_path / "step") == {**old, **NEW}


def test_an_old_file_that_cannot_be_moved_brings_the_others_back(tmp_path, monkeypatch):
    without_swaps(monkeypatch)
    put(step := tmp_path / "step", OLD)
    staging = staged(tmp_path, NEW)
    with ExitStack() as stack:
        if os.name == "nt":
            monkeypatch.setattr(atomic_file, "_LOCKED_PAUSES_SECONDS", ())
            stack.enter_context((step / "b").open())
        else:
            stack.enter_context(rigs.mounted(step / "sub", "--bind", step / "sub"))
        with pytest.raises(OSError, match=r"cross-device|Sharing|another process"):
            staging.commit()
        assert contents(step) == OLD
    staging.abort()
    assert NEW.items() <= contents(tmp_path / "failed-save").items()


@rigs.linux_only
def test_another_users_commit_in_a_public_folder_is_not_finished(tmp_path):
    rigs.require_root("chown")
    put(tmp_path / "step", OLD)
    staging = staged(tmp_path, NEW)
    os.rename(staging.hidden, ready := Path(staging.hidden).with_suffix(".ready"))
    os.chown(ready, 12345, -1)
    tmp_path.chmod(0o1777)
    folder_transaction.finish_commits(str(tmp_path))
    assert contents(tmp_path / "step") == OLD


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


@pytest.mark.parametrize("failing", range(1, 16))
def test_a_commit_that_failed_can_be_repeated(tmp_path, monkeypatch, can_swap, failing):
    others = {"logs/x": "mine"}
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
