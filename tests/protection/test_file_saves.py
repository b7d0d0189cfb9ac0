"""What a save under `run` leaves when it cannot be made, or cannot be atomic."""

import os
import pathlib
import signal
import textwrap

import pytest
import torch

from suresave.integrations import installation
from suresave.protection import folder_saves
from suresave.storage import in_place
from suresave.storage.after_commit import AfterCommit, put_off_deletion
from tests import rigs
from tests.states import value_in, weights
from tests.storage.protected import listen_to, protected

pytestmark = rigs.posix_only


def rescued(folder):
    return sorted(folder.glob("*.rescued-*"))


class TestFallingBackToStock:
    @pytest.mark.parametrize("is_sticky", [True, False])
    @pytest.mark.parametrize("size_mb", [30, 6], ids=["roomy", "one copy"])
    def test_an_error_inside_torch_never_cuts_the_file(self, small_disk, is_sticky, size_mb):
        torch.save(weights(4, 1), path := small_disk(size_mb) / "last.pt")

        def save():
            from suresave.tensors import devices

            def broken(*_):
                torch.ones(-1)

            devices.lane_for = lambda device: torch.nn.Linear(-1, 1)
            if is_sticky:
                torch.serialization._save = broken
                with pytest.raises(RuntimeError, match="negative dimension"):
                    torch.save(weights(4, 2), path)
            else:
                torch.save(weights(4, 2), path)

        protected(save)
        assert (value_in(path), os.listdir(path.parent)) == (1 if is_sticky else 2, ["last.pt"])

    @pytest.mark.parametrize("state", [{"f": lambda: 0}, weights(12)], ids=["lambda", "full"])
    def test_nor_does_a_save_in_another_format(self, small_disk, state):
        torch.save(weights(4, 1), path := small_disk(10) / "last.pt")

        def save():
            with pytest.raises(Exception, match=r"lambda|disk is full"):
                torch.save(state, path, pickle_protocol=4)

        protected(save)
        assert (value_in(path), os.listdir(path.parent)) == (1, ["last.pt"])


class TestBeforeAnOverwrite:
    def test_it_warns_and_makes_the_rescue_copy_first_and_then_removes_it(
        self, small_disk, tmp_path
    ):
        torch.save(weights(4, 1), path := small_disk(6) / "last.pt")

        def save():
            said, empty = [], in_place.Overwrite._empty
            listen_to(said)

            def check_and_empty(*arguments):
                assert "will be overwritten in place" in said.pop()
                assert (value_in(path), *map(value_in, rescued(tmp_path))) == (1, 2)
                empty(*arguments)

            in_place.Overwrite._empty = check_and_empty
            torch.save(weights(4, 2), path)
            return said

        assert protected(save, rescue_dir=tmp_path)[0] == []
        assert (value_in(path), rescued(tmp_path)) == (2, [])

    def test_what_is_deleted_first_is_copied_first(self, small_disk, tmp_path):
        torch.save(weights(4, 1), old := small_disk(6) / "e1.pt")

        def save():
            with installation._run.removing_rescue_copies(), AfterCommit():
                put_off_deletion(old, old.unlink)
                torch.save(weights(4, 2), old.with_name("e2.pt"))
                return list(map(value_in, rescued(tmp_path)))

        meanwhile, said = protected(save, rescue_dir=tmp_path)
        assert (meanwhile, rescued(tmp_path), os.listdir(old.parent)) == ([1], [], ["e2.pt"])
        assert "e1.pt is deleted first" in said and "protected" not in said

    def test_so_is_a_folder_that_is_written_over(self, small_disk, tmp_path):
        (folder := small_disk(7) / "last").mkdir()
        for name in "ab":
            torch.save(weights(2, 1), folder / name)

        def save():
            homes = [str(folder.parent)]
            with (
                pytest.raises(ZeroDivisionError),
                folder_saves.staged(
                    installation._run, str(folder), homes, 1, replaced=["a", "b"]
                ) as new,
            ):
                torch.save(weights(2, 2), os.path.join(new.path, "a"))
                raise ZeroDivisionError

        _, said = protected(save, rescue_dir=tmp_path)
        [copy] = rescued(tmp_path)
        assert [value_in(copy / name) for name in "ab"] == [1, 1]
        assert f"A whole copy of the previous checkpoint is at {copy}" in said


