"""`save`, `save_async` and `load` with a URL."""

import io
import itertools
import json
import os
import socket
import threading
import zipfile

import pytest
import safetensors.torch
import torch

import suresave
from suresave.storage import background, urls
from tests import rigs, servers
from tests.diagnosis import logs
from tests.repair.samples import (
    by_suresave,
    flipped,
    record_ranges,
    repacked,
    run,
    run_json,
    saved,
    saved_legacy,
)
from tests.states import assert_same, value_in, weights

stores = pytest.mark.stores


@pytest.fixture(autouse=True)
def _small_ranges_and_no_pauses(monkeypatch):
    monkeypatch.setattr(urls, "RANGE_BYTES", 2 << 20)
    monkeypatch.setattr(
        "suresave.storage.retries.Backoff.pause", lambda self: next(self._pauses, None) is not None
    )


def mixed():
    """Large and small neighbours, one tensor of several ranges, and the odd ones."""
    state = {"huge": torch.rand(2_000_000), "empty": torch.ones(0), "flags": torch.rand(7) > 0.5}
    for index in range(3):
        state |= {f"w{index}": torch.rand(300_001), f"b{index}": torch.rand(5).double()}
    return state


def is_part(request):
    return request.method == "PUT"


def is_read(request):
    return request.method == "GET"


def failure_of(action):
    with pytest.raises(suresave.CheckpointError) as caught:
        action()
    return caught.value


def test_a_file_url_is_a_path(tmp_path):
    path = tmp_path / "a b.pt"
    suresave.save_async(weights(1, 3), path.as_uri())
    assert suresave.load(path.as_uri())["weight"][0] == value_in(path) == 3
    assert run("verify", tmp_path.as_uri()).stdout.split(None, 1) == ["ok", f"{path.resolve()}\n"]


def test_what_takes_no_url_says_what_to_do_and_shows_no_secret(tmp_path):
    url, path = "s3://me:hunter2@bucket/a.pt", tmp_path / "a.pt"
    suresave.save(1, path)
    texts = [
        str(failure_of(lambda: suresave.save(1, path, rescue_dir=url))),
        run("salvage", url, "-o", tmp_path / "b.pt").stderr,
        run("salvage", path, "-o", url).stderr,
        run("salvage", path, "-o", tmp_path / "b.pt", "--fill-from", url).stderr,
        run("export", url, "-o", tmp_path / "b.pt").stderr,
        run("export", path, "-o", url).stderr,
    ]
    for text in texts:
        assert "s3://bucket/a.pt: URLs are not supported here.\nUse a local" in text
    with pytest.raises(ValueError, match="mmap=True needs a path, not a URL"):
        suresave.load(url, mmap=True)


@stores
@pytest.mark.parametrize("server", ["s3", "azure"])
def test_a_save_is_the_same_file_and_touches_no_disk(request, server, tmp_path, monkeypatch):
    bucket = request.getfixturevalue(server)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    state, url = mixed(), f"{bucket.url}/run 1/après.pt"
    state["view"] = state["huge"][5:9]
    report = suresave.save(state, url)
    data = bucket.read("run 1/après.pt")
    assert (report.path, report.nbytes, bucket.keys()) == (url, len(data), ["run 1/après.pt"])
    assert data == by_suresave(state)
    assert_same(torch.load(io.BytesIO(data)), state)
    assert_same(loaded := suresave.load(url), state)
    assert loaded["view"].data_ptr() == loaded["huge"][5:].data_ptr()
    assert all(tensor.data_ptr() % 64 == 0 for key, tensor in loaded.items() if key != "view")
    assert not os.listdir(tmp_path)


@stores
def test_a_failed_save_leaves_the_old_object_and_a_rescue_copy(s3, proxy, tmp_path):
    s3.write("a.pt", b"old")
    proxy.fault = lambda request: "503" if "partNumber=2" in request.query else None
    url = f"{s3.url}/a.pt"
    error = failure_of(lambda: suresave.save(weights(20, 2), url, rescue_dir=tmp_path))
    [copy] = tmp_path.iterdir()
    assert (error.cause, s3.read("a.pt"), value_in(copy)) == ("storage-lost", b"old", 2)
    assert str(error).startswith(f"Cannot save {url}: ")
    assert f"A whole copy is at {copy}." in str(error)


