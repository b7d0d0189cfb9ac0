"""Goes through a save at the first step, so that what would fail hours later fails now."""

from collections.abc import Callable

from suresave import events
from suresave.checkpointer import capturing
from suresave.checkpointer.directory import Folder
from suresave.checkpointer.saver import Saver
from suresave.distributed.team import Team
from suresave.policy.forecast import Forecast
from suresave.storage import volumes
from suresave.storage.buffers import BufferPool


def rehearse(
    saver: Saver,
    folder: Folder,
    team: Team,
    step: int,
    forecast: Callable[[int, int | None], Forecast],
    *,
    drop: bool,
) -> Callable[[], None]:
    """Call it on every rank; it raises on all or none. Returns what warms this rank's buffers.

    `forecast` takes a checkpoint's size and the room for checkpoints.
    """
    needs: list[tuple[BufferPool, int]] = []

    def plan_and_reserve() -> tuple[int, str]:
        prepared, shape_digest = saver.rehearse(step, drop=drop)
        if saver.is_sharded or team.rank == 0:
            needs.append((prepared.payload.pool, prepared.plan.nbytes))
        return prepared.plan.nbytes, shape_digest

    def tell(ranks: list[tuple[int, str]]) -> None:
        sizes, shape_digests = zip(*ranks, strict=True)
        capturing.require_alike(shape_digests)
        free = volumes.free_bytes(folder.path)
        room = None if free is None else free + folder.used_bytes()
        outlook = forecast(sum(sizes) if saver.is_sharded else sizes[0], room)
        (events.info if outlook.fits else events.warning)(
            "rehearsed", f"{folder.path}: {outlook.text}"
        )

    def warm() -> None:
        for pool, nbytes in needs:
            pool.warm(nbytes + nbytes // 100)  # the plain values may grow a little

    team.all_decide("rehearse a save", plan_and_reserve, tell)
    return warm
