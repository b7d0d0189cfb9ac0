"""Brings back, before a trainer starts, what the mirror has and the local folder lacks."""

import os
import posixpath
import time
from contextlib import suppress
from dataclasses import replace

from suresave import events, phrasing
from suresave.errors import BadFileError, CheckpointError
from suresave.formats.checkpoint import Checkpoint
from suresave.formats.names import read_name
from suresave.mirror import following, pointers, scanning
from suresave.mirror.record import Entry, File, series_of
from suresave.mirror.remote import READS, Remote, Superseded, in_parallel
from suresave.mirror.reports import Reports
from suresave.mirror.scanning import Local, path_of
from suresave.mirror.sources import Hashed, sha256_of
from suresave.mirror.watching import known_names
from suresave.repair import resume_choice
from suresave.storage import fault_messages, folders, temporary_files
from suresave.storage.atomic_file import AtomicFile
from suresave.storage.os import system
from suresave.storage.pipeline import plain_file_of
from suresave.storage.reading import Extent, open_reader
from suresave.storage.stores import open_object
from suresave.storage.targets import PathTarget, lies_in

_UNFINISHED = "restoring"  # in the state folder


class _Damaged(Exception):
    pass


class Restorer:
    def __init__(self, remote: Remote, reports: Reports, about: dict[str, str]) -> None:
        self.restored: list[Entry] = []
        self.wanted_bytes = self.fetched_bytes = 0
        self.is_called_off = False
        self._remote = remote
        self._folder = reports.folder
        self._mark = os.path.join(reports.state, _UNFINISHED)
        self._about = about  # for events
        self._here: list[Local] = []

    def run(self, *, had_checkpoints: bool) -> None:
        """`had_checkpoints` says that some have been passed over already."""
        record, folder = self._remote.record, self._folder
        if record.checkpoints or had_checkpoints:
            known = {name for entry in record.checkpoints for name in known_names(entry)}
            found = scanning.scan(folder, known).checkpoints
            self._here = [local for local in found if scanning.looks_whole(folder, local)]
            if record.checkpoints:
                self._restore_if_ahead()
            if not (self._here or self.restored):
                raise BadFileError(
                    "corrupt-file",
                    "None of its checkpoints is whole, so the run would begin from zero.\n"
                    "To do that, choose another URL.",
                )

    def _restore_if_ahead(self) -> None:
        record, folder = self._remote.record, self._folder
        all_series = following.by_series(record.checkpoints)
        ahead = {name for name, entries in all_series.items() if self._is_ahead(entries[-1])}
        newest = max(record.checkpoints, key=lambda entry: entry.mtime_ns)
        # Else the user has deleted here what is no longer needed.
        matters = {newest.series, *(local.series for local in self._here)}
        if ahead.isdisjoint(matters) and not os.path.exists(self._mark):
            return
        open(self._mark, "wb").close()
        for name in sorted(ahead):
            self._restore_newest(all_series[name])
        record = self._remote.record
        wanted = following.best_of(record.checkpoints) | {f.points_to for f in record.small_files}
        for entry in record.checkpoints:
            if entry.name in wanted and not os.path.lexists(path_of(folder, entry.name)):
                self._restore(entry)
        self._restore_small_files()
        os.unlink(self._mark)
        if self._remote.was_this_disks and self._here and self.restored:
            self._remark(
                "To go back to an earlier checkpoint, delete the later ones in the mirror too."
            )

    def _is_ahead(self, entry: Entry) -> bool:
        own = [local for local in self._here if local.series == entry.series]
        same = [local for local in own if any(file.name in local.files for file in entry.files)]
        by_name = sorted(own, key=lambda local: read_name(local.name).step)
        for local in {each.name: each for each in (*own[-1:], *by_name[-1:], *same)}.values():
            described = scanning.describe(self._folder, local)
            if local not in same:
                if described.order >= entry.order and not entry.is_reused:
                    return False
            elif entry.step and described.step != entry.step:
                if described.step > entry.step:
                    return False
            else:  # a restore that was cut short has left some files as they were
                differing = [file for file in entry.files if not self._has(file)]
                if newer := [file for file in differing if self._is_newer_here(file)]:
                    self._spare(entry, newer)
                if newer or not differing:
                    return False
        return True

    def _spare(self, entry: Entry, files: list[File]) -> None:
        """Only the clock speaks for the local ones, which may be another run's."""
        remote = self._remote
        if not remote.was_this_disks and entry in remote.record.checkpoints:
            spared = [replace(f, is_foreign=True) if f in files else f for f in entry.files]
            entries = [
                replace(e, files=spared) if e == entry else e for e in remote.record.checkpoints
            ]
            remote.record = replace(remote.record, checkpoints=entries)
            self._remark(f"{files[0].name} is not restored, as the one here was written later.")

    def _restore_newest(self, series: list[Entry]) -> None:
        """And earlier ones, up to one that a resume would take."""
        for entry in reversed(series):
            if entry is not series[-1] and not self._is_ahead(entry):
                break
            if self._restore(entry) and (entry is series[0] or self._is_usable(entry)):
                break
        # Numbers that come again are those of ranks, or go round.
        for entry in series:
            is_alike = entry.is_reused or (entry.step == series[-1].step and not entry.label)
            if is_alike and not os.path.lexists(path_of(self._folder, entry.name)):
                self._restore(entry)

    def _is_usable(self, entry: Entry) -> bool:
        path = path_of(self._folder, entry.name)
        others = (path_of(self._folder, f.name) for f in entry.files if f.name != entry.name)
        beside = () if os.path.isdir(path) else tuple(others)
        if (label := entry.decoded_label()) is not None:
            return not label.non_finite
        return resume_choice.choose([Checkpoint(path, beside=beside)]).taken is not None

    def _restore(self, entry: Entry) -> bool:
        if entry not in self._remote.record.checkpoints:  # it has been found damaged
            return False
        began, shown = time.monotonic(), self._about["mirror"]
        path, files = (
            path_of(self._folder, entry.name),
            [f for f in entry.files if not self._has(f)],
        )
        try:
            self._fetch(files, entry.name)
        except _Damaged as damage:
            self._remote.forget(damage.args)
            self._remark(
                f"Passing over {entry.name} in {shown}: {damage.args[0]} is damaged there."
            )
            return False
        self.restored.append(entry)
        nbytes, seconds = sum(file.nbytes for file in files), time.monotonic() - began
        events.info(
            "restored",
            f"Restored {phrasing.printable(path)} from {shown} "
            f"({phrasing.size(nbytes)} in {seconds:.1f} s), and verified it.",
            path=path,
            nbytes=nbytes,
            seconds=seconds,
            step=entry.step or None,
            **self._about,
        )
        return True

    def _restore_small_files(self) -> None:
        def restore(file: File) -> None:
            path, target = path_of(self._folder, file.name), file.points_to
            if target and not os.path.lexists(path_of(self._folder, target)):  # it was passed over
                series = following.by_series(self.restored).get(series_of(target))
                if series is None:
                    return
                target = series[-1].name
            is_of_restored = any(entry.name == target for entry in self.restored)
            if file.link:
                self._link(replace(file, link=file.link.replace(file.points_to, target, 1)), path)
            elif not self._has(file) and (is_of_restored or not self._is_newer_here(file)):
                try:
                    self._fetch([file], file.name)
                except _Damaged:
                    damaged.append(file.name)
                    return
            if target != file.points_to and not file.link:
                with open(path, "rb") as old:
                    data = pointers.turned(old.read(), file.points_to, target)
                with AtomicFile(PathTarget(path, path)) as new:
                    new.reserve(len(data))
                    new.write(plain_file_of([data]))

        damaged: list[str] = []
        in_parallel(restore, self._remote.record.small_files)
        if damaged:
            self._remote.forget(damaged)
            names = phrasing.listing(damaged)
            self._remark(f"Not restored, as damaged in {self._about['mirror']}: {names}.")

    def _remark(self, words: str) -> None:
        events.warning("mirror-remark", phrasing.printable(words), **self._about)

    def _link(self, file: File, path: str) -> None:
        target = self._inside(file.link)
        if os.path.exists(target) and (os.path.islink(path) or not os.path.lexists(path)):
            home = os.path.dirname(self._inside(file.name))
            new = temporary_files.new_path(home)
            try:
                folders.create(home)
                os.symlink(os.path.relpath(target, home), new, os.path.isdir(target))
                os.replace(new, path)
            except OSError as error:
                self._remark(f"The link {path} to {target} is not restored: {error.strerror}.")

    def _fetch(self, files: list[File], name: str) -> None:
        """None takes its place before all are verified. `name` is that of their checkpoint."""
        home, path = os.path.dirname(self._inside(name)), path_of(self._folder, name)
        nbytes = sum(file.nbytes for file in files)
        self.wanted_bytes += nbytes
        with fault_messages.naming_the_cause(path, path, nbytes, "restore"):
            folders.create(home)
            temporary_files.sweep(home)
            os.mkdir(staged := temporary_files.new_path(home))
            moves = {
                os.path.join(staged, os.path.relpath(self._inside(file.name), home)): file
                for file in files
            }
            try:
                if not all(os.path.normpath(each).startswith(staged + os.sep) for each in moves):
                    raise _outside(name)
                small = [each for each in moves if moves[each].nbytes <= scanning.SMALL_BYTES]
                in_parallel(lambda each: self._download(moves[each], each), small)
                for each in moves.keys() - small:
                    self._download(moves[each], each)
                folders.rename(os.path.join(staged, os.path.basename(path)), path)  # if it is new
                self._move_in({each: f for each, f in moves.items() if os.path.exists(each)})
                system.flush_folder(home)
            finally:
                temporary_files.discard(staged)

    def _move_in(self, moves: dict[str, File]) -> None:
        """What is in the way may be another run's, or the only copy of one to go back to."""
        for source, file in moves.items():
            path = self._inside(file.name)
            folders.create(os.path.dirname(path))
            if self._is_newer_here(file) if file.points_to else os.path.lexists(path):
                os.rename(path, aside := folders.moved_name(path))
                self._remark(f"{path} makes way for the mirror's, and is now {aside}.")
            os.replace(source, path)
            system.flush_folder(os.path.dirname(path))

    def _download(self, file: File, path: str) -> None:
        def count(nbytes: int) -> None:
            self.fetched_bytes += nbytes
            if self.is_called_off:
                raise Superseded

        store = self._remote.store
        stored = store.stat(file.name)
        folders.create(os.path.dirname(path))
        for _ in range(READS if stored and stored.nbytes == file.nbytes else 0):
            assert stored is not None
            contents = Hashed(Extent(open_object(store, stored), 0, file.nbytes), count)
            with AtomicFile(PathTarget(path, path)) as new:
                new.reserve(file.nbytes)
                new.write(contents)
            if contents.hash.hexdigest() == file.sha256:
                with suppress(OSError):  # some mounts keep no times
                    os.utime(path, ns=(file.mtime_ns, file.mtime_ns))
                return
            os.unlink(path)
            count(-file.nbytes)
        raise _Damaged(file.name)

    def _has(self, file: File) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            status = os.stat(path := path_of(self._folder, file.name))
            if status.st_size != file.nbytes or status.st_mtime_ns == file.mtime_ns:
                return status.st_size == file.nbytes
            with open_reader(path, direct=False) as reader:
                return sha256_of(Extent(reader, 0, reader.nbytes)) == file.sha256
        return False

    def _is_newer_here(self, file: File) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            return os.lstat(path_of(self._folder, file.name)).st_mtime_ns > file.mtime_ns
        return False

    def _inside(self, name: str) -> str:
        """A link in the folder may lead anywhere."""
        home = os.path.realpath(path_of(self._folder, posixpath.dirname(name)))
        if not lies_in(home, self._folder):
            raise _outside(name)
        return path_of(self._folder, name)


def _outside(name: str) -> CheckpointError:
    return CheckpointError("bad-path", f"Its {name!r} would lead outside the folder.")
