"""The rehearsal, the schedule, retention, and saves that fail."""

import argparse
import ctypes
import os
import threading
import time
from datetime import timedelta

import pytest
import torch

import suresave
from suresave import Best, Checkpointer, Every, Last
from suresave.formats import labels
from suresave.storage.buffers import BufferPool
from suresave.storage.pipeline import FileSink
from suresave.tensors import payload
from tests import mounts, rigs
from tests.checkpointer import needs_checkpointer
from tests.checkpointer.loops import Tiny, resume, steps_in
from tests.rigs import MB
from tests.states import data_offset, flip_bit

pytestmark = needs_checkpointer


def metrics_of(folder, step):
    return labels.read_label(str(folder / labels.name_of(step))).metrics


class TestArguments:
    def test_a_plain_data_loader_is_told_of_the_stateful_one(self, tmp_path):
        with pytest.raises(TypeError, match="StatefulDataLoader"):
            Checkpointer(tmp_path, {"data": torch.utils.data.DataLoader([1])}, every=1)

    @pytest.mark.parametrize(
        "options",
        [
            {"every": 0},
            {"every": 2.5},
            {"every": timedelta(0)},
            {"keep": 0},
            {"keep": []},
            {"keep": ["last"]},
            {"on_failure": "ignore"},
            {"total_steps": 0},
            {"state": {}},
            {"state": {"epoch": 3}},
            {"state": {"suresave": {}}},
        ],
        ids=str,
    )
    def test_bad_ones_are_refused_before_the_folder_is_made(self, options, tmp_path):
        with pytest.raises(
            (TypeError, ValueError), match=r"every|n must|keep|on_failure|total|state"
        ):
            Checkpointer(tmp_path / "run", **{"state": Tiny().state, "every": 1, **options})
        assert not os.listdir(tmp_path)


class TestRehearsal:
    class Broken:
        def state_dict(self):
            return torch.tensor(1.0)[:1]

        def load_state_dict(self, state): ...

    @staticmethod
    def freed():
        tiny = Tiny()
        tiny.model.weight.untyped_storage().resize_(0)
        return tiny.model

    @pytest.mark.parametrize(
        ("make", "cause", "words"),
        [
            (lambda: {"f": lambda: 0}, "unpicklable", "extra.f"),
            (lambda: {"args": [argparse.Namespace()]}, "weights-only", "extra.args[0]"),
            (Broken, "unpicklable", "extra.state_dict() raised IndexError"),
            (freed.__func__, "hollow-tensor", "extra.weight"),
        ],
    )
    def test_what_would_fail_hours_later_raises_at_step_1(self, make, cause, words, tmp_path):
        with (
            pytest.raises(suresave.CheckpointError) as error,
            Checkpointer(tmp_path, {**Tiny().state, "extra": make()}, every=500) as checkpoints,
        ):
            checkpoints.step(1)
        assert (error.value.cause, words in str(error.value)) == (cause, True)
        assert not list(tmp_path.glob("*.pt"))

    def test_a_class_that_the_user_has_allowed_passes(self, tmp_path):
        with torch.serialization.safe_globals([argparse.Namespace]):
            with Checkpointer(
                tmp_path, {"x": {"a": argparse.Namespace(n=1)}}, every=1
            ) as checkpoints:
                checkpoints.step(1)
            resume(tmp_path, {"x": (live := {})})
        assert live["a"].n == 1

    def test_a_disk_that_is_too_small(self, small_disk):
        with pytest.raises(OSError, match=r"It needs 9\.0 MB"):
            Tiny(9).run(small_disk(5), 1, every=500)

    def test_a_metric_that_is_no_number(self, tmp_path):
        with pytest.raises(TypeError, match="'loss' is not a single number"):
            Tiny().run(tmp_path, 1, lambda step: {"loss": torch.ones(2)}, every=500)

    @pytest.mark.parametrize(("total", "words"), [(20, "which fits"), (90, "does not fit")])
    def test_it_tells_the_size_and_whether_all_will_fit(self, total, words, small_disk, caplog):
        Tiny(4).run(small_disk(30), 1, every=5, keep=[Last(2), Every(10)], total_steps=total)
        assert "A checkpoint takes 4.0 MB" in caplog.text
        assert words in caplog.text

    def test_it_is_repeated_once_a_skipped_optimizer_has_its_state(self, tmp_path, caplog):
        tiny = Tiny(4)
        optimizer = torch.optim.Adam(tiny.model.parameters())
        with Checkpointer(
            tmp_path, {**tiny.state, "optimizer": optimizer}, every=99
        ) as checkpoints:
            checkpoints.step(1)
            tiny.model.weight.sum().backward()
            optimizer.step()
            checkpoints.step(2), checkpoints.step(3)
        sizes = [line.split("takes ")[1][:7] for line in caplog.messages if "takes" in line]
        assert sizes == ["4.0 MB.", "12.0 MB"]

    def test_the_first_save_finds_warm_buffers(self, tmp_path, monkeypatch):
        made = []
        pool = BufferPool(lambda nbytes: made.append(nbytes) or payload.Buffer(nbytes))
        monkeypatch.setattr(payload, "_plain_pool", pool)
        tiny = Tiny(30)
        with Checkpointer(tmp_path, tiny.state, every=2) as checkpoints:
            tiny.train(checkpoints, [1])
            checkpoints.wait()
            assert len(made) == 4
            tiny.train(checkpoints, [2, 3, 4])
        assert len(made) == 4


