"""S3 over a network that fails in every way."""

import itertools
import json
import signal
import socket
import threading
import traceback
import zlib
from pathlib import Path

import psutil
import pytest

from suresave.errors import StorageError
from suresave.storage.background import Snapshot
from suresave.storage.buffers import CHUNK_BYTES, Buffer, BufferPool
from suresave.storage.pipeline import CopiedPayload, contents_of, plain_file_of
from suresave.storage.stores import KeyTaken, open_store, s3_client, s3_parts, s3_store
from tests import rigs, servers
from tests.proxy import Proxy
from tests.storage.stores.contents import LARGE, SMALL, keys, put, read, watched

pytestmark = pytest.mark.stores
sizes = pytest.mark.parametrize("data", [SMALL, LARGE], ids=["small", "large"])
GIB = 1 << 30


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(s3_client, "_PAUSES_SECONDS", (0.001,) * 5)


@pytest.fixture
def store(s3, proxy):
    return open_store(s3.url)


def is_part(request):
    return "partNumber" in request.query


def carries_data(request):
    return request.method == "PUT" and request.nbytes


def is_commit(request):
    return not is_part(request) if request.method == "PUT" else is_completion(request)


def is_completion(request):
    return request.method == "POST" and "uploadId" in request.query


def first(count, fault, where=lambda request: True):
    seen = itertools.count()
    return lambda request: fault if where(request) and next(seen) < count else None


def uploads(bucket, key):
    return bucket.client.list_multipart_uploads(Bucket=bucket.name, Prefix=key).get("Uploads", [])


def failure_of(action):
    with pytest.raises(StorageError) as raised:
        action()
    return raised.value.cause, "".join(traceback.format_exception(raised.value))


@sizes
@pytest.mark.parametrize("fault", ["503", "cut", "flip", "refuse", "lose-reply"])
def test_a_passing_fault_is_no_failure(store, s3, proxy, fault, data):
    proxy.fault = first(3, fault, carries_data)
    put(store, "a", data)
    assert s3.read("a") == data
    assert sum(request.fault == fault for request in proxy.requests) == 3


@sizes
@pytest.mark.parametrize("fault", ["503", "flip"])
def test_a_lasting_fault_keeps_the_old_object_and_aborts(store, s3, proxy, fault, data):
    s3.write("a", b"old")
    proxy.fault = lambda request: fault if carries_data(request) else None
    assert failure_of(lambda: put(store, "a", data))[0] == "storage-lost"
    assert (s3.read("a"), uploads(s3, "a")) == (b"old", [])


