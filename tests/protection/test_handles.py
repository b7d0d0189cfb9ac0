"""A checkpoint that a program opens for writing. `tests/differential` has what is as in stock."""

import contextlib
import gc
import os
import pickle
import shutil
import signal
import subprocess
import threading
import zipfile

import numpy
import pytest
import torch

from suresave.protection import handles, pending
from suresave.storage import sibling
from tests import rigs
from tests.states import value_in, weights
from tests.storage.protected import protected

pytestmark = rigs.posix_only


@pytest.fixture
def old(tmp_path):
    torch.save(weights(2, 1), path := tmp_path / "last.pt")
    return path


def on_disk(path):
    """What another process finds, with no hook in between."""
    with pending.own_calls():
        return value_in(path)


class Interrupts:
    def __reduce__(self):
        raise KeyboardInterrupt


def after_a_whole_save(path):
    with open(path, "wb") as file:
        torch.save(weights(2, 2), file)
        raise KeyboardInterrupt


def in_an_exit_stack(path):
    with contextlib.ExitStack() as stack:
        torch.save(weights(2, 2), stack.enter_context(path.open("wb")))
        raise KeyboardInterrupt


def in_a_pickle_with_a_finally(path):
    file = open(path, "wb")  # noqa: SIM115
    try:
        pickle.dump([bytes(2_000_000) + b".", Interrupts()], file)
    finally:
        file.close()


def in_a_pickle_that_is_never_closed(path):
    pickle.dump([bytes(2_000_000) + b".", Interrupts()], open(path, "wb"))  # noqa: SIM115


def between_the_members_of_a_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("first", "1")
        raise KeyboardInterrupt


def in_a_zip_on_a_handle_that_is_closed_later(path):
    file = open(path, "wb")  # noqa: SIM115
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("first", "1")
        raise KeyboardInterrupt


def between_the_arrays_of_numpy(path):
    with open(path, "wb") as file, contextlib.suppress(KeyboardInterrupt):
        numpy.savez(file, first=numpy.ones(9), second=numpy.array([Interrupts()]))


def swallowed_in_the_block(path):
    with open(path, "wb") as file, contextlib.suppress(KeyboardInterrupt):
        torch.save(Interrupts(), file)


@pytest.mark.parametrize(
    "save",
    [
        after_a_whole_save,
        in_an_exit_stack,
        in_a_pickle_with_a_finally,
        in_a_pickle_that_is_never_closed,
        between_the_members_of_a_zip,
        in_a_zip_on_a_handle_that_is_closed_later,
        between_the_arrays_of_numpy,
        swallowed_in_the_block,
    ],
)
def test_an_exception_leaves_the_old_file_and_says_so(old, save):
    def program():
        with contextlib.suppress(KeyboardInterrupt):
            save(old)

    _, said = protected(program)
    assert (value_in(old), os.listdir(old.parent)) == (1, ["last.pt"])
    assert f"{old} is not saved" in said and "The previous file is unchanged" in said


def test_the_path_changes_only_at_the_close_after_a_flush(old):
    def program():
        flushed, fsync = [], os.fsync
        os.fsync = lambda fd: flushed.append(on_disk(old)) or fsync(fd)
        with open(old, "wb") as file:
            torch.save(weights(2, 2), file)
        return flushed

    os.chmod(old, 0o640)
    flushed, said = protected(program)
    assert (flushed, value_in(old), old.stat().st_mode & 0o777) == ([1, 2], 2, 0o640)
    assert said.startswith(f"protected {old} (2.0 MB")


@pytest.mark.parametrize("is_torch", [True, False])
def test_a_retry_on_the_same_handle_works_without_a_seek(small_disk, is_torch):
    torch.save(weights(1, 1), path := small_disk(8) / "last.pt")
    torch.save(weights(3, 2), source := path.parent.parent / "source")
    filler, data = rigs.fill(path.parent, rigs.MB), source.read_bytes()

    def program():
        with open(path, "wb") as file:
            save = (
                (lambda: torch.save(weights(3, 2), file)) if is_torch else lambda: file.write(data)
            )
            with pytest.raises(OSError, match="the disk is full"):
                save()
            filler.unlink()
            save()

    protected(program)
    assert value_in(path) == 2


def test_a_failed_write_that_is_swallowed_leaves_the_old_file(small_disk):
    torch.save(weights(1, 1), path := small_disk(3) / "last.pt")

    def program():
        with open(path, "wb") as file:
            for part in (b"head", bytes(4 * rigs.MB), b"tail"):
                with contextlib.suppress(OSError):
                    file.write(part)

    protected(program)
    assert (value_in(path), os.listdir(path.parent)) == (1, ["last.pt"])


def test_a_handle_that_failed_and_was_never_closed_gives_its_room_back(small_disk):
    disk = small_disk(3)

    def program():
        gc.disable()
        with contextlib.suppress(OSError):
            pickle.dump([os.urandom(99_999) for _ in range(50)], (disk / "model.pkl").open("wb"))
        return shutil.disk_usage(disk).used

    assert protected(program)[0] == 0


