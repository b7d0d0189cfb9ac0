"""Values that cannot be pickled: their key paths, and what dropping them leaves."""

import argparse
import collections
import functools
import json
import os
import pickle
import threading
import zipfile
from contextlib import suppress

import pytest
import torch

import suresave
from tests.states import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Saving")

Pair = collections.namedtuple("Pair", "left right")
BAD = lambda: 0  # noqa: E731
ONES = torch.ones(3)


class Slotted:
    __slots__ = ("lock", "number")


@pytest.fixture
def drop(tmp_path):
    def save_and_load(state, weights_only=True):
        report = suresave.save(state, tmp_path / "a.pt", unpicklable="drop")
        assert report.nbytes == suresave.plan(state, unpicklable="drop").nbytes
        return torch.load(tmp_path / "a.pt", weights_only=weights_only), report.dropped

    return save_and_load


@pytest.mark.parametrize(
    ("state", "key"),
    [
        ({"hparams": {"schedule": BAD}}, "hparams.schedule"),
        ({"state": {0: [1, threading.Lock()]}}, "state[0][1]"),
        ({"args": argparse.Namespace(log=(x for x in ()))}, "args.log"),
        ([(1, Pair(2, BAD))], "[0][1].right"),
        ({"collate": functools.partial(BAD)}, "collate"),
        ({"table": {BAD: 1}}, "table"),
        (BAD, "<top level>"),
    ],
)
def test_the_error_names_the_key_path_before_any_io(state, key, tmp_path):
    with pytest.raises(pickle.PicklingError) as error:
        suresave.save(state, tmp_path / "a.pt")
    assert error.value.cause == "unpicklable"
    assert f"\n{key} (" in str(error.value)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("state", "expected", "keys"),
    [
        (
            {"a": {"f": BAD, "lr": 0.1}, "w": ONES},
            {"a": {"f": None, "lr": 0.1}, "w": ONES},
            ["a.f"],
        ),
        ([1, BAD, [BAD, "x"]], [1, None, [None, "x"]], ["[1]", "[2][0]"]),
        ({"p": functools.partial(BAD, 1), "n": 1}, {"p": None, "n": 1}, ["p"]),
        ({"s": {1, BAD}, "t": (1, BAD)}, {"s": None, "t": None}, ["s", "t"]),
        ({"keys": {BAD: 1, threading.Lock(): 2}}, {"keys": None}, ["keys"]),
        ({"t": (ONES, BAD, 2)}, {"t": (ONES, None, 2)}, ["t[1]"]),
        ((1, BAD), (1, None), ["[1]"]),
    ],
)
def test_only_the_nearest_holder_becomes_none(state, expected, keys, drop):
    loaded, dropped = drop(state)
    assert_same(loaded, expected)
    assert dropped == keys


def test_attributes_are_dropped_one_by_one_and_the_original_is_untouched(drop):
    slotted, model, tensor = Slotted(), torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.ones(2)
    slotted.lock, slotted.number = threading.Lock(), 4
    model[0].activation, tensor.callback = BAD, BAD
    state = {"slots": slotted, "model": model, "tensor": tensor, "pair": Pair(ONES, BAD)}
    loaded, dropped = drop(state, weights_only=False)

    assert dropped == ["slots.lock", "model.0.activation", "tensor.callback", "pair.right"]
    assert (loaded["slots"].lock, loaded["slots"].number) == (None, 4)
    assert_same(
        [loaded["model"], loaded["tensor"], loaded["pair"]], [model, tensor, Pair(ONES, None)]
    )
    assert (loaded["model"][0].activation, model[0].activation) == (None, BAD)


def test_a_defaultdict_loses_only_its_factory(drop):
    loaded, dropped = drop({"counts": collections.defaultdict(BAD, a=1)}, weights_only=False)
    assert (loaded["counts"], dropped) == ({"a": 1}, ["counts.default_factory"])


def test_however_deep(drop):
    state = {"f": BAD, "kept": 5}
    for _ in range(400):
        state = {"next": state}
    loaded, dropped = drop(state)
    for _ in range(400):
        loaded = loaded["next"]
    assert loaded == {"f": None, "kept": 5}
    assert dropped == ["next." * 400 + "f"]