class TestSchedule:
    def test_saves_when_due_and_at_the_end(self, tmp_path):
        Tiny().run(tmp_path, 11, every=4, keep=9)
        assert steps_in(tmp_path) == [4, 8, 11]

    def test_a_loop_that_counts_in_strides_misses_no_save(self, tmp_path):
        with Checkpointer(tmp_path, (tiny := Tiny()).state, every=10, keep=9) as checkpoints:
            tiny.train(checkpoints, [7, 14, 21, 28, 35])
        assert steps_in(tmp_path) == [14, 21, 35]

    def test_by_time_and_at_the_steps_that_are_kept_for_good(self, tmp_path, monkeypatch):
        minutes, real = [0], time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: real() + 60 * minutes[0])
        tiny, options = Tiny(), {"every": timedelta(minutes=10), "keep": [Last(9), Every(8)]}
        with Checkpointer(tmp_path, tiny.state, **options) as checkpoints:
            for step in range(1, 12):
                minutes[0] += 4
                tiny.train(checkpoints, [step])
        assert steps_in(tmp_path) == [3, 6, 8, 11]

    def test_training_goes_on_during_the_write_and_the_file_has_that_steps_values(
        self, tmp_path, monkeypatch
    ):
        go_on, write = threading.Event(), FileSink.write
        monkeypatch.setattr(FileSink, "write", lambda *a: go_on.wait() and write(*a))
        with Checkpointer(tmp_path, (tiny := Tiny(20)).state, every=5) as checkpoints:
            tiny.train(checkpoints, range(1, 9))
            written = steps_in(tmp_path)
            go_on.set()
            checkpoints.wait()
            assert (written, steps_in(tmp_path)) == ([], [5])
        assert torch.load(tmp_path / "step-00000005.pt")["model"]["weight"].eq(5).all()

    def test_a_tensor_metric_is_read_only_when_saving(self, tmp_path):
        class Counted:
            def __float__(self):
                reads.append(1)
                return 0.5

        reads = []
        Tiny().run(tmp_path, 20, lambda step: {"loss": Counted(), "nan": float("nan")}, every=10)
        assert len(reads) == 3  # with the rehearsal
        assert metrics_of(tmp_path, 20) == {"loss": 0.5, "nan": None}


