import errno
import os
import signal
import threading
import weakref

import pytest
import torch

import suresave
from suresave.storage import memory, volumes
from suresave.storage.os import system
from suresave.storage.pipeline import FileSink
from suresave.tensors import payload
from tests import rigs
from tests.rigs import MB
from tests.states import value_in, weights


@pytest.fixture
def slow_disk(monkeypatch):
    """Holds the first save in mid-write until `go_on` is set."""
    write, held = FileSink.write, []

    def held_write(sink, offset, data):
        held[:] = held or [sink]
        if held[0] is sink:
            gate.reached.set()
            gate.go_on.wait()
        write(sink, offset, data)

    gate = type("Gate", (), {"reached": threading.Event(), "go_on": threading.Event()})
    monkeypatch.setattr(FileSink, "write", held_write)
    yield gate
    gate.go_on.set()


@pytest.fixture
def free_memory(monkeypatch):
    def set_to(nbytes):
        monkeypatch.setattr(memory, "free_bytes", lambda: nbytes)
        monkeypatch.setattr(payload, "_plain_pool", payload.BufferPool(payload.Buffer))

    return set_to


def test_returns_early_and_saves_the_values_at_the_call(slow_disk, tmp_path):
    state = weights(30, 1)
    pending = suresave.save_async(state, tmp_path / "a.pt")
    state["weight"].fill_(2)
    assert not pending.done()
    with pytest.raises(TimeoutError):
        pending.result(timeout=0)
    slow_disk.go_on.set()
    assert value_in(pending.result().path) == 1
    assert pending.done()


def test_the_state_is_not_kept_alive_meanwhile(slow_disk, tmp_path):
    array = torch.ones(1000).numpy().copy()
    alive = weakref.ref(array)
    pending = suresave.save_async([torch.from_numpy(array)], tmp_path / "a.pt")
    del array
    slow_disk.reached.wait()
    assert alive() is None
    slow_disk.go_on.set()
    pending.result()


@pytest.mark.parametrize("free_mb", [0, 180])
def test_with_little_memory_it_blocks_longer_and_is_still_right(free_mb, free_memory, tmp_path):
    free_memory(free_mb * MB)
    state = weights(80, 1)
    pending = suresave.save_async(state, tmp_path / "a.pt")
    state["weight"].fill_(2)
    assert value_in(pending.result().path) == 1
    assert len(payload._plain_pool._idle) in ((2, 3) if free_mb else (0,))  # of 10 chunks


def test_ranks_on_one_machine_share_its_free_memory(free_memory, monkeypatch):
    free_memory(1000 * MB)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert 0 < len(payload._plain_pool.take(999)) * (8 << 20) * 8 < 500 * MB


def test_a_fault_after_the_caller_went_on_is_never_retried_with_later_values(
    free_memory, tmp_path, monkeypatch
):
    free_memory(180 * MB)
    state, changed = weights(80, 1), threading.Event()

    def fail_late(fd):
        changed.wait()
        monkeypatch.undo()
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(system, "flush_file", fail_late)
    pending = suresave.save_async(state, tmp_path / "a.pt")
    state["weight"].fill_(2)
    changed.set()
    with pytest.raises(suresave.CheckpointError, match="storage failed"):
        pending.result()
    assert not os.listdir(tmp_path)


@rigs.posix_only
def test_ctrl_c_while_it_blocks_cancels_the_save(free_memory, slow_disk, tmp_path, caplog):
    free_memory(0)
    main = threading.get_ident()
    threading.Thread(
        target=lambda: slow_disk.reached.wait() and signal.pthread_kill(main, signal.SIGINT)
    ).start()
    with pytest.raises(KeyboardInterrupt):
        suresave.save_async(weights(80), tmp_path / "a.pt")
    slow_disk.go_on.set()
    rigs.wait_until(lambda: "was interrupted" in caplog.text)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("last_blocks", [False, True])
def test_saves_to_one_path_land_in_order(last_blocks, slow_disk, tmp_path):
    path = tmp_path / "a.pt"
    pending = [suresave.save_async(weights(20, 1), path)]
    slow_disk.reached.wait()
    pending.append(suresave.save_async(weights(0.1, 2), tmp_path / "." / "a.pt"))
    suresave.save(1, tmp_path / "another.pt")  # another path does not queue behind them
    assert not pending[1].done()
    threading.Timer(0.1, slow_disk.go_on.set).start()
    if last_blocks:
        suresave.save(weights(0.1, 3), path)
    assert suresave.load(path)["weight"][0] == 2 + last_blocks
    [each.result() for each in pending]
    assert value_in(path) == 2 + last_blocks


def test_trouble_with_the_state_raises_at_the_call(tmp_path):
    with pytest.raises(suresave.CheckpointError, match="cannot be pickled"):
        suresave.save_async({"f": lambda: 0}, tmp_path / "a.pt")


def test_it_waits_for_room_in_the_background(small_disk, caplog):
    disk, state = small_disk(30), weights(20, 1)
    filler = rigs.fill(disk)
    pending = suresave.save_async(state, disk / "a.pt", wait_for_space=200)
    state["weight"].fill_(2)
    rigs.wait_until(lambda: "goes on by itself" in caplog.text)
    filler.unlink()
    assert value_in(pending.result().path) == 1


@rigs.linux_only
def test_workers_forked_meanwhile_do_no_harm(slow_disk, small_disk):
    disk = small_disk(100)
    pending = suresave.save_async(weights(30, 1), disk / "a.pt")
    slow_disk.reached.wait()

    class SavesToo(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return suresave.save_async(weights(9), os.devnull).result().nbytes

    loader = torch.utils.data.DataLoader(SavesToo(), num_workers=1, persistent_workers=True)
    assert len(list(loader)) == 2
    slow_disk.go_on.set()
    assert value_in(pending.result().path) == 1
    (disk / "a.pt").unlink()
    assert volumes.free_bytes(disk) > 99 * MB  # the worker lives on, and does not hold the file


def test_at_exit_saves_are_finished_and_failures_are_logged(tmp_path):
    result = rigs.run_python(
        tmp_path,
        """
        import atexit, sys, torch, suresave
        state = {"weight": torch.full((30_000_000,), 3.0)}
        atexit.register(suresave.save_async, state, "from-atexit.pt")
        suresave.save_async(1, "missing/b.pt")
        suresave.save_async(state, "a.pt")
        sys.exit(7)
        """,
        expect=7,
    )
    assert value_in(tmp_path / "a.pt") == value_in(tmp_path / "from-atexit.pt") == 3
    assert "Cannot save missing/b.pt" in result.stderr
