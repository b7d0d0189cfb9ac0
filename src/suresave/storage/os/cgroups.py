"""The memory that a Linux control group leaves this process. psutil sees only the machine's."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class _Version(NamedTuple):
    limit_files: tuple[str, ...]
    usage_file: str
    cache_fields: tuple[str, ...]  # the page cache, which the kernel reclaims before it kills
    events_file: str


_V1 = _Version(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
    "memory.oom_control",
)
_V2 = _Version(
    ("memory.max", "memory.high"),
    "memory.current",
    ("inactive_file", "active_file"),
    "memory.events",
)


def free_bytes(process: Path) -> int | None:
    """The least room under any limit of the groups of `process`, a folder in /proc."""
    try:
        rooms = [room for group in _groups(process) for room in _rooms(*group)]
    except (OSError, ValueError):
        return None
    return max(0, min(rooms)) if rooms else None


def oom_kill_count(process: Path) -> int | None:
    """In the process's own group, as the machine's count includes the kills of other jobs."""
    with suppress(OSError, ValueError):
        files = [folder / version.events_file for folder, version in _groups(process)]
        for file in filter(Path.exists, [*files, process.parent / "vmstat"]):
            if found := re.search(r"^oom_kill (\d+)", file.read_text(), re.MULTILINE):
                return int(found[1])
    return None


def _groups(process: Path) -> Iterator[tuple[Path, _Version]]:
    """The process's memory group and each visible ancestor: a job's limit is often on one."""
    membership = {}
    for line in (process / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            membership["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, described = line.partition(" - ")
        kind, *_, options = described.split(" ")
        if kind not in membership or (kind == "cgroup" and "memory" not in options.split(",")):
            continue
        root, mount_point = mount.split(" ")[3:5]
        group = membership[kind]
        inside = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
        for level in (inside, *inside.parents):
            yield Path(mount_point, level), _V1 if kind == "cgroup" else _V2


def _rooms(folder: Path, version: _Version) -> list[int]:
    try:
        limits = [(folder / name).read_text().strip() for name in version.limit_files]
        used = int((folder / version.usage_file).read_text())
        fields = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except OSError:  # the root group, or one without the memory controller
        return []
    used -= sum(int(fields.get(name, 0)) for name in version.cache_fields)
    return [int(limit) - used for limit in limits if limit != "max"]
