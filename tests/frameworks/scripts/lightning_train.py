"""A whole small script for Lightning's Trainer. It knows no suresave.

Each rank prints `step N rank R`, and rank 0 ends by printing `finished at N`.
"""

import argparse
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytorch_lightning as pl
import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out")
parser.add_argument("--pace", type=Path, help="while it holds a number, that step does not end")
parser.add_argument("--die-at", type=int, help="the step in which it is killed, once")
options = parser.parse_args()


def is_held(step):
    with suppress(FileNotFoundError, ValueError):
        return options.pace is not None and step >= int(options.pace.read_text())


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def training_step(self, batch, index):
        step = self.global_step + 1
        os.write(1, f"step {step} rank {self.global_rank}\n".encode())
        if step == options.die_at and not os.path.exists("died"):
            Path("died").touch()
            os.kill(os.getpid(), getattr(signal, "SIGKILL", 9))
        time.sleep(0.02)  # more than a tick of Windows' clock
        while is_held(step):
            time.sleep(0.01)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


hosts = int(os.environ.get("GROUP_WORLD_SIZE", 1))
trainer = pl.Trainer(
    default_root_dir=options.out,
    accelerator="cpu",
    max_epochs=2,
    enable_progress_bar=False,
    **({"strategy": "ddp", "num_nodes": hosts, "devices": 1} if hosts > 1 else {}),
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(6 * hosts, 4)))
if trainer.is_global_zero:
    print(f"finished at {trainer.global_step}", flush=True)
