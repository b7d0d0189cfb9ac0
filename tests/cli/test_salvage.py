import os
import signal
import subprocess
import sys
import zipfile

import pytest
import torch

from suresave.formats import limits
from tests import rigs
from tests.repair.samples import (
    assert_salvaged,
    needs_records_in_order,
    record_ranges,
    run,
    run_json,
    saved,
    tensor_keys,
    training_state,
    write,
)

# Saves a state twice. Part of the way in, the first save gets SIGINT and the second SIGKILL.
SIGNALLED_SAVE = """
import io, os, signal, sys, torch

class Signalling(io.FileIO):
    def write(self, data):
        count = super().write(data)
        if self.tell() > 100_000:
            os.kill(os.getpid(), signal.SIGKILL)
        return count

def interrupt_soon(frame, event, arg):
    if event == "c_return" and os.path.getsize(sys.argv[3]) > 100_000:
        sys.setprofile(None)
        signal.raise_signal(signal.SIGINT)

state = torch.load(sys.argv[1])
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    open(sys.argv[3], "w").close()
    sys.setprofile(interrupt_soon)
    torch.save(state, sys.argv[3])
except KeyboardInterrupt:
    torch.save(state, Signalling(sys.argv[2], "w"))
"""
PEAK_MEMORY = """
import atexit, re, sys
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
from suresave.cli import main
main()
"""


def assert_partly_recovered(state, path, output):
    before = path.read_bytes()
    assert run_json("verify", path)[1][0]["cause"] == "truncated-file"
    code, result = run_json("salvage", path, "-o", output)
    assert (code, result["filled"]) == (3, [])
    assert result["recovered"] and result["lost"]
    assert result["recovered"] + result["lost"] == tensor_keys(state)
    assert_salvaged(state, torch.load(output, weights_only=True), result["lost"])
    assert path.read_bytes() == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@needs_records_in_order
def test_the_files_that_ctrl_c_and_sigkill_leave_are_salvaged(tmp_path):
    state = training_state(width=3000)
    whole, killed, interrupted = (tmp_path / name for name in ("whole", "killed", "interrupted"))
    torch.save(state, whole)
    child = subprocess.run(
        [sys.executable, "-c", SIGNALLED_SAVE, whole, killed, interrupted], check=False
    )
    assert child.returncode == -signal.SIGKILL
    assert zipfile.ZipFile(interrupted).testzip() is None
    assert not zipfile.is_zipfile(killed)
    for path in (killed, interrupted):
        assert_partly_recovered(state, path, tmp_path / "out.pt")


@needs_records_in_order
def test_the_file_that_a_full_disk_leaves_is_salvaged_to_another_disk(tmp_path, small_disk):
    state = training_state(width=50_000)
    path = small_disk(2) / "last.pt"
    with pytest.raises(RuntimeError):
        torch.save(state, path)
    refused = run("salvage", path, "-o", path.with_name("out.pt"))
    assert refused.exit_code == 1
    assert "the disk is full" in refused.stderr
    assert os.listdir(path.parent) == ["last.pt"]
    assert_partly_recovered(state, path, tmp_path / "out.pt")


@pytest.mark.parametrize(
    ("first_lost", "fill", "told"),
    [
        (4, False, "All weights recovered; the optimizer state is lost.\nIt is good for inference"),
        (
            2,
            False,
            "The weights are incomplete (2 lost, of 4 tensors); the optimizer state is lost.",
        ),
        (4, True, "All weights recovered; the optimizer state is the older file's."),
        (2, True, "Its weights mix two moments of training"),
    ],
)
@needs_records_in_order
def test_it_says_what_the_result_is_good_for(tmp_path, first_lost, fill, told):
    data = saved(training_state(1))
    path = write(tmp_path / "in", data[: record_ranges(data)[f"data/{first_lost}"].start])
    older = ["--fill-from", write(tmp_path / "older", saved(training_state()))] if fill else []
    result = run("salvage", path, "-o", tmp_path / "out.pt", *older)
    assert result.exit_code == 3
    assert told in result.stdout
    assert "  optimizer.state[0].exp_avg\n" in result.stdout


def test_a_file_that_lost_only_its_directory_is_a_full_success(tmp_path):
    state = training_state()
    path = write(tmp_path / "in", saved(state)[:-100])
    assert run_json("salvage", path, "-o", tmp_path / "out.pt") == (
        0,
        {"recovered": tensor_keys(state), "lost": [], "filled": []},
    )


def test_a_file_that_ends_inside_its_pickle_fails_and_writes_nothing(tmp_path):
    path = write(tmp_path / "in", saved(training_state())[:300])
    result = run("salvage", path, "-o", tmp_path / "out.pt")
    assert result.exit_code == 1
    assert "Nothing can be recovered" in result.stderr
    assert os.listdir(tmp_path) == ["in"]


def test_a_file_whose_survey_stops_at_a_limit_is_refused(tmp_path, monkeypatch):
    data = saved(training_state())
    path = write(tmp_path / "in", data[: record_ranges(data)["data/1"].start] + b"PK\7\x08" * 5)
    monkeypatch.setattr(limits, "FALSE_STARTS", 3)
    result = run("salvage", path, "-o", tmp_path / "out.pt")
    assert result.exit_code == 1
    assert "more than 3 stray ZIP signatures" in result.stderr
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.parametrize("name", ["in", "out.safetensors"])
def test_an_output_that_is_the_input_or_is_named_for_another_format_is_wrong_usage(tmp_path, name):
    data = saved(training_state())[:-100]
    assert run("salvage", write(tmp_path / "in", data), "-o", tmp_path / name).exit_code == 2
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [data]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("command", [["verify"], ["salvage", "-o", "out.pt"]], ids=lambda c: c[0])
def test_memory_does_not_grow_with_the_tensors(tmp_path, command):
    torch.save(torch.empty(200_000_000, dtype=torch.uint8), tmp_path / "large.pt")
    program = [sys.executable, "-c", PEAK_MEMORY, *command, "large.pt"]
    peak_kb = int(subprocess.check_output(program, cwd=tmp_path).split()[-1])
    assert peak_kb < 100_000


def test_it_does_not_call_the_first_of_two_saves_all_of_the_file(tmp_path):
    with open(tmp_path / "a.pt", "ab") as file:
        torch.save({"w": torch.ones(1000)}, file)
        torch.save({"w": torch.ones(1500)}, file)
    said = rigs.finish(rigs.start_suresave("salvage", "a.pt", "-o", "b.pt", cwd=tmp_path)).stdout
    assert "after it are only in the original" in said and "Nothing is lost" not in said
    assert len(torch.load(tmp_path / "b.pt")["w"]) == 1000
