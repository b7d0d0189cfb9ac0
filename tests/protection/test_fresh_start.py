import os
import shutil
import sys
from contextlib import suppress
from functools import partial

import pytest
import torch

import suresave
import suresave.frameworks.torch
from suresave import events
from suresave.integrations import installation
from suresave.protection import file_saves, handles, run_log  # noqa: F401  (once, for all forks)
from suresave.protection.settings import Settings
from tests import idioms, rigs, trainers

slow = pytest.mark.slow


class Launch:
    """One launcher's run, whose attempts are forked."""

    def __init__(self, folder):
        self.folder, self.ledger, self.said = folder, run_log.create_folder(), ""

    def attempt(self, number, trainer, env=(), **options):
        """Returns the exit code."""
        options = options or {"resume": True}
        settings = Settings(ledger=self.ledger, launched=True, attempt=number, **options)
        output = self.folder.parent / "output"

        def main():
            sys.stderr = output.open("w")
            os.chdir(self.folder)
            os.environ.update(env)
            installation.activate(settings)
            trainer()

        (child := rigs.forked(main)).join()
        self.said = output.read_text()
        return child.exitcode

    def is_stopped(self, *arguments, **options):
        """If so, nothing in the folder has changed."""
        before = self.contents()
        if code := self.attempt(*arguments, **options):
            assert code == 1
            assert "has begun from zero" in self.said
            assert run_log.RunLog(self.ledger).of_kind("from-zero")
            assert self.contents().items() >= before.items()
        return bool(code)

    def hand_over(self, name):
        event = events.Event("resumed", 0, "", {"path": str(self.folder / name)}, 0)
        run_log.RunLog(self.ledger).record(event)

    def contents(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "run").mkdir()
    yield (launch := Launch(tmp_path / "run"))
    shutil.rmtree(launch.ledger)


def state(step):
    return {"model": {"fc.weight": torch.full((4,), float(step))}, "step": step}


def saving(name, step=1):
    def save():
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        torch.save(state(step), name)

    return save


def then(*actions):
    return lambda: [action() for action in actions]


def loading(name):
    return lambda: torch.load(name)


def swallowing(action):
    def call():
        with suppress(BaseException):
            action()

    return call


def test_a_restart_that_has_read_nothing_is_stopped_though_it_swallows_errors(launch):
    assert not launch.is_stopped(0, saving("epoch_3.pt"))
    assert launch.is_stopped(1, swallowing(saving("epoch_1.pt")))
    assert "--resume does not know this trainer" in launch.said
    assert "--resume-from" in launch.said
    assert os.listdir(launch.folder) == ["epoch_3.pt"]


def test_a_trainer_that_resumes_by_itself_hears_nothing(launch):
    trainer = then(swallowing(loading("last.pt")), saving("best.pt"), saving("last.pt"))
    for number in (0, 1):
        assert not launch.is_stopped(number, trainer)
        assert launch.said == ""


def test_a_first_attempt_does_not_start_from_zero_over_an_earlier_run(launch):
    torch.save(state(9), launch.folder / "G_900.pth")
    assert launch.is_stopped(0, saving("G_100.pth"))
    assert "restarted" not in launch.said


@slow
def test_without_the_flags_nothing_is_checked(launch):
    torch.save(state(9), launch.folder / "last.pt")
    assert not launch.is_stopped(0, saving("last.pt"), resume=False)
    assert not run_log.RunLog(launch.ledger).of_kind("began")


