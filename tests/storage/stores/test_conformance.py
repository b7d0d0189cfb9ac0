"""What every store does, checked through each one's stock client."""

import errno
import os
import pickle
import threading
import zipfile
from io import BytesIO

import pytest

from suresave.errors import PathNotFoundError, StorageError
from suresave.formats.archive_writer import ArchiveLayout
from suresave.storage.pipeline import CopiedPayload
from suresave.storage.stores import KeyTaken, locate, open_object, open_store
from tests import rigs
from tests.storage.stores.contents import LARGE, SMALL, failing, keys, put, read

SERVERS = [pytest.param(name, marks=pytest.mark.stores) for name in ("s3", "azure", "plain_s3")]
sizes = pytest.mark.parametrize("data", [SMALL, LARGE], ids=["small", "large"])
NAMES = [
    "epoch=3 loss=0.1.pt",
    "a#1.pt",
    "50%20.pt",
    "a+b&c.pt",
    "run[1]/[ab].pt",
    "résumé/模型.pt",
]
NOT_ON_WINDOWS = ["why?lr=3.pt", "*.pt", "12:30.pt"]


class Folder:
    def __init__(self, path):
        self.path, self.url = path, str(path)
        path.mkdir()

    def keys(self):
        files = (path for path in self.path.rglob("*") if path.is_file())
        return sorted(path.relative_to(self.path).as_posix() for path in files)

    def read(self, key):
        return (self.path / key).read_bytes()

    def write(self, key, data):
        (self.path / key).parent.mkdir(parents=True, exist_ok=True)
        (self.path / key).write_bytes(data)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "bucket")


@pytest.fixture
def fsspec_folder(folder):
    """A file system with folders and renames, as SFTP is, behind a cache that must not be used."""
    folder.url = f"simplecache::file://{folder.url}"
    return folder


@pytest.fixture(
    params=["folder", pytest.param("fsspec_folder", marks=pytest.mark.stores), *SERVERS]
)
def kind(request):
    return request.param


@pytest.fixture
def bucket(kind, request):
    return request.getfixturevalue(kind)


@pytest.fixture
def store(bucket):
    return open_store(f"{bucket.url}/run")


@pytest.mark.parametrize("data", [b"", SMALL, LARGE], ids=["empty", "small", "large"])
def test_a_put_replaces_the_object_and_leaves_nothing_else(store, bucket, data):
    bucket.write("run/a/b.pt", b"old")
    put(store, "a/b.pt", data)
    assert bucket.keys() == ["run/a/b.pt"]
    assert bucket.read("run/a/b.pt") == data == read(store, "a/b.pt")


def test_an_archive_arrives_with_its_framing(store, bucket):
    records = {"a": LARGE[:-5000], "empty": b"", "b": LARGE[:70_000], "c": SMALL}
    layout = ArchiveLayout(list(records), [len(data) for data in records.values()])
    runs = zip(layout.data_offsets, ([data] for data in records.values()), strict=True)
    store.put("a.pt", CopiedPayload(layout.nbytes, runs, layout.framer))
    for file in (BytesIO(bucket.read("run/a.pt")), open_object(store, store.stat("a.pt")).file):
        with zipfile.ZipFile(file) as archive:
            assert {name: archive.read(f"archive/{name}") for name in records} == records


@sizes
@pytest.mark.parametrize("error", [OSError(errno.EIO, "the source"), KeyboardInterrupt()], ids=repr)
def test_a_failed_put_keeps_the_old_object_and_passes_the_error_on(store, bucket, data, error):
    bucket.write("run/a.pt", b"old")
    with pytest.raises(type(error)) as raised:
        store.put("a.pt", failing(data, error))
    assert raised.value is error
    assert (bucket.keys(), bucket.read("run/a.pt")) == (["run/a.pt"], b"old")


def test_a_listing_is_fresh_and_stays_below_its_folder(store, bucket):
    assert (keys(store), store.stat("a")) == ([], None)
    for key in ("run/a", "run/step-1/x/y", "run/step-10/z", "run2/b"):
        bucket.write(key, key.encode())
    assert keys(store) == ["a", "step-1/x/y", "step-10/z"]
    assert keys(store, "step-1") == keys(store, "step-1/") == ["step-1/x/y"]
    assert (keys(store, "a"), keys(store, "none"), store.stat("step-1")) == ([], [], None)
    assert all(stored == store.stat(stored.key) for stored in store.list())
    assert keys(open_store(bucket.url)) == bucket.keys()


