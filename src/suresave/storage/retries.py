"""The one retry loop."""

import time
from collections.abc import Callable, Iterable
from typing import TypeVar

Result = TypeVar("Result")


def retry(attempt: Callable[[], Result], after_error: Callable[[Exception], bool]) -> Result:
    """`after_error` does what may help, and says whether to try again. It may raise instead."""
    while True:
        try:
            return attempt()
        except Exception as error:
            if not after_error(error):
                raise


class Backoff:
    def __init__(self, pauses_seconds: Iterable[float]) -> None:
        self._pauses = iter(pauses_seconds)

    def pause(self) -> bool:
        """Sleep for the next pause. False if none is left."""
        if (seconds := next(self._pauses, None)) is not None:
            time.sleep(seconds)
        return seconds is not None
