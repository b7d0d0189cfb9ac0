"""Trainers' ways to save, each under the real `suresave run`."""

import errno
import os
import re
import subprocess
import textwrap
import zipfile

import pytest
import safetensors.torch
import torch

from tests import rigs
from tests.rigs import MB, posix_only
from tests.states import assert_same, value_in, weights

PREAMBLE = """
import io, logging, os, pathlib, sys, torch
def weights(megabytes, value=1):
    return {"weight": torch.full((int(megabytes * 250_000),), float(value))}
"""


def script(source):
    return PREAMBLE + textwrap.dedent(source)


def run(folder, source, *options, **more):
    return rigs.run_protected(folder, script(source), *options, **more)


def start(folder, source, *options, cwd):
    home = {"HOME": str(folder), "USERPROFILE": str(folder)}  # where a rescue may go
    path = rigs.write_script(folder, script(source))
    return rigs.start_suresave("run", *options, path, cwd=cwd, env={**os.environ, **home})


def is_ours(path):
    return "archive/suresave/manifest.json" in zipfile.ZipFile(path).namelist()


def notices_in(text):
    return re.findall(r"^suresave: (.*)", text, re.MULTILINE)


def test_an_overwritten_path_is_protected_with_one_line_and_a_summary(tmp_path):
    result = run(
        tmp_path,
        """
        from torch import save
        torch.save(1, "small.pt")
        for step in range(4):
            assert torch.save(weights(2, step), "last.pt") is None
        save(obj=weights(2), f=pathlib.Path("keywords.pt"), pickle_protocol=2)
        torch.serialization.save(weights(2), "bound-early.pt")
        step = lambda x: torch.save({"weight": x + 1}, "compiled.pt")
        if torch.__version__ >= "2.3":  # before, no torch.save could be in a compiled function
            step = torch.compile(step, backend="eager")
        step(torch.ones(3))
        """,
    )
    assert all(is_ours(path) for path in tmp_path.glob("*.pt"))
    assert (value_in(tmp_path / "last.pt"), value_in(tmp_path / "compiled.pt")) == (3, 2)
    first, summary = result.stderr.splitlines()
    assert first.startswith("suresave: protected last.pt (2.0 MB in ")
    assert summary == "suresave: 8 saves protected (12.0 MB)."


def test_every_process_that_the_trainer_starts_is_protected(tmp_path):
    result = run(
        tmp_path,
        """
        import multiprocessing, subprocess
        if __name__ == "__main__":
            for method in {"fork", "spawn"} & set(multiprocessing.get_all_start_methods()):
                context = multiprocessing.get_context(method)
                child = context.Process(target=torch.save, args=([1], f"{method}.pt"))
                child.start()
                child.join()
            code = "import suresave; suresave.save; import torch; torch.save(1, 'shell.pt')"
            subprocess.run(f'{sys.executable} -c "{code}"', shell=True, check=True)
        """,
    )
    saved = list(tmp_path.glob("*.pt"))
    assert len(saved) >= 2
    assert all(map(is_ours, saved))
    assert notices_in(result.stderr) == [f"{len(saved)} saves protected."]


def test_other_targets_and_unusual_arguments_behave_as_before(tmp_path):
    source = """
        import copy, gzip, pickle
        state = weights(2)
        pickle.loads(pickle.dumps(state))
        torch.save(state, "legacy.pt", _use_new_zipfile_serialization=False)
        torch.save(state, "protocol.pt", pickle_protocol=4)
        torch.save(state, os.devnull)
        with gzip.GzipFile("packed.gz", "wb", mtime=0) as file:
            torch.save(state, file)
        pathlib.Path("notes.bin").write_bytes(b"PK" * 999_999)
        for arguments in ([1], [1, 2], [1, "s3://b/k"]):
            try:
                torch.save(*arguments)
            except Exception as error:
                print(type(error), error)
        print([os.path.getsize(name) for name in ("protocol.pt", "packed.gz", "notes.bin")])
        """
    stock = rigs.run_python(tmp_path, script(source))
    result = run(tmp_path, source)
    assert result.stdout == stock.stdout
    assert not zipfile.is_zipfile(tmp_path / "legacy.pt")
    *_, warning, summary = notices_in(result.stderr)
    assert warning.startswith("A save of 2.0 MB passed through unprotected")
    assert summary == "2 saves protected (4.0 MB)."
    assert result.stderr.count("large save passed through as before") == 1


