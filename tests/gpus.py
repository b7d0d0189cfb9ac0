"""A simulated CUDA device and a real one behind one interface, so that a test runs on both.

The simulation makes CPU tensors take the CUDA path. It follows CUDA's documentation and torch's
sources in these points:

- Work runs as late as it may: only when something waits for it.
- During a graph capture, a wait, a query, pinning or unpinning on any thread breaks the capture.
- torch's host allocator never frees a pinned block.
- Pinning can be refused, which stays as that thread's last error and fails its next kernel.
- A new thread is on device 0, and a call there makes a context. The trainer is on device 1.
"""

import functools
import threading
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from suresave.tensors import devices, pinning

GENERATOR_CALLS = (
    "is_available", "is_initialized", "device_count", "current_device", "memory_allocated",
    "get_rng_state_all", "set_rng_state",
)  # fmt: skip
_CYCLES_A_SECOND = 1_500_000_000


class Hang(BaseException):
    """A real device would never come back from this wait."""


class Gpu:
    """Watches what is pinned, and can refuse more."""

    def __init__(self, patches):
        self.registered, self.refusals = {}, 0
        self.pinnable_bytes = float("inf")
        runtime = SimpleNamespace(cudaHostRegister=self._pin, cudaHostUnregister=self._unpin)
        patches.setattr(torch.cuda, "cudart", lambda: runtime)
        patches.setattr(pinning, "pinned", pinning.PinnedMemory())
        patches.setattr(devices, "_distrusted", {})
        patches.setattr(devices, "_confirmed_bytes", Counter())
        patches.setattr(devices, "_side_stream", functools.cache(devices._side_stream.__wrapped__))

    @property
    def pinned_bytes(self):
        return sum(self.registered.values())

    def _pin(self, address, nbytes, flags):
        is_refused = self.pinned_bytes + nbytes > self.pinnable_bytes
        self.refusals += is_refused
        if not int(error := self._register(0 if is_refused else address, nbytes, flags)):
            self.registered[address] = nbytes
        return error

    def _unpin(self, address):
        del self.registered[address]
        return self._unregister(address)

    def close(self):
        for address in list(self.registered):
            self._unpin(address)


class RealGpu(Gpu):
    def __init__(self, patches):
        self.device = torch.device("cuda", torch.cuda.device_count() - 1)
        torch.cuda.set_device(self.device)
        runtime = torch.cuda.cudart()
        self._register, self._unregister = runtime.cudaHostRegister, runtime.cudaHostUnregister
        self._contexts = self._all_contexts()
        super().__init__(patches)

    def compute(self, work):
        """Queue `work` behind a slow kernel."""
        torch.cuda._sleep(_CYCLES_A_SECOND // 5)
        work()

    def get_stuck(self):
        torch.cuda._sleep(5 * _CYCLES_A_SECOND)

    @contextmanager
    def capturing(self):
        value = torch.zeros(1, device=self.device)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
            yield
            value += 1

    def is_pinned(self, buffer):
        return torch.frombuffer(buffer.view, dtype=torch.uint8).is_pinned()

    def stray_contexts(self):
        return self._all_contexts() - self._contexts - {self.device.index}

    def _all_contexts(self):
        return set(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))

    def close(self):
        torch.cuda.synchronize()
        super().close()


