"""Real gloo ranks on loopback, and a model to shard over them."""

import gc
import logging
import multiprocessing
import os
import threading
import traceback
from collections import Counter
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.checkpoint  # imported once, for all forked ranks
from torch import nn

import suresave
from tests import rigs


def run_ranks(size, function, timeout=timedelta(seconds=200)):
    """Each rank's result of `function(rank)`. Rank 0 hosts the store, as without torchrun."""
    port, results = multiprocessing.RawValue("i", 0), multiprocessing.SimpleQueue()

    def rank_main(rank):
        gc.freeze()  # a collection would copy every page that the rank shares with the test
        try:
            if rank == 0:
                store = dist.TCPStore("127.0.0.1", 0, size, True, wait_for_workers=False)
                port.value = store.port
            else:
                store = dist.TCPStore("127.0.0.1", rigs.wait_until(lambda: port.value), size)
            dist.init_process_group(
                "gloo", store=store, rank=rank, world_size=size, timeout=timeout
            )
            results.put((rank, True, function(rank)))
        except BaseException:
            results.put((rank, False, traceback.format_exc()))
        rigs.wait_until(lambda: False, timeout=280)  # until it is killed: others may need it

    ranks = [rigs.forked(rank_main, rank) for rank in range(size)]
    try:
        outcomes = {}
        while len(outcomes) < size:
            rigs.wait_until(
                lambda: not results.empty() or not all(r.is_alive() for r in ranks), 250
            )
            assert not results.empty(), "a rank has died"
            rank, succeeded, outcomes[rank] = results.get()
            assert succeeded, f"rank {rank}: {outcomes[rank]}"
        return [outcomes[rank] for rank in range(size)]
    finally:
        for process in ranks:
            process.kill()
            process.join()


class CountingStore:
    """Counts the operations outside the coordinator's thread, and lacks those that are `hidden`."""

    def __init__(self, store, hidden=()):
        self._store, self._hidden, self.calls = store, hidden, Counter()

    def __getattr__(self, name):
        if name in self._hidden:
            raise AttributeError(name)
        method = getattr(self._store, name)
        if threading.current_thread().name == "suresave-coordinator":
            return method
        return lambda *arguments: self.calls.update([name]) or method(*arguments)


def notices():
    """A list that gathers this rank's notices from now on."""
    handler, messages = logging.Handler(), []
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("suresave").addHandler(handler)
    return messages


class Sharded:
    """FSDP2, with sizes that do not divide evenly and a bias that leaves some shards empty."""

    def __init__(self, rank, width=7, mesh_shape=None, shard=True):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(5, width), nn.Dropout(0.2), nn.Linear(width, 1))
        self.model.register_buffer("table", torch.arange(3))
        if shard:
            shape = mesh_shape or (dist.get_world_size(),)
            names = ("replicate", "shard")[-len(shape) :]
            fully_shard(self.model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=names))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [4])
        self.own = {"rank": rank, "losses": []}
        self.state = {
            name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "own")
        }
        torch.manual_seed(100 + rank)

    def train(self):
        loss = self.model(torch.randn(4, 5)).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        self.own["losses"].append(loss.item())

    def run(self, folder, total, every=2, before_step_call=lambda step: None, **options):
        with suresave.Checkpointer(folder, self.state, every=every, **options) as checkpoints:
            self.resumed_at = checkpoints.resume()
            for step in range(self.resumed_at + 1, total + 1):
                self.train()
                before_step_call(step)
                checkpoints.step(step)
        return self

    def whole(self):
        """The weights and the optimizer's state, gathered."""
        tensors = list(self.model.state_dict().values())
        for parameter in self.model.parameters():
            tensors += self.optimizer.state[parameter].values()
        gathered = [t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors]
        return [tensor.tolist() for tensor in gathered], self.scheduler.get_last_lr()


def leftovers(folder):
    return [
        name for name in os.listdir(folder) if name.startswith(".") and name != ".suresave.lock"
    ]