@pytest.mark.slow
def test_thousands_of_small_files_pass_in_silence(tmp_path):
    result = run(tmp_path, "for n in range(2000): torch.save(torch.ones(9)[:1], f'{n}.pt')")
    assert result.stderr == (
        "suresave: 100 saves protected; 1,900 small files in a burst not flushed one by one.\n"
    )
    assert is_ours(tmp_path / "99.pt")
    assert torch.load(tmp_path / "1999.pt").tolist() == [1]
    assert len(os.listdir(tmp_path)) == 2001


@pytest.mark.slow
def test_an_unpicklable_value_is_dropped_and_named_once_unless_told_to_raise(tmp_path):
    source = "for _ in 'ab': torch.save({**weights(1), 'hparams': {'f': lambda: 0}}, 'a.pt')"
    assert (
        "hparams.f (function) is refused"
        in run(tmp_path, source, "--unpicklable", "raise", expect=1).stderr
    )
    assert not (tmp_path / "a.pt").exists()
    assert run(tmp_path, source).stderr.count("hparams.f (function) cannot be pickled") == 1
    assert torch.load(tmp_path / "a.pt")["hparams"] == {"f": None}


def test_a_bytesio_is_protected_when_write_bytes_writes_it(small_disk, tmp_path):
    disk = small_disk(10)
    result = run(
        tmp_path,
        f"""
        last = pathlib.Path({str(disk / "last.pt")!r})
        for size in (2, 3, 4, 12):
            torch.save(weights(size, size), buffer := io.BytesIO())
            try:
                assert last.write_bytes(buffer.getvalue()) == buffer.tell()
            except OSError as error:
                print(error.errno, error.cause, buffer.tell() > 0)
            if size == 4:
                print("so far so good", file=sys.stderr)
        """,
        "--wait-for-space=0",
    )
    assert result.stdout == f"{errno.ENOSPC} disk-full True\n"
    assert value_in(disk / "last.pt") == 4
    assert "unprotected" not in result.stderr.partition("so far so good")[0]


@pytest.mark.slow
def test_a_bytesio_that_goes_elsewhere_gets_one_warning(tmp_path):
    result = run(
        tmp_path,
        """
        for _ in range(5):
            torch.save(weights(2), buffer := io.BytesIO())
            with open("a.pt", "ab") as file:
                file.write(buffer.getvalue())
        """,
    )
    assert result.stderr.count("passed through unprotected: it went to a BytesIO") == 1


def test_an_open_file_gets_the_real_error_and_a_retry_on_it_works(small_disk, tmp_path):
    disk = small_disk(20)
    filler = rigs.fill(disk, leaving_bytes=3 * MB)
    result = run(
        tmp_path,
        f"""
        import fsspec
        for name, opener, mode in (("a.pt", open, "ab"), ("b.pt", fsspec.open, "wb")):
            with opener(os.path.join({str(disk)!r}, name), mode) as file:
                for attempt in range(3):
                    try:
                        torch.save(weights(8, 5), file)
                        break
                    except Exception as error:
                        print(error.cause)
                        os.remove({str(filler)!r})
        """,
        "--wait-for-space=0",
    )
    assert result.stdout == "disk-full\n"
    for name in ("a.pt", "b.pt"):
        assert (value_in(disk / name), is_ours(disk / name)) == (5, True)
    _, warning, _, summary = notices_in(result.stderr)
    assert "a.pt (8.0 MB) is not protected: it was not atomic" in warning
    assert summary == "1 save protected (8.0 MB); 1 failed (disk-full)."
    assert "1 save not protected (8.0 MB): it was not atomic" in result.stderr


def test_safetensors_gets_the_same_bytes_and_the_same_protection(small_disk, tmp_path):
    disk = small_disk(10)
    source = f"""
        from safetensors.torch import _SIZE, save_file, save_model
        from suresave.formats.safetensors_header import DTYPES
        torch.manual_seed(0)
        flat = torch.randn(500_000)
        tensors = {{"é": flat[:9], "rest": flat[9:], "empty": torch.ones(0, 2), "one": flat[0] + 1}}
        for name in DTYPES:
            if getattr(torch, name, name) in _SIZE:  # what this release of it can save
                tensors[name] = torch.randint(2, (48,)).byte().view(getattr(torch, name))
        save_file(tensors, "all.safetensors", metadata={{"format": "pt"}})
        save_model(torch.nn.Linear(3, 3), "model.safetensors")
        for refused in ({{"a": flat, "b": flat}}, {{"a": flat[::2]}}, {{"a": 1}}):
            try:
                save_file(refused, "refused.safetensors")
            except Exception as error:
                print(type(error), len(str(error)))
        if "suresave.integrations" in sys.modules:
            save_file(weights(4), {str(disk / "a.safetensors")!r})
            freed = weights(1)
            freed["weight"].untyped_storage().resize_(0)
            for doomed in (weights(12), freed):
                try:
                    save_file(doomed, {str(disk / "a.safetensors")!r})
                except RuntimeError as error:
                    print(error.cause)
        """
    stock = rigs.run_python(tmp_path, script(source))
    expected = {path: path.read_bytes() for path in tmp_path.glob("*.safetensors")}
    result = run(tmp_path, source, "--wait-for-space=0")
    assert result.stdout == stock.stdout + "disk-full\nhollow-tensor\n"
    assert {path: path.read_bytes() for path in tmp_path.glob("*.safetensors")} == expected
    assert_same(safetensors.torch.load_file(disk / "a.safetensors"), weights(4))
    assert notices_in(result.stderr)[-1].startswith("3 saves protected")