@stores
def test_an_unpicklable_value_shows_before_any_request(s3, proxy):
    state, url = {"w": torch.ones(2), "lock": threading.Lock()}, f"{s3.url}/a.pt"
    assert failure_of(lambda: suresave.save_async(state, url)).cause == "unpicklable"
    assert not proxy.requests
    with pytest.warns(UserWarning, match="lock"):
        assert suresave.save(state, url, unpicklable="drop").dropped == ["lock"]
    assert suresave.load(url)["lock"] is None


@stores
def test_background_saves_take_turns_and_a_load_waits_for_them(s3, proxy, monkeypatch):
    may_go, waits = threading.Event(), background.wait_for_jobs
    proxy.fault = lambda request: may_go.wait(60) and None
    state, url = weights(1, 1), f"{s3.url}/a.pt"
    first = suresave.save_async(state, url)
    rigs.wait_until(lambda: proxy.requests)
    proxy.fault = None  # so a second upload would overtake the first
    state["weight"].fill_(2)
    second = suresave.save_async(state, url.replace("s3://", "s3a://"))
    state["weight"].fill_(3)
    assert not second.done()
    monkeypatch.setattr(background, "wait_for_jobs", lambda path: may_go.set() or waits(path))
    assert suresave.load(url)["weight"].unique().tolist() == [2]
    assert first.result(0).path == url
    assert torch.load(io.BytesIO(s3.read("a.pt")))["weight"][0] == 2


