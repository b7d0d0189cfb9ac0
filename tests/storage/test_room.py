import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from suresave import CheckpointError
from suresave.storage import room
from tests import rigs
from tests.rigs import MB


@rigs.linux_only
def test_trials_add_up_while_they_are_held_and_leave_nothing(small_disk):
    place = room.anywhere_in(str(disk := small_disk(10)))
    with room.trial(place, 6 * MB) as first:
        second = room.refusal_of(place, 6 * MB)
    assert (first, second.cause) == (None, "disk-full")
    assert (room.refusal_of(place, 9 * MB), os.listdir(disk)) == (None, [])


def test_it_knows_whether_a_deletion_would_be_enough(small_disk):
    refusal = room.refusal_of(room.anywhere_in(str(small_disk(10))), 14 * MB)
    assert [refusal.ends_by_freeing(n * MB) for n in (3, 5)] == [False, True]


class TestPatiently:
    @staticmethod
    def write(path, nbytes, seconds):
        def action():
            try:
                return path.write_bytes(bytes(nbytes))
            except OSError:
                path.unlink(missing_ok=True)
                raise

        return room.patiently(action, path.name, str(path), room.Patience(seconds))

    def test_it_pauses_without_a_file_of_its_own_and_asks_for_enough(self, small_disk, caplog):
        filler = rigs.fill(disk := small_disk(10), leaving_bytes=MB)
        with ThreadPoolExecutor() as pool:
            written = pool.submit(self.write, disk / "tokenizer.json", 3 * MB, 200)
            rigs.wait_until(lambda: "goes on by itself" in caplog.text)
            assert "It needs 4.2 MB" in caplog.text
            assert set(os.listdir(disk)) <= {filler.name, "tokenizer.json"}
            filler.unlink()
            assert written.result() == 3 * MB
        assert "There is room again: saved tokenizer.json." in caplog.text

    def test_it_names_the_cause_when_the_time_is_up(self, small_disk):
        with pytest.raises(CheckpointError, match=r"(?s)disk is full.*is used up") as error:
            self.write(small_disk(1) / "config.json", 2 * MB, 0.01)
        assert error.value.cause == "disk-full"

    def test_it_knows_a_full_disk_in_rusts_words_and_repeats_nothing_else(self, tmp_path):
        errors = [ValueError("other"), Exception("No space left on device (os error 28)")]

        def action():
            raise errors.pop()

        with pytest.raises(ValueError, match="other"):
            room.patiently(action, "a", str(tmp_path), room.Patience(200))
