"""Whole small scripts for four trainers, which know no suresave: `mirrored_trainers.py KIND`.

Each trains into `out`, saves at every second step, and scores best at step 2. In step 8,
before its save, it prints a digest of the weights, and goes no further while a file `hold` exists.
"""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch

STEPS, SAVE_STEPS, BEST = 8, 2, 2

torch.manual_seed(0)
layer = torch.nn.Linear(600, 600)
batches = torch.utils.data.DataLoader(torch.randn(SAVE_STEPS, 600))


def after_step(step):
    print(f"step {step} done", flush=True)
    if step == STEPS:
        print(f"weights {hashlib.sha256(layer.weight.detach().numpy()).hexdigest()}", flush=True)
        while os.path.exists("hold"):
            time.sleep(0.01)


def hugging_face():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, inputs, labels):
            return {"loss": (scores := layer(inputs)).square().mean(), "logits": scores}

    class Progress(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            after_step(state.global_step)

    arguments = TrainingArguments(
        "out",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        max_steps=STEPS,
        save_steps=SAVE_STEPS,
        eval_strategy="steps",
        eval_steps=SAVE_STEPS,
        save_total_limit=2,
        load_best_model_at_end=True,
        metric_for_best_model="score",
    )
    data = [{"inputs": inputs, "labels": 0} for inputs in torch.randn(64, 600)]
    trainer = Trainer(
        Model(),
        arguments,
        train_dataset=data,
        eval_dataset=data[:1],
        compute_metrics=lambda _: {"score": -abs(trainer.state.global_step - BEST)},
        callbacks=[Progress()],
    )
    trainer.train()
    trainer.save_model()


def lightning():
    import pytorch_lightning as pl

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def training_step(self, batch, index):
            self.log("error", float(abs(self.global_step + 1 - BEST)))
            return layer(batch).square().mean()

        def on_train_batch_end(self, *_):
            after_step(self.global_step)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    checkpoints = pl.callbacks.ModelCheckpoint
    trainer = pl.Trainer(
        default_root_dir="out",
        accelerator="cpu",
        max_epochs=STEPS // SAVE_STEPS,
        enable_progress_bar=False,
        callbacks=[checkpoints(monitor="error"), checkpoints(save_last=True)],
    )
    trainer.fit(Model(), batches)
    print("best", torch.load(trainer.checkpoint_callback.best_model_path)["global_step"])


def deepspeed():
    import deepspeed

    # Gloo does without this extension, which takes a minute to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    deepspeed.init_distributed("gloo")
    zero = {"stage": 2, "reduce_bucket_size": 10**6, "allgather_bucket_size": 10**6}
    config = {"train_batch_size": 1, "zero_optimization": zero}
    optimizer = torch.optim.Adam(layer.parameters())
    engine, *_ = deepspeed.initialize(model=layer, optimizer=optimizer, config=config)
    if Path("out/latest").exists():
        engine.load_checkpoint("out")
    while engine.global_steps < STEPS:
        for batch in batches:
            engine.backward(engine(batch).square().mean())
            engine.step()
            after_step(engine.global_steps)
        engine.save_checkpoint("out")


def mmengine():
    # mmengine would import each of these, for its optimizers.
    sys.modules.update(dict.fromkeys(["bitsandbytes", "colossalai", "deepspeed", "transformers"]))
    from mmengine.hooks import Hook
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, inputs, mode):
            return {"loss": layer(inputs).square().mean()}

    class Progress(Hook):
        def after_train_iter(self, runner, **batch):
            after_step(runner.iter + 1)

    batches.collate_fn = lambda samples: {"inputs": torch.stack(samples)}
    Runner(
        Model(),
        "out",
        train_dataloader=batches,
        # One more, so that it also rotates on the new machine.
        train_cfg={"by_epoch": True, "max_epochs": STEPS // SAVE_STEPS + 1},
        optim_wrapper={"optimizer": {"type": "Adam"}},
        default_hooks={
            "checkpoint": {"type": "CheckpointHook", "interval": 1, "max_keep_ckpts": 2}
        },
        custom_hooks=[Progress()],
        log_level="WARNING",
    ).train()


globals()[sys.argv[1]]()
