import base64
import gc
import socket
import traceback
import zipfile
from pathlib import Path

import psutil
import pytest

from suresave.errors import StorageError
from suresave.storage.buffers import CHUNK_BYTES
from suresave.storage.pipeline import plain_file_of
from suresave.storage.stores import KeyTaken, fsspec_store, locate, open_store
from tests import rigs, servers
from tests.proxy import Proxy
from tests.storage.stores.contents import LARGE, SMALL, failing, keys, put, read, watched

pytestmark = pytest.mark.stores
CONNECTION = "AZURE_STORAGE_CONNECTION_STRING"


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(fsspec_store, "_PAUSES_SECONDS", (0,))


def failure_of(action):
    """Its cause, and the text of all that is chained to it, shown or not."""
    with pytest.raises(StorageError) as raised:
        action()
    error, text = raised.value, ""
    while error is not None:
        text += "".join(traceback.format_exception_only(error))
        error = error.__cause__ or error.__context__
    return raised.value.cause, text


def change_connection(monkeypatch, azure, old, new):
    monkeypatch.setenv(CONNECTION, azure.variables[CONNECTION].replace(old, new))


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_dropped_file_object_publishes_nothing(azure, exclusive):
    with pytest.raises(ZeroDivisionError):
        open_store(azure.url).put("a", failing(LARGE, ZeroDivisionError()), exclusive=exclusive)
    gc.collect()
    assert azure.keys() == []


def test_a_large_exclusive_put_loses_to_one_that_overtakes_it(azure):
    overtaken = watched(LARGE, lambda start, chunk: start or azure.write("a", SMALL))
    with pytest.raises(KeyTaken):
        open_store(azure.url).put("a", overtaken, exclusive=True)
    assert azure.read("a") == SMALL


@pytest.mark.parametrize("data", [SMALL, LARGE], ids=["small", "large"])
def test_an_exclusive_put_knows_its_own_object_after_a_lost_reply(azure, data):
    repeated = watched(data, lambda start, chunk: start or azure.write("a", data))
    open_store(azure.url).put("a", repeated, exclusive=True)
    assert azure.read("a") == data


def test_a_killed_writers_file_is_not_listed_and_is_swept(azure):
    store = open_store(azure.url)

    def die_before_the_move(key):
        store._copy = lambda *paths: psutil.Process().kill()
        put(store, key, LARGE)

    for key in "ab":
        rigs.forked(die_before_the_move, key).join()
    assert (len(azure.keys()), keys(store)) == (2, [])
    store.sweep("a")
    assert len(azure.keys()) == 1


def test_memory_does_not_grow_with_the_object(azure):
    def added_bytes():
        put(store := open_store(azure.url), "a", SMALL)
        before = psutil.Process().memory_info().rss
        Path("/proc/self/clear_refs").write_text("5")
        store.put("a", plain_file_of([LARGE] * 14))
        return (
            1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) - before
        )

    assert rigs.in_child(added_bytes) < 10 * CHUNK_BYTES


@pytest.mark.parametrize("key", [base64.b64encode(b"hunter2hunter2").decode(), None])
def test_wrong_or_no_credentials_are_denied_access(azure, monkeypatch, key):
    if key:
        change_connection(monkeypatch, azure, servers.AZURE_KEY, key)
    else:
        monkeypatch.delenv(CONNECTION)  # without an account, adlfs asks nobody
    store = open_store(azure.url)
    for action in (lambda: keys(store), lambda: store.stat("a"), lambda: put(store, "a", LARGE)):
        cause, text = failure_of(action)
        assert (cause, str(key) in text) == ("permission-denied", False)


@pytest.mark.filterwarnings("ignore:Failed to fetch container properties")
def test_a_signature_for_one_container_is_enough(azure, monkeypatch):
    from azure.storage.blob import generate_container_sas

    signature = generate_container_sas(
        servers.AZURE_ACCOUNT, azure.name, servers.AZURE_KEY, permission="rwdl", expiry="2999-01-01"
    )
    key = f"AccountKey={servers.AZURE_KEY}"
    change_connection(monkeypatch, azure, key, f"SharedAccessSignature={signature}")
    store = open_store(f"{azure.url}/run")
    assert (keys(store), store.stat("a")) == ([], None)
    put(store, "a", LARGE)
    assert (azure.keys(), azure.read("run/a")) == (["run/a"], LARGE)


def test_a_store_that_does_not_answer_is_given_up(azure, monkeypatch):
    monkeypatch.setattr(fsspec_store, "_ANSWER_SECONDS", 0.2)
    with Proxy(azure.endpoint) as proxy:
        proxy.fault = lambda request: "hang"
        change_connection(monkeypatch, azure, azure.endpoint, proxy.endpoint)
        store = open_store(azure.url)
        for action in (lambda: keys(store), lambda: put(store, "a", SMALL)):
            assert failure_of(action)[0] == "storage-lost"


def test_a_presigned_url_is_read_and_its_signature_is_never_shown(s3):
    s3.write("a b.pt", LARGE)
    url = s3.client.generate_presigned_url("get_object", {"Bucket": s3.name, "Key": "a b.pt"})
    store, key = locate(url)
    assert read(store, key) == LARGE
    signature = url.split("Signature=")[1][:8]
    for action in (lambda: store.stat("other.pt"), lambda: put(store, key, SMALL)):
        cause, text = failure_of(action)
        assert (cause in ("permission-denied", "bad-path"), signature in text) == (True, False)


@pytest.mark.parametrize(
    "url", ["ftp://me:hunter2@{}/a", "zip://a::http://me:hunter2@{}/b.zip", "http://{}/a?t=hunter2"]
)
def test_an_unreachable_store_is_named_without_its_secret(url):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        store, key = locate(url.format(f"127.0.0.1:{unheard.getsockname()[1]}"))
        cause, text = failure_of(lambda: store.stat(key))
    assert (cause, "hunter2" in text) == ("storage-lost", False)


def test_a_file_inside_an_archive_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        archive.writestr("a.pt", SMALL)
    assert read(*locate(f"zip://a.pt::file://{tmp_path}/b.zip")) == SMALL


def test_the_memory_file_system_needs_no_bucket():
    put(*locate("memory://a[1].pt"), LARGE)
    assert read(*locate("memory://a[1].pt")) == LARGE
    assert (store := open_store("memory://")).stat("a[1].pt") in store.list()


@pytest.mark.parametrize(
    ("url", "words"), [("cache::gs://b", "no scheme cache"), ("gs://b", "pip install gcsfs")]
)
def test_an_unknown_scheme_and_a_missing_package_are_named(url, words):
    cause, text = failure_of(lambda: open_store(url))
    assert (cause, words in text) == ("bad-path", True)


def test_a_first_put_while_python_exits_says_why_it_fails(azure, tmp_path):
    source = f"""
        import atexit, threading
        from suresave.storage.pipeline import plain_file_of
        from suresave.storage.stores import open_store
        atexit.register(lambda: open_store({azure.url!r}).put("a", plain_file_of([b"data"])))
    """
    errors = rigs.run_python(tmp_path, source).stderr
    assert "once the main thread has ended" in errors or azure.read("a") == b"data"
