"""One change to a mirror: a checkpoint goes up, the record names it, and then the old ones go."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from suresave.errors import PathNotFoundError, StorageError
from suresave.mirror import following, pointers
from suresave.mirror.record import Entry, File, Record
from suresave.mirror.remote import Remote, in_parallel
from suresave.mirror.reports import News
from suresave.mirror.scanning import SMALL_BYTES, Local, Stamp
from suresave.mirror.sources import Hashed, Sources, sample_of, sha256_of
from suresave.mirror.watching import SmallFiles
from suresave.storage import folders
from suresave.storage.pipeline import plain_file_of
from suresave.storage.reading import Extent
from suresave.storage.stores import KeyTaken, open_object

_WORTH_A_COPY_BYTES = 1 << 18


class Uploader:
    def __init__(self, remote: Remote, remark: Callable[[str, str], None]) -> None:
        self._remote = remote
        self._remark = remark
        # By name, the local file that each object was made from. A size and a time may come twice.
        self._made_from: dict[str, Stamp] = {}
        self._sent: dict[tuple[str, Stamp], File] = {}  # before an attempt failed

    def holds(self, local: Local, files: dict[str, File]) -> bool:
        """`files` are the record's, by name."""
        return all(self._is_same(files.get(name), stamp) for name, stamp in local.files.items())

    def _is_same(self, file: File | None, stamp: Stamp) -> bool:
        if file is None or (file.nbytes, file.mtime_ns) != stamp[:2]:
            return False
        return self._made_from.get(file.name, stamp) == stamp

    def begin(self) -> None:
        """Makes good what a failed attempt has left half done."""
        remote = self._remote
        remote.confirm()
        if any(file.aside for file in remote.record.files()):
            remote.settle(sweep=True)

    def send(self, sources: Sources) -> list[File]:
        """Into the store, under keys that no record uses."""
        files, remote = sources.local.files, self._remote
        known = {file.name: file for file in remote.record.files()}
        done = {n: known[n] for n, stamp in files.items() if self._is_same(known.get(n), stamp)}
        for (name, stamp), file in self._sent.items():
            if files.get(name) == stamp and (file.aside or name) in remote.record.unsettled:
                done[name] = file
        twins = {(file.nbytes, file.sample): file for file in known.values() if not file.link}
        planned: dict[str, tuple[File, File | None]] = {}

        def plan(name: str) -> None:
            extent = sources.extent(name)
            file = File(name, extent.nbytes, files[name].mtime_ns, sample=sample_of(extent))
            twin = known.get(name)
            if twin is None or (twin.nbytes, twin.sample) != (file.nbytes, file.sample):
                is_large = file.nbytes >= _WORTH_A_COPY_BYTES
                twin = twins.get((file.nbytes, file.sample)) if is_large else None
            if twin is not None and twin.sha256 != sha256_of(extent):
                twin = None
            if twin is not None and twin.name == name:
                done[name] = replace(twin, mtime_ns=file.mtime_ns)
            elif adopted := self._adopt_or_make_way(file, extent, known.get(name)):
                done[name] = adopted
            else:
                aside = remote.new_aside() if twin or name in known else ""
                planned[name] = replace(file, aside=aside), twin

        def put(name: str) -> None:
            done[name] = self._sent[name, files[name]] = self._put(sources, *planned[name])

        # In the trainer's own order, so that a folder's last file still marks its end.
        names = sorted(files.keys() - done.keys(), key=lambda name: (files[name].mtime_ns, name))
        _in_turn(plan, names, files)
        self._announce([file.aside or name for name, (file, _) in planned.items()])
        _in_turn(put, [name for name in names if name in planned], files)
        return [done[name] for name in sorted(files, key=lambda name: files[name].mtime_ns)]

    def small_files(
        self, small: SmallFiles, entries: Sequence[Entry], here: Sequence[Local]
    ) -> list[File]:
        """What the record is to say of them. Those with an `aside` are still to be sent."""
        remote, mirrored = self._remote, {entry.name for entry in entries}
        checkpoints = [*mirrored, *(each.name for each in here)]
        files = {file.name: file for file in remote.record.small_files}
        new = []
        for name, target in small.links.items():
            around = (each for each in checkpoints if f"{target}/".startswith(f"{each}/"))
            new.append(File(name, link=target, points_to=next(around, "")))
        for name, (stamp, data) in small.contents.items():
            old = files.get(name)
            if name in remote.refused or (old and (old.nbytes, old.mtime_ns) == stamp[:2]):
                continue
            if (sha256 := hashlib.sha256(data).hexdigest()) != (old and old.sha256):
                file = File(name, len(data), stamp.mtime_ns, sha256, aside=remote.new_aside())
                new.append(replace(file, points_to=pointers.target(name, data, checkpoints)))
        files |= {f.name: f for f in new if not f.points_to or f.points_to in mirrored}
        in_checkpoints = {file.name for entry in entries for file in entry.files}
        wanted = (file for file in files.values() if file.name not in in_checkpoints)
        return sorted(wanted, key=lambda file: (bool(file.points_to), file.name))

    def commit(self, wanted: Record, small: SmallFiles, made_from: dict[str, Stamp]) -> None:
        remote = self._remote
        known = {file.name: file for file in remote.record.files()}
        placed: dict[str, File | None] = {}

        def put(file: File) -> None:
            data = small.contents[file.name][1]
            try:
                if adopted := self._adopt_or_make_way(file, Extent.of(data), known.get(file.name)):
                    placed[file.name] = adopted
                else:  # the next writer deletes one that no record names
                    remote.store.put(file.aside, plain_file_of([data]))
            except (StorageError, UnicodeError) as error:  # its name must not hold up a checkpoint
                if isinstance(error, StorageError) and error.cause != "bad-path":
                    raise
                remote.confirm()  # which raises if it is the bucket that has gone
                remote.refused[file.name], placed[file.name] = error, known.get(file.name)

        in_parallel(put, [file for file in wanted.small_files if file.aside])
        small_files = filter(None, (placed.get(file.name, file) for file in wanted.small_files))
        wanted = replace(wanted, small_files=list(small_files))
        used = {key for f in wanted.files() if not f.link for key in (f.name, f.aside)}
        old = [file.name for file in known.values() if not (file.link or file.is_foreign)]
        unused = sorted({*remote.record.unsettled, *old} - used)
        # Also an upload that has succeeded may have had a false start, if a reply was lost.
        large = {file.aside or file.name for file in wanted.files() if file.nbytes > SMALL_BYTES}
        if begun := [key for key in remote.record.unsettled if key in large or key not in used]:
            remote.confirm()
            remote.sweep(begun)
        remote.commit(replace(wanted, unsettled=unused))
        self._made_from = {n: s for n, s in self._made_from.items() if n in used}
        self._made_from |= made_from
        self._sent = {}
        remote.settle()
        for name, error in remote.refused.copy().items():
            if name in made_from:
                raise remote.refused.pop(name)
            self._remark(f"{name} is not mirrored.\n{error}", f"refused {name}")

    def _announce(self, keys: list[str]) -> None:
        """So that a later writer can sweep them. What an earlier attempt has left makes way."""
        remote = self._remote
        left = set(remote.record.unsettled)
        if keys:
            remote.commit(replace(remote.record, unsettled=sorted({*left, *keys})))
        sent = {file.aside or file.name for file in self._sent.values()}
        remote.sweep(left - sent)
        in_parallel(remote.store.delete, sorted(left.intersection(keys)))

    def _put(self, sources: Sources, file: File, twin: File | None) -> File:
        remote, key = self._remote, file.aside or file.name

        def count(nbytes: int) -> None:
            sources.sent_bytes += nbytes

        if twin is not None:
            with suppress(PathNotFoundError):
                remote.store.copy(twin.name, key)
                count(file.nbytes)
                return replace(file, sha256=twin.sha256)
        contents = Hashed(sources.extent(file.name), count)
        try:
            remote.store.put(key, contents, exclusive=not file.aside)
        except KeyTaken:  # by another, so it is not ours to delete
            others = [each for each in remote.record.unsettled if each != key]
            remote.record = replace(remote.record, unsettled=others)
            raise
        return replace(file, sha256=contents.hash.hexdigest())

    def _adopt_or_make_way(self, file: File, extent: Extent, known: File | None) -> File | None:
        """For an object of that name which no mirror has written. An equal one is used as it is."""
        remote, store = self._remote, self._remote.store
        is_ours = known is not None and not (known.is_foreign or known.link)
        if is_ours or file.name in remote.record.unsettled or not (there := store.stat(file.name)):
            return None
        if there.nbytes == file.nbytes and (own := sha256_of(extent)) == sha256_of(
            Extent(open_object(store, there), 0, there.nbytes)
        ):
            return replace(file, sha256=own, aside="", is_foreign=True)
        remote.confirm()  # it may be the next writer's
        aside = folders.moved_name(file.name)
        # One that the record names stays until the commit.
        (store.move if known is None or known.link else store.copy)(file.name, aside)
        words = f"{store.shown} held another {file.name}, which is kept as {aside}."
        self._remark(f"{words} The same goes for any other such file.", "foreign")
        return None


def with_checkpoint(entries: list[Entry], entry: Entry, local: Local, news: News) -> list[Entry]:
    """It takes the place of those with which it shares a file."""
    others, kept, is_reused = [], list[File](), False
    sums = {file.name: file.sha256 for file in entry.files}
    for other in entries:
        if other.name != entry.name and sums.keys().isdisjoint(file.name for file in other.files):
            others.append(other)
            continue
        is_reused |= other.is_reused or any(
            sums.get(f.name, f.sha256) != f.sha256 for f in other.files
        )
        if not (local.is_folder or local.is_a_librarys):  # the user may have deleted one
            missing = (file for file in other.files if file.name not in sums)
            kept += [file for file in missing if not following.is_rotated(file, news)]
    is_reused &= not entry.label
    return [*others, replace(entry, files=[*kept, *entry.files], is_reused=is_reused)]


def _in_turn(action: Callable[[str], None], names: list[str], files: dict[str, Stamp]) -> None:
    """A large file has threads and buffers of its own, and the last one goes after all others."""
    in_parallel(action, [name for name in names[:-1] if files[name].nbytes <= SMALL_BYTES])
    for name in names:
        if files[name].nbytes > SMALL_BYTES or name == names[-1]:
            action(name)
