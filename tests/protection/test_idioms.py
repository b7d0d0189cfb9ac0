"""Each way of saving, killed in mid-save and on a full disk: stock loses the checkpoint."""

import faulthandler
import os
import signal

import pytest
import torch

import suresave
from suresave import events
from suresave.storage import volumes
from tests import rigs
from tests.idioms import IDIOMS, value_in
from tests.states import weights
from tests.storage.protected import protected

pytestmark = rigs.posix_only

ALSO_IN_BACKGROUND = "torch_to_a_path", "delete_then_save", "torch_into_open"
EACH = pytest.mark.parametrize(
    ("name", "background"),
    [pytest.param(n, False, marks=[pytest.mark.slow] * (n == "export"), id=n) for n in IDIOMS]
    + [pytest.param(n, True, id=f"{n}-background") for n in ALSO_IN_BACKGROUND],
)


@pytest.fixture
def saver(name, tmp_path):
    """Makes the state now, and gives the call that saves it."""
    if name == "export":
        pytest.importorskip("torch.export")
        IDIOMS[name](tmp_path, weights(0.001))  # so that the children need not import it

    def make(folder, megabytes, value):
        state = weights(megabytes, value)
        if name == "shutil_copy":
            torch.save(state, source := tmp_path / f"source-{value}")
            state = {"file": source}
        return lambda: IDIOMS[name](folder, state)

    return make


@EACH
def test_a_kill_leaves_the_old_checkpoint(name, background, saver, tmp_path):
    import resource

    def killed(save, is_protected):
        if is_protected:
            os.environ["TMPDIR"] = str(tmp_path)
            suresave.install(background=background)
            volumes._process_limit_bytes = lambda: None  # or it would see that coming
        # The kernel kills it at the write that passes the first megabyte.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (rigs.MB, rigs.MB))
        save()

    for is_protected, left in ((False, None), (True, 1)):
        (folder := tmp_path / f"protected-{is_protected}").mkdir()
        saver(folder, 2, 1)()
        (child := rigs.forked(killed, saver(folder, 2, 2), is_protected)).join()
        assert (child.exitcode, value_in(folder, name)) == (-signal.SIGXFSZ, left)


@EACH
def test_a_full_disk_keeps_the_old_checkpoint_and_names_the_cause(
    name, background, saver, small_disk
):
    def fails(save):
        faulthandler.disable()  # TorchScript aborts
        save()

    saver(disk := small_disk(5), 2, 1)()
    (child := rigs.forked(fails, saver(disk, 6, 2))).join()
    assert (bool(child.exitcode), value_in(disk, name)) == (True, None)

    saver(disk := small_disk(5), 2, 1)()
    before = os.listdir(disk)
    error, said = protected(saver(disk, 6, 2), background=background)
    assert (error.cause, value_in(disk, name), os.listdir(disk)) == ("disk-full", 1, before)
    assert "the disk is full" in said


@EACH
@pytest.mark.slow
def test_a_full_disk_pauses_until_there_is_room(name, background, saver, small_disk):
    saver(disk := small_disk(10), 2, 1)()
    filler, save = rigs.fill(disk, rigs.MB), saver(disk, 6, 2)

    def program():
        def free_the_disk(event):
            if event.kind == "paused":
                at_the_pause.append(rigs.in_child(lambda: value_in(disk, name)))
                filler.unlink()

        at_the_pause = []
        suresave.install(background=background)
        events.listeners.append(free_the_disk)
        save()
        return at_the_pause

    at_the_pause, said = protected(program)
    assert (at_the_pause, value_in(disk, name), len(os.listdir(disk))) == ([1], 2, 1)
    assert "There is room again" in said and "not protected" not in said


@EACH
@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True], ids=["lenient", "strict"])
def test_with_room_for_one_copy_it_saves_as_stock_does_unless_strict(
    name, background, saver, small_disk, strict
):
    saver(disk := small_disk(6), 4, 1)()
    result, said = protected(saver(disk, 4, 2), strict=strict, background=background)
    assert (value_in(disk, name), len(os.listdir(disk))) == (1 if strict else 2, 1)
    if strict:
        assert "--strict" in said
        assert "never_closed" in name or result.cause in ("disk-full", "unprotected")
    else:
        assert "A crash during such a save loses" in said and "protected " not in said
