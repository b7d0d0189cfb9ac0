"""What the scripts for Lightning, OpenMMLab and Hugging Face share. All but the slow disk
know no suresave.

Importing a framework takes seconds, so one process plays all the scenes on its command line, each
as `name` or `name:folder`. A scene prints what it finds, and `tests.scenes` reads that back.
"""

import hashlib
import json
import os
import shutil
import sys
import threading
import traceback

import torch
from torch import nn

WIDTH = 400  # with Adam's state a checkpoint takes 1.9 MB


def play(scenes):
    for argument in sys.argv[1:]:
        name, _, folder = argument.partition(":")
        if is_rank_0():
            say(f"=== {name}")
        try:
            scenes[name](folder or name)
        except Exception as error:
            traceback.print_exc()
            report(error=f"{type(error).__name__}: {error}")


def say(line):
    os.write(1, f"\n{line}\n".encode())


def is_rank_0():
    return os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0"


def report(**facts):
    if is_rank_0():
        say(f"FACTS {json.dumps(facts)}")


def report_outcome(model):
    report(weights=digest(model.state_dict().values()), random=digest([torch.get_rng_state()]))


def digest(tensors):
    data = b"".join(tensor.detach().contiguous().numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(data).hexdigest()[:16]


def network(width=WIDTH):
    torch.manual_seed(0)
    return nn.Linear(width, width)


def samples(count=2, width=WIDTH):
    return list(torch.randn(count, width, generator=torch.Generator().manual_seed(1)))


def hold():
    """The test kills the process here."""
    say("HOLDING")
    threading.Event().wait()


def slow_down_the_disk():
    """For a run with --background. Gives what lists a folder without waiting for a save."""
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../../.."))
    from tests import slow_disk

    return slow_disk.begin("meeting/point/here")


class Trap:
    """Acts in the middle of a save, when the state that holds it is pickled."""

    def __init__(self, action):
        self.action = action

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        self.action()
        return dict, ()


def fill_disk(folder, leaving_bytes=0):
    """The filler lies beside `folder`."""
    filler = os.path.join(os.path.dirname(os.path.abspath(folder)), "filler")
    with open(filler, "ab") as file:
        missing = shutil.disk_usage(os.path.dirname(filler)).free - leaving_bytes
        file.write(bytes(max(missing, 0)))


def limit_memory(spare_bytes):
    """From now on the process can take only so much more."""
    if sys.platform == "win32":
        return _use_up_address_space(spare_bytes)
    import resource

    with open("/proc/self/statm") as file:
        limit = int(file.read().split()[0]) * resource.getpagesize() + spare_bytes
    return resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _use_up_address_space(spare_bytes):
    """Wine ignores a job's limit on memory, so it is started under `ulimit -v`."""
    import ctypes
    from contextlib import suppress

    with suppress(RuntimeError):  # torch's first error loads symbols, and Wine's loader would crash
        torch.ones(2) @ torch.ones(3)
    kernel32, size, pointer = ctypes.WinDLL("kernel32"), ctypes.c_size_t, ctypes.c_void_p
    kernel32.VirtualAlloc.restype = pointer
    reserve, no_access, release = 0x2000, 1, 0x8000
    spare = kernel32.VirtualAlloc(None, size(spare_bytes), reserve, no_access)
    for nbytes in (1 << 30, 1 << 26, 1 << 22):
        while kernel32.VirtualAlloc(None, size(nbytes), reserve, no_access):
            pass
    assert kernel32.VirtualFree(pointer(spare), size(0), release)
