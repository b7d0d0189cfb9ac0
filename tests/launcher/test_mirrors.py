"""`run --mirror`, around real processes."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch

from suresave.launcher import mirrors
from tests import hosts, rigs
from tests.mirror.machines import names_in

TRAINER = """
    import glob, os, signal, sys, time, torch
    until, ending = int(sys.argv[1]), sys.argv[2:]
    os.makedirs("out", exist_ok=True)
    start = max((torch.load(path)["step"] for path in glob.glob("out/G_*.pth")), default=0)
    print("from", start, flush=True)
    for step in range(start + 1, until + 1):
        for name in "GD":
            state = {"step": step, "model": {"a.weight": torch.randn(int(os.getenv("SIZE", 3e5)))}}
            torch.save(state, f"out/{name}_{step}.pth")
    print("saved", flush=True)
    if ending == ["kill"]:
        os.kill(os.getpid(), getattr(signal, "SIGKILL", 9))
    while ending == ["wait"]:
        time.sleep(1)
"""


def start(folder, url, *arguments, options=(), **variables):
    folder.mkdir(exist_ok=True)
    script, environment = rigs.write_script(folder, TRAINER), os.environ | variables
    options = ["run", *options, "--mirror", f"out={url}"]
    return rigs.start_suresave(*options, script, *arguments, cwd=folder, env=environment)


@pytest.mark.parametrize(
    ("option", "parts"),
    [
        ("out=s3://b/run", ("out", "s3://b/run")),
        ("runs/lr=0.1=s3://b/lr=0.1", ("runs/lr=0.1", "s3://b/lr=0.1")),
        ("lr=0.1=/mnt/lr=0.1", ("lr=0.1", "/mnt/lr=0.1")),
        (r"C:\my runs=G:\My Drive\a", (r"C:\my runs", r"G:\My Drive\a")),
        (" out = backup", ("out", "backup")),
        ("~/out=az://c?sig=a", (os.path.expanduser("~/out"), "az://c?sig=a")),
    ],
)
def test_option_as_users_type_it(option, parts):
    assert mirrors._split(option) == parts


@pytest.mark.parametrize(
    "options",
    [["s3://key:SECRET@b"], ["az://c?sig=SECRET"], ["=x"], ["out="], ["a=b=c"], ["a=m", "b=m/b"]],
)
def test_option_that_cannot_work_is_refused_without_its_secret(options):
    with pytest.raises(ValueError, match=r"--mirror takes|overlap") as caught:
        mirrors.Mirrors(options)
    assert "SECRET" not in str(caught.value)


def test_trainer_is_not_started_without_its_mirror(tmp_path):
    result = rigs.finish(start(tmp_path, tmp_path / "drive" / "run", 1))
    assert (result.returncode, result.stdout) == (1, "")
    assert "Cannot use the mirror" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--background"]])
def test_upload_outlives_the_trainer_and_keep_outlives_the_machine(tmp_path, flags):
    url, options = tmp_path / "mirror", ["--resume", "--keep=G_*.pth=2", "--keep=D_*.pth=2", *flags]
    result = rigs.finish(start(tmp_path / "a", url, 3, "kill", options=options))
    assert result.returncode != 0
    assert names_in(url) == ["D_2.pth", "D_3.pth", "G_2.pth", "G_3.pth"], result.stderr
    result = rigs.finish(start(tmp_path / "b", url, 6, options=options))
    assert (result.returncode, result.stdout.split()[:2]) == (0, ["from", "3"])
    assert (
        names_in(url)
        == names_in(tmp_path / "b/out")
        == ["D_5.pth", "D_6.pth", "G_5.pth", "G_6.pth"]
    )


@pytest.mark.slow
def test_saves_outside_the_folder_are_pointed_out(tmp_path):
    script = rigs.write_script(tmp_path, TRAINER)
    launcher = rigs.start_suresave("run", "--mirror", "output=m", script, 1, cwd=tmp_path)
    assert rigs.finish(launcher).stderr.count("is not mirrored, as it lies outside") == 1


def hold_up_checkpoints(proxy):
    reached, let_go = threading.Event(), threading.Event()

    def fault(request):
        if request.method == "PUT" and ".pth" in request.path:
            reached.set()
            let_go.wait()

    proxy.fault = fault
    return reached, let_go


@pytest.mark.stores
@pytest.mark.parametrize("signals", [1, 2])
def test_request_to_stop_waits_for_the_upload_and_a_second_does_not(s3, proxy, tmp_path, signals):
    _, let_go = hold_up_checkpoints(proxy)
    launcher = start(tmp_path, s3.url, 2, "wait")
    try:
        rigs.read_until(launcher.stdout, "saved")
        launcher.send_signal(signal.SIGTERM)
        rigs.read_until(launcher.stderr, "Uploading G_")
        launcher.send_signal(signal.SIGTERM) if signals == 2 else let_go.set()
        result = rigs.finish(launcher)
    finally:
        let_go.set()
    assert (result.returncode, "NOT mirrored" in result.stderr) == (-signal.SIGTERM, signals == 2)
    if signals == 1:
        assert torch.load(io.BytesIO(s3.read("D_2.pth")))["step"] == 2


@pytest.mark.stores
def test_unfinished_upload_of_a_dead_machine_is_swept(s3, proxy, tmp_path):
    reached, let_go = hold_up_checkpoints(proxy)
    launcher = start(tmp_path / "a", s3.url, 1, "wait", SIZE="6000000")

    def unfinished():
        found = s3.client.list_multipart_uploads(Bucket=s3.name, Prefix="G_1.pth")
        return len(found.get("Uploads", []))

    try:
        assert reached.wait(120)
    finally:
        for process in [*psutil.Process(launcher.pid).children(recursive=True), launcher]:
            process.kill()
        rigs.finish(launcher)
        let_go.set()
    assert unfinished() == 1
    result = rigs.finish(
        rigs.start_suresave("run", "--mirror", f"b={s3.url}", "--", "true", cwd=tmp_path)
    )
    assert (result.returncode, unfinished()) == (0, 0)


@pytest.mark.stores
@pytest.mark.parametrize("wrong", ["bucket", "key", "address"])
def test_store_that_refuses_stops_the_start_and_no_secret_is_told(s3, tmp_path, wrong):
    variables = {"XDG_STATE_HOME": str(tmp_path / "state")}
    variables |= {"AWS_SECRET_ACCESS_KEY": "wrong-secret"} if wrong == "key" else {}
    variables |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"} if wrong == "address" else {}
    result = rigs.finish(start(tmp_path, s3.url + "x" * (wrong == "bucket"), 1, **variables))
    [journal] = (tmp_path / "state").rglob("*.jsonl")
    cause = {"bucket": "bad-path", "key": "permission-denied", "address": "storage-lost"}[wrong]
    assert (result.returncode, result.stdout) == (1, "")
    assert json.loads(journal.read_text().splitlines()[-1])["cause"] == cause
    secret = (os.environ | variables)["AWS_SECRET_ACCESS_KEY"]
    assert secret not in result.stderr + journal.read_text()


RANKS = """
    import glob, os, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    os.makedirs("out/step_1", exist_ok=True)
    print("found", len(glob.glob("out/step_1/*")), flush=True)
    dist.barrier()
    torch.save({"step": 1}, f"out/step_1/model_rank{dist.get_rank()}.pt")
    dist.barrier()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs namespaces")
