"""Large values that are no tensors, in a Checkpointer's state."""

import numpy as np
import pytest
import torch

import suresave
from suresave.checkpointer.capturing import Capture
from suresave.checkpointer.entries import entries_of
from suresave.checkpointer.saver import Saver
from suresave.tensors import large_values
from tests.checkpointer import needs_checkpointer
from tests.checkpointer.loops import resume
from tests.tensors.test_large_values import MIB, arrays, noise, peak_bytes

pytestmark = needs_checkpointer


def save(folder, extra):
    with suresave.Checkpointer(folder, {"extra": extra}, every=1, background=False) as checkpoints:
        checkpoints.step(checkpoints.resume() + 1)


@pytest.mark.filterwarnings("error")
def test_arrays_of_every_layout_and_bytes_are_resumed(tmp_path):
    saved = {name: array for name, array in arrays().items() if array.dtype.kind not in "OV"}
    saved |= {"one, reversed": np.ones(1)[::-1], "dates, transposed": saved["dates"].T}
    saved["dates, read-only"] = np.frombuffer(bytes(80), "M8[s]")
    blobs = {"data": noise(MIB).tobytes(), "buffer": bytearray(noise(MIB))}
    save(tmp_path, saved | blobs)
    assert resume(tmp_path, {"extra": (live := {})}) == 1
    for name, array in saved.items():
        assert live[name].dtype == array.dtype and np.array_equal(live[name], array), name
    assert live["fortran"].flags.f_contiguous
    plain = torch.load(tmp_path / "step-00000001.pt", weights_only=True)["extra"]
    for name, blob in blobs.items():
        assert live[name] == plain[name] == blob
        assert type(live[name]) is type(plain[name]) is type(blob)


@pytest.mark.parametrize(
    "kind", [bytes, lambda a: a.reshape(2, -1).T, lambda a: np.frombuffer(bytes(a))]
)
def test_neither_the_rehearsal_nor_a_save_makes_a_copy(tmp_path, kind):
    save(tmp_path / "for the imports", {})
    extra = {"replay": kind(np.zeros(24 * MIB, "u1"))}
    assert peak_bytes(lambda: save(tmp_path / "run", extra)) < 4 * MIB


def test_a_bytearray_may_change_while_it_is_saved(tmp_path, monkeypatch):
    buffer, write = bytearray(17 * MIB), Saver._write

    def change_and_write(*arguments):
        buffer[-1] = 200
        return write(*arguments)

    monkeypatch.setattr(Saver, "_write", change_and_write)
    save(tmp_path, {"replay": buffer})
    assert torch.load(tmp_path / "step-00000001.pt")["extra"]["replay"] == bytes(17 * MIB)


def test_bytes_are_encoded_only_for_the_file(tmp_path, monkeypatch):
    encode, sizes = large_values._Block.encode, []
    monkeypatch.setattr(
        large_values._Block, "encode", lambda b: sizes.append(b.nbytes) or encode(b)
    )
    save(tmp_path, {"replay": bytes(MIB)})
    assert MIB <= sum(sizes) < 2 * MIB


def test_a_rank_does_not_send_large_bytes_that_rank_0_has_too():
    capture = Capture(entries_of({"extra": {"table": bytes(MIB)}}), "", drop=False)
    personal = capture.personal(capture.digests(), capture.digests())
    assert "extra" not in personal.entries | personal.patches
