import pickle

import pytest

from suresave import Best, Every, Last
from suresave.formats.checkpoint import Checkpoint
from suresave.policy import retention


def history(count, **unusual):
    """Steps from 1, named a, b, c... Each keyword gives the fields of one of them."""
    return [
        Checkpoint(name, step, step, **{"parts": frozenset("GD"), **unusual.get(name, {})})
        for step, name in enumerate("abcdef"[:count], 1)
    ]


def names(checkpoints):
    return "".join(each.path for each in checkpoints)


@pytest.mark.parametrize(
    ("rules", "unusual", "surplus"),
    [
        ([Last(2)], {}, "abc"),
        ([Last(1), Every(2)], {}, "ac"),
        ([Best("loss")], {"a": {"metrics": {"loss": 2}}, "b": {"metrics": {"loss": 1}}}, "acd"),
        ([Last(1)], {"b": {"is_best": True}}, "acd"),
        ([Last(1)], {"d": {"non_finite": 1}, "e": {"non_finite": 1}}, "abd"),
        ([Last(1)], {name: {"non_finite": 1} for name in "abcde"}, "abcd"),
        ([Last(1)], {"e": {"parts": frozenset("G")}}, "abc"),
        ([Last(2)], {"e": {"is_whole": False}}, "ab"),
        ([Last(2)], {n: {"interrupted": True, "parts": frozenset("x")} for n in "de"}, "ad"),
    ],
    ids=["last", "every", "best", "trainer's best", "NaN", "a mask", "a part", "cut", "mid-step"],
)
def test_what_may_go(rules, unusual, surplus):
    assert names(retention.surplus(history(5, **unusual)[::-1], rules)) == surplus


def test_a_trainers_limit_takes_the_unfinished_first_and_the_newest_last():
    checkpoints = history(5, a={"is_best": True}, c={"is_whole": False})
    assert names(retention.least_needed_first(checkpoints)) == "cbdae"


def test_a_rule_that_the_first_release_pickled_is_read():
    pickled = b"\x80\x02csuresave.training.retention\nLast\n)\x81}X\x01\x00\x00\x00nK\x03sb."
    assert pickle.loads(pickled) == Last(3)