class TestRetention:
    @pytest.mark.parametrize(
        ("keep", "expected"),
        [
            (2, [8, 9]),
            ([Best("loss")], [4, 9]),
            ([Last(1), Best("loss", 3)], [3, 4, 5, 9]),
            ([Last(2), Best("loss", mode="max"), Every(3)], [3, 6, 8, 9]),
        ],
    )
    def test_the_rules_hold_across_restarts(self, keep, expected, tmp_path):
        for total in (5, 9):
            Tiny().run(tmp_path, total, lambda step: {"loss": abs(step - 4)}, keep=keep)
        assert steps_in(tmp_path) == expected

    def test_the_order_is_that_of_the_saves_and_not_of_clocks(self, tmp_path, monkeypatch):
        Tiny().run(tmp_path, 2, keep=2)
        real = time.time
        monkeypatch.setattr(time, "time", lambda: real() - 10**6)
        os.utime(tmp_path / "step-00000001.pt", (2 * 10**9, 2 * 10**9))
        Tiny().run(tmp_path, 3, keep=2)
        assert (steps_in(tmp_path), resume(tmp_path, Tiny().state)) == ([2, 3], 3)

    @pytest.mark.parametrize("background", [True, False])
    def test_a_validation_metric_counts_for_a_step_that_is_saved_already(
        self, background, tmp_path
    ):
        tiny, options = Tiny(9), {"keep": [Last(2), Best("val")], "background": background}
        with Checkpointer(tmp_path, tiny.state, every=2, **options) as checkpoints:
            tiny.train(checkpoints, [1, 2], lambda step: {"loss": step})
            checkpoints.save(2, {"val": 0.5})
            tiny.train(checkpoints, [3, 4, 5])
            checkpoints.save(4, {"val": torch.tensor(0.25)})  # an evaluation that took a while
        assert metrics_of(tmp_path, 2 + 2) == {"val": 0.25}
        assert torch.load(tmp_path / "step-00000004.pt")["model"]["weight"].eq(4).all()
        Tiny(9).run(tmp_path, 9, **options)
        assert steps_in(tmp_path) == [4, 8, 9]

    def test_save_may_come_before_the_step_call(self, tmp_path):
        with Checkpointer(tmp_path, Tiny().state, every=1) as checkpoints:
            checkpoints.save(1, {"val": 2})
            checkpoints.step(1, {"loss": 3})
        assert metrics_of(tmp_path, 1) == {"val": 2, "loss": 3}
        assert labels.list_checkpoints(str(tmp_path))[0].label.sequence == 1

    def test_recording_a_metric_does_not_hide_damage(self, tmp_path, caplog):
        with Checkpointer(tmp_path, Tiny().state, every=1, background=False) as checkpoints:
            checkpoints.step(1)
            flip_bit(path := tmp_path / "step-00000001.pt", data_offset(path, "data/0"))
            checkpoints.save(1, {"val": 1})
        assert "were not recorded" in caplog.text
        with pytest.raises(suresave.CheckpointError, match="fails its checksum"):
            suresave.load(path)

    def test_ctrl_c_while_a_metric_is_recorded_is_no_failed_save(self, tmp_path, caplog):
        def ctrl_c():
            raise KeyboardInterrupt

        with Checkpointer(tmp_path, Tiny().state, every=1, background=False) as checkpoints:
            checkpoints.step(1)
            with mounts.before_chunk(0, ctrl_c), pytest.raises(KeyboardInterrupt):
                checkpoints.save(1, {"val": 1})
        assert ("failed" in caplog.text, metrics_of(tmp_path, 1)) == (False, {})

    def test_a_misspelt_metric_gets_a_warning(self, tmp_path, caplog):
        Tiny().run(tmp_path, 3, lambda step: {"loss": 1}, keep=[Best("los")])
        assert "Best('los') keeps nothing" in caplog.text

    def test_a_metric_that_only_earlier_checkpoints_have_gets_none(self, tmp_path, caplog):
        Tiny().run(tmp_path, 1, lambda step: {"val": 1}, keep=[Best("val")])
        Tiny().run(tmp_path, 5, keep=[Best("val")])
        assert "keeps nothing" not in caplog.text

    def test_only_our_own_files_are_touched(self, tmp_path):
        with Checkpointer(tmp_path, (tiny := Tiny()).state, every=1, keep=1) as checkpoints:
            tiny.train(checkpoints, [1])
            checkpoints.wait()
            (tmp_path / "step-00000001.pt").rename(tmp_path / "favourite.pt")
            torch.save("the user's", tmp_path / "step-00000001.pt")
            tiny.train(checkpoints, [2, 3])
        assert steps_in(tmp_path) == [1, 3]
        assert (tmp_path / "favourite.pt").exists()

    def test_a_second_live_process_is_refused_but_forked_workers_hold_no_lock(self, tmp_path):
        def cause_of_opening():
            try:
                return resume(tmp_path, Tiny().state)
            except suresave.CheckpointError as error:
                return error.cause, "another live process" in str(error)

        with Checkpointer(tmp_path, Tiny().state, every=1):
            assert rigs.in_child(cause_of_opening) == ("file-locked", True)
            assert resume(tmp_path, Tiny().state) == 0  # as when a notebook's cell runs again
            worker = rigs.forked(ctypes.CDLL(None).pause)
        try:
            assert rigs.in_child(cause_of_opening) == 0
        finally:
            worker.kill()


