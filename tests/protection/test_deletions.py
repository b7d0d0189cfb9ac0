"""What a program deletes before it saves. `test_idioms` has the kills and the full disks."""

import os
import shutil

import pytest
import torch

from suresave.protection import deletions, pending
from tests import rigs
from tests.states import value_in, weights
from tests.storage.protected import protected

pytestmark = rigs.posix_only


def on_disk(folder):
    with pending.own_calls():
        return sorted(os.listdir(folder))


def test_only_the_last_of_a_series_waits_and_the_files_of_a_step_go_together(tmp_path):
    def program():
        seen = []
        for name in ("G_1.pth", "D_1.pth", "G_2.pth", "D_2.pth"):
            torch.save(weights(0.01), tmp_path / name)
        for name in os.listdir(tmp_path):
            os.remove(tmp_path / name)
        for name in ("G_3.pth", "D_3.pth"):
            seen.append(on_disk(tmp_path))
            torch.save(weights(0.01), tmp_path / name)
        return [*seen, on_disk(tmp_path)]

    assert protected(program)[0] == [
        ["D_2.pth", "G_2.pth"],
        ["D_2.pth", "G_2.pth", "G_3.pth"],
        ["D_3.pth", "G_3.pth"],
    ]


def test_other_files_go_at_once(tmp_path):
    for name in ("train.log", "samples_1.pt", "linked.pt", "last.pt.tmp"):
        torch.save(1, tmp_path / name)
    (tmp_path / "model.h5").write_bytes(b"\x89HDF")
    os.link(tmp_path / "linked.pt", tmp_path / "other")
    os.symlink("other", tmp_path / "latest.pt")

    def program():
        torch.save(weights(0.01), tmp_path / "a.pt")
        rigs.forked(torch.save, 1, tmp_path / "from_a_peer.pt").join()
        for name in {*os.listdir(tmp_path)} - {"other", "a.pt"}:
            os.remove(tmp_path / name)
        return on_disk(tmp_path)

    assert protected(program)[0] == ["a.pt", "other"]


def test_it_goes_if_no_save_follows(tmp_path):
    torch.save(1, tmp_path / "last.pt")

    def program():
        os.remove(tmp_path / "last.pt")
        assert on_disk(tmp_path) == ["last.pt"]
        deletions._LONGEST_WAIT_SECONDS = 0
        rigs.wait_until(lambda: not on_disk(tmp_path))

    assert protected(program) == (None, "")


def test_a_file_that_another_process_has_put_there_since_is_left_alone(tmp_path):
    torch.save(1, path := tmp_path / "last.pt")

    def program():
        os.remove(path)
        with pending.own_calls():
            path.write_text("theirs")
        return os.listdir(tmp_path)

    assert (protected(program)[0], path.read_text()) == (["last.pt"], "theirs")


def test_after_a_failed_save_it_stays_until_one_succeeds(tmp_path):
    torch.save(weights(1, 1), tmp_path / "step_1.pt")

    def program():
        os.remove(tmp_path / "step_1.pt")
        with pytest.raises(Exception, match="lambda"):
            torch.save(lambda: 0, tmp_path / "step_2.pt")
        with pytest.raises(FileNotFoundError):
            os.rename(tmp_path / "step_1.pt", tmp_path / "backup.pt")
        rigs.forked(print).join()  # for which any other would go
        meanwhile = on_disk(tmp_path)
        torch.save(weights(1, 3), tmp_path / "step_3.pt")
        return meanwhile

    assert (protected(program)[0], os.listdir(tmp_path)) == (["step_1.pt"], ["step_3.pt"])


@pytest.mark.parametrize(("behind", "is_said"), [(1, True), (2, False)])
def test_a_folder_goes_at_once_and_if_it_was_the_last_that_is_said(tmp_path, behind, is_said):
    def program():
        for step in range(3):
            shutil.rmtree(tmp_path / f"step_{step - behind}", ignore_errors=True)
            (tmp_path / f"step_{step}").mkdir()
            torch.save(weights(1), tmp_path / f"step_{step}" / "model.pt")

    _, said = protected(program)
    assert ("is not protected: it was not atomic, as the program deleted" in said) == is_said
    assert len(os.listdir(tmp_path)) == behind


def test_it_gives_way_to_a_file_that_counts_on_its_room(small_disk):
    torch.save(weights(4), (disk := small_disk(6)) / "last.pt")

    def program():
        os.remove(disk / "last.pt")
        (disk / "tokens.txt").write_text("x" * 4 * rigs.MB)

    _, said = protected(program)
    assert [path.stat().st_size for path in disk.iterdir()] == [4 * rigs.MB]
    assert "last.pt is deleted first" in said


@pytest.mark.slow
def test_it_goes_at_the_end_of_a_program_unless_that_crashes(tmp_path):
    in_a_handler = "torch.save(1, 'a.pt'); atexit.register(os.remove, 'a.pt')"
    endings = ["", "os._exit(0)", "raise MemoryError", in_a_handler]
    for number in range(len(endings)):
        torch.save(weights(1, 1), tmp_path / f"model{number}.pt")
    source = f"""
        import atexit, os, torch
        for number, ending in enumerate({endings!r}):
            if not os.fork():
                os.remove(f"model{{number}}.pt")
                exec(ending)
                break
            os.wait()
        """
    said = rigs.run_protected(tmp_path, source).stderr
    assert [value_in(path) for path in tmp_path.glob("*.pt")] == [1]
    assert "model2.pt stays, although the program deleted it" in said