class TestWhereOnlyAnOverwriteWorks:
    def test_room_for_one_copy(self, small_disk, tmp_path):
        disk = small_disk(30)
        path = disk / "last.pt"
        result = run(
            tmp_path,
            f"""
            for size, value in ((20, 1), (22, 2), (19, 3), (40, 4)):
                torch.save(weights(size, value), {str(path)!r})
            """,
            "--wait-for-space=0",
            expect=1,
        )
        assert result.stderr.count("will be overwritten in place") == 1
        assert "2 saves not protected (41.0 MB): it was not atomic" in result.stderr
        assert value_in(path) == 3  # what cannot fit at all does not cost the previous file

    @pytest.mark.skipif(torch.__version__ < "2.1", reason="mmap needs torch 2.1")
    def test_but_not_over_the_file_that_the_tensors_are_mapped_from(self, small_disk, tmp_path):
        torch.save(weights(20), path := str(small_disk(30) / "last.pt"))
        source = f"torch.save(torch.load({path!r}, mmap=True), {path!r})"
        assert (
            "one copy but not two" in run(tmp_path, source, "--wait-for-space=0", expect=1).stderr
        )
        assert value_in(path) == 1

    @pytest.mark.slow
    def test_a_read_only_folder_and_a_mounted_file(self, small_disk, tmp_path):
        disk = small_disk(30, "mode=755")
        for name in ("folder.pt", "outside.pt", "mounted.pt"):
            (disk / name).touch()
            (disk / name).chmod(0o666)
        subprocess.run(["mount", "--bind", disk / "outside.pt", disk / "mounted.pt"], check=True)
        result = run(
            tmp_path,
            f"""
            torch.save(weights(2, 7), {str(disk / "mounted.pt")!r})
            # Out of the test's private folder, so that another user may go there.
            os.chroot({str(disk)!r})
            os.setuid({rigs.NOBODY})
            torch.save(weights(2, 8), "/folder.pt")
            """,
        )
        assert (value_in(disk / "outside.pt"), value_in(disk / "folder.pt")) == (7, 8)
        assert "as the file system refuses to rename over it" in result.stderr
        assert "as its folder is read-only" in result.stderr


def test_notices_reach_the_log_file_even_with_a_swallowed_failure_and_os_exit(tmp_path):
    result = run(
        tmp_path,
        """
        logging.getLogger("trainer").addHandler(logging.FileHandler("train.log"))
        torch.save(weights(2), "G_1.pth")
        try:
            torch.save(weights(2), "missing/D_1.pth")
        except Exception:
            pass
        os._exit(3)
        """,
        expect=3,
    )
    first, failure, summary = notices_in(result.stderr)
    assert notices_in((tmp_path / "train.log").read_text()) == [first, failure, summary]
    assert failure.startswith("Cannot save missing/D_1.pth")
    assert summary == "1 save protected (2.0 MB); 1 failed (bad-path)."


@posix_only
@pytest.mark.slow
def test_a_cleaner_that_deletes_the_temporary_file_costs_only_a_retry(tmp_path):
    run(
        tmp_path,
        """
        cleaned = []
        def cleaner(event, arguments):
            if event in ("os.rename", "ctypes.call_function") and not cleaned:
                for name in set(os.listdir()) - {"train.py"}:
                    cleaned.append(name)
                    os.remove(name)
        sys.addaudithook(cleaner)
        torch.save(weights(2, 6), "a.pt")
        assert cleaned
        """,
    )
    assert value_in(tmp_path / "a.pt") == 6


