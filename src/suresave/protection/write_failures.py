"""Whether the program's writing of an open file has gone wrong, which `close` is not told."""

import dis
import sys

_NO_FAILURES = (StopIteration, StopAsyncIteration, GeneratorExit, EOFError)
# When these are closed they write an ending, also onto half of the contents.
_CONTAINERS = {"zipfile", "tarfile", "gzip", "bz2", "lzma", "joblib"}


class Failures:
    def __init__(self) -> None:
        self._handled = sys.exc_info()[1]  # a save in an exception's handler is no failed one
        self._rewritten_bytes = 0
        self.open: tuple[int, int] | None = None  # a write's offset and length, until it is redone
        self.were_any = False

    def note(self, start: int = -1, nbytes: int = 0) -> None:
        """Without `nbytes`, any write at `start` makes up for it. Without both, a new file."""
        self.were_any, self.open, self._rewritten_bytes = True, (start, nbytes), 0

    def note_write(self, start: int, nbytes: int) -> None:
        if self.open in ((start, nbytes), (start, 0)):
            self.open = None
        elif start == self._rewritten_bytes:
            self._rewritten_bytes += nbytes

    def leave_a_gap(self, file_bytes: int) -> bool:
        return self.open is not None and not 0 < file_bytes <= self._rewritten_bytes

    def exception(self) -> BaseException | None:
        """One that has come up since the file was opened, and is being handled."""
        error = sys.exc_info()[1]
        return None if error is self._handled or isinstance(error, _NO_FAILURES) else error

    def is_unwinding(self) -> bool:
        """Whether that exception is ending a `with` block, or the writing of a container.

        A handler that closes the file itself may well have finished it.
        """
        if (error := self.exception()) is None:
            return False
        frame = sys._getframe().f_back
        while frame is not None:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package in _CONTAINERS and frame.f_code.co_name == "close":
                return True
            if dis.opname[frame.f_code.co_code[frame.f_lasti]] == "WITH_EXCEPT_START":
                return not isinstance(error, SystemExit) or bool(error.code)
            frame = frame.f_back
        return False
