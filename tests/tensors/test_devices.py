"""The way out of a device. A test that takes `gpu` runs on a simulated one and on a real one."""

import io
import threading

import pytest
import torch

import suresave
from suresave import saving
from suresave.storage import memory, targets, writer
from suresave.storage.buffers import CHUNK_BYTES
from suresave.tensors import devices, planning
from tests import gpus, rigs
from tests.states import assert_same, value_in


def weights(gpu, megabytes, value=0.0):
    return {"weight": torch.full((megabytes * 250_000,), value, device=gpu.device)}


def in_background(state, path, go_on=None):
    """As a Checkpointer saves. The writer starts only once `go_on` is set."""
    target = targets.resolve(path)

    def write(snapshot):
        assert go_on is None or go_on.wait(60)
        writer.write_file(snapshot, target, writer.Policy())

    prepared = planning.prepare(state, "raise", "a.pt")
    return saving.in_background(prepared, write, shown=target.shown, turn=target.path)


@pytest.fixture
def trusted(gpu, monkeypatch):
    """As after the first save: no comparison can make up for a fault of the fast path."""
    monkeypatch.setattr(devices, "_TRUSTED_FROM_BYTES", 0)
    yield
    assert devices.distrusted() == {}


@pytest.mark.usefixtures("trusted")
class TestFastPath:
    def test_copies_wait_for_queued_work_and_reuse_a_few_pinned_buffers(self, gpu, tmp_path):
        state = weights(gpu, 60)
        for value in (2, 3):
            gpu.compute(lambda value=value: state["weight"].fill_(value))
            suresave.save(state, tmp_path / "a.pt")
            assert value_in(tmp_path / "a.pt") == value
        assert gpu.pinned_bytes == 4 * CHUNK_BYTES
        assert gpu.stray_contexts() == set()

    def test_views_and_small_tensors_share_chunks(self, gpu, tmp_path):
        state = [torch.randn(count, device=gpu.device)[5:] for count in (3_000_000, *range(6, 40))]
        with torch.inference_mode():
            suresave.save(state, tmp_path / "a.pt")
        assert_same(torch.load(tmp_path / "a.pt"), state)

    def test_a_background_save_has_its_copy_when_it_returns(self, gpu, tmp_path):
        state, pinned = weights(gpu, 30), []
        for value in (2, 3):
            gpu.compute(lambda value=value: state["weight"].fill_(value))
            go_on = threading.Event()
            job = in_background(state, tmp_path / "a.pt", go_on)
            state["weight"].fill_(-1)  # as another stream might
            go_on.set()
            job.result()
            assert value_in(tmp_path / "a.pt") == value
            pinned.append(dict(gpu.registered))
        assert pinned[0] == pinned[1]
        assert gpu.stray_contexts() == set()

    @pytest.mark.parametrize("free_chunks", [1000, 20], ids=["whole", "partial"])
    def test_a_graph_can_be_captured_while_it_is_written(
        self, gpu, free_chunks, tmp_path, monkeypatch
    ):
        monkeypatch.setattr(memory, "free_bytes", lambda: free_chunks * CHUNK_BYTES)
        go_on, earlier = threading.Event(), None
        if free_chunks == 1000:  # it holds back all of the later one's work
            earlier = in_background(weights(gpu, 1), tmp_path / "a.pt", go_on)
        job = in_background(weights(gpu, 40, 2.0), tmp_path / "a.pt")
        with gpu.capturing():
            go_on.set()
            job.result()
        assert earlier is None or earlier.done()
        assert value_in(tmp_path / "a.pt") == 2

    def test_a_graph_can_be_captured_while_the_pool_is_warmed(self, gpu):
        pool = planning.prepare(weights(gpu, 1), "raise", "a.pt").payload.pool
        with gpu.capturing():
            warming = threading.Thread(target=pool.warm, args=(3 * CHUNK_BYTES,))
            warming.start()
            warming.join()
        assert [gpu.is_pinned(buffer) for buffer in pool.take(3)] == [True] * 3