class SimulatedGpu(Gpu):
    device = torch.device("cpu")

    def __init__(self, patches):
        self.own, self.count = 1, 2
        self.generators = [torch.Generator().manual_seed(index) for index in range(4)]
        self._thread = threading.local()
        self._thread.device = self.own
        self._main = _Stream(self)
        self._contexts, self._broken_by, self._cached_blocks = set(), None, []
        super().__init__(patches)
        functions = {
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "device_count": lambda: self.count,
            "current_device": lambda: getattr(self._thread, "device", 0),
            "memory_allocated": lambda index: int(index == self.own),
            "device": lambda device: self._with("device", self.own),
            "stream": lambda stream: self._with("stream", stream),
            "current_stream": lambda device: getattr(self._thread, "stream", self._main),
            "Stream": lambda device: _Stream(self),
            "Event": lambda blocking: None,
            "get_rng_state_all": lambda: [g.get_state() for g in self.generators[: self.count]],
            "set_rng_state_all": lambda states: [
                *map(torch.Generator.set_state, self.generators, states)
            ],
            "set_rng_state": lambda state, index: self.generators[index].set_state(state),
        }
        for name, function in functions.items():
            patches.setattr(torch.cuda, name, function)
        patches.setattr(torch, "empty", functools.partial(self._empty, torch.empty))
        patches.setattr(devices, "is_cuda", lambda device: True)
        patches.setattr(devices, "_transfer", self._transfer)
        patches.setattr(devices, "_to_host", self._to_host)

    @property
    def pinned_bytes(self):
        return super().pinned_bytes + sum(block.numel() for block in self._cached_blocks)

    def compute(self, work):
        if vars(self._thread).pop("last_error", None):
            raise RuntimeError("CUDA error: out of memory")
        self._main.queue.append(work)

    def get_stuck(self):
        self._main.queue.append(Hang)

    @contextmanager
    def capturing(self):
        self._main.synchronize()
        self._broken_by = []
        yield
        calls, self._broken_by = self._broken_by, None
        assert not calls, "operation not permitted when stream is capturing"

    def is_pinned(self, buffer):
        return buffer.address in self.registered

    def stray_contexts(self):
        return self._contexts - {self.own}

    def unsafe_call(self, name):
        self._contexts.add(getattr(self._thread, "device", 0))
        if self._broken_by is not None:
            self._broken_by.append(name)

    @contextmanager
    def _with(self, name, value):
        before = dict(vars(self._thread))
        setattr(self._thread, name, value)
        try:
            yield
        finally:
            delattr(self._thread, name)
            if name in before:
                setattr(self._thread, name, before[name])

    def _register(self, address, nbytes, flags):
        self.unsafe_call("cudaHostRegister")
        if not address or address in self.registered:
            self._thread.last_error = True
        return int(not address or address in self.registered)

    def _unregister(self, address):
        self.unsafe_call("cudaHostUnregister")
        return 0

    def _empty(self, stock, *arguments, pin_memory=False, **options):
        tensor = stock(*arguments, **options)
        if pin_memory:
            self.unsafe_call("cudaHostAlloc")
            if self.pinned_bytes + tensor.numel() > self.pinnable_bytes:
                self.refusals += 1
                raise RuntimeError("CUDA error: out of memory")
            self._cached_blocks.append(tensor)
        return tensor

    def _transfer(self, destination, source, non_blocking):
        def copy():
            with torch.inference_mode():
                destination.copy_(source)

        stream = torch.cuda.current_stream(None)
        stream.queue.append(copy)
        if not non_blocking:
            stream.synchronize()

    def _to_host(self, storage):
        torch.cuda.current_stream(None).synchronize()
        return storage.clone()


class _Stream:
    _lock = threading.RLock()

    def __init__(self, gpu):
        self._gpu, self.queue, self._done = gpu, [], 0

    def record_event(self, event=None):
        run = functools.partial(self._run_until, len(self.queue))
        return SimpleNamespace(run=run, synchronize=lambda: self._wait(run))

    def wait_event(self, event):
        self.queue.append(event.run)

    def synchronize(self):
        self.record_event().synchronize()

    def query(self):
        try:
            self.synchronize()
        except Hang:
            return False
        return True

    def _wait(self, run):
        self._gpu.unsafe_call("a wait")
        run()

    def _run_until(self, count):
        with self._lock:
            while self._done < count:
                if (work := self.queue[self._done]) is Hang:
                    raise Hang
                work()
                self.queue[self._done] = None
                self._done += 1


def on(kind):
    """A parameter for a test on a real device of this type."""
    backend = torch.backends.mps if kind == "mps" else getattr(torch, kind, None)
    absent = not (backend and backend.is_available())
    return pytest.param(kind, marks=[pytest.mark.gpu, pytest.mark.skipif(absent, reason="no GPU")])


def start(kind, patches):
    return (RealGpu if kind == "cuda" else SimulatedGpu)(patches)
