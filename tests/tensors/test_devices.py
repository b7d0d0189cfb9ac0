"""The CUDA path: its ordering on simulated streams, and all of it on a GPU if there is one."""

import threading
from contextlib import contextmanager, nullcontext

import pytest
import torch

import suresave
from suresave import saving
from suresave.storage import targets, writer
from suresave.storage.buffers import Buffer
from suresave.tensors import devices, payload, planning
from tests.states import assert_same, value_in, weights


class Stream:
    """Runs its work as late as CUDA may: only when something waits for it."""

    lock = threading.RLock()

    def __init__(self):
        self.queue, self.done = [], 0

    def run_until(self, count):
        with self.lock:
            while self.done < count:
                self.done += 1
                self.queue[self.done - 1]()

    def record_event(self, event=None):
        return Event(self, len(self.queue))

    def wait_event(self, event):
        self.queue.append(event.synchronize)


class Event:
    def __init__(self, stream, count):
        self.synchronize = lambda: stream.run_until(count)


class FakePinned(devices.PinnedBuffer):
    made = 0

    def __init__(self, nbytes):
        Buffer.__init__(self, nbytes)
        self.tensor = torch.frombuffer(self.view, dtype=torch.uint8)
        FakePinned.made += 1


@pytest.fixture
def compute(monkeypatch):
    """Makes CPU tensors take the CUDA path. Returns the stream on which the trainer computes."""
    main, side, local = Stream(), Stream(), threading.local()

    @contextmanager
    def on_stream(stream):
        local.stream = stream
        yield
        del local.stream

    def transfer(destination, source, non_blocking):
        def copy():
            with torch.inference_mode():
                destination.copy_(source)

        local.stream.queue.append(copy)
        if not non_blocking:
            local.stream.record_event().synchronize()

    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: main)
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())
    monkeypatch.setattr(torch.cuda, "Event", lambda blocking: None)
    monkeypatch.setattr(devices, "_side_stream", lambda device: side)
    monkeypatch.setattr(devices, "_transfer", transfer)
    monkeypatch.setattr(devices, "lane_for", devices.CudaLane)
    monkeypatch.setattr(devices, "pinned_buffer", FakePinned)
    monkeypatch.setattr(payload, "_pinned_pools", {})
    monkeypatch.setattr(FakePinned, "made", 0)
    return main


def test_copies_wait_for_queued_work_and_reuse_a_few_pinned_buffers(compute, tmp_path):
    state = weights(60, 0)
    compute.queue.append(lambda: state["weight"].fill_(2))
    suresave.save(state, tmp_path / "a.pt")
    assert value_in(tmp_path / "a.pt") == 2
    assert 1 <= FakePinned.made <= 4


def test_views_and_small_tensors_share_chunks(compute, tmp_path):
    state = [torch.randn(3_000_000)[5:], *(torch.randn(n) for n in range(40))]
    suresave.save(state, tmp_path / "a.pt")
    assert_same(torch.load(tmp_path / "a.pt"), state)


def test_works_where_no_memory_can_be_pinned(compute, monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "pinned_buffer", Buffer)
    suresave.save(weights(20, 3), tmp_path / "a.pt")
    assert value_in(tmp_path / "a.pt") == 3


def test_a_background_save_has_its_copy_when_it_returns_and_keeps_its_buffers(compute, tmp_path):
    state = weights(30)
    for value in (2, 3):
        compute.queue.append(lambda value=value: state["weight"].fill_(value))
        pending = suresave.save_async(state, tmp_path / "a.pt")
        state["weight"].fill_(-1)  # as another stream might
        assert value_in(pending.result().path) == value
    assert FakePinned.made == 4


def test_in_stream_order_the_host_does_not_wait_and_later_work_does(compute, tmp_path, monkeypatch):
    state, target = weights(30, 0), targets.resolve(tmp_path / "a.pt")
    compute.queue.append(lambda: state["weight"].fill_(2))
    go_on, drain = threading.Event(), devices.CudaLane.drain
    monkeypatch.setattr(devices.CudaLane, "drain", lambda lane: go_on.wait() and drain(lane))
    job = saving.in_background(
        planning.prepare(state, "raise", "a.pt"),
        target,
        lambda snapshot: writer.write_file(snapshot, target, writer.Policy()),
        in_stream_order=True,
    )
    waited = compute.done
    compute.queue.append(lambda: state["weight"].fill_(3))
    compute.record_event().synchronize()
    go_on.set()
    job.result()
    assert waited == 0
    assert value_in(tmp_path / "a.pt") == 2


def test_other_devices_are_copied_plainly(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "lane_for", devices.Lane)
    state = [torch.randn(5_000_000), torch.arange(7)]
    with torch.inference_mode():
        suresave.save(state, tmp_path / "a.pt")
    assert_same(torch.load(tmp_path / "a.pt"), state)


def test_a_device_that_ignores_offsets_is_copied_right_and_each_storage_once(monkeypatch, tmp_path):
    """As MPS does before torch 2.1.1, with the destination's."""
    copied = []

    def transfer(destination, source, non_blocking):
        destination.as_strided(destination.shape, (1,), 0).copy_(source)

    def to_host(storage):
        copied.append(storage.nbytes())
        return storage.clone()

    monkeypatch.setattr(devices, "lane_for", devices.Lane)
    monkeypatch.setattr(devices, "_transfer", transfer)
    monkeypatch.setattr(devices, "_to_host", to_host)
    state = [torch.randn(count) for count in (3, 5_000_000, 7, 9)]
    suresave.save(state, tmp_path / "a.pt")
    assert_same(torch.load(tmp_path / "a.pt"), state)
    assert sorted(copied) == [12, 28, 36, 20_000_000]


def test_pinning_falls_back_to_ordinary_memory():
    expected = devices.PinnedBuffer if torch.cuda.is_available() else Buffer
    assert type(devices.pinned_buffer(4096)) is expected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("background", [False, True])
def test_on_a_real_gpu(background, tmp_path):
    with torch.cuda.stream(torch.cuda.Stream()):
        state = {"gpu": torch.zeros(30_000_000, device="cuda"), "cpu": torch.ones(9)}
        torch.cuda._sleep(500_000_000)
        state["gpu"].fill_(2)
        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
        result = (suresave.save_async if background else suresave.save)(state, tmp_path / "a.pt")
        assert torch.cuda.max_memory_allocated() == allocated
        state["gpu"].fill_(3)
    if background:
        result.result()
    for loaded in (torch.load(tmp_path / "a.pt"), suresave.load(tmp_path / "a.pt")):
        assert loaded["gpu"].is_cuda
        assert loaded["gpu"].eq(2).all()
