"""When a save is due. It is given the time, and reads no clock."""

from collections.abc import Sequence
from datetime import timedelta

_LONGEST_RETRY_STEPS = 64
_LONGEST_RETRY_SECONDS = 60


class Schedule:
    def __init__(self, every: int | timedelta, milestones: Sequence[int], now: float) -> None:
        """`milestones` are intervals in steps that a timed schedule saves at as well."""
        if isinstance(every, timedelta) and every > timedelta(0):
            self.intervals, self.seconds = list(milestones), every.total_seconds()
        elif isinstance(every, int) and not isinstance(every, bool) and every >= 1:
            self.intervals, self.seconds = [every], float("inf")
        else:
            raise ValueError(
                f"every must be a number of steps or a timedelta above 0, not {every!r}."
            )
        self.restart(now)

    def restart(self, now: float) -> None:
        self._saved_at = now
        self._failures = 0
        self._retry_at: tuple[int, float] | None = None

    def is_due_by_count(self, previous_step: int, step: int) -> bool:
        """The same on every rank. A loop that counts in strides does not jump over a save."""
        for interval in self.intervals:  # noqa: SIM110  (this runs in every step)
            if step // interval > previous_step // interval:
                return True
        return False

    def is_due_by_time(self, now: float) -> bool:
        return now - self._saved_at >= self.seconds

    def is_retry_due(self, step: int, now: float) -> bool:
        return self._retry_at is not None and (
            step >= self._retry_at[0] or now >= self._retry_at[1]
        )

    def began(self, now: float) -> None:
        self._saved_at, self._retry_at = now, None

    def succeeded(self) -> bool:
        """Returns whether saves had been failing."""
        failures, self._failures = self._failures, 0
        return failures > 0

    def failed(self, step: int, now: float) -> None:
        steps = min(2**self._failures, _LONGEST_RETRY_STEPS)
        self._failures = min(self._failures + 1, _LONGEST_RETRY_STEPS)
        self._retry_at = step + steps, now + _LONGEST_RETRY_SECONDS
