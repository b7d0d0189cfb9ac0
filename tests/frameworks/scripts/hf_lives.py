"""Hugging Face's Trainer through several lives of its process, beside an unbroken stock run.

The framework is imported once. Each life is a fork, which switches suresave on for itself.
"""

import gc
import importlib
import json
import multiprocessing
import os
import signal
import time
from functools import partial
from pathlib import Path

import forked_ranks
import numpy
import scenes
import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import suresave

ROWS = torch.randint(1, 64, (14, 8), generator=torch.Generator().manual_seed(1))
DATA = [{"input_ids": ids, "labels": ids} for ids in ROWS]  # 4 steps an epoch, the last one short
TERM, USR1, KILL = signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL
RESUME = {"resume": True}


def note(**facts):
    if scenes.is_rank_0():
        with open(os.environ["LIFE"], "a") as file:
            file.write(json.dumps(facts) + "\n")


class Fault(TrainerCallback):
    """Sends a signal at an event, to the last rank only, and notes the steps."""

    def __init__(self, step=None, number=TERM, event="on_step_begin"):
        self.at, self.number = (step, event), number

    def act(self, event, step, args):
        if self.at == (step, event) and args.process_index == args.world_size - 1:
            self.at = None
            os.kill(os.getpid(), self.number)
            if event == "on_prediction_step":
                time.sleep(0.1)

    def on_step_begin(self, args, state, control, **kwargs):
        note(steps=state.global_step + 1)
        self.act("on_step_begin", state.global_step + 1, args)

    def on_prediction_step(self, args, state, control, **kwargs):
        note(evaluated=state.global_step)
        self.act("on_prediction_step", state.global_step, args)

    def on_save(self, args, state, control, **kwargs):
        self.act("on_save", state.global_step, args)


def model_of(width=16):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": width, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def trainer_for(folder, fault, *, kind=Trainer, model=model_of, scores=None, parts=None, **options):
    usual = {"max_steps": 10, "save_steps": 4, "logging_strategy": "no", "learning_rate": 0.01}
    usual |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    usual |= {"per_device_eval_batch_size": 1, "dataloader_pin_memory": False}
    if scores:
        usual["metric_for_best_model"] = "score"
    is_seq2seq = issubclass(kind, transformers.Seq2SeqTrainer)
    arguments = (transformers.Seq2SeqTrainingArguments if is_seq2seq else TrainingArguments)(
        folder, use_cpu=True, report_to=[], disable_tqdm=True, **usual | options
    )
    parts = {"train_dataset": DATA, "eval_dataset": DATA[:6], **(parts or {})}
    if scores:
        parts["compute_metrics"] = lambda _: {"score": scores.get(trainer.state.global_step, 0)}
    trainer = kind(model(), arguments, **parts)
    trainer.add_callback(Fault(*fault))
    return trainer


def conclude(trainer):
    """What the script does after train()."""
    weights = [getattr(p, "full_tensor", p.detach)() for p in trainer.model.parameters()]
    assert all(each.isfinite().all() for each in weights)
    scores = [[e["step"], e["eval_loss"]] for e in trainer.state.log_history if "eval_loss" in e]
    best = os.path.basename(trainer.state.best_model_checkpoint or "")
    note(end={"weights": forked_ranks.digest(weights), "evaluations": scores, "best": best})


def script(folder, fault, asked=None, **options):
    trainer = trainer_for(folder, fault, **options)
    trainer.train(resume_from_checkpoint=asked)
    conclude(trainer)


def life(folder, fault=(), flags=RESUME, *, job=script, ranks=1, **options):
    def live():
        os.dup2(os.open("said", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        if flags is not None:
            suresave.install(**flags)
        job(folder, fault, **options)

    os.environ["LIFE"] = os.path.abspath("life")
    for name in ("life", "said"):
        Path(name).write_text("")
    if ranks > 1:
        codes = forked_ranks.on_ranks(live, count=ranks)
    else:
        (process := multiprocessing.get_context("fork").Process(target=live)).start()
        process.join()
        codes = [process.exitcode]
    notes = [json.loads(line) for line in Path("life").read_text().splitlines()]
    found = {k: [each[k] for each in notes if k in each] for k in ("steps", "evaluated", "end")}
    saved = sorted(int(path.name.split("-")[1]) for path in Path(folder).glob("checkpoint-*"))
    return found | {"codes": codes, "saved": saved, "said": Path("said").read_text()}


def lives(folder, *faults, flags=RESUME, **options):
    """One life for each fault. An empty one is none."""
    stock = life(f"{folder}-stock", flags=None, **options)
    scenes.report(stock=stock, lives=[life(folder, each, flags, **options) for each in faults])


def stops(folder):
    """In mid-epoch, at its end, and at the very last step; and a kill after an epoch's last."""
    faults = (1,), (4, USR1), (6,), (9, KILL), (10,), ()
    lives(folder, *faults, eval_strategy="epoch", eval_on_start=True, save_steps=8)


def by_epoch(folder):
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "dataloader_num_workers": 1}
    faults = (4, TERM, "on_save"), (6,), (8, TERM, "on_prediction_step"), ()
    lives(folder, *faults, dataloader_persistent_workers=True, **options)


def masked(features):
    batch = transformers.default_data_collator(features)
    keep = (torch.rand(batch["input_ids"].shape) > 0.2) & (numpy.random.rand() > 0.1)
    return {"input_ids": batch["input_ids"] * keep, "labels": batch["labels"]}


def random_data(folder):
    is_new = hasattr(TrainingArguments, "train_sampling_strategy")
    order = {"train_sampling_strategy": "group_by_length"} if is_new else {"group_by_length": True}
    options = {"parts": {"data_collator": masked}, "gradient_accumulation_steps": 1, **order}
    lives(folder, (1,), (5,), (9,), (), **options)


def stock_resume(folder):
    """The checkpoint of a stop is the Trainer's own."""
    life(folder, (6,), {})
    resumed = life(folder, flags=None, asked=True, restore_callback_states_from_checkpoint=True)
    scenes.report(stock=life(f"{folder}-stock", flags=None), lives=[resumed])


def long_evaluation(folder):
    class Slow(Trainer):
        def prediction_step(self, *args, **kwargs):
            time.sleep(0.7 * (self.callback_handler.callbacks[-1].at is None))
            return super().prediction_step(*args, **kwargs)

    options = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True}
    lives(folder, (4, TERM, "on_prediction_step"), (), kind=Slow, scores={4: 1}, **options)


BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}


def clock(folder):
    """The best evaluation, at step 6, is one that the Trainer does not save."""
    options = {"scores": {4: 1, 6: 2}, "save_total_limit": 2, **BEST}
    lives(folder, (7, KILL), (), flags={"every": "0.000001s", **RESUME}, **options)


def only_the_best(folder):
    options = {"scores": {2: 1, 4: 2}, "save_total_limit": 1, "save_strategy": "best", **BEST}
    lives(folder, (7,), (), (), **options)


def early_stopping(folder):
    parts = {"callbacks": [transformers.EarlyStoppingCallback(2)]}
    lives(folder, (5,), (), (), scores={2: 1}, parts=parts, **BEST | {"save_steps": 2})


def time_limit(folder):
    """A callback ends the first life, at a step that is also evaluated."""

    class Limit(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop |= state.global_step == 6

    options = {"eval_strategy": "steps", "eval_steps": 2}
    life(folder, parts={"callbacks": [Limit()]}, **options)
    scenes.report(second=life(folder, (7,), **options))


def only_the_model(folder):
    lives(folder, (4,), (), (), save_only_model=True)
    life("weights", (6, KILL), save_only_model=True)
    scenes.report(refused=life("weights", save_only_model=True))


def subclass(folder):
    class Veto(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = False

    class Own(transformers.Seq2SeqTrainer):
        def train(self, *args, **kwargs):
            try:
                return super().train(*args, **kwargs)
            except Exception:
                return None

        def _save_checkpoint(self, model, trial):
            torch.rand(1)
            super()._save_checkpoint(model, trial)

    lives(folder, (3,), (), kind=Own, parts={"callbacks": [Veto()]})


def no_saves(folder):
    scenes.report(lives=[life(folder, (3,), save_strategy="no")])


def jit(folder):
    lives(folder, (3,), (), enable_jit_checkpoint=True, save_strategy="no")


def adapter(folder):
    from peft import LoraConfig, get_peft_model

    def model(r=4):
        return get_peft_model(model_of(), LoraConfig(r=r, lora_dropout=0.1, fan_in_fan_out=True))

    lives(folder, (3,), (), model=model)
    scenes.report(refused=life(folder, model=partial(model, 2)))


def experts(folder):
    """save_pretrained gives this model's weights other names than it has for them."""

    def model():
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_local_experts": 2}
        config = transformers.MixtralConfig(vocab_size=64, **sizes, **heads)
        return transformers.MixtralForCausalLM(config)

    lives(folder, (3,), (), model=model)


def requests(folder):
    first = life(folder, (6,), asked=True)
    other = life(folder, model=partial(model_of, 8))
    named = life(folder, (5,), asked=f"{folder}/checkpoint-4")
    os.truncate(f"{folder}/checkpoint-6/optimizer.pt", 1000)
    scenes.report(first=first, other=other, named=named, damaged=life(folder, (6,), asked=False))


def two_stages(folder, fault, **options):
    first = trainer_for(folder, (), max_steps=5, **options)
    first.train()
    second = trainer_for(folder, fault, model=lambda: first.model, max_steps=4, **options)
    second.train()
    conclude(second)


def stages(folder):
    lives(folder, (2,), (), (), job=two_stages)
    life("rotated", (2,), job=two_stages, save_total_limit=1)
    scenes.report(refused=life("rotated", job=two_stages, save_total_limit=1))


def own_loop(folder):
    class Own(Trainer):
        def train(self, **kwargs):
            self.callback_handler.on_train_begin(self.args, self.state, self.control)

    life(folder, (1,))
    scenes.report(refused=life(folder, kind=Own))


def two_ranks(folder):
    options = {"gradient_accumulation_steps": 1, "eval_strategy": "epoch"}
    lives(folder, (4,), (6, USR1), (), ranks=2, **options)


def zero(folder):
    import deepspeed_trainer

    def job(folder, fault):
        trainer = deepspeed_trainer.make_trainer(folder, max_steps=4)
        trainer.add_callback(Fault(*fault))
        trainer.train()
        conclude(trainer)

    lives(folder, (1,), (), ranks=2, job=job)


def fsdp(folder):
    import dcp_trainers

    dcp_trainers._let_accelerate_shard_on_a_cpu()
    config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT", "auto_wrap_policy": "NO_WRAP"}
    options = {"ddp_backend": "gloo", "optim": "adamw_torch", "max_steps": 4}
    lives(folder, (1,), (), ranks=2, fsdp=True, fsdp_config=config, **options)


if __name__ == "__main__":
    torch.set_num_threads(1)
    adapters = (f"suresave.frameworks.{name}" for name in ("torch", "transformers", "deepspeed"))
    # What each life would take long to import.
    for name in ("deepspeed", "suresave.integrations.installation", "suresave.saving", *adapters):
        importlib.import_module(name)
    model_of().save_pretrained("first")
    gc.freeze()
    scenes.play(globals())