@sizes
@pytest.mark.parametrize("count", [1, 100])
def test_a_flipped_bit_is_noticed_on_a_store_that_checks_nothing(
    plain_s3, monkeypatch, data, count
):
    plain_s3.write("a", b"old")
    with Proxy(plain_s3.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        proxy.fault = first(count, "flip", carries_data)
        store = open_store(plain_s3.url)
        if count == 1:
            put(store, "a", data)
            assert plain_s3.read("a") == data
        else:
            assert failure_of(lambda: put(store, "a", data))[0] == "storage-lost"
            assert data is SMALL or plain_s3.read("a") == b"old"


@sizes
@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize("exclusive", [False, True])
def test_a_lost_reply_to_the_commit_is_no_failure(store, s3, proxy, data, exclusive, count):
    proxy.fault = first(count, "lose-reply", is_commit)
    put(store, "a", data, exclusive=exclusive)
    store.copy("a", "b")
    assert s3.read("a") == s3.read("b") == data


@sizes
def test_a_lost_refusal_is_still_a_refusal(store, s3, proxy, data):
    put(store, "a", data)
    proxy.fault = first(1, "lose-reply", is_commit)
    with pytest.raises(KeyTaken):
        put(store, "a", data, exclusive=True)
    assert uploads(s3, "a") == []


def test_a_lost_reply_to_the_start_leaves_no_upload_but_anothers(store, s3, proxy):
    def start_another(request):
        if request.query == "uploads" and not proxy.requests[1:]:
            other.update(s3.client.create_multipart_upload(Bucket=s3.name, Key="a"))
            at = {name: other[name] for name in ("Bucket", "Key", "UploadId")}
            s3.client.upload_part(**at, PartNumber=1, Body=SMALL)
            return "lose-reply"
        return None

    other, proxy.fault = {}, start_another
    put(store, "a", LARGE)
    rigs.wait_until(lambda: len(uploads(s3, "a")) == 1)
    assert uploads(s3, "a")[0]["UploadId"] == other["UploadId"]


def test_a_garbled_reply_is_asked_for_again(store, s3, proxy):
    def garble(response_dict, **_):
        if response_dict["body"] and next(count) % 2 == 0:
            response_dict["body"] = response_dict["body"].replace(b"</", b"<.", 1)

    count = itertools.count()
    s3.write("a", SMALL)
    s3_client._client().meta.events.register("before-parse.s3", garble)
    assert (store.stat("b"), keys(store)) == (None, ["a"])


def test_a_store_that_refuses_our_checksum_gets_md5(store, s3, proxy):
    def refuse(params, **_):  # so that the server knows no such algorithm
        if "ChecksumAlgorithm" in params:
            params["ChecksumAlgorithm"] = "UNKNOWN"

    s3_client._client().meta.events.register("provide-client-params.s3", refuse)
    proxy.fault = first(1, "flip", is_part)
    put(store, "a", LARGE)
    assert s3.read("a") == LARGE
    assert all("Content-MD5" in request.headers for request in filter(is_part, proxy.requests))


def test_a_put_needs_only_the_right_to_write(store, s3, proxy, monkeypatch):
    import botocore.session

    allowed = {"Effect": "Allow", "Action": ["s3:PutObject"], "Resource": ["arn:aws:s3:::*"]}
    login = (
        botocore.session.Session()
        .create_client("sts", endpoint_url=s3.endpoint)
        .assume_role(
            RoleArn="arn:xxx:xxx:xxx:xxxx",
            RoleSessionName="writer",
            Policy=json.dumps({"Version": "2012-10-17", "Statement": [allowed]}),
        )["Credentials"]
    )
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", login["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", login["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", login["SessionToken"])
    put(store, "a", SMALL, exclusive=True)
    put(store, "a", LARGE)
    assert s3.read("a") == LARGE
    assert all("x-amz-checksum-crc32" in part.headers for part in filter(is_part, proxy.requests))
    for action in (lambda: store.stat("a"), lambda: keys(store), lambda: store.delete("a")):
        cause, text = failure_of(action)
        assert (cause, "is denied (AccessDenied" in text) == ("permission-denied", True)


def test_a_part_that_hangs_once_is_sent_again(store, s3, proxy, monkeypatch):
    monkeypatch.setattr(s3_client, "_SILENCE_SECONDS", 2)
    proxy.fault = first(1, "hang", is_part)
    put(store, "a", LARGE)
    assert s3.read("a") == LARGE


@pytest.mark.parametrize("nbytes", [1, 78 * GIB, 79 * GIB, 5 << 40, 48 << 40])
def test_the_parts_are_the_smallest_of_which_s3_takes_enough(nbytes):
    part = s3_parts.part_bytes_for(nbytes)
    assert 5 << 20 <= part <= 5 * GIB
    assert (part - CHUNK_BYTES) * 10_000 < nbytes <= part * 10_000


def test_parts_larger_than_the_memory_allowed_are_streamed_and_sent_again(
    store, s3, proxy, monkeypatch, tmp_path
):
    monkeypatch.setattr(s3_parts, "MOST_PARTS", 2)
    with open(path := tmp_path / "sparse", "wb") as file:
        for offset in range(0, 270 << 20, 7 << 20):
            file.seek(offset)
            file.write(LARGE[: 1 << 10] + bytes([offset % 251]))
    proxy.fault = first(1, "cut", is_part)

    def added_bytes():
        before = psutil.Process().memory_info().rss
        Path("/proc/self/clear_refs").write_text("5")
        with contents_of(str(path)) as contents:
            store.put("a", contents)
        return (
            1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) - before
        )

    assert rigs.in_child(added_bytes) < 100 << 20
    assert max(request.nbytes for request in proxy.requests) == 136 << 20
    assert zlib.crc32(s3.read("a")) == zlib.crc32(path.read_bytes())