@pytest.mark.usefixtures("trusted")
class TestPinning:
    def test_a_pool_that_shrinks_unpins_and_then_keeps_its_size(self, gpu, tmp_path, monkeypatch):
        state, room = weights(gpu, 80, 2.0), [100 * CHUNK_BYTES]
        monkeypatch.setattr(memory, "free_bytes", lambda: room[0] - gpu.pinned_bytes)
        in_background(state, tmp_path / "a.pt").result()
        sizes, room[0] = [gpu.pinned_bytes // CHUNK_BYTES], 32 * CHUNK_BYTES
        for _ in range(3):
            in_background(state, tmp_path / "a.pt").result()
            sizes.append(gpu.pinned_bytes // CHUNK_BYTES)
        assert sizes == [14, 10, 10, 10]  # of which the writers have 4
        assert value_in(tmp_path / "a.pt") == 2

    def test_under_wsl_most_is_left_to_the_loader(self, gpu, tmp_path, monkeypatch):
        monkeypatch.setattr("platform.release", lambda: "5.15.167.4-microsoft-standard-WSL2")
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
        gpu.pinnable_bytes = 12 * CHUNK_BYTES
        in_background(weights(gpu, 120, 2.0), tmp_path / "a.pt").result()
        assert (gpu.pinned_bytes, gpu.refusals) == (64 << 20, 0)
        assert value_in(tmp_path / "a.pt") == 2

    @pytest.mark.parametrize(("limit", "kept"), [(0, 0), (10, 5)])
    def test_after_a_refusal_half_goes_back_and_the_trainer_sees_no_error(
        self, gpu, limit, kept, tmp_path
    ):
        gpu.pinnable_bytes, state = limit * CHUNK_BYTES, weights(gpu, 80)
        for value in (2, 3):
            gpu.compute(lambda value=value: state["weight"].fill_(value))
            in_background(state, tmp_path / "a.pt").result()
            assert value_in(tmp_path / "a.pt") == value
        assert (gpu.pinned_bytes // CHUNK_BYTES, gpu.refusals) == (kept, 1)

    @rigs.linux_only
    def test_a_forked_worker_does_not_share_the_pinned_pages(self, gpu, tmp_path):
        def mapped():
            with open("/proc/self/maps") as lines:
                spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
            return {at for at in gpu.registered for start, stop in spans if start <= at < stop}

        state = weights(gpu, 20)
        in_background(state, tmp_path / "a.pt").result()
        with open("/proc/self/smaps") as file:
            kept_from_children = sum(" dc" in line for line in file if line.startswith("VmFlags"))
        assert kept_from_children and mapped() == set(gpu.registered)
        assert rigs.in_child(mapped) != set(gpu.registered)
        state["weight"].fill_(2)
        in_background(state, tmp_path / "a.pt").result()
        assert value_in(tmp_path / "a.pt") == 2


def spoil(monkeypatch, fault):
    """Makes the fast path go wrong from its third copy on."""
    stock, calls = devices._transfer, []

    def transfer(destination, source, non_blocking):
        calls.append(len(source))
        if len(calls) < 3:
            return stock(destination, source, non_blocking)
        if fault == "error":
            raise RuntimeError("CUDA error: invalid argument\nCompile with ...")
        stock(destination, source, False)
        destination[len(source) // 3] ^= 1
        return None

    monkeypatch.setattr(devices, "_transfer", transfer)
    return calls


def by_save(state, folder):
    suresave.save(state, folder / "a.pt")
    return torch.load(folder / "a.pt")


def by_open_file(state, folder):
    suresave.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def by_save_async(state, folder):
    pending, kept = suresave.save_async(state, folder / "a.pt"), state["weight"].clone()
    state["weight"].zero_()
    loaded = torch.load(pending.result().path)
    state["weight"].copy_(kept)
    return loaded


def by_url(state, folder):
    pytest.importorskip("fsspec")
    suresave.save(state, f"memory://{folder.name}/a.pt")
    return suresave.load(f"memory://{folder.name}/a.pt")


def by_checkpointer(state, folder):
    if torch.__version__ < "2.6":
        pytest.skip("needs torch 2.6")
    with suresave.Checkpointer(folder, {"own": state}, every=1) as checkpoints:
        checkpoints.step(step := checkpoints.resume() + 1)
    return torch.load(folder / f"step-{step:08}.pt")["own"]


def by_dcp(state, folder):
    if torch.__version__ < "2.6":
        pytest.skip("needs torch 2.6")
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    from suresave.distributed.dcp_writer import ShardWriter

    dcp.save(state, storage_writer=ShardWriter(str(folder), writer.Policy()), no_dist=True)
    loaded = {"weight": torch.empty_like(state["weight"])}
    dcp.load(loaded, checkpoint_id=folder, no_dist=True)
    return loaded


def by_run(state, folder):
    def program():
        suresave.install()
        torch.save(state, folder / "a.pt")
        return devices.distrusted()

    if state["weight"].is_cuda:
        pytest.skip("a forked child cannot use CUDA")
    devices._distrusted.update(rigs.in_child(program))
    return torch.load(folder / "a.pt")


@pytest.mark.filterwarnings("ignore")
class TestFirstSave:
    @pytest.mark.parametrize("fault", ["one bit", "error"])
    @pytest.mark.parametrize(
        "door", [by_save, by_open_file, by_save_async, by_url, by_checkpointer, by_dcp, by_run]
    )
    def test_a_faulty_fast_path_is_given_up_and_the_file_is_right(
        self, gpu, door, fault, tmp_path, monkeypatch
    ):
        calls = spoil(monkeypatch, fault)
        state = {"weight": torch.arange(7_000_000, device=gpu.device)}
        assert_same(door(state, tmp_path), state)
        [(device, why)] = devices.distrusted().items()
        assert device == gpu.device
        assert ("invalid argument" if fault == "error" else "differ from torch's own") in why
        calls.clear()
        assert_same(by_save(state, tmp_path), state)
        assert calls == []

    def test_it_is_said_once_and_the_pool_goes_back(self, gpu, tmp_path, monkeypatch, caplog):
        spoil(monkeypatch, "one bit")
        for _ in range(2):
            in_background(weights(gpu, 40), tmp_path / "a.pt").result()
        [said] = caplog.messages
        assert f"The fast copy from {gpu.device} has failed" in said
        assert gpu.pinned_bytes == 4 * CHUNK_BYTES

    def test_a_copy_that_overtakes_the_trainers_work_is_noticed(self, gpu, tmp_path, monkeypatch):
        state = weights(gpu, 20)
        suresave.plan(state)  # pinning may wait for the device, which would hide the fault
        monkeypatch.setattr(type(devices._side_stream(gpu.device)), "wait_event", lambda *_: None)
        gpu.compute(lambda: state["weight"].fill_(2))
        suresave.save(state, tmp_path / "a.pt")
        assert value_in(tmp_path / "a.pt") == 2
        assert list(devices.distrusted()) == [gpu.device]

    def test_a_sound_path_is_compared_until_it_has_carried_enough(self, gpu, tmp_path, monkeypatch):
        stock, compared, sizes = devices._to_host, [], []
        monkeypatch.setattr(devices, "_to_host", lambda s: compared.append(s.nbytes()) or stock(s))
        for megabytes in (1, 70, 70):
            by_save_async(weights(gpu, megabytes, 2.0), tmp_path)
            sizes.append(sum(compared) / rigs.MB)
            compared.clear()
        assert (sizes, devices.distrusted()) == ([1, 70, 0], {})

    def test_an_error_at_the_end_of_queued_copies_repeats_them(self, gpu, tmp_path, monkeypatch):
        def fail(*_):
            raise RuntimeError("CUDA error: unknown error")

        monkeypatch.setattr(devices, "_TRUSTED_FROM_BYTES", 0)
        monkeypatch.setattr(devices, "_transfer", lambda *_: None)
        monkeypatch.setattr(devices.CudaLane, "_wait", fail)
        in_background(weights(gpu, 20, 2.0), tmp_path / "a.pt").result()
        assert value_in(tmp_path / "a.pt") == 2
        assert list(devices.distrusted()) == [gpu.device]

    def test_a_device_that_fails_either_way_fails_the_save(self, gpu, tmp_path, monkeypatch):
        def fail(*_):
            raise RuntimeError("CUDA error: device-side assert triggered")

        monkeypatch.setattr(devices, "_transfer", fail)
        monkeypatch.setattr(devices, "_to_host", fail)
        with pytest.raises(RuntimeError, match="device-side assert"):
            suresave.save(weights(gpu, 20), tmp_path / "a.pt")
        assert (list(tmp_path.iterdir()), devices.distrusted()) == ([], {})


def test_a_stuck_device_is_told_from_a_busy_one_without_waiting_for_it(gpu):
    state = weights(gpu, 1)
    gpu.compute(lambda: state["weight"].fill_(2))
    assert devices.finish_within(60)
    gpu.get_stuck()
    assert not devices.finish_within(0.05)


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


@pytest.mark.parametrize("kind", [bytes, bytearray])
def test_a_large_view_of_plain_bytes_is_copied_across_chunks(kind, tmp_path):
    view = memoryview(kind(bytes(range(251)) * 40_000))[3:]
    writer.write_file(
        planning.prepare_bytes(view).payload, targets.resolve(tmp_path / "a"), writer.Policy()
    )
    assert (tmp_path / "a").read_bytes() == view


@pytest.mark.parametrize("kind", [*map(gpus.on, ["cuda", "mps", "xpu"])])
@pytest.mark.parametrize("door", [by_save, by_save_async])
def test_a_round_trip_ends_on_the_device(kind, door, tmp_path):
    state = {"weight": torch.randn(30_000_000, device=kind), "host": torch.ones(9)}
    assert_same(door(state, tmp_path), state)
    assert_same(suresave.load(tmp_path / "a.pt"), state)
    assert devices.distrusted() == {}


@pytest.mark.parametrize("kind", [gpus.on("cuda")])
@pytest.mark.parametrize("save", [suresave.save, suresave.save_async])
def test_a_first_save_on_a_stream_of_its_own_allocates_nothing(kind, save, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_TRUSTED_FROM_BYTES", float("inf"))
    with torch.cuda.stream(torch.cuda.Stream()):
        state = {"weight": torch.zeros(30_000_000, device=kind)}
        torch.cuda._sleep(500_000_000)
        state["weight"].fill_(2)
        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
        save(state, tmp_path / "a.pt")
        assert torch.cuda.max_memory_allocated() == allocated
        state["weight"].fill_(3)
    assert suresave.load(tmp_path / "a.pt")["weight"].eq(2).all()
    assert devices.distrusted() == {}