def test_shared_values_and_cycles_survive_a_rollback(drop):
    shared = ["shared"]
    state = {"lost": (shared, BAD), "first": shared, "second": shared, "w": ONES}
    state["self"] = state
    loaded, _ = drop(state)
    assert loaded["first"] is loaded["second"]
    assert (loaded["first"], loaded["lost"]) == (["shared"], None)
    assert loaded["self"] is loaded


def test_a_value_with_a_state_dict_is_saved_as_that(drop):
    class Local(torch.nn.Linear):
        def state_dict(self):
            torch.rand(1)
            return super().state_dict()

    model = Local(2, 2)
    generator = torch.get_rng_state()
    loaded, dropped = drop({"model": model})
    assert torch.equal(torch.get_rng_state(), generator)
    assert_same(loaded, {"model": model.state_dict()})
    assert dropped == ["model"]
    assert_same(drop(model)[0], model.state_dict())


def test_a_tensor_is_never_dropped(drop):
    class Average:
        def __init__(self):
            self.shadow, self.decay, self.me = [ONES], 0.9, self

    class Subclass(torch.Tensor):
        pass

    loaded, dropped = drop({"ema": Average(), "sub": torch.zeros(2).as_subclass(Subclass)})
    assert_same([loaded["ema"]["shadow"], loaded["sub"]], [[ONES], torch.zeros(2)])
    assert loaded["ema"]["me"] is loaded["ema"]
    assert {"ema", "sub"} <= set(dropped)


def test_a_value_that_only_points_at_saved_tensors_is_dropped(drop):
    model = torch.nn.Linear(2, 2)
    loaded, _ = drop({"hook": functools.partial(BAD, model), "model": model.state_dict()})
    assert_same(loaded, {"hook": None, "model": model.state_dict()})


def test_of_two_holders_of_a_tensor_one_keeps_it(drop):
    loaded, _ = drop([functools.partial(BAD, ONES), functools.partial(BAD, ONES)])
    assert_same(loaded, [None, {"func": None, "args": (ONES,), "keywords": {}}])


@pytest.mark.parametrize("state", [{"table": {BAD: ONES}}, BAD], ids=["bad key", "top level"])
def test_raises_where_dropping_would_lose_what_matters(state, drop):
    with pytest.raises(
        suresave.CheckpointError, match=r"tensor would be lost|Nothing would be left"
    ):
        drop(state)


def test_endless_recursion_is_named(drop):
    class Endless:
        def __reduce__(self):
            return list, ([Endless()],)

    with pytest.raises(suresave.CheckpointError, match=r"config.*recurses without end"):
        drop({"config": Endless()})


def test_the_warning_the_report_and_the_manifest_name_each_one(tmp_path):
    with pytest.warns(UserWarning) as warned:
        report = suresave.save({"a": BAD, "b": [BAD]}, tmp_path / "a.pt", unpicklable="drop")
    manifest = json.loads(zipfile.ZipFile(report.path).read("archive/suresave/manifest.json"))
    assert [entry["key"] for entry in manifest["dropped"]] == report.dropped == ["a", "b[0]"]
    for key, warning, reported in zip(report.dropped, warned, report.warnings, strict=True):
        assert reported.startswith(f"{key} (function) cannot be pickled")
        assert reported in str(warning.message)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner, leaf: ([inner], lambda: 0, leaf),
        lambda inner, leaf: {"inner": inner, "leaf": leaf, (lambda: 0): 1},
    ],
    ids=["tuples", "bad keys"],
)
def test_dropping_does_not_double_its_work_at_each_level(wrap):
    pickled = []

    class Counted:
        def __reduce__(self):
            pickled.append(self)
            return dict, ()

    state = [Counted(), torch.ones(1)]
    for _ in range(12):
        state = wrap(state, torch.ones(1))
    with suppress(suresave.CheckpointError):
        suresave.plan(state, unpicklable="drop")
    assert 2 <= len(pickled) <= 14


def test_a_tuple_that_is_shared_or_holds_itself_stays_one(tmp_path):
    looped = ([], torch.ones(1))
    looped[0].append(looped)
    with pytest.warns(UserWarning):
        suresave.save([looped, looped, lambda: 0], tmp_path / "a.pt", unpicklable="drop")
    first, second, _ = torch.load(tmp_path / "a.pt", weights_only=False)
    assert first is second is first[0][0]
