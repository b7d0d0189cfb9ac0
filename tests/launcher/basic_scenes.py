"""A trainer that gets basic protection, in any Python from 3.8 on. Its arguments name a scene.

The scenes check for themselves. Those that take `save` are played with stock's too.
"""

import contextlib
import errno
import io
import os
import pathlib
import pickle
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import zipfile

sys.modules["suresave"] = None  # in case this Python has it

import torch  # noqa: E402
from torch import save as early_bound  # noqa: E402

stock = getattr(torch.save, "__wrapped__", torch.save)


def state(value, mb=2):
    return {name: torch.full((int(mb * 62_500),), float(value)) for name in "abcd"}


def value_in(path):
    [value] = torch.cat(list(torch.load(path).values())).unique().tolist()
    return value


def error_of(action, *arguments):
    try:
        action(*arguments)
    except BaseException as error:
        return error
    raise AssertionError("it raised nothing")


class Calls:
    """Calls a function in mid-save."""

    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        self.function()
        return int, ()


@contextlib.contextmanager
def inside(folder):
    before = os.getcwd()
    os.mkdir(folder)
    os.chdir(folder)
    yield
    os.chdir(before)


def habits(save):
    """What a program can see of its saves."""
    save(state(1), "a.pt")
    save(obj=state(2), f=pathlib.Path("a.pt"), pickle_protocol=3)
    save(state(3, 0.1), "legacy.pt", _use_new_zipfile_serialization=False)
    save(state(4, 0.1), "\u00e9 " + "n" * 90)
    save(1, os.devnull)
    yield value_in("a.pt"), value_in("legacy.pt"), zipfile.is_zipfile("legacy.pt")
    yield [name for name in zipfile.ZipFile("a.pt").namelist() if "suresave" in name]
    yield pickle.loads(pickle.dumps(torch.ones(2))).tolist()
    thread = threading.Thread(target=save, args=(state(5, 0.1), "thread.pt"))
    thread.start(), thread.join()
    yield value_in("thread.pt")
    if os.name == "posix":
        os.symlink("real.pt", "link.pt")
        save(state(6, 0.1), "link.pt")
        os.chmod("real.pt", 0o640)
        save(state(7, 0.1), "link.pt")
        yield os.path.islink("link.pt"), value_in("real.pt")
        yield [stat.S_IMODE(os.stat(name).st_mode) for name in ("real.pt", "a.pt")]
        with tempfile.NamedTemporaryFile(dir=".") as held:
            save(state(8, 0.1), held.name)
            yield value_in(held)
        os.mkfifo("pipe")
        with open("piped.pt", "wb") as file, subprocess.Popen(["cat", "pipe"], stdout=file):
            save(state(9, 0.1), "pipe")
        yield value_in("piped.pt")
    yield sorted(os.listdir("."))


def ordinary():
    assert early_bound is torch.save is torch.serialization.save is not stock
    assert pickle.loads(pickle.dumps(torch.save)) is torch.save
    seen = []
    for folder, save in (("stock", stock), ("basic", torch.save)):
        with inside(folder):
            seen.append(list(habits(save)))
    assert seen[0] == seen[1], seen

    torch.jit.script(_saves_in_torchscript)

    for target, bad in (("none/a.pt", 1), ("stock", 1), ("stock/a.pt", lambda: 0)):
        theirs, ours = error_of(stock, bad, target), error_of(torch.save, bad, target)
        assert isinstance(ours, type(theirs)), (theirs, ours)
    own = OSError(errno.ENOSPC, "the program's own")

    def fail():
        raise own

    assert error_of(torch.save, [state(0), Calls(fail)], "basic/a.pt") is own
    assert value_in("basic/a.pt") == 2
    torch.save(state(1, 3), io.BytesIO())
    for number in range(150):
        torch.save(number, f"basic/{number}.pt")
    assert not [name for name in os.listdir("basic") if name.startswith(".")]


def _saves_in_torchscript(x):
    torch.save(x, "scripted.pt")


def compiled():
    @torch.compile(backend="eager")
    def step(x):
        torch.save({"x": x * 2}, "a.pt")
        return x + 1

    assert (step(torch.ones(2)).tolist(), value_in("a.pt")) == ([2, 2], 2)


def interrupted():
    """A signal's handler runs at once after each write, inside torch's C++."""
    torch.save(state(1), "a.pt")
    large = state(2, 100)
    for kind in (KeyboardInterrupt, TimeoutError, SystemExit):
        raised = []

        def handler(number, frame, kind=kind, raised=raised):
            if frame.f_code.co_name == "write" and not raised:
                raised.append(kind())
                raise raised[0]

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        error = error_of(torch.save, large, "a.pt")
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert [error] == raised, error
        assert signal.getsignal(signal.SIGALRM) is handler
        assert (os.listdir("."), value_in("a.pt")) == (["a.pt"], 1)


def killed():
    """By the kernel, when the file has reached 1 MB."""
    import resource

    torch.save(state(1), "a.pt")
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
    torch.save(state(2), "a.pt")


def saves(*sizes_mb):
    """Saves 1, 2 and so on to one path, and goes on after an error."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # as Lightning does
    for value, mb in enumerate(sizes_mb, 1):
        try:
            torch.save(state(value, float(mb)), "a.pt")
            print("saved", flush=True)
        except RuntimeError as error:
            pickle.loads(pickle.dumps(error))
            print(getattr(error, "cause", "?"), getattr(error, "errno", None), flush=True)


def as_nobody():
    for name in ("a.pt", "read-only.pt"):
        torch.save(state(1), name)
    os.chmod("a.pt", 0o666), os.chmod(".", 0o555)
    os.setuid(65534)
    torch.save(state(2), "a.pt")
    for name in ("read-only.pt", "new.pt"):
        assert isinstance(error_of(torch.save, state(2), name), PermissionError)


def short_of_memory():
    """torch 1.12 and older copy each storage. Stock then aborts."""
    import resource

    torch.save(state(1), "a.pt")
    large = torch.ones(30_000_000)
    used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 60_000_000,) * 2)
    print(error_of(torch.save, large, "a.pt").cause)


globals()[sys.argv[1]](*sys.argv[2:])