def test_many_parts_are_on_their_way_at_once(store, s3, proxy):
    together = threading.Barrier(16, timeout=60)

    def meet(request):
        if is_part(request):
            together.wait()

    proxy.fault = meet
    store.put("a", plain_file_of([LARGE[:CHUNK_BYTES]] * 16))
    assert not together.broken
    assert store.stat("a").nbytes == 16 * CHUNK_BYTES


@pytest.mark.parametrize("kind", ["s3", "plain_s3"])
def test_data_that_keeps_changing_is_sent_as_it_was_sealed(kind, request):
    store = open_store((s3 := request.getfixturevalue(kind)).url)

    class Training(CopiedPayload):
        steps = itertools.count()

        def fill(self, buffer, start, stop):
            super().fill(buffer, start, stop)
            buffer.view[0] = next(self.steps) % 256

    sealed = {}
    framer = watched(LARGE, lambda start, chunk: sealed.update({start: bytes(chunk)})).new_framer
    store.put("a", Training(len(LARGE), [(0, [LARGE])], framer))
    assert s3.read("a") == b"".join(sealed.values())


@pytest.mark.parametrize("pooled", [1, 2])
def test_a_snapshot_is_sent_as_it_was_taken(store, s3, proxy, pooled):
    class Pool(BufferPool):
        def take(self, wanted):
            return super().take(pooled)

    live = plain_file_of([LARGE])
    snapshot = Snapshot(live, Pool(Buffer))
    snapshot.take(lambda: None)

    def train_on(request):
        if is_part(request) and snapshot.detached.wait(60):
            live.sources = [bytes(len(LARGE))]
        return fault(request)

    fault, proxy.fault = first(2, "503", is_part), train_on
    store.put("a", snapshot)
    assert s3.read("a") == LARGE


def test_ctrl_c_does_not_wait_for_parts_that_hang(store, s3, proxy, monkeypatch):
    monkeypatch.setattr(s3_client, "_SILENCE_SECONDS", 1000)

    def interrupt(request):
        if "partNumber=2" in request.query:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return "hang" if is_part(request) else None

    proxy.fault = interrupt
    with pytest.raises(KeyboardInterrupt):
        put(store, "a", LARGE)
    rigs.wait_until(lambda: not uploads(s3, "a"))
    assert s3.keys() == []


def test_a_store_that_hangs_is_tried_twice(store, s3, proxy, monkeypatch):
    s3.write("a", SMALL)
    monkeypatch.setattr(s3_client, "_SILENCE_SECONDS", 0.2)
    proxy.fault = lambda request: "hang"
    cause, text = failure_of(lambda: store.stat("a"))
    assert (cause, "timed out" in text) == ("storage-lost", True)
    assert rigs.wait_until(lambda: len(proxy.requests) == 2)


def test_a_read_goes_on_where_it_was_cut(store, s3, proxy):
    s3.write("a", LARGE)
    proxy.fault = first(3, "cut", lambda request: request.method == "GET")
    assert read(store, "a") == LARGE
    assert len(LARGE) <= proxy.received_bytes < 1.2 * len(LARGE)
    connections = set(proxy.clients)
    assert (read(store, "a"), proxy.clients <= connections) == (LARGE, True)


def test_a_large_copy_goes_in_parts_inside_the_store(store, s3, proxy, monkeypatch):
    monkeypatch.setattr(s3_store, "_COPY_PART_BYTES", CHUNK_BYTES)
    s3.write("a b+?", LARGE)
    proxy.fault = first(1, "lose-reply", is_completion)
    store.copy("a b+?", "b")
    assert s3.read("b") == LARGE
    assert (len([*filter(is_part, proxy.requests)]), proxy.sent_bytes < 10_000) == (2, True)