@pytest.mark.parametrize("background", [True, False])
class TestAFullDisk:
    def test_does_not_end_the_run(self, background, small_disk, caplog):
        disk, tiny = small_disk(20), Tiny(3)
        with Checkpointer(disk, tiny.state, every=10, keep=1, background=background) as checkpoints:

            def train(steps):
                for step in steps:
                    tiny.train(checkpoints, [step])
                    checkpoints.wait()

            train(range(1, 11))
            filler = rigs.fill(disk)
            train(range(11, 25))
            [alarm] = [message for message in caplog.messages if "NOT saved" in message]
            assert "the disk is full" in alarm
            assert "step-00000010.pt, saved " in alarm
            assert steps_in(disk) == [10]
            filler.unlink()
            train(range(25, 29))
            assert steps_in(disk) == [27]  # tried again after 1, 2 and 4 steps
            assert "Saving works again" in caplog.text

    def test_ends_it_if_asked_to(self, background, small_disk):
        disk, options = small_disk(8), {"on_failure": "raise", "wait_for_space": 0}
        with pytest.raises(OSError, match="disk is full"):
            Tiny(3).run(disk, 9, background=background, **options)
        assert (steps_in(disk), steps_in(disk, "interrupted")) == ([1, 2], [])

    def test_the_last_save_waits_for_room_and_raises_without_it(
        self, background, small_disk, caplog
    ):
        def run(disk, wait):
            options = {"every": 9, "wait_for_space": wait, "background": background}
            with Checkpointer(disk, Tiny(3).state, **options) as checkpoints:
                checkpoints.step(1)
                filler = rigs.fill(disk)
                if wait:
                    paused = lambda: "goes on by itself" in caplog.text  # noqa: E731
                    threading.Thread(
                        target=lambda: rigs.wait_until(paused) and filler.unlink()
                    ).start()
            return steps_in(disk)

        with pytest.raises(OSError, match="disk is full"):
            run(small_disk(8), 0)
        assert run(small_disk(8), 200) == [1]

    def test_a_resume_finds_its_own_rescue_copies(self, background, small_disk, tmp_path):
        disk, rescue, tiny = small_disk(20), tmp_path / "rescue", Tiny(3)
        options = {"keep": 2, "rescue_dir": rescue, "wait_for_space": 0, "background": background}
        with (
            pytest.raises(OSError, match="A whole copy"),
            Checkpointer(disk, tiny.state, every=2, **options) as checkpoints,
        ):
            tiny.train(checkpoints, [1, 2])
            checkpoints.wait()
            rigs.fill(disk, leaving_bytes=MB)
            tiny.train(checkpoints, range(3, 10))
        assert (steps_in(disk), steps_in(rescue)) == ([2], [8, 9])
        fresh = Tiny(3)
        assert (resume(disk, fresh.state, rescue_dir=rescue), fresh.value) == (9, 9)
        assert resume(tmp_path / "another run", fresh.state, rescue_dir=rescue) == 0
