import os

import pytest

from suresave.errors import StorageError
from suresave.storage import temporary_files
from suresave.storage.stores import KeyTaken, folder_store, locate, open_store
from tests import mounts, rigs
from tests.storage.stores.contents import LARGE, SMALL, failing, keys, put, read, watched


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(folder_store, "_PAUSES_SECONDS", (0, 0))


@pytest.fixture
def store(tmp_path):
    return open_store(tmp_path / "mirror")


def cause_of(action):
    with pytest.raises(StorageError) as raised:
        action()
    return raised.value.cause


def test_a_file_url_is_its_path(tmp_path):
    put(*locate((tmp_path / "a b" / "50% é.pt").as_uri()), SMALL)
    assert (tmp_path / "a b" / "50% é.pt").read_bytes() == SMALL


def test_a_move_is_a_rename_and_no_empty_folder_stays(store, tmp_path):
    put(store, "a/b/c", SMALL)
    before = os.stat(tmp_path / "mirror/a/b/c")
    store.move("a/b/c", "x/y")
    assert os.path.samestat(before, os.stat(tmp_path / "mirror/x/y"))
    with pytest.raises(ZeroDivisionError):
        store.put("p/q", failing(SMALL, ZeroDivisionError()))
    store.delete("x/y")
    assert os.listdir(tmp_path / "mirror") == []


def test_a_long_path_works(store, tmp_path):
    key = "/".join(["n" * 100] * 3)
    put(store, key, SMALL)
    assert (keys(store), read(store, key)) == ([key], SMALL)
    store.delete(key)
    assert os.listdir(tmp_path / "mirror") == []


def test_a_put_outlasts_the_pruning_of_its_folder(store):
    put(store, "a/old", SMALL)
    store.put("a/new", watched(SMALL, lambda start, chunk: store.delete("a/old")))
    assert keys(store) == ["a/new"]


def test_an_exclusive_put_loses_to_one_that_overtakes_it(store, tmp_path):
    overtaken = watched(SMALL, lambda start, chunk: put(store, "lock", b"first", exclusive=True))
    with pytest.raises(KeyTaken):
        store.put("lock", overtaken, exclusive=True)
    assert (os.listdir(tmp_path / "mirror"), read(store, "lock")) == (["lock"], b"first")


def test_another_machines_temporary_file_is_not_listed_and_is_swept(store, tmp_path):
    (folder := tmp_path / "mirror/a").mkdir(parents=True)
    (folder / ".suresave-0123abcd-77-1700000000-0123abcd.tmp").write_bytes(SMALL)
    with open(live := temporary_files.new_path(str(folder)), "wb"):
        assert keys(store) == []
        store.sweep("a/b")
    assert os.listdir(folder) == [os.path.basename(live)]


@rigs.posix_only
def test_a_link_does_not_lead_outside(store, tmp_path):
    put(store, "a", SMALL)
    (tmp_path / "mirror/up").symlink_to(tmp_path)
    assert keys(store) == ["a"]
    assert cause_of(lambda: put(store, "up/b", SMALL)) == "bad-path"
    assert os.listdir(tmp_path) == ["mirror"]


@pytest.mark.skipif(os.name != "nt", reason="needs Windows")
def test_no_windows_spelling_leads_outside(store, tmp_path):
    for key in ("..\\a", "a\\..\\..\\b", "C:/a", "C:a", "\\a", "nul", "a:stream"):
        assert cause_of(lambda key=key: put(store, key, SMALL)) == "bad-path"
    assert os.listdir(tmp_path) == []


def test_a_full_disk_keeps_the_old_file(small_disk):
    store = open_store(small_disk(4) / "mirror")
    put(store, "a", SMALL)
    assert cause_of(lambda: put(store, "a", LARGE)) == "disk-full"
    assert read(store, "a") == SMALL


@pytest.mark.slow
@pytest.mark.parametrize("rig", [mounts.fat32, mounts.exfat, mounts.cloud_drive])
def test_it_works_without_links_and_fine_clocks(rig, tmp_path):
    with rig(tmp_path) as disk:
        store = open_store(disk / "mirror")
        for data in (b"", SMALL, LARGE):
            put(store, "a/b", data, exclusive=True)
            with pytest.raises(KeyTaken):
                put(store, "a/b", b"other", exclusive=True)
            store.copy("a/b", "c")
            store.move("a/b", "c")
            assert (keys(store), read(store, "c")) == (["c"], data)
        versions = []
        for data in (b"one", b"two", b"six"):
            put(store, "c", data)
            versions.append(store.stat("c").version)
        assert len(set(versions)) == 3
        store.delete("c")
        assert os.listdir(disk / "mirror") == []


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["kill", "unmount"])
@pytest.mark.parametrize("below", ["", "mirror"])
def test_a_mount_that_goes_away_is_no_empty_store(tmp_path, loss, below):
    with mounts.rclone(tmp_path) as drive:
        store = open_store(drive.point / below)
        assert keys(store) == []
        getattr(drive, loss)()
        for action in (
            lambda: keys(store),
            lambda: store.stat("a"),
            lambda: store.delete("a"),
            lambda: put(store, "a", SMALL),
        ):
            assert cause_of(action) == "storage-lost"
    assert os.listdir(drive.point) == []
