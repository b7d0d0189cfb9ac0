"""A program's own temporary file, which it renames."""

import os
import pickle
import shutil
import tempfile

import pytest
import torch

from suresave import events
from tests import rigs
from tests.states import weights
from tests.storage.protected import protected

pytestmark = rigs.posix_only


def by_path(folder):
    torch.save(weights(2), path := folder / "last.pt.tmp")
    return path


def to_a_fixed_name(folder):
    torch.save(weights(2), path := folder / "tmp.pth.tar")
    return path


def by_open(folder):
    with open(path := folder / "last.pt.part", "wb") as file:
        pickle.dump(weights(2), file)
    return path


def by_the_descriptor_of_mkstemp(folder):
    fd, path = tempfile.mkstemp(dir=folder)
    with os.fdopen(fd, "wb") as file:
        torch.save(weights(2), file, _use_new_zipfile_serialization=False)
    return path


def by_the_name_of_an_open_temporary_file(folder):
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        torch.save(weights(2), file.name)
    return file.name


def unseen(folder):
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        pickle.dump(weights(2), file)
    return file.name


def recording(program, **options):
    def recorded():
        seen = []
        events.listeners.append(lambda event: seen.append({"kind": event.kind, **event.details}))
        program()
        return [
            (e["kind"], e["path"], e.get("flaw")) for e in seen if e["kind"] in ("saved", "renamed")
        ]

    return protected(recorded, **options)


@pytest.mark.parametrize(
    "write",
    [
        by_path,
        to_a_fixed_name,
        by_open,
        by_the_descriptor_of_mkstemp,
        by_the_name_of_an_open_temporary_file,
        unseen,
    ],
)
def test_it_is_one_protected_save_under_its_final_name(tmp_path, write):
    final = tmp_path / "last.pt"
    seen, said = recording(lambda: os.replace(write(tmp_path), final), strict=True)
    assert seen == [("saved", str(final), "")]
    assert said.startswith(f"protected {final} (2.0 MB") and "\n" not in said


def test_so_is_one_that_is_moved_from_another_disk(tmp_path, small_disk):
    final, disk = tmp_path / "last.pt", small_disk(5)
    seen, _ = recording(lambda: shutil.move(by_path(disk), final))
    assert (seen, os.listdir(disk)) == ([("saved", str(final), "")], [])


def test_what_was_written_unseen_is_flushed_before_it_gets_its_name(tmp_path):
    def program():
        flushed, fsync = [], os.fsync
        os.fsync = lambda fd: flushed.append(os.path.exists(tmp_path / "last.pt")) or fsync(fd)
        os.rename(unseen(tmp_path), tmp_path / "last.pt")
        return flushed

    assert protected(program)[0] == [False, True]


def test_a_later_rename_is_recorded(tmp_path):
    def program():
        torch.save(weights(2), tmp_path / "next.pt")
        os.rename(tmp_path / "next.pt", tmp_path / "last.pt")

    assert recording(program)[0] == [
        ("saved", str(tmp_path / "next.pt"), ""),
        ("renamed", str(tmp_path / "last.pt"), None),
    ]
