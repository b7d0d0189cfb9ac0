"""The round trip, with the CPU standing in for a device that is wrong, busy or distrusted."""

import os
import time
from types import SimpleNamespace

import pytest
import torch

import suresave
from suresave.checkup import device_checks, findings, supervision
from suresave.tensors import devices
from tests import rigs
from tests.checkup.checkups import put_on_path


@pytest.mark.parametrize("call", ["save", "save_async"])
def test_one_wrong_byte_fails(call, tmp_path, monkeypatch):
    save = getattr(suresave, call)

    def save_wrongly(state, path):
        large = state["large"].clone()
        large[-1] ^= 1
        return save(state | {"large": large}, path)

    monkeypatch.setattr(suresave, call, save_wrongly)
    finding = device_checks._round_trip("cpu", str(tmp_path))
    assert (finding.status, f"`{call}`" in finding.summary) == ("failed", True)


def test_a_small_temporary_folder_is_not_written_to(small_disk):
    assert device_checks._round_trip("cpu", str(disk := small_disk(5))).status == "ok"
    assert os.listdir(disk) == []


def test_a_device_that_fell_back_to_the_plain_way_is_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "distrusted", lambda: {torch.device("cpu"): "its bytes differed"})
    finding = device_checks._round_trip("cpu", str(tmp_path))
    assert (finding.status, "its bytes differed" in finding.summary) == ("limit", True)


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("CUDA out of memory. Tried to allocate 34.00 MiB.", "not-tried"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "not-tried"),
        ("MPS backend out of memory (MPS allocated: 9.0 GB)", "not-tried"),
        ("CUDA error: uncorrectable ECC error encountered", "failed"),
    ],
)
def test_a_busy_device_is_not_broken_and_shows_no_promise(message, status, tmp_path, monkeypatch):
    def refuse(device):
        raise RuntimeError(message)

    monkeypatch.setattr(device_checks, "_state_on", refuse)
    finding = device_checks._round_trip("cpu", str(tmp_path))
    assert finding.status == status
    checks = [
        findings.Check("machine", "cpu", findings.Finding("ok", "")),
        findings.Check("machine", "cuda:0", finding),
    ]
    assert findings.Verdict("no-lock-in", "not-shown", ["cuda:0"]) in findings.verdicts(checks)


@rigs.posix_only
@pytest.mark.parametrize("properties", [{"uuid": "bbb"}, {}])
def test_a_gpu_that_a_job_has_nearly_filled_is_not_touched(properties, tmp_path, monkeypatch):
    smi = tmp_path / "nvidia-smi"
    smi.write_text("#!/bin/sh\necho 'GPU-aaa, 80000'; echo 'GPU-bbb, 900'")
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(**properties)
    )
    monkeypatch.setattr(device_checks, "_state_on", lambda _: pytest.fail("it was touched"))
    device_checks._free_bytes_by_uuid.cache_clear()
    finding = device_checks._round_trip("cuda:1", str(tmp_path))
    device_checks._free_bytes_by_uuid.cache_clear()
    assert (finding.status, "944 MB" in finding.summary) == ("not-tried", True)


def test_a_device_that_fails_or_crashes_spoils_no_other_and_a_hung_one_fails(tmp_path, monkeypatch):
    source = """
        import os, time
        from suresave.checkup import device_checks
        from suresave.checkup.findings import Finding

        tried = []

        def find_devices(names):
            names += ["wrong", "crashing", "sound", "hung", "last"]
            return Finding("ok", "")

        def round_trip(name, folder):
            tried.append(name)
            if name == "crashing":
                os._exit(3)
            if name == "hung":
                open(folder + "/hung", "w").close()
                time.sleep(600)
            return Finding("failed" if "wrong" in tried else "ok", "")

        device_checks._find_devices, device_checks._round_trip = find_devices, round_trip
        run = device_checks._try_all
        """
    put_on_path(monkeypatch, tmp_path, gpus=source)
    monkeypatch.setattr(supervision, "_HUNG_SECONDS", 0)
    order = supervision.Order("gpus:run", str(tmp_path), "cpu", "")
    supervisor = supervision.Supervisor(order, (tmp_path / "hung").exists)
    supervisor.run(time.monotonic() + 250)
    assert {name: finding.status for name, finding in supervisor.findings.items()} == {
        **dict.fromkeys(["cpu", "devices", "sound"], "ok"),
        **dict.fromkeys(["wrong", "crashing", "hung"], "failed"),
        "last": "timed-out",
    }
