"""The Trainer's file of random states, to which its adapter adds a key."""

import torch

from suresave.frameworks.transformers.data_order import DataOrder
from tests import rigs
from tests.storage.protected import protected


@rigs.posix_only
def test_full_disk_at_the_random_state_is_met_as_at_any_other_file(small_disk):
    disk = small_disk(1)
    rigs.fill(disk)

    def save(folder):
        torch.save({"python": (), "cpu": torch.get_rng_state()}, f"{folder}/rng_state.pth")

    error, _ = protected(lambda: DataOrder().save(save, str(disk)))
    assert error.cause == "disk-full"