@slow
@pytest.mark.parametrize(
    "name",
    [
        "buffer_into_open",
        "pickle_into_open",
        "torch_into_zipfile",
        "numpy_savez",
        "torchscript",
        "delete_then_save",
        "delete_then_rename_a_temporary_file",
    ],
)
def test_each_way_of_saving_is_stopped_and_each_way_of_loading_counts(launch, name):
    def save(value):
        idioms.IDIOMS[name](launch.folder, {"weight": torch.full((9,), float(value))})

    def resume():
        save(idioms.value_in(launch.folder, name) + 1)

    assert not launch.is_stopped(0, partial(save, 5))
    assert launch.is_stopped(1, partial(save, 1))
    later = Launch(launch.folder)
    try:
        assert later.is_stopped(0, partial(save, 1))
    finally:
        shutil.rmtree(later.ledger)
    assert not launch.is_stopped(2, resume)
    assert "zero" not in launch.said
    assert idioms.value_in(launch.folder, name) == 6


@slow
def test_a_checkpointer_has_read_by_its_resume(launch):
    def trainer():
        with suresave.Checkpointer("out", {"model": torch.nn.Linear(2, 2)}, every=1) as saver:
            saver.step(saver.resume() + 1)
        saving("best.pt")()

    for number in (0, 1):
        assert not launch.is_stopped(number, trainer)
        assert "zero" not in launch.said


@slow
@pytest.mark.parametrize("give_name", [os.rename, os.symlink, shutil.copy2])
def test_a_checkpoint_under_another_name_counts(launch, give_name):
    launch.attempt(0, saving("out/e_3.pt"))
    name = partial(give_name, launch.folder / "out/e_3.pt", "mine.pt")
    assert not launch.is_stopped(1, then(name, loading("mine.pt"), saving("out/e_4.pt")))
    assert launch.said == ""


@slow
@pytest.mark.parametrize("name", ["pretrained.pt", "base/model.pt", "resnet50.pth", "data.pt"])
def test_base_weights_and_data_do_not_count(launch, name):
    (launch.folder / "base").mkdir()
    torch.save({"x" if name == "data.pt" else "fc.weight": torch.ones(3)}, launch.folder / name)
    trainer = then(loading(name), saving("last.pt"))
    assert not launch.is_stopped(0, trainer)
    assert launch.is_stopped(1, trainer)


@slow
def test_a_backup_and_our_own_examination_do_not_count(launch):
    from suresave.repair.verification import verify_file

    launch.attempt(0, saving("last.pt"))
    look = then(lambda: shutil.copy("last.pt", "backup.pt"), lambda: verify_file("last.pt"))
    assert launch.is_stopped(1, then(look, saving("last.pt")))


@slow
@pytest.mark.parametrize("is_open", [False, True])
def test_a_load_that_failed_does_not_count(launch, is_open):
    launch.attempt(0, lambda: torch.save({**state(1), "folder": launch.folder}, "last.pt"))

    def load():
        torch.load(open("last.pt", "rb") if is_open else "last.pt", weights_only=True)  # noqa: SIM115

    assert launch.is_stopped(1, then(swallowing(load), saving("last.pt")))
    assert "last.pt failed, and it went on" in launch.said
    assert "does not know" not in launch.said


@slow
def test_what_is_written_before_the_resume_is_no_checkpoint(launch):
    def prepare():
        torch.save(torch.ones(3), "class_weights.pt")
        torch.save({"optimizer": "adam", "epochs": 3}, "model_args.pt")
        torch.save({"inputs": torch.ones(3)}, "train.pt")
        torch.save(state(0)["model"], "initial_weights.pt")

    assert not launch.is_stopped(0, prepare)
    assert not launch.is_stopped(1, then(prepare, saving("last.pt")))
    assert not launch.is_stopped(2, then(prepare, loading("last.pt"), saving("last.pt")))
    assert launch.said == ""


@slow
def test_a_read_counts_after_a_data_set_and_in_another_process(launch):
    def read_all():
        for name in [*["train.pt"] * 150, "last.pt"]:
            torch.load(name)

    launch.attempt(0, then(lambda: torch.save(torch.ones(1), "train.pt"), saving("last.pt")))
    assert not launch.is_stopped(1, then(lambda: rigs.forked(read_all).join(), saving("last.pt")))