ENDINGS = {
    "uncaught": "save()",
    "raised again": "try: save()\nexcept RuntimeError as error: raise ValueError from error",
    "an exit in the handler": "try: save()\nexcept RuntimeError: sys.exit(1)",
    "its own excepthook": "sys.excepthook = print\nsave()",
    "a child": "(p := multiprocessing.get_context('fork').Process(target=save)).start()\np.join()",
    "a model that does not pickle": "(m := torch.nn.Linear(2, 2)).f = lambda: 0\n"
    "torch.save({'m': m, **state}, 'final.pt')",
    "a library call": "import suresave\nsuresave.save(state, 'missing/final.pt')",
    "handled": "try: save()\nexcept RuntimeError: pass\n1 / 0",
    "a clean exit in the handler": "try: save()\nexcept RuntimeError: sys.exit(0)",
}


@pytest.mark.slow
def test_a_failed_save_that_ends_the_program_is_rescued_and_no_other(tmp_path):
    source = f"""
        import multiprocessing, os, sys, torch
        for number, ending in enumerate({list(ENDINGS.values())!r}):
            state = {{"weight": torch.full((300_000,), float(number))}}
            save = lambda: torch.save(state, "missing/final.pt")
            if not os.fork():
                exec(ending)
                break
            os.wait()
        """
    said = rigs.run_protected(tmp_path, source).stderr
    assert sorted(torch.load(p, weights_only=False)["weight"][0] for p in rescued(tmp_path)) == [
        *range(7)
    ]
    assert all(f"it is in {path}" in said for path in rescued(tmp_path))


def test_a_rescue_goes_only_where_there_is_ample_room(small_disk, tmp_path):
    disk, script = small_disk(20), "import torch; torch.save(torch.ones(3_000_000), 'no/a.pt')"
    environment = {**os.environ, "HOME": str(tmp_path)}
    job = rigs.start_suresave("run", rigs.write_script(tmp_path, script), cwd=disk, env=environment)
    assert rigs.finish(job).returncode == 1
    assert (os.listdir(disk), len(rescued(tmp_path))) == ([], 1)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["in the pause", "to the trainer alone", "before the save"])
def test_sigterm_ends_a_pause_also_if_its_handler_only_notes_it(small_disk, tmp_path, moment):
    source = f"""
        import os, signal, torch
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print(os.getpid(), flush=True)
        if {moment == "before the save"}:
            signal.sigwait([signal.SIGTERM])
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        torch.save(torch.ones(2_000_000), {str(small_disk(5) / "a.pt")!r})
        """
    job = rigs.start_suresave("run", rigs.write_script(tmp_path, source), cwd=tmp_path)
    trainer = int(job.stdout.readline())
    if moment != "before the save":
        rigs.read_until(job.stderr, "goes on by itself")
    os.kill(trainer if moment == "to the trainer alone" else job.pid, signal.SIGTERM)
    assert "told to stop (SIGTERM), so it does not wait" in job.stderr.read()
    assert (rigs.finish(job).returncode, len(rescued(tmp_path))) == (1, 1)


def test_a_handlers_timeout_in_mid_write_is_no_fault_of_the_disk(tmp_path):
    def save():
        def time_is_up(*_):
            raise TimeoutError("the job's limit")

        signal.signal(signal.SIGALRM, time_is_up)
        calls = [lambda: signal.raise_signal(signal.SIGALRM)]
        os.fsync = lambda fd: calls and calls.pop()()
        with pytest.raises(TimeoutError, match="the job's limit") as raised:
            torch.save(weights(1), tmp_path / "a.pt")
        return type(raised.value)

    assert protected(save) == (TimeoutError, "")