def test_without_another_disk_a_stream_takes_the_old_files_room_after_a_warning(small_disk):
    (path := small_disk(6) / "model.pkl").write_bytes(pickle.dumps(bytes(4 * rigs.MB)))

    def program():
        sibling._spare_folders = tuple
        with open(path, "wb") as file:
            pickle.dump(b"2" * 4 * rigs.MB, file)

    _, said = protected(program)
    assert pickle.loads(path.read_bytes()) == b"2" * 4 * rigs.MB
    assert "will be overwritten in place" in said


def test_a_whole_file_is_put_in_place_while_its_handle_stays_open(old):
    def program():
        handles._IDLE_SECONDS = 0
        torch.save(weights(2, 2), file := open(old, "wb"))  # noqa: SIM115
        rigs.wait_until(lambda: on_disk(old) == 2)
        file.seek(0)
        file.write(b"half of the next")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(EOFError):
        protected(program)
    assert (value_in(old), os.listdir(old.parent)) == (2, ["last.pt"])


def test_a_forked_child_that_closes_the_handle_decides_nothing(old):
    def program():
        with open(old, "wb") as file:
            file.write(b"half")
            file.flush()
            rigs.forked(file.close).join()
            assert on_disk(old) == 1
            file.seek(0)
            torch.save(weights(2, 2), file)

    protected(program)
    assert value_in(old) == 2


def test_two_threads_that_write_one_path_leave_one_whole_file(old):
    def program():
        both_are_open = threading.Barrier(2)

        def save(value):
            with open(old, "wb") as file:
                both_are_open.wait()
                torch.save(weights(value, value), file)

        threads = [threading.Thread(target=save, args=[value]) for value in (2, 3)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))

    protected(program)
    assert value_in(old) in (2, 3)


@pytest.mark.parametrize("strict", [False, True])
def test_a_link_to_an_unfinished_file_gets_a_warning_first_or_is_refused(old, strict):
    def program():
        with open(old, "wb") as file:
            os.link(old, old.with_name("link.pt"))
            torch.save(weights(2, 2), file)

    result, said = protected(program, strict=strict)
    assert "the program used its path while it was still writing it" in said
    assert (value_in(old), getattr(result, "cause", None)) == (
        (1, "unprotected") if strict else (2, None)
    )


def test_a_file_that_is_mounted_into_a_container_is_overwritten_at_the_close(old, tmp_path):
    rigs.require_root("mount")
    (mounted := tmp_path / "mounted.pt").touch()

    def program():
        with open(mounted, "wb") as file:
            torch.save(weights(2, 2), file)
            assert on_disk(old) == 1

    subprocess.run(["mount", "--bind", old, mounted], check=True)
    try:
        _, said = protected(program)
    finally:
        subprocess.run(["umount", "--lazy", mounted], check=True)
    assert (value_in(old), sorted(os.listdir(tmp_path))) == (2, ["last.pt", "mounted.pt"])
    assert "will be overwritten in place" in said


@pytest.mark.parametrize("strict", [False, True])
def test_a_read_only_file_gets_stocks_error_and_a_read_only_folder_an_overwrite(small_disk, strict):
    disk = small_disk(9, "mode=755")
    for name, mode in (("locked.pt", 0o444), ("last.pt", 0o666)):
        torch.save(weights(1, 1), disk / name)
        os.chmod(disk / name, mode)

    def program():
        with open(disk / "first.pt", "wb") as file:  # which imports all that it takes
            torch.save(1, file)
        os.chroot(disk)  # as that user may not pass the folders above
        os.seteuid(65534)
        with pytest.raises(PermissionError, match=r"^\[Errno 13"):
            open("/locked.pt", "wb")  # noqa: SIM115
        with open("/last.pt", "wb") as file:
            torch.save(weights(1, 2), file)

    _, said = protected(program, strict=strict)
    assert "locked.pt" not in said and "as its folder is read-only" in said
    assert (value_in(disk / "locked.pt"), value_in(disk / "last.pt")) == (1, 1 if strict else 2)


ENDINGS = {
    "": 2,
    "os._exit(0)": 2,
    "1 / 0": 2,
    "os.execv(sys.executable, [sys.executable, '-SEc', ''])": 2,
    "file.seek(0); file.truncate(); pickle.dump(bytes(99999), file); file.truncate(999); 1 / 0": 1,
    "with file: 1 / 0": 1,
}


@pytest.mark.slow
def test_how_the_program_ends_with_the_handle_open(tmp_path):
    for number in range(len(ENDINGS)):
        torch.save(weights(2, 1), tmp_path / f"{number}.pt")
    source = f"""
        import os, pickle, sys, torch
        for number, ending in enumerate({list(ENDINGS)!r}):
            if not os.fork():
                file = open(f"{{number}}.pt", "wb")
                torch.save({{"weight": torch.full((500_000,), 2.0)}}, file)
                exec(ending)
                break
            os.wait()
        """
    said = rigs.run_protected(tmp_path, source).stderr
    assert [value_in(tmp_path / f"{n}.pt") for n in range(len(ENDINGS))] == list(ENDINGS.values())
    [rescued] = tmp_path.glob("*.rescued-*")  # as stock would have left the new one
    assert (rescued.name[0], value_in(rescued)) == ("5", 2)
    assert "4 saves protected" in said
