"""Which failures may pass. Those of devices are quoted, as this needs none."""

import pickle
import socket
import traceback

import pytest
import torch

from suresave.diagnosis import recurrence


def failure_of(action):
    try:
        action()
    except Exception as error:
        return recurrence.of_traceback("".join(traceback.format_exception(error)))
    raise AssertionError("it did not fail")


def raising(error):
    def action():
        raise error

    return action


def refused():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        socket.create_connection(unused.getsockname())


def refused_and_wrapped():
    try:
        refused()
    except OSError as error:
        raise ValueError("cannot fetch the shard") from error


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda: {}["loss"], None),
        (lambda: torch.ones(2, 3) @ torch.ones(2, 3), None),
        (lambda: __import__("no_such_module"), None),
        (lambda: open("no/such/config.yaml"), None),  # noqa: SIM115
        (raising(RuntimeError("CUDA error: device-side assert triggered")), None),
        (lambda: torch.nn.Linear(2, 2).load_state_dict({"w": torch.ones(1)}), "key-mismatch"),
    ],
)
def test_bug_would_come_again(action, cause):
    failure = failure_of(action)
    assert (failure.outlook, failure.cause) == ("lasting", cause)


@pytest.mark.parametrize(
    "action",
    [
        refused,
        refused_and_wrapped,
        raising(OSError(5, "Input/output error")),
        raising(OSError(116, "Stale file handle")),
        raising(MemoryError()),
        raising(RuntimeError("CUDA error: uncorrectable ECC error encountered")),
        raising(RuntimeError("CUDA error: unspecified launch failure")),
        raising(RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED")),
        raising(RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")),
        raising(RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed.")),
        raising(pickle.PickleError("a class that says nothing")),
    ],
)
def test_fault_of_a_disk_a_network_or_a_device_may_pass(action):
    failure = failure_of(action)
    assert failure.outlook == "passing"
    assert failure.identity == failure_of(action).identity is not None


def test_lost_peer_is_not_the_error_of_the_rank_that_reports_it():
    error = RuntimeError("[gloo/transport/tcp/pair.cc:544] Connection closed by peer [127.0.0.1]")
    assert failure_of(raising(error)).outlook == "follows another"


def test_kill_is_the_same_error_twice_only_if_memory_ran_out():
    assert recurrence.of_exit(-9, oom_kills=0).identity is None
    assert recurrence.of_exit(-9, oom_kills=1).identity == "host-memory"
    assert recurrence.of_exit(0xC0000005, None).words == "it exited with code 0xC0000005"
