"""Files that torch writes itself, where their size is large or not what the tensors suggest."""

import os
import warnings

import pytest
import torch

import suresave
from suresave import events
from tests import rigs
from tests.idioms import Net, value_in
from tests.states import weights
from tests.storage.protected import protected

pytestmark = rigs.posix_only


def test_a_disk_that_fills_although_the_tensors_fit_pauses_too(small_disk):
    torch.save(weights(1, 1), (disk := small_disk(12)) / "last.pt")
    filler = rigs.fill(disk, 3 * rigs.MB)

    def program():
        suresave.install()
        events.listeners.append(lambda event: event.kind == "paused" and filler.unlink())
        torch.save(
            {**weights(1, 2), "more": bytes(6 * rigs.MB)}, disk / "last.pt", pickle_protocol=4
        )

    _, said = protected(program)
    assert (value_in(disk, "another_protocol"), os.listdir(disk)) == (2, ["last.pt"])
    assert "the disk is full" in said and "There is room again" in said


@pytest.mark.parametrize(("size_mb", "left"), [(70, 2), (30, 2), (15, 1)])
def test_a_large_scripted_module_is_saved_or_refused_and_never_aborts(small_disk, size_mb, left):
    def save(megabytes, value):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.jit.script(Net(weights(megabytes, value)["weight"])).save(disk / "net.pt")

    disk = small_disk(size_mb)
    save(1, 1)
    error, said = protected(lambda: save(20, 2))
    assert (value_in(disk, "torchscript"), os.listdir(disk)) == (left, ["net.pt"])
    assert said.startswith("protected") if left == 2 else error.cause == "disk-full"
