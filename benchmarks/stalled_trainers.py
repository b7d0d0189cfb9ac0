"""Four ordinary ways to train and save, for background.py. It knows no suresave.

Each keeps its newest checkpoint and deletes the one before. A stall runs from the end of one step
to the beginning of the next, so it holds all that the trainer does around its save. A pause stands
for the steps between two saves.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import harness
import torch

TRAINER, NBYTES, SAVES, PAUSE = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])

stalls: list[float] = []
ended: list[float] = []


def step_ends() -> None:
    harness.synchronize()
    ended.append(time.perf_counter())


def step_begins() -> None:
    if ended:
        harness.synchronize()
        stalls.append(time.perf_counter() - ended.pop())
        time.sleep(PAUSE)


def loss_of(model: torch.nn.Module) -> torch.Tensor:
    return sum(parameter.flatten()[0] for parameter in model.parameters())


def loop(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    from safetensors.torch import save_file

    os.mkdir("out")
    suffix = "pt" if TRAINER == "loop" else "safetensors"
    for step in range(SAVES):
        loss_of(model).backward()
        optimizer.step()
        step_ends()
        if TRAINER == "loop":
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, f"out/step_{step}.pt")
        else:
            save_file(harness.flat_state(model, optimizer), f"out/step_{step}.safetensors")
        if step:
            os.remove(f"out/step_{step - 1}.{suffix}")
        step_begins()


def hf(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    from transformers import (
        PretrainedConfig,
        PreTrainedModel,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    class Model(PreTrainedModel):
        config_class = PretrainedConfig

        def forward(self, labels: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"loss": loss_of(self)}

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: object, **kwargs: object) -> None:
            step_begins()

        def on_step_end(self, *args: object, **kwargs: object) -> None:
            step_ends()

    (wrapped := Model(PretrainedConfig())).layers = model
    options = {"max_steps": SAVES + 1, "save_steps": 1, "save_total_limit": 1, "report_to": []}
    options |= {"use_cpu": harness.DEVICE == "cpu", "disable_tqdm": True}
    data = [{"labels": torch.zeros(1)}] * 1000
    arguments = TrainingArguments("out", **options)
    Trainer(
        wrapped, arguments, train_dataset=data, optimizers=(optimizer, None), callbacks=[Clock()]
    ).train()


def lightning(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    import lightning.pytorch as pl

    class Model(pl.LightningModule):
        def training_step(self, batch: object) -> torch.Tensor:
            return loss_of(self)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return optimizer

    class Clock(pl.Callback):
        def on_train_batch_start(self, *args: object) -> None:
            step_begins()

        def on_train_batch_end(self, *args: object) -> None:
            step_ends()

    (wrapped := Model()).layers = model
    saver = pl.callbacks.ModelCheckpoint(every_n_train_steps=1, save_last="link")
    options = {"accelerator": harness.DEVICE, "devices": 1, "enable_progress_bar": False}
    trainer = pl.Trainer(max_steps=SAVES + 1, callbacks=[Clock(), saver], **options)
    trainer.fit(wrapped, torch.utils.data.DataLoader(range(1000)))


if __name__ == "__main__":
    model, optimizer = harness.transformer(NBYTES)
    harness.fill_adam_state(optimizer)
    copy = harness.plain_copier(list(harness.flat_state(model, optimizer).values()))
    seconds = statistics.median(harness.timed(copy) for _ in range(5))
    del copy
    {"hf": hf, "lightning": lightning}.get(TRAINER, loop)(model, optimizer)
    Path("stalls.json").write_text(json.dumps({"stalls": stalls, "copy": seconds}))
