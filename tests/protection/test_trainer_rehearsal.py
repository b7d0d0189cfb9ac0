import os
import random

import pytest
import torch

from suresave import events
from suresave.policy import rehearsal
from suresave.policy.rehearsal import Files
from suresave.protection import trainer_rehearsal
from suresave.protection.protected_run import Run
from suresave.protection.settings import Settings
from suresave.protection.trainer_rehearsal import Schedule


@pytest.fixture
def said(caplog, tmp_path_factory):
    def rehearse(collect, schedule, **options):
        run = Run(Settings(**options, ledger=str(tmp_path_factory.mktemp("ledger"))))
        events._topics.clear()
        with caplog.at_level("INFO", "suresave"):
            trainer_rehearsal.rehearse(run, collect, lambda: schedule)
        return " ".join(caplog.text.split())

    return rehearse


def two_megabytes():
    return Files([torch.rand(500_000)], caveat=f"{random.random():.0f}")


def test_it_writes_nothing_and_draws_no_random_number(said, tmp_path):
    before = torch.get_rng_state(), random.getstate()
    assert "A checkpoint takes 2.0 MB" in said(two_megabytes, Schedule(str(tmp_path / "a" / "b")))
    assert os.listdir(tmp_path) == []
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


def test_it_says_when_the_saves_to_come_will_not_fit(said, small_disk):
    text = said(two_megabytes, Schedule(str(small_disk(9)), saves=20))
    assert "20 will exist at a time (40.1 MB), which does not fit" in text


def test_it_asks_for_the_room_of_the_whole_checkpoint(said, small_disk):
    files = Files([torch.rand(750_000), torch.rand(750_000), torch.rand(750_000)])
    text = said(lambda: files, Schedule(str(small_disk(2))))
    assert "It needs 9.0 MB" in text and "Free 7.0 MB" in text


def test_it_counts_on_keep_where_a_glob_reaches_the_folder(said, small_disk):
    schedule = Schedule(str(small_disk(9)), saves=20)
    assert "does not fit" in said(two_megabytes, schedule, keep={"elsewhere/*.pt": 2})
    text = said(two_megabytes, schedule, keep={"*.pt": 2})
    assert "At most 3 will exist at a time (6.0 MB), which fits" in text


def test_it_makes_no_forecast_for_a_disk_that_it_does_not_know(said):
    text = said(two_megabytes, Schedule())
    assert "A checkpoint takes 2.0 MB." in text and "disk" not in text


def test_it_names_a_freed_parameter(said):
    weight = torch.ones(4)
    weight.untyped_storage().resize_(0)
    text = said(lambda: Files([{"head": weight}]), Schedule())
    assert "the save will not work" in text and "head" in text


def test_the_run_goes_on_if_it_cannot_be_done(said):
    assert "could not be rehearsed (ZeroDivisionError" in said(lambda: 1 / 0, Schedule())


class Owner:
    pass


def due_steps(optimizer, first_update):
    owner, (weight,) = Owner(), optimizer.param_groups[0]["params"]
    for step in range(1, 100):
        weight.grad = torch.ones(1) if step >= first_update else None
        optimizer.step()
        if rehearsal.is_due(owner, lambda: [optimizer]):
            yield step


@pytest.mark.parametrize(
    ("kind", "first_update", "due"),
    [
        (torch.optim.Adam, 1, 1),
        (torch.optim.Adam, 9, 9),
        (torch.optim.Adam, 999, 50),
        (torch.optim.SGD, 1, 1),
    ],
)
def test_it_waits_a_while_for_the_optimizers_state(kind, first_update, due):
    optimizer = kind([torch.nn.Parameter(torch.ones(1))], 0.1)
    assert list(due_steps(optimizer, first_update)) == [due]