@posix_only
@pytest.mark.slow
def test_what_a_signal_handler_raises_is_not_taken_for_a_fault_of_the_save(small_disk, tmp_path):
    source = f"""
        import signal
        def stop(*_):
            raise LookupError("the trainer's own")
        signal.signal(signal.SIGTERM, stop)
        torch.save(weights(9), {str(small_disk(5) / "a.pt")!r})
        """
    launcher = start(tmp_path, source, cwd=tmp_path)
    rigs.read_until(launcher.stderr, "goes on by itself")
    launcher.terminate()
    assert "LookupError: the trainer's own" in launcher.stderr.read()
    assert rigs.finish(launcher).returncode == 1


class TestKeep:
    def test_deletes_only_this_runs_matching_files_a_step_at_a_time(self, tmp_path):
        (tmp_path / "G_0.pth").write_text("from an earlier run")
        result = run(
            tmp_path,
            """
            for step in (100, 200, 300, 400):
                for net in "GD":
                    torch.save(weights(0.01, step), f"{net}_{step}.pth")
                    if step > 200 and net == "G":
                        assert os.path.exists(f"G_{step - 100}.pth")
                torch.save(1, f"log_{step}.pt")
                if step == 100:
                    pathlib.Path("D_100.pth").write_text("no longer ours")
            """,
            "--keep=*.pth=1",
            "--keep=typo*=2",
        )
        names = sorted(path.name for path in tmp_path.glob("*.pth"))
        assert names == ["D_100.pth", "D_400.pth", "G_0.pth", "G_400.pth"]
        assert len(list(tmp_path.glob("log_*"))) == 4
        assert "--keep typo* matched no file" in result.stderr

    def test_a_failed_save_deletes_nothing(self, small_disk, tmp_path):
        disk = small_disk(10)
        source = "for n, size in enumerate((4, 9)): torch.save(weights(size), f'e{n}.pt')"
        launcher = start(tmp_path, source, "--keep=e*=1", "--wait-for-space=0", cwd=disk)
        assert rigs.finish(launcher).returncode == 1
        assert os.listdir(disk) == ["e0.pt"]

    @posix_only
    @pytest.mark.slow
    def test_follows_renames_and_links_and_spares_what_a_symlink_needs(self, tmp_path):
        source = """
            os.makedirs("out", exist_ok=True)
            for epoch in range(6):
                torch.save(weights(2, epoch), "out/tmp.pth.tar")
                print("saved", epoch, file=sys.stderr)
                os.replace("out/tmp.pth.tar", "out/last.pth.tar")
                os.link("out/last.pth.tar", f"out/checkpoint-{epoch}.pth.tar")
                if epoch == 1:
                    os.symlink("checkpoint-1.pth.tar", "out/best.pth.tar")
            """
        early = run(tmp_path, source).stderr.partition("saved 3")[0]
        assert "out grows by 2.0 MB" in early and "--keep" not in early

        (tmp_path / "again").mkdir()
        said = run(tmp_path / "again", source, "--keep", "out/checkpoint-*.pth.tar=2").stderr
        assert "6 saves protected (12.0 MB); --keep deleted 3 checkpoints (6.0 MB)." in said
        names = sorted(name.partition(".")[0] for name in os.listdir(tmp_path / "again/out"))
        assert names == ["best", "checkpoint-1", "checkpoint-4", "checkpoint-5", "last"]

    def test_follows_a_renamed_folder(self, tmp_path):
        run(
            tmp_path,
            """
            for step in range(4):
                os.makedirs(f"out/tmp-{step}")
                torch.save(step, f"out/tmp-{step}/model.pt")
                os.rename(f"out/tmp-{step}", f"out/ckpt-{step}")
            """,
            "--keep=out/ckpt-*/model.pt=2",
        )
        assert sorted(map(torch.load, tmp_path.glob("out/*/*"))) == [2, 3]


def test_install_does_the_same_in_a_running_process(tmp_path):
    result = rigs.run_python(
        tmp_path,
        script("""
        import subprocess, suresave
        from torch import save
        suresave.install()
        model = torch.nn.Linear(700, 700)
        for n in range(3):
            model.weight.data += torch.randn(700, 700) / 1000
            save(model.state_dict(), f"a{n}.pt")
        suresave.install(keep={"b*.pt": 1})
        for n in range(3):
            torch.save(weights(2), f"b{n}.pt")
        subprocess.run([sys.executable, "-c", "import torch; torch.save(1, 'child.pt')"])
        """),
    )
    saved = sorted(tmp_path.glob("*.pt"))
    assert [path.stem for path in saved] == ["a0", "a1", "a2", "b2", "child"]
    assert all(map(is_ours, saved))
    assert "call suresave.install(keep={'a*.pt': 3})" in result.stderr
    assert notices_in(result.stderr)[-1].startswith("7 saves protected")
