"""A small training loop on ColossalAI's Booster, for the tests' scripts to put together."""

import warnings

import colossalai
import torch
from colossalai.accelerator import CpuAccelerator
from colossalai.booster import Booster
from colossalai.booster.plugin import TorchDDPPlugin
from forked_ranks import digest, rank

# Its loader of a sharded optimizer and its loss scaler call these, which on a CPU only raise.
CpuAccelerator.synchronize = lambda *_: None
CpuAccelerator.device_count = lambda _: 1
warnings.simplefilter("ignore", FutureWarning)

WIDTH = 400
SHARD_MB = 0.7  # one weight a shard


class Loop:
    def __init__(self, plugin=TorchDDPPlugin):
        if not torch.distributed.is_initialized():
            colossalai.launch_from_torch()
        torch.manual_seed(0)
        layers = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(2)]
        self.module = torch.nn.Sequential(layers[0], torch.nn.Dropout(0.1), layers[1])
        self.adam = torch.optim.Adam(self.module.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(self.adam, 0.9)
        self.booster = Booster(plugin=plugin()) if plugin else Booster(device="cpu")
        self.model, self.optimizer, _, _, self.scheduler = self.booster.boost(
            self.module, self.adam, lr_scheduler=scheduler
        )

    def train(self, until):
        """Each step's batch and dropout follow from its number."""
        while (step := self.scheduler.last_epoch) < until:
            torch.manual_seed(2 * step + rank())
            self.model(torch.randn(4, WIDTH)).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()

    def free_a_weight(self):
        """As Gemini does to the parameters that it has sharded."""
        self.module[2].weight.untyped_storage().resize_(0)

    def save(self, stem, shard=False):
        options = {"shard": shard, "size_per_shard": SHARD_MB}
        self.booster.save_model(self.model, f"{stem}-model", **options)
        self.booster.save_optimizer(self.optimizer, f"{stem}-optimizer", **options)
        self.booster.save_lr_scheduler(self.scheduler, f"{stem}-scheduler")
        torch.distributed.barrier()

    def load(self, stem):
        self.booster.load_model(self.model, f"{stem}-model")
        self.booster.load_optimizer(self.optimizer, f"{stem}-optimizer")
        self.booster.load_lr_scheduler(self.scheduler, f"{stem}-scheduler")

    def state(self):
        """Digests of the weights and of the optimizer's state."""
        states = [self.adam.state[parameter] for parameter in self.module.parameters()]
        moments = [state[key] for state in states for key in sorted(state)]
        return [digest(self.module.parameters()), digest(moments)]