@slow
def test_an_old_checkpoint_that_is_moved_aside_first_is_not_forgotten(launch):
    torch.save(state(9), launch.folder / "last.pt")
    assert launch.attempt(0, then(lambda: os.rename("last.pt", "old"), saving("last.pt"))) == 1
    assert os.listdir(launch.folder) == ["old"]


@slow
def test_a_download_of_the_checkpoint_is_no_save(launch):
    def download():
        with open("resume.pt", "wb") as file:
            file.write(data)

    launch.attempt(0, saving("last.pt"))
    data = (launch.folder / "last.pt").read_bytes()
    assert not launch.is_stopped(1, then(download, loading("resume.pt"), saving("last.pt")))


@slow
def test_a_handed_checkpoint_that_was_not_read(launch):
    torch.save(state(9), launch.folder / "a.pt")
    launch.hand_over("a.pt")
    assert launch.is_stopped(0, saving("elsewhere/b.pt"), resume_from="*.pt")
    assert "--resume-with holds the flags" in launch.said
    assert not launch.is_stopped(1, then(loading("a.pt"), saving("b.pt")), resume_from="*.pt")


@slow
def test_a_restart_by_torchrun_is_one_too(launch):
    launch.attempt(0, saving("0/last.pt"), {"TORCHELASTIC_RESTART_COUNT": "0"})
    assert launch.is_stopped(0, saving("1/last.pt"), {"TORCHELASTIC_RESTART_COUNT": "1"})


@slow
def test_in_doubt_it_warns(launch):
    torch.save(state(9), launch.folder / "run7.pt")
    launch.attempt(0, saving("ema.pt"))
    assert not launch.is_stopped(1, then(loading("run7.pt"), saving("ema.pt")))
    assert "may have begun from zero" in launch.said
    assert not launch.is_stopped(2, saving("ema.pt"), {"RANK": "8", "LOCAL_RANK": "0"})
    assert "no checkpoint was read on this machine" in launch.said


@slow
@rigs.posix_only
def test_all_ranks_end_and_the_launcher_does_not_try_again(tmp_path):
    script = rigs.write_script(
        tmp_path,
        """
        import os, signal, torch, torch.distributed as dist

        dist.init_process_group("gloo")
        is_first = not os.path.exists("last.pt")
        dist.barrier()
        if dist.get_rank() == 0:
            try:
                torch.save({"fc.weight": torch.ones(1), "is_first": is_first}, "last.pt")
            except BaseException:
                pass
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
        """,
    )
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
    place = "--master-addr=127.0.0.1", f"--master-port={trainers.free_port()}"
    command = "run", "--restarts", "3", "--", *torchrun, *place, script
    result = rigs.finish(rigs.start_suresave(*command, cwd=tmp_path))
    assert result.returncode == 1
    assert result.stderr.count("has begun from zero, and is stopped") == 1
    assert torch.load(tmp_path / "last.pt")["is_first"]


# Last, as each fork after their imports is slower.
def _safetensors():
    library = pytest.importorskip("safetensors.torch")
    save = lambda: library.save_file(state(1)["model"], "run.safetensors")  # noqa: E731
    return save, lambda: library.load_file("run.safetensors")


def _dcp():
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    return (
        lambda: dcp.save(state(1), checkpoint_id="out"),
        lambda: dcp.load(state(1), checkpoint_id="out"),
    )


def _pretrained():
    library = pytest.importorskip("transformers")
    config = library.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=8, n_positions=4)
    model = library.GPT2Model(config)
    return lambda: model.save_pretrained("out"), lambda: type(model).from_pretrained("out")


def _suresave():
    return lambda: suresave.save(state(1), "a.pt"), lambda: suresave.load("a.pt")


@slow
@pytest.mark.parametrize("library", [_safetensors, _dcp, _pretrained, _suresave])
def test_libraries(launch, library):
    save, load = library()
    assert not launch.is_stopped(0, save)
    assert launch.is_stopped(1, save)
    assert not launch.is_stopped(2, then(load, save))
    assert "zero" not in launch.said