def test_hosts_that_share_a_disk_share_the_mirror_and_others_are_refused(tmp_path):
    script, url = rigs.write_script(tmp_path, RANKS), tmp_path / "mirror"

    def run(both, folders):
        launchers = []
        for host, folder in zip(both, folders, strict=True):
            folder.mkdir(exist_ok=True)
            variables = {"RANK": str(host.number), "WORLD_SIZE": "2", "MASTER_PORT": "29500"}
            variables |= host.variables | {"MASTER_ADDR": hosts.ADDRESSES[0]}
            command = [*host.enter, f"--wd={folder}", sys.executable, "-m", "suresave", "run"]
            command += ["--grace", "1", "--mirror", f"out={url}", script]
            options = {"stdout": -1, "stderr": -1, "text": True, "env": os.environ | variables}
            launchers.append(subprocess.Popen(command, **options))
        return [rigs.finish(launcher) for launcher in launchers]

    with hosts.two_hosts(tmp_path) as both:
        results = run(both, [tmp_path / "a"] * 2)
        assert [each.returncode for each in results] == [0, 0], results
        assert names_in(url / "step_1") == ["model_rank0.pt", "model_rank1.pt"]
        shutil.rmtree(tmp_path / "a")
        results = run(both, [tmp_path / "a"] * 2)
        assert [each.stdout for each in results] == ["found 2\n"] * 2
        assert sum(each.stderr.count("Restored") for each in results) == 1
        results = run(both, [tmp_path / "b", tmp_path / "c"])
        assert all(each.returncode for each in results)
        assert any("do not share that folder" in each.stderr for each in results)
