"""Hugging Face's Trainer on DeepSpeed, for the tests' scripts to put together."""

import deepspeed_loop
import torch
from accelerate import DistributedType, PartialState
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

# With DeepSpeed, Accelerate looks only for an accelerator's backend. Without one it would take
# each rank for the only one.
PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)


def make_trainer(folder, stage=2, *, elastic=False, max_steps=6, adapt=None, **arguments):
    deepspeed_loop.deepspeed.init_distributed("gloo")
    arguments = TrainingArguments(
        folder,
        max_steps=max_steps,
        save_steps=2,
        per_device_train_batch_size=2,
        optim="adamw_torch",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
        deepspeed=deepspeed_loop.make_config(stage, elastic, train_micro_batch_size_per_gpu="auto"),
        **arguments,
    )
    torch.manual_seed(0)
    tokens = torch.randint(1000, (32, 8))
    sizes = {"vocab_size": 1000, "n_positions": 8, "n_embd": 128, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    return Trainer(model=adapt(model) if adapt else model, args=arguments, train_dataset=data)
