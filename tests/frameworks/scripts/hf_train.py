"""A whole small script for Hugging Face's Trainer, with dropout, shuffling and accumulation.

It knows no suresave. Each rank prints `step N rank R pid P`, and rank 0 ends by writing a digest of
the weights to OUT/weights.txt.
"""

import argparse
import hashlib
import os
import time
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path)
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--save-steps", type=int, default=5)
parser.add_argument("--step-seconds", type=float, default=0, help="a pause in each step")
parser.add_argument("--pace", type=Path, help="while it holds a number, that step does not end")
parser.add_argument("--resume", action="store_true", help="by the Trainer's own means")
options = parser.parse_args()


def is_held(step):
    try:
        return options.pace is not None and step >= int(options.pace.read_text())
    except (FileNotFoundError, ValueError):
        return False


class Progress(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        line = f"step {state.global_step} rank {args.process_index} pid {os.getpid()}\n"
        os.write(1, line.encode())
        time.sleep(options.step_seconds)
        while is_held(state.global_step):
            time.sleep(0.01)


torch.set_num_threads(1)
torch.manual_seed(0)
sizes = {"vocab_size": 1000, "n_positions": 8, "n_embd": 128, "n_layer": 1, "n_head": 1}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (30, 8))]
arguments = TrainingArguments(
    str(options.out),
    use_cpu=True,
    report_to=[],
    disable_tqdm=True,
    logging_strategy="no",
    max_steps=options.steps,
    save_steps=options.save_steps,
    save_total_limit=2,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    lr_scheduler_type="constant_with_warmup",
    warmup_steps=20,
)
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Progress()])
trainer.train(resume_from_checkpoint=options.resume and any(options.out.glob("checkpoint-*")))
if trainer.is_world_process_zero():
    assert all(each.isfinite().all() for each in model.parameters())
    weights = b"".join(each.numpy().tobytes() for each in model.state_dict().values())
    (options.out / "weights.txt").write_text(hashlib.sha256(weights).hexdigest()[:16])
    print("finished", flush=True)
