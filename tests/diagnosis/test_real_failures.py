"""Causes each failure with the installed torch, and explains what it printed."""

import argparse
import io
import os
import threading
from collections.abc import Callable
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import suresave
from tests.diagnosis.logs import caused, causes, verdict

Failure = Callable[[Path], object]
FAILURES: dict[str, tuple[str | None, Failure]] = {}
STATE = {"weight": torch.ones(100_000)}


def fails_with(cause: str | None) -> Callable[[Failure], Failure]:
    def register(failure: Failure) -> Failure:
        FAILURES[failure.__name__] = (cause, failure)
        return failure

    return register


def read_back(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    torch.load(path, weights_only=True)


def archive(state: object, **options: bool) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer, **options)
    return buffer.getvalue()


@fails_with("bad-path")
def missing_folder(path: Path) -> None:
    torch.save(STATE, path / "last.pt")


@fails_with("bad-path")
def name_too_long(path: Path) -> None:
    torch.save(STATE, path.with_name("x" * 300))


@fails_with("host-memory")
def buffer_that_cannot_grow(path: Path) -> None:
    class Starved(io.BytesIO):
        def write(self, data: bytes) -> int:
            if len(data) > 100_000:
                raise MemoryError
            return super().write(data)

    torch.save(STATE, Starved())


@fails_with("unpicklable")
def closure(path: Path) -> None:
    torch.save({"schedule": lambda step: step}, path)


@fails_with("unpicklable")
def lock(path: Path) -> None:
    torch.save({"lock": threading.Lock()}, path)


@fails_with("shared-tensors")
def tied_weights(path: Path) -> None:
    safetensors.torch.save_file({"a": STATE["weight"], "b": STATE["weight"]}, path)


@fails_with("hollow-tensor")
def freed_storage(path: Path) -> None:
    tensor = torch.ones(8)
    tensor.untyped_storage().resize_(0)
    read_back(path, archive(tensor))


@fails_with("optimizer-state")
def other_parameter_groups(path: Path) -> None:
    saved = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1).state_dict()
    torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1).load_state_dict(saved)


@fails_with("non-finite")
def nan_gradient(path: Path) -> None:
    weight = nn.Parameter(torch.ones(1))
    weight.grad = torch.tensor([float("nan")])
    nn.utils.clip_grad_norm_(weight, 1, error_if_nonfinite=True)


@fails_with("truncated-file")
def empty_file(path: Path) -> None:
    read_back(path, b"")


@fails_with("truncated-file")
def archive_cut_early(path: Path) -> None:
    read_back(path, archive(STATE)[:5000])


@fails_with("truncated-file")
def archive_cut_late(path: Path) -> None:
    read_back(path, archive(STATE)[:300_000])


@fails_with("truncated-file")
def legacy_file_cut(path: Path) -> None:
    read_back(path, archive(STATE, _use_new_zipfile_serialization=False)[:300_000])


@fails_with("truncated-file")
def safetensors_cut(path: Path) -> None:
    path.write_bytes(safetensors.torch.save(STATE)[:-10])
    safetensors.torch.load_file(path)


@fails_with("corrupt-file")
def zeros(path: Path) -> None:
    path.write_bytes(bytes(20_000))
    torch.load(path, weights_only=False)


@fails_with("corrupt-file")
def damaged_header(path: Path) -> None:
    whole = archive(STATE)
    header = whole.index(b"archive/data/0") - 30
    read_back(path, whole[:header] + bytes(4) + whole[header + 4 :])


@fails_with("not-a-checkpoint")
def lfs_pointer(path: Path) -> None:
    read_back(path, b"version https://git-lfs.github.com/spec/v1\n")


@fails_with("not-a-checkpoint")
def web_page(path: Path) -> None:
    read_back(path, b"<!DOCTYPE html><html></html>")


@fails_with("not-a-checkpoint")
def web_page_for_safetensors(path: Path) -> None:
    path.write_bytes(b"<!DOCTYPE html><html></html>")
    safetensors.torch.load_file(path)


@fails_with("weights-only")
def namespace(path: Path) -> None:
    read_back(path, archive(argparse.Namespace()))


@fails_with("key-mismatch")
def other_shape(path: Path) -> None:
    nn.Linear(2, 2).load_state_dict(nn.Linear(3, 3).state_dict())


@fails_with(None)
def shapes_in_a_forward_pass(path: Path) -> None:
    nn.Linear(2, 2)(torch.ones(3))


@fails_with(None)
def missing_data_set(path: Path) -> None:
    path.with_name("train.csv").read_text()


@pytest.mark.parametrize("name", FAILURES)
def test_a_real_failure_gets_its_cause(name: str, tmp_path: Path) -> None:
    cause, failure = FAILURES[name]
    log = caused(lambda: failure(tmp_path / "file"))
    assert causes(log)[:1] == ([cause] if cause else []), log


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_real_full_disk_is_found_with_and_without_its_errno() -> None:
    def through_a_file_object() -> None:
        with open("/dev/full", "wb") as file:
            torch.save(STATE, file)

    assert verdict(caused(through_a_file_object)) == "certain disk-full"
    assert causes(caused(lambda: torch.save(STATE, "/dev/full"))) == ["disk-full"]


def test_errors_of_suresave_itself_give_the_cause_that_they_carry(tmp_path: Path) -> None:
    cut = tmp_path / "cut.pt"
    cut.write_bytes(archive(STATE)[:5000])
    for cause, action in (
        ("unpicklable", lambda: suresave.save({"lock": threading.Lock()}, tmp_path / "a.pt")),
        ("bad-path", lambda: suresave.save(STATE, tmp_path / "absent" / "a.pt")),
        ("bad-path", lambda: suresave.save(STATE, cut, rescue_dir="s3://bucket")),
        ("truncated-file", lambda: suresave.load(cut)),
    ):
        log = caused(action)
        assert (verdict(log), causes(log)) == (f"certain {cause}", [cause]), log