@stores
def test_saves_under_run_outlast_the_exit_and_leave_no_secret(s3, azure, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    url = s3.url.replace("://", f"://{servers.KEY}:{servers.SECRET}@")
    source = f"""
        import threading, torch, suresave
        from suresave import saving
        from tests.rigs import wait_until

        try:
            suresave.save(1, "{url}-absent/a.pt")
        except suresave.CheckpointError as error:
            print(error)
        def late(*arguments, write=saving.write_file):
            wait_until(lambda: threading._SHUTTING_DOWN)
            return write(*arguments)

        saving.write_file = late
        for url in ("{s3.url}", "{azure.url}"):
            suresave.save_async(torch.ones(5_000_000), url + "/a.pt")
    """
    monkeypatch.setenv("PYTHONPATH", str(rigs.ROOT))
    result = rigs.run_protected(tmp_path, source)
    for bucket in (s3, azure):
        assert torch.load(io.BytesIO(bucket.read("a.pt"))).sum() == 5_000_000
    assert "2 saves protected" in result.stderr
    [journal] = (path.read_text() for path in tmp_path.glob("state/suresave/runs/*"))
    kinds = [json.loads(line)["kind"] for line in journal.splitlines()]
    assert kinds.count("saved") == 2
    assert "Cannot save s3://" in result.stdout
    assert servers.SECRET not in journal + result.stdout + result.stderr


FORMATS = {
    "stock": saved,
    "legacy": saved_legacy,
    "safetensors": safetensors.torch.save,
    "misaligned": lambda state: repacked(saved(state)),
    "deflated": lambda state: repacked(saved(state), compression=zipfile.ZIP_DEFLATED),
}


@stores
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_loads_and_is_fetched_about_once(s3, proxy, name):
    state = mixed()
    s3.write("a", data := FORMATS[name](state))
    loaded = suresave.load(f"{s3.url}/a")
    assert_same({key: loaded[key] for key in state}, state)
    assert proxy.received_bytes < 1.1 * len(data)
    assert suresave.load(f"{s3.url}/a", "meta")["w0"].is_meta
    s3.write("a", data[:-100])
    error = failure_of(lambda: suresave.load(f"{s3.url}/a"))
    assert error.cause == ("corrupt-file" if name == "safetensors" else "truncated-file")


@stores
def test_small_tensors_share_requests_which_go_in_parallel(s3, proxy):
    state = [torch.rand(300_000 if index % 200 == 0 else 500) for index in range(2000)]
    s3.write("a.pt", data := saved(state))
    together = threading.Barrier(3)

    def meet(request):
        if is_read(request) and length_of(request) > 1 << 20 and next(count) < 3:
            together.wait(60)

    count, proxy.fault = itertools.count(), meet
    assert_same(suresave.load(f"{s3.url}/a.pt"), state)
    assert not together.broken
    assert len(proxy.requests) < len(data) / urls.RANGE_BYTES + 10


@stores
def test_a_load_reads_further_ahead_only_while_its_tensors_stay_on_the_host(s3, proxy, monkeypatch):
    monkeypatch.setattr("suresave.tensors.prefetch._AHEAD_BYTES", 4 << 20)
    s3.write("a.pt", saved([torch.rand(1 << 19) for _ in range(12)]))  # one range each

    def asked_for():
        return sum(is_read(each) and length_of(each) > 1 << 20 for each in list(proxy.requests))

    def leave(storage, location):
        assert asked_for() <= next(taken) + 1
        return storage.clone()

    def stay(storage, location):
        if next(taken) == 2:
            rigs.wait_until(lambda: asked_for() == 9)
        return storage

    for move in (leave, stay):
        taken = itertools.count(1)
        proxy.requests.clear()
        assert len(suresave.load(f"{s3.url}/a.pt", move)) == 12


def length_of(request):
    first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
    return last + 1 - first


@stores
def test_a_bit_that_flips_in_any_reply_is_not_taken_for_damage(s3, proxy):
    state = mixed() | {"small": [torch.ones(1) for _ in range(1200)]}  # a large directory
    s3.write("a.pt", saved(state))
    url = f"{s3.url}/a.pt"
    suresave.load(url)
    for unlucky in range(sum(map(is_read, proxy.requests))):
        count = itertools.count(-unlucky)
        proxy.fault = lambda r, count=count: "flip" if is_read(r) and not next(count) else None
        loaded = suresave.load(url)
        assert all(torch.equal(loaded[key], state[key]) for key in state if key != "small")
        assert torch.cat(loaded["small"]).eq(1).all()


@stores
def test_a_flip_in_the_data_costs_only_that_tensor_again(s3, proxy):
    state = [torch.rand(600_000) for _ in range(8)]
    s3.write("a.pt", data := saved(state))
    count = itertools.count()
    proxy.fault = lambda r: (
        "flip" if is_read(r) and length_of(r) > 1e6 and next(count) == 5 else None
    )
    assert_same(suresave.load(f"{s3.url}/a.pt"), state)
    assert 1.1 * len(data) < proxy.received_bytes < 1.2 * len(data)


@stores
def test_real_damage_is_named(s3):
    data = saved(mixed())
    s3.write("a.pt", flipped(data, record_ranges(data)["data/3"][9]))
    error = failure_of(lambda: suresave.load(f"{s3.url}/a.pt"))
    assert error.cause == "corrupt-file"
    assert "data of w0 (record data/3) fails its checksum" in str(error)
    assert suresave.load(f"{s3.url}/a.pt", verify=False).keys() == mixed().keys()


@stores
@pytest.mark.parametrize("write", [saved, safetensors.torch.save])
def test_an_object_that_is_replaced_during_a_load_is_never_mixed(s3, proxy, write):
    count, values, lock = itertools.count(), itertools.count(2), threading.Lock()
    s3.write("a", write(weights(10, 1)))

    def replace(request, when):
        with lock:
            if is_read(request) and length_of(request) > 5e5 and when(next(count)):
                s3.write("a", write(weights(10, next(values))))

    proxy.fault = lambda request: replace(request, lambda number: number == 2)
    assert suresave.load(f"{s3.url}/a", verify=False)["weight"].unique().tolist() == [2]
    proxy.fault = lambda request: replace(request, lambda number: True)
    assert failure_of(lambda: suresave.load(f"{s3.url}/a")).cause == "file-locked"


@stores
@pytest.mark.parametrize(
    ("trouble", "cause", "words"),
    [
        ("denied", "permission-denied", "credentials"),
        ("no bucket", "bad-path", "bucket"),
        ("no key", "bad-path", "no object"),
        ("unreachable", "storage-lost", "cannot be reached"),
    ],
)
def test_each_failure_gets_its_cause_everywhere(s3, monkeypatch, trouble, cause, words):
    url = f"{s3.url}{'-absent' * (trouble == 'no bucket')}/a.pt"
    if trouble == "denied":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    if trouble == "unreachable":
        with socket.create_server(("127.0.0.1", 0)) as closed:
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
    actions = [lambda: suresave.load(url)]
    if trouble != "no key":
        actions += [lambda: suresave.save(1, url), lambda: suresave.save_async(1, url).result()]
    for action in actions:
        error, log = failure_of(action), logs.caused(action)
        assert (error.cause, logs.verdict(log)) == (cause, f"certain {cause}")
        assert isinstance(error, FileNotFoundError) == (trouble == "no key")
        assert words in str(error)
        assert "hunter2" not in log
        assert any(word in logs.advice(log) for word in ("bucket", "store's"))
    code, [verdict] = run_json("verify", url)
    assert (code, verdict["status"], verdict["cause"]) == (1, "unreadable", cause)
    inspected = run("inspect", url)
    assert inspected.exit_code == 1
    assert words in inspected.stderr
    assert logs.causes(inspected.stderr) == [cause]