class TestAFailedFolder:
    @staticmethod
    def save(target, megabytes=2, fails=False):
        with folder_saves.staged(installation._run, str(target), [str(target.parent)], 1) as folder:
            torch.save(weights(megabytes), os.path.join(folder.path, "model.pt"))
            pathlib.Path(folder.path, "state.json").write_text('{"cut": ' if fails else "{}")
            if fails == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            assert not fails

    def fail(self, target, **options):
        with pytest.raises(AssertionError):
            self.save(target, fails=True, **options)

    def test_only_the_newest_stays_with_its_whole_files(self, tmp_path):
        def program():
            self.save(tmp_path / "step-1")
            self.fail(tmp_path / "step-2")
            self.fail(tmp_path / "step-3")
            newest = max(tmp_path.iterdir(), key=os.path.getctime)  # as Accelerate's examples go
            self.save(tmp_path / "step-4")
            return newest.name

        newest, said = protected(program)
        assert sorted(os.listdir(tmp_path)) == ["failed-save", "step-1", "step-4"]
        assert [path.name for path in tmp_path.glob("failed*/[!.]*")] == ["model.pt"]
        assert (newest, f"is in {tmp_path}/failed-save (2.0 MB)" in said) == ("step-1", True)

    def test_json_is_dropped_only_if_it_ends_too_soon(self, tmp_path):
        whole = {
            "lines.json": b'{"loss": 2}\n{"loss": 1}\n',
            "code_page.json": '{"name": "é"}'.encode("cp1252"),
            "utf_16.json": '{"name": "é"}'.encode("utf-16"),
            "comment.json": b'// tuned\n{"lr": 1}',
            "repr.json": b"{'lr': 1}",
        }
        cut = {"value.json": b'{"a": [1,\n  ', "string.json": '{"a": "é'.encode()[:-1]}

        def program():
            with (
                pytest.raises(ZeroDivisionError),
                folder_saves.staged(
                    installation._run, str(tmp_path / "a"), [str(tmp_path)], 1
                ) as new,
            ):
                for name, contents in (whole | cut).items():
                    pathlib.Path(new.path, name).write_bytes(contents)
                raise ZeroDivisionError

        protected(program)
        kept = (tmp_path / "failed-save").glob("*.json")
        assert {path.name: path.read_bytes() for path in kept} == whole

    def test_it_gives_way_only_if_that_helps_and_spares_what_was_added(self, small_disk):
        disk = small_disk(7)
        notes = disk / "failed-save" / "notes.txt"

        def program():
            self.fail(disk / "a", megabytes=4)
            with pytest.raises(OSError, match="disk is full"):
                self.save(disk / "b", megabytes=9)
            made = (notes.parent / ".suresave-failed").stat().st_ctime_ns
            rigs.wait_until(lambda: notes.write_text("mine") and notes.stat().st_ctime_ns > made)
            assert value_in(notes.with_name("model.pt")) == 1
            self.save(disk / "c", megabytes=4)

        _, said = protected(program)
        assert "as its room is needed" in said
        assert (value_in(disk / "c/model.pt"), os.listdir(notes.parent)) == (1, ["notes.txt"])

    def test_a_killed_one_stays_until_its_successor_is_whole(self, tmp_path):
        def program():
            rigs.forked(self.save, tmp_path / "a", 2, "killed").join()
            with folder_saves.staged(
                installation._run, str(tmp_path / "a"), [str(tmp_path)], 1
            ) as new:
                torch.save(1, os.path.join(new.path, "model.pt"))
                return value_in(tmp_path / "failed-save" / "model.pt")

        assert (protected(program)[0], os.listdir(tmp_path)) == (1, ["a"])


def test_the_summary_counts_checkpoints_and_calls_only_atomic_ones_protected(tmp_path):
    source = textwrap.dedent("""
        import os, pathlib, suresave, torch
        from suresave.protection import folder_saves
        from suresave.integrations import installation
        state = {"weight": torch.ones(250_000)}
        suresave.save(state, "a.pt")
        suresave.save_async(state, "b.pt").result()
        with suresave.Checkpointer("run", {"extra": state}, every=1) as checkpoints:
            checkpoints.step(1)
        for step in (1, 2):
            for net in "GD":
                torch.save(state, f"{net}_{step}.pt")
        os.mkdir("last")
        for attempt, home in enumerate((".", "last")):  # from inside, it cannot be swapped
            with folder_saves.staged(installation._run, "last", [home], 1) as folder:
                for name in "ab":
                    torch.save({"weight": state["weight"] + attempt}, f"{folder.path}/{name}")
        """)
    said = rigs.run_protected(tmp_path, source).stderr
    assert "The new files of last are moved in one by one" in said
    assert "6 saves protected (9.0 MB)." in said
    assert "1 save not protected (2.0 MB): it was not atomic" in said
