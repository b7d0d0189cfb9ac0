"""Flat memory, and saves in a starved process."""

import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import suresave
from suresave.storage import memory
from suresave.storage.os import cgroups
from tests import rigs
from tests.rigs import MB, linux_only
from tests.states import value_in, weights


def _status_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@linux_only
def test_a_blocking_save_adds_at_most_64_mib(tmp_path):
    state, save = weights(500), suresave.save

    def added_bytes():
        Path("/proc/self/clear_refs").write_text("5")
        before = _status_bytes("VmRSS")
        save(state, tmp_path / "a.pt")
        return _status_bytes("VmHWM") - before

    assert 0 < rigs.in_child(added_bytes) <= 64 << 20


@linux_only
def test_saves_succeed_with_60_mb_of_address_space_where_a_bytesio_fails(tmp_path):
    result = rigs.run_python(
        tmp_path,
        f"""
        import io, sys, torch, suresave
        sys.path.append({str(rigs.ROOT)!r})
        from tests.rigs import cap_address_space
        state = {{"weight": torch.full((40_000_000,), 4.0)}}
        cap_address_space(60_000_000)
        suresave.save(state, "a.pt")
        suresave.save_async(state, "b.pt").result()
        try:
            torch.save(state, io.BytesIO())
        except (MemoryError, RuntimeError):
            print("the control failed")
        """,
    )
    assert "the control failed" in result.stdout
    assert value_in(tmp_path / "a.pt") == value_in(tmp_path / "b.pt") == 4


@linux_only
def test_a_large_array_is_saved_with_60_mb_of_address_space(tmp_path):
    state, save = {"buffer": np.ones(10_000_000)}, suresave.save

    def starved():
        rigs.cap_address_space(60 * MB)
        return save(state, tmp_path / "a.pt").nbytes

    assert rigs.in_child(starved) == (tmp_path / "a.pt").stat().st_size > 80 * MB


@linux_only
def test_running_out_of_memory_while_pickling_is_named(tmp_path):
    state, save = {"log": "a" * 160 * MB}, suresave.save

    def starved():
        rigs.cap_address_space(60 * MB)
        with pytest.raises(MemoryError, match="free some memory") as error:
            save(state, tmp_path / "a.pt", unpicklable="drop")
        return error.value.cause

    assert rigs.in_child(starved) == "host-memory"


def test_everything_works_where_no_thread_can_start(tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    suresave.save(weights(30, 1), tmp_path / "a.pt")
    assert suresave.save_async(weights(30, 2), tmp_path / "b.pt").done()
    assert (value_in(tmp_path / "a.pt"), value_in(tmp_path / "b.pt")) == (1, 2)
    assert torch.equal(suresave.load(tmp_path / "b.pt")["weight"], weights(30, 2)["weight"])


def test_a_background_save_stays_inside_its_cgroup(tmp_path):
    save_async = suresave.save_async

    def under_the_limit():
        members.write_text(str(os.getpid()))
        state = weights(400, 1)  # a whole copy would not fit beside it
        free = memory.free_bytes()
        pending = save_async(state, tmp_path / "a.pt")
        state["weight"].fill_(2)
        pending.result()
        return free

    with rigs.memory_cgroup(650 * MB) as members:
        assert 100 * MB < rigs.in_child(under_the_limit) < 260 * MB
    assert value_in(tmp_path / "a.pt") == 1


@rigs.posix_only
def test_the_tightest_cgroup_v2_ancestor_counts_and_its_cache_is_free(tmp_path):
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    (tmp_path / "mountinfo").write_text(
        f"30 23 0:26 / {tmp_path} rw shared:4 - cgroup2 cgroup2 rw\n"
    )
    stat = "anon 1\ninactive_file 100\nactive_file 200"
    for group, limit in (("job", "1000"), ("job/step", "max")):
        (tmp_path / group).mkdir()
        files = {"max": limit, "high": "max", "current": "900", "stat": stat}
        for name, text in files.items():
            (tmp_path / group / f"memory.{name}").write_text(text + "\n")
    assert cgroups.free_bytes(tmp_path) == 400