def test_a_range_fills_several_views(store, bucket):
    bucket.write("run/a", LARGE)
    views = [memoryview(bytearray(nbytes)) for nbytes in (3, 0, 5_000_000, 70)]
    store.read_into(store.stat("a"), 11, *views)
    assert b"".join(views) == LARGE[11:5_000_084]


def test_a_read_is_pinned_to_its_version(store):
    put(store, "a", b"one")
    stored, view = store.stat("a"), memoryview(bytearray(3))
    put(store, "a", b"two")
    with pytest.raises(StorageError) as raised:
        store.read_into(stored, 0, view)
    assert raised.value.cause == "file-locked"
    store.delete("a")
    with pytest.raises(PathNotFoundError):
        store.read_into(stored, 0, view)


@sizes
def test_an_exclusive_put_does_not_replace(store, bucket, kind, data):
    put(store, "lock", data, exclusive=True)
    if kind == "plain_s3":  # which ignores the condition
        put(store, "lock", data[1:], exclusive=True)
        assert bucket.read("run/lock") == data[1:]
        return
    for other in (data, data[1:]):
        with pytest.raises(KeyTaken) as raised:
            put(store, "lock", other, exclusive=True)
    assert (bucket.keys(), bucket.read("run/lock")) == (["run/lock"], data)
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), KeyTaken)


@pytest.mark.parametrize("kind", ["folder", *SERVERS[:2]])
def test_one_of_several_exclusive_puts_wins(store, bucket):
    winners, start = [], threading.Barrier(4)

    def race(data):
        start.wait()
        try:
            put(store, "lock", data, exclusive=True)
        except KeyTaken:
            return
        winners.append(data)

    threads = [threading.Thread(target=race, args=[bytes([number])]) for number in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert winners == [bucket.read("run/lock")]


def test_copy_move_and_delete(store, bucket):
    bucket.write("run/a", SMALL)
    bucket.write("run/c", b"old")
    store.copy("a", "x/b")
    store.move("x/b", "c")
    store.move("c", "c")
    store.delete("never")
    store.sweep("c")
    assert (bucket.keys(), bucket.read("run/c")) == (["run/a", "run/c"], SMALL)
    for action in (store.copy, store.move):
        with pytest.raises(PathNotFoundError):
            action("never", "c")
    store.delete("a")
    assert (bucket.keys(), bucket.read("run/c")) == (["run/c"], SMALL)


def test_names_are_taken_as_they_are(store, bucket):
    names = NAMES + (NOT_ON_WINDOWS if os.name == "posix" else [])
    for name in names:
        put(store, name, name.encode())
    assert (bucket.keys(), keys(store)) == (sorted(f"run/{n}" for n in names), sorted(names))
    assert keys(store, "run[1]") == ["run[1]/[ab].pt"]
    for name in names:
        assert read(*locate(f"{bucket.url}/run/{name}")) == name.encode()
        store.move(name, f"{name}.old")
        assert bucket.read(f"run/{name}.old") == name.encode()
        store.delete(f"{name}.old")
    assert bucket.keys() == []


def test_no_key_leads_outside(store, bucket):
    bucket.write("other", b"old")
    for key in ("../other", "/other", "a/../../other", "", "a//b", "a\0"):
        for action in (store.stat, store.delete, lambda key: put(store, key, SMALL)):
            with pytest.raises(StorageError) as raised:
                action(key)
            assert raised.value.cause == "bad-path"
    assert (bucket.keys(), bucket.read("other")) == (["other"], b"old")


@pytest.mark.parametrize("kind", ["folder", *SERVERS])
def test_a_missing_bucket_is_no_empty_one(bucket):
    store = open_store(f"{bucket.url}-typo/run")
    for action in (
        lambda: keys(store),
        lambda: store.stat("a"),
        lambda: put(store, "a", SMALL),
        lambda: put(store, "a", LARGE),
    ):
        with pytest.raises(StorageError, match="-typo") as raised:
            action()
        assert raised.value.cause == "bad-path"
        assert not isinstance(raised.value, FileNotFoundError)


def test_a_forked_child_and_its_parent_go_on_with_one_store(store, bucket):
    put(store, "a", SMALL)
    assert rigs.in_child(lambda: (put(store, "b", LARGE), read(store, "a"))[1]) == SMALL
    assert read(store, "b") == LARGE
