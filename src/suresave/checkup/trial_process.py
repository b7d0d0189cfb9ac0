"""The child's side of a trial: it runs checks, and tells its parent of each step as it goes.

So the parent knows, whenever the child hangs or dies, what it was doing and what it has left.
"""

import errno
import faulthandler
import json
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib import import_module
from typing import Any

from suresave.checkup.findings import Finding
from suresave.storage import temporary_files
from suresave.storage.stores.redaction import words_of

MARK = "suresave's trial: "  # among whatever a library prints

_ORPHAN_SECONDS = 10
_REMOVAL_PAUSES_SECONDS = (0, 0.1, 0.4)
_NETWORK_EVENTS = {"socket.connect", "socket.sendto", "socket.sendmsg"}
_LOOKUP_EVENTS = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}
# Through which libraries find the folders that they fill with caches as they are imported.
_PLACES = (
    "HOME", "USERPROFILE", "TMPDIR", "TEMP", "TMP", "XDG_CACHE_HOME", "XDG_CONFIG_HOME",
    "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR",
)  # fmt: skip


class Trial:
    def __init__(self, done: Sequence[str]) -> None:
        self._done = done  # by an earlier process, which has crashed or given up
        self._fd = os.dup(1)

    def expect(self, checks: Mapping[str, str]) -> None:
        """Names the checks to come, each with what can be said even if it is never finished.

        If the process ends before all of them have a finding, a new one goes on with the rest.
        """
        self._send("expect", dict(checks))

    def check(self, name: str, action: Callable[[], Finding], *, must_answer: bool = False) -> bool:
        """False if it has failed. With `must_answer`, a hang is a failure."""
        return name in self._done or self._run(name, action, must_answer).status != "failed"

    def require(self, name: str, action: Callable[[], Finding], must_answer: bool = False) -> bool:
        """For a check on which the later ones build, so that a new process repeats it."""
        return self._run(name, action, must_answer).status in ("ok", "limit")

    def note_progress(self) -> None:
        """Between the steps of a check, so that a slow one is not taken for a hung one."""
        self._send("progress", None)

    @contextmanager
    def scratch_folder(self, path: str) -> Iterator[str]:
        self._send("scratch", path)
        try:
            os.mkdir(path, 0o700)
        except OSError:
            self._send("removed", path)
            raise
        try:
            yield path
        finally:
            self.remove(path)

    @contextmanager
    def own_home(self) -> Iterator[str]:
        """Yields an empty folder. All that this process would write elsewhere goes beside it."""
        # Not one of our hidden names: a save below such a one may make room outside of it.
        path = os.path.join(tempfile.gettempdir(), f"suresave-doctor-{os.urandom(6).hex()}")
        with self.scratch_folder(path), ExitStack() as stack:
            os.environ.update(dict.fromkeys(_PLACES, path))
            tempfile.tempdir = path
            os.chdir(path)
            stack.callback(os.chdir, os.path.dirname(path))  # Windows deletes none that is in use
            yield tempfile.mkdtemp()

    def remove(self, path: str) -> None:
        for seconds in _REMOVAL_PAUSES_SECONDS:  # a cloud drive may bring a deleted file back
            time.sleep(seconds)
            temporary_files.discard(path)
            try:
                os.lstat(path)
            except FileNotFoundError:
                return self._send("removed", path)
            except OSError:  # a lost mount still has it
                pass
        return None

    def _run(self, name: str, action: Callable[[], Finding], must_answer: bool) -> Finding:
        self._send("begin", [name, must_answer])
        try:
            finding = action()
        except Exception as error:
            advice = "Report this output as a bug of suresave."
            finding = Finding("failed", f"The check itself raised {described(error)}.", advice)
        self._send("found", [name, asdict(finding)])
        return finding

    def _send(self, kind: str, value: Any) -> None:
        """Raises if the parent has been killed, which takes the scratch folders away."""
        os.write(self._fd, f"\n{MARK}{json.dumps([kind, value])}\n".encode())


def described(error: BaseException) -> str:
    return ": ".join(filter(None, (type(error).__name__, words_of(error))))


def tidy(trial: Trial, paths: Sequence[str]) -> None:
    """The trial that cleans up after another."""
    for path in paths:
        trial.remove(path)


def main() -> None:
    function, argument, done, seconds = json.loads(sys.argv.pop())
    # In case it hangs, and the parent has been killed. This timer needs no GIL.
    faulthandler.dump_traceback_later(max(seconds, 0) + _ORPHAN_SECONDS, exit=True)
    sys.addaudithook(_refuse_the_network)
    # After `suresave enable`, torch.load would not be torch's own.
    sys.meta_path[:] = [each for each in sys.meta_path if not hasattr(each, "is_from_suresave")]
    module, name = function.split(":")
    getattr(import_module(module), name)(Trial(done), argument)
    os._exit(0)  # a library's exit handler may hang, or write a cache


def _refuse_the_network(event: str, arguments: tuple[Any, ...]) -> None:
    """Some libraries look for updates or kernels as they are imported."""
    if event in _LOOKUP_EVENTS or (
        event in _NETWORK_EVENTS and arguments[0].family in (socket.AF_INET, socket.AF_INET6)
    ):
        raise OSError(errno.ENETUNREACH, "suresave doctor makes no network connection")
