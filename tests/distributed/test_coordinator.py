"""The agreement itself, with many clients of one real store."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from suresave.distributed.store_team import StoreTeam
from tests.checkpointer import needs_checkpointer

pytestmark = [
    needs_checkpointer,
    pytest.mark.skipif(not hasattr(dist, "HashStore"), reason="torch for Windows has no HashStore"),
]


class Counting:
    def __init__(self, store):
        self.store, self.calls = store, Counter()

    def __getattr__(self, name):
        self.calls[threading.current_thread().name != "suresave-team"] += 1
        return getattr(self.store, name)


@pytest.fixture
def teams():
    store = dist.HashStore()
    teams = [StoreTeam(Counting(store), rank, 16, 600) for rank in range(16)]
    yield teams
    for team in teams:
        team.leave(linger=False)


def test_a_step_costs_each_rank_one_operation(teams):
    for _ in range(50):
        assert {team.agree(0) for team in teams} == {0}
    assert {team.store.calls[True] for team in teams} == {50}


@pytest.mark.parametrize("seed", range(20))
def test_all_hear_of_a_wish_in_the_same_round_however_far_apart_they_are(seed, teams):
    rng, heard = random.Random(seed), {}
    while len(heard) < len(teams):
        team = rng.choice([team for team in teams if team.rank not in heard])
        if team.agree(2 if team.rank == 5 and team.round >= 3 else 0):
            heard[team.rank] = team.round
    assert len(set(heard.values())) == 1


def test_meetings_leave_no_pile_of_keys(teams):
    def meet(team):
        return [team.all_decide("count", lambda: team.rank, sum) for _ in range(10)]

    with ThreadPoolExecutor(len(teams)) as pool:
        assert list(pool.map(meet, teams)) == [[120] * 10] * 16
    assert teams[0].store.num_keys() <= 6
