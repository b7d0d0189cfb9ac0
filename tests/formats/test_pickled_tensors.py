import argparse
import io
import zipfile

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from suresave.formats.pickle_reader import read_pickle
from suresave.formats.pickled_tensors import outline, tensor_keys
from suresave.storage.reading import Extent
from tests.repair.samples import saved


class Tagged(torch.Tensor):
    pass


def pickle_of(state):
    return zipfile.ZipFile(io.BytesIO(saved(state))).read("archive/data.pkl")


def entries(state):
    return outline(read_pickle(Extent.of(pickle_of(state))).root)


def test_keys_are_spelt_as_a_user_would():
    t = torch.ones(1)
    state = {
        "optimizer": {"state": {0: {"exp_avg": t}}},
        "list": [1, (t,)],
        "args": argparse.Namespace(mean=t),
        "net": torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False)),
        (1, "a"): t,
        "\x1b[2J": t,
    }
    assert [entry.key for entry in entries(state)] == [
        "optimizer.state[0].exp_avg",
        "list[1][0]",
        "args.mean",
        "net.0.weight",
        "[(1, 'a')]",
        "\\x1b[2J",
    ]
    assert [entry.key for entry in entries(t)] == ["<top level>"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "dtype", "shape", "nbytes"),
    [
        (lambda: torch.ones(4, 6)[1:, ::2], "float32", (3, 3), 36),
        (lambda: torch.tensor(1), "int64", (), 8),
        (lambda: torch.nn.Parameter(torch.ones(2).bfloat16()), "bfloat16", (2,), 4),
        (lambda: torch.ones(3).to(torch.uint32), "uint32", (3,), 12),
        (lambda: torch.ones(3, dtype=torch.cfloat).conj(), "complex64", (3,), 24),
        (lambda: torch.ones(3).as_subclass(Tagged), "float32", (3,), 12),
        (lambda: TwoTensor(torch.ones(5), torch.ones(5)), "float32", (5,), 40),
        (lambda: torch.ones(2, 3, device="meta").half(), "float16", (2, 3), 0),
        (lambda: torch.eye(3).to_sparse(), "float32", (3, 3), 60),
        (lambda: torch.eye(3).to_sparse_csr(), "float32", (3, 3), 68),
        (lambda: torch.quantize_per_tensor(torch.ones(6), 1, 0, torch.qint8), "qint8", (6,), 6),
        (lambda: torch.ones(2).untyped_storage(), "uint8", (8,), 8),
    ],
)
def test_each_kind_of_tensor_is_one_entry(make, dtype, shape, nbytes):
    (entry,) = entries({"t": make()})
    assert (entry.key, *entry.tensor[:3]) == ("t", dtype, shape, nbytes)
    assert all(view.fits for view in entry.tensor.views)


def test_tensor_keys_names_every_tensor_on_each_storage():
    flat = torch.ones(4)
    state = {"a": flat[:2], "b": [torch.ones(1), flat[2:]]}
    assert tensor_keys(pickle_of(state)) == {"0": ["a", "b[1]"], "1": ["b[0]"]}
    assert tensor_keys(pickle_of(state)[:-5]) == {}


def test_a_cycle_is_walked_once():
    state = {"w": torch.ones(1)}
    state["self"] = state
    assert [entry.key for entry in entries(state)] == ["w"]
