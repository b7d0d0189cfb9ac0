"""A small language model, trained in one of three ways for the mirror's benchmarks.

`hf` uses Hugging Face's Trainer and `plain` overwrites model.pt and optimizer.pt; neither knows
suresave. `checkpointer` uses one. Each prints `step N rank 0 pid P`, and ends with a digest of the
weights.
"""

import argparse
import hashlib
import os
import time
from pathlib import Path

import torch
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kind", choices=["hf", "plain", "checkpointer"])
parser.add_argument("out", type=Path)
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--save-steps", type=int, required=True)
parser.add_argument("--step-seconds", type=float, default=0, help="a pause in each step")
parser.add_argument("--words", type=int, default=12_000, help="each adds 1.5 kB to a checkpoint")
parser.add_argument("--layers", type=int, default=1)
parser.add_argument("--core", type=int, help="the only one to run on")
parser.add_argument("--mirror", help="for the Checkpointer")
options = parser.parse_args()


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = [nn.TransformerEncoderLayer(128, 2, 256) for _ in range(options.layers)]
        self.layers = nn.Sequential(nn.Embedding(options.words, 128), *layers, nn.Linear(128, 10))

    def forward(self, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        scores = self.layers(input_ids).flatten(0, 1)
        return {"loss": nn.functional.cross_entropy(scores, input_ids.flatten() % 10)}


def report(step: int) -> None:
    os.write(1, f"step {step} rank 0 pid {os.getpid()}\n".encode())
    time.sleep(options.step_seconds)


def train_step(step: int) -> None:
    torch.manual_seed(step)
    optimizer.zero_grad()
    model(torch.randint(options.words, (8, 8)))["loss"].backward()
    optimizer.step()
    report(step)


def hf() -> None:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Progress(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            report(state.global_step)

    arguments = TrainingArguments(
        str(options.out),
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        logging_strategy="no",
        max_steps=options.steps,
        save_steps=options.save_steps,
        save_total_limit=2,
        lr_scheduler_type="constant",
    )
    data = [{"input_ids": ids} for ids in torch.randint(options.words, (200, 8))]
    Trainer(model, arguments, train_dataset=data, callbacks=[Progress()]).train()


def plain() -> None:
    options.out.mkdir(exist_ok=True)
    start = 0
    if (options.out / "model.pt").exists():
        saved = torch.load(options.out / "model.pt")
        start = saved["step"]
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(torch.load(options.out / "optimizer.pt"))
    for step in range(start + 1, options.steps + 1):
        train_step(step)
        if step % options.save_steps == 0:
            torch.save({"model": model.state_dict(), "step": step}, options.out / "model.pt")
            torch.save(optimizer.state_dict(), options.out / "optimizer.pt")


def checkpointer() -> None:
    import suresave

    state = {"model": model, "optimizer": optimizer}
    with suresave.Checkpointer(
        options.out, state, every=options.save_steps, keep=2, mirror=options.mirror
    ) as checkpoints:
        for step in range(checkpoints.resume() + 1, options.steps + 1):
            train_step(step)
            checkpoints.step(step)


if options.core is not None:
    os.sched_setaffinity(0, {options.core})
torch.set_num_threads(1)
torch.manual_seed(0)
model = Model()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
{"hf": hf, "plain": plain, "checkpointer": checkpointer}[options.kind]()
assert all(each.isfinite().all() for each in model.parameters())
weights = b"".join(each.numpy().tobytes() for each in model.state_dict().values())
print("weights", hashlib.sha256(weights).hexdigest()[:16], flush=True)
