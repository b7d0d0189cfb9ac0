"""A round trip from each device: saved by suresave, and compared with torch's own copy."""

import io
import os
import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import suresave
from suresave import events, phrasing
from suresave.checkup import folder_checks, torch_check
from suresave.checkup.findings import Finding
from suresave.checkup.trial_process import Trial, described
from suresave.storage import faults
from suresave.storage.buffers import CHUNK_BYTES

if TYPE_CHECKING:
    import torch

# Several chunks for the threads and for direct I/O, and an end that is aligned to nothing.
_LARGE_BYTES = 4 * CHUNK_BYTES + 4099
_DTYPES = ("float32", "float16", "int64", "bool")  # which every back end has
# A process takes up to half a gigabyte on each GPU that it touches, which a job may need.
_SPARE_GPU_BYTES = 2 << 30
_SMI_SECONDS = 4
_BUSY = re.compile(r"out of (device |host )?memory|OUT_OF_\w+_MEMORY|busy or unavailable", re.I)


def run(trial: Trial, _: None) -> None:
    torch_check.with_torch(trial, "torch", partial(_try_all, trial))


def _try_all(trial: Trial, folder: str) -> None:
    events.listeners.clear()  # the findings say it
    trial.expect({"cpu": "", "devices": ""})
    trial.check("cpu", partial(_round_trip, "cpu", folder))  # first, as a driver may hang
    names: list[str] = []
    if not trial.require("devices", partial(_find_devices, names)):
        return
    trial.expect(dict.fromkeys(names, ""))
    for name in names:
        if not trial.check(name, partial(_round_trip, name, folder), must_answer=True):
            return  # an error on one device can spoil this process for the others


def _find_devices(names: list[str]) -> Finding:
    import torch

    try:
        for kind in ("cuda", "xpu"):
            if (module := getattr(torch, kind, None)) and module.is_available():
                module.init()  # the driver's slow start, which is no device's fault
                names += [f"{kind}:{index}" for index in range(module.device_count())]
        if torch.backends.mps.is_available():
            names.append("mps:0")
    except RuntimeError as error:
        return _after_error(error)
    return Finding("ok", f"torch sees {phrasing.listing(names, 16) or 'no GPU'}.")


def _round_trip(name: str, folder: str) -> Finding:
    import torch

    from suresave.tensors import devices

    device = torch.device(name)
    try:
        if device.type == "cuda" and (free := _free_bytes_of(device)) < _SPARE_GPU_BYTES:
            words = f"Only {phrasing.size(free)} is free on the GPU, which its job may need."
            return Finding("not-tried", words, "Run this again when it is idle.")
        state = _state_on(device)
        wrong = _wrong_copy(state, folder)
        model = f"{_model_of(device)}: " if device.type in ("cuda", "xpu") else ""
    except (RuntimeError, MemoryError, OSError) as error:
        return _after_error(error)
    if wrong:
        return Finding(
            "failed",
            f"{model}{wrong} differs from torch's own copy.",
            "Do not save from this device with suresave, and report this output as a bug.",
            ("no-lock-in", "no-silent-loss"),
        )
    nbytes = phrasing.size(sum(tensor.untyped_storage().nbytes() for tensor in state.values()))
    words = f"{model}{nbytes} saved, and read back by plain torch.load, equal torch's own copy."
    whole = "Each tensor comes to the host whole, as in torch.save."
    if why := {str(each): why for each, why in devices.distrusted().items()}.get(name):
        return Finding(
            "limit",
            f"{words} But the fast way is switched off: {why.rstrip('.')}. {whole}",
            "Saves are right, and slower. Report this output as a bug.",
            ("flat-memory",),
        )
    if device.type not in ("cpu", "cuda"):
        advice = "Leave host memory free for a few of your largest tensors."
        return Finding("limit", f"{words} {whole}", advice, ("flat-memory",))
    return Finding("ok", words)


def _state_on(device: "torch.device") -> "dict[str, torch.Tensor]":
    """Made on the host, so that no kernel has to be loaded or compiled."""
    import torch

    large = torch.frombuffer(bytearray(os.urandom(_LARGE_BYTES)), dtype=torch.uint8)
    state = {name: large[:1001].remainder(7).to(getattr(torch, name)) for name in _DTYPES}
    state = {name: tensor.to(device) for name, tensor in (state | {"large": large}).items()}
    return state | {"view": state["float32"][1:].view(10, 100).t()}


def _wrong_copy(state: "dict[str, torch.Tensor]", folder: str) -> str | None:
    import torch

    expected = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}

    def differs(loaded: Any) -> bool:
        return loaded.keys() != expected.keys() or not all(
            loaded[name].dtype == tensor.dtype and torch.equal(loaded[name].cpu(), tensor)
            for name, tensor in expected.items()
        )

    read = partial(torch.load, map_location="cpu", weights_only=True)
    if folder_checks.spare_bytes(folder) < _LARGE_BYTES:
        suresave.save(state, file := io.BytesIO())
        file.seek(0)
        return "What `save` wrote" if differs(read(file)) else None
    path = os.path.join(folder, "state.pt")
    saves: dict[str, Callable[[], object]] = {
        "save": lambda: suresave.save(state, path),
        "save_async": lambda: suresave.save_async(state, path).result(),
    }
    # A device's first saves are checked as they go. Only a later one takes the way at full speed.
    for call in (*saves, "save_async"):
        with suppress(FileNotFoundError):
            os.unlink(path)
        saves[call]()
        if differs(read(path)):
            return f"What `{call}` wrote"
    return "What `load` read" if differs(suresave.load(path)) else None


def _after_error(error: Exception) -> Finding:
    if isinstance(error, MemoryError) or _BUSY.search(str(error)):
        words = f"It is busy, or out of memory ({described(error)})."
        return Finding("not-tried", words, "Run this again when it is idle.")
    if isinstance(error, OSError) and faults.cause_of(error) in (*faults.NO_ROOM, "file-too-large"):
        words = f"The temporary folder refused the file ({error.strerror})."
        return Finding("not-tried", words, "Set TMPDIR to a folder with more room.")
    advice = "If plain torch.save works from this device, report this output as a bug."
    return Finding("failed", f"It raised {described(error)}.", advice)


def _model_of(device: "torch.device") -> str:
    import torch

    return str(getattr(torch, device.type).get_device_name(device))


def _free_bytes_of(device: "torch.device") -> int:
    """Not by torch, which would first take its share of that memory in order to ask."""
    import torch

    uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None)  # older ones have none
    free = _free_bytes_by_uuid()
    return free.get(f"GPU-{uuid}", min(free.values(), default=_SPARE_GPU_BYTES))


@cache
def _free_bytes_by_uuid() -> dict[str, int]:
    query = ["nvidia-smi", "--query-gpu=uuid,memory.free", "--format=csv,noheader,nounits"]
    with suppress(OSError, subprocess.SubprocessError):
        table = subprocess.run(query, capture_output=True, text=True, timeout=_SMI_SECONDS).stdout
        return {uuid: int(mib) << 20 for uuid, mib in re.findall(r"(GPU-\S+), (\d+)", table)}
    return {}
