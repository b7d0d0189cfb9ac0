"""`verify` and `inspect` say of a URL what they say of the same files on a disk."""

import itertools
import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import suresave
from tests.cli.test_verify import WITHOUT_TORCH
from tests.repair import shards
from tests.repair.samples import flipped, record_ranges, run, run_json, saved, saved_legacy
from tests.repair.test_verification_of_folders import SHARDS, TORCH, TRAINER, make

pytestmark = pytest.mark.stores


def is_read(request):
    return request.headers.get("Range") not in (None, "bytes=0-0")  # which asks if it is there


def upload(folder, bucket):
    for path in folder.rglob("*"):
        if path.is_file():
            bucket.write(f"out/{path.relative_to(folder).as_posix()}", path.read_bytes())
    return f"{bucket.url}/out"


def assert_alike(command, folder, url, *names):
    for name in names:
        local, remote = run(command, f"{folder}{name}"), run(command, f"{url}{name}")
        assert remote.stdout == local.stdout.replace(str(folder), url)
        assert (remote.exit_code, remote.stderr) == (local.exit_code, "")


@pytest.fixture
def output(tmp_path):
    data, state = saved({"w": torch.rand(400_000), "b": torch.ones(3)}), {"w": torch.ones(4, 4)}
    files = {
        "whole.pt": data,
        "no-suffix": data,
        "flipped.pt": flipped(data, record_ranges(data)["data/0"][7]),
        "cut.pt": data[:900_000],
        "legacy.pt": saved_legacy(state),
        "empty.pt": b"",
        "notes.txt": b"words",
    }
    make(tmp_path, files)
    make(tmp_path / ".suresave", {"kept.pt": TORCH[:-9]})
    make(tmp_path / "checkpoint-5", TRAINER)
    make(tmp_path / "checkpoint-10", TRAINER, without=[SHARDS[1]])
    make(tmp_path / "checkpoint-15", {"model.safetensors": TRAINER[SHARDS[0]]})
    for name in ("dcp", "dcp-flipped", "dcp-lacking"):
        shards.save_alone(state | {"epoch": 3}, tmp_path / name)
    shards.flip_in_shard(tmp_path / "dcp-flipped", "w")
    (tmp_path / "dcp-lacking/__0_0.distcp").unlink()
    return tmp_path


@pytest.mark.parametrize("server", ["s3", "azure"])
def test_files_and_folders_get_the_verdicts_that_they_get_on_a_disk(request, server, output):
    url = upload(output, request.getfixturevalue(server))
    statuses = {verdict["status"] for verdict in run_json("verify", url)[1]}
    assert statuses == {"ok", "unverified", "damaged"}
    assert_alike("verify", output, url, "", "/flipped.pt", "/checkpoint-10", "/dcp")
    names = "/whole.pt", "/cut.pt", "/legacy.pt", f"/checkpoint-5/{SHARDS[0]}", "/dcp"
    assert_alike("inspect", output, url, *names, "/dcp-lacking")


def test_a_checkpointers_shards_are_read(s3, tmp_path):
    shards.on_ranks(2, tmp_path, lambda folder: shards.Trainer(sharded=True).run(folder / "run", 1))
    url = upload(tmp_path / "run", s3)
    assert [(v["format"], v["status"]) for v in run_json("verify", url)[1]] == [("sharded", "ok")]
    assert_alike("inspect", tmp_path / "run", url, "/step-00000001")


def test_a_bucket_a_closing_slash_and_a_consoles_folder_marks_do_no_harm(s3):
    for key, data in {"out/": b"", "out/empty/": b"", "out/a.pt": TORCH, "outer.pt": TORCH}.items():
        s3.write(key, data)
    found = {end: [v["path"] for v in run_json("verify", s3.url + end)[1]] for end in ("", "/out/")}
    inner = f"{s3.url}/out/a.pt"
    assert found == {"": [f"{s3.url}/outer.pt", inner], "/out/": [inner]}


def test_inspect_refuses_a_runs_folder_and_names_what_it_takes(s3):
    s3.write("out/checkpoint-5/optimizer.pt", TORCH)
    result = run("inspect", f"{s3.url}/out")
    assert result.exit_code == 1
    assert "Name a checkpoint in it: checkpoint-5/optimizer.pt." in result.stderr


@pytest.mark.parametrize("write", [saved, safetensors.torch.save])
def test_inspect_fetches_only_metadata(s3, proxy, write):
    s3.write("a", data := write({f"t{index}": torch.ones(50_000) for index in range(200)}))
    code, found = run_json("inspect", f"{s3.url}/a")
    assert (code, len(found["tensors"]), found["nbytes"]) == (0, 200, len(data))
    assert proxy.received_bytes < len(data) / 100
    assert len(proxy.requests) < 8


def test_a_bit_that_flips_in_any_reply_is_not_taken_for_damage(s3, proxy, tmp_path):
    state = [torch.rand(300_000), *(torch.ones(1) for _ in range(1200))]
    url = upload(make(tmp_path, {"a.pt": saved(state), "config.json": b"{}"}), s3)
    s3.write("out/pytorch_model.bin", TORCH)
    for command, target in (("verify", url), ("inspect", f"{url}/a.pt")):
        proxy.fault, proxy.requests = None, []
        expected = run_json(command, target)
        assert expected[0] == 0
        for unlucky in range(sum(is_read(request) for request in proxy.requests)):
            count = itertools.count(-unlucky)
            proxy.fault = lambda r, n=count: "flip" if is_read(r) and not next(n) else None
            assert run_json(command, target) == expected


def test_an_outage_in_mid_file_is_no_damage(s3, proxy, monkeypatch):
    monkeypatch.setattr("suresave.storage.retries.Backoff.pause", lambda self: False)
    suresave.save(torch.ones(5_000_000), url := f"{s3.url}/a.pt")
    proxy.fault = lambda r: "503" if f"={8 << 20}-" in r.headers.get("Range", "") else None
    [verdict] = run_json("verify", url)[1]
    assert (verdict["status"], verdict["cause"]) == ("unreadable", "storage-lost")
    assert "disk" not in verdict["problems"][0]


@pytest.mark.parametrize("command", ["verify", "inspect"])
def test_neither_needs_torch(s3, command):
    s3.write("a.pt", TORCH)
    arguments = [sys.executable, "-c", WITHOUT_TORCH, command, "--json", f"{s3.url}/a.pt"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert '"format": "zip"' in json.dumps(json.loads(result.stdout.splitlines()[0]))