def test_a_large_copy_works_where_parts_cannot_be_copied(plain_s3, monkeypatch):
    monkeypatch.setattr(s3_store, "_COPY_PART_BYTES", CHUNK_BYTES)
    plain_s3.write("a", LARGE)
    open_store(plain_s3.url).copy("a", "b")
    assert plain_s3.read("b") == LARGE


def test_a_sweep_takes_the_uploads_of_that_key_alone(store, s3):
    for key in ("a", "a", "ab"):
        s3.client.create_multipart_upload(Bucket=s3.name, Key=key)
    store.sweep("a")
    assert (uploads(s3, "a"), len(uploads(s3, "ab"))) == ([], 1)


def test_a_listing_has_all_pages_and_no_marks_for_folders(store, s3):
    for key in ("a", "b/", "c", "d"):
        s3.write(key, b"")
    s3_client._client().meta.events.register(
        "provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=2)
    )
    assert keys(store) == ["a", "c", "d"]


@pytest.mark.parametrize(
    ("variables", "cause", "words"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "hunter2hunter2"}, "permission-denied", "refuses the credent"),
        (
            {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""},
            "permission-denied",
            "no usable cred",
        ),
        ({"AWS_CREDENTIAL_EXPIRATION": "2020-01-01T00:00Z"}, "permission-denied", "expired"),
        ({"AWS_PROFILE": "typo"}, "permission-denied", "typo"),
        ({"AWS_SESSION_TOKEN": "hunter2\nhunter2"}, "permission-denied", "line break"),
        ({"AWS_ENDPOINT_URL": "http://me:hunter2@127.0.0.1:{port}"}, "storage-lost", "refused"),
        ({"AWS_ENDPOINT_URL": "me:hunter2@127.0.0.1"}, "bad-path", "AWS_ENDPOINT_URL"),
    ],
    ids=["wrong", "none", "expired", "profile", "pasted", "down", "endpoint"],
)
def test_each_failure_has_its_cause_and_no_secret(s3, monkeypatch, variables, cause, words):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(port=unheard.getsockname()[1]))
        store = open_store(s3.url)
        for action in (lambda: store.stat("a"), lambda: put(store, "a", LARGE)):
            found, text = failure_of(action)
            assert (found, words in text, "hunter2" in text) == (cause, True, False), text


def test_a_profile_is_used_and_its_new_keys_are_picked_up(s3, monkeypatch, tmp_path):
    def log_in(secret):
        keys = f"aws_access_key_id={servers.KEY}\naws_secret_access_key={secret}"
        (tmp_path / "config").write_text(f"[profile lab]\n{keys}\nendpoint_url={s3.endpoint}\n")

    for name in s3.variables:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    log_in("expired")
    assert s3_client._client().meta.endpoint_url == s3.endpoint
    log_in(servers.SECRET)
    put(open_store(s3.url), "a", SMALL)
    assert s3.read("a") == SMALL


def test_the_buckets_region_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIO_SITE_REGION", "eu-west-3")
    with servers.minio(tmp_path) as endpoint:
        bucket = servers.S3Bucket(endpoint)
        for name, value in bucket.variables.items():
            monkeypatch.setenv(name, value)
        store = open_store(bucket.url)
        for action in (lambda: put(store, "a", SMALL), lambda: put(store, "a", LARGE)):
            s3_client._client_for.cache_clear()
            action()
        s3_client._client_for.cache_clear()
        assert read(store, "a") == LARGE
        assert (
            bucket.client.get_bucket_location(Bucket=bucket.name)["LocationConstraint"]
            == "eu-west-3"
        )


def test_a_first_put_works_while_python_exits(s3, tmp_path):
    source = f"""
        import atexit
        from suresave.storage.pipeline import plain_file_of
        from suresave.storage.stores import open_store
        atexit.register(lambda: open_store({s3.url!r}).put("a", plain_file_of([bytes(9 << 20)])))
    """
    assert rigs.run_python(tmp_path, source).stderr == ""
    assert s3.read("a") == bytes(9 << 20)


def test_a_put_works_where_no_thread_can_start(store, s3, monkeypatch):
    monkeypatch.setattr(s3_parts, "try_to_start", lambda thread: False)
    put(store, "a", LARGE)
    assert s3.read("a") == LARGE
