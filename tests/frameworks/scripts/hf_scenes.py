"""A script for Hugging Face's Trainer."""

import glob
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import moments
import numpy
import scenes
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

DATA = [{"input_ids": ids, "labels": ids} for ids in torch.arange(64).view(8, 8)]


def language_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 1000, "n_positions": 8, "n_embd": 128, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


class Acting(Trainer):
    """Acts in the save of one step: between the weights and the optimizer, or before the JSON."""

    step = action = None
    is_late = False

    def _save_optimizer_and_scheduler(self, folder):
        if self.state.global_step == self.step and not self.is_late:
            self.action()
        super()._save_optimizer_and_scheduler(folder)

    def _save_rng_state(self, folder):
        super()._save_rng_state(folder)
        if self.state.global_step == self.step and self.is_late:
            self.action()


def trainer_for(folder, model=None, *, step=None, action=None, is_late=False, **options):
    options = {"max_steps": 8, "save_steps": 2, "per_device_train_batch_size": 1, **options}
    scores = iter(options.pop("scores", ()))
    arguments = TrainingArguments(
        folder, use_cpu=True, report_to=[], disable_tqdm=True, logging_strategy="no", **options
    )
    trainer = Acting(
        model or language_model(),
        arguments,
        train_dataset=DATA,
        eval_dataset=DATA[:1],
        compute_metrics=lambda _: {"score": next(scores)},
    )
    trainer.step, trainer.action, trainer.is_late = step, action, is_late
    return trainer


def finish(trainer, **options):
    trainer.train(**options)
    scenes.report_outcome(trainer.model)


def size_of(folder):
    return sum(entry.stat().st_size for entry in os.scandir(folder))


def whole(folder):
    seen = []

    class Uploader(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            seen.append(sorted(os.listdir(f"{folder}/checkpoint-{state.global_step}")))

    trainer = trainer_for(folder)
    trainer.add_callback(Uploader())
    finish(trainer)
    scenes.report(files=seen[-1], size=size_of(f"{folder}/checkpoint-8"))


def interrupted(folder):
    trainer_for(folder, step=6, action=scenes.hold, save_total_limit=1).train()


def interrupted_on_rank_1(folder):
    def hold():
        if os.environ["RANK"] == "1":
            scenes.hold()

    trainer_for(folder, step=6, action=hold, save_total_limit=1).train()


def failing_on_rank_1(folder):
    def fail():
        if os.environ["RANK"] == "1":
            raise OSError("rank 1 cannot write")

    trainer_for(folder, step=6, action=fail, save_total_limit=1).train()


def resumed(folder):
    scenes.report(resumed_from=os.path.basename(get_last_checkpoint(folder)))
    finish(trainer_for(folder, save_total_limit=1), resume_from_checkpoint=True)


def full_disk(folder):
    trainer_for(folder, step=6, action=lambda: scenes.fill_disk(folder), save_total_limit=1).train()


def full_disk_at_the_json(folder):
    fill = lambda: scenes.fill_disk(folder)  # noqa: E731
    finish(trainer_for(folder, step=6, action=fill, is_late=True, save_total_limit=1))


def at_any_moment(folder):
    trainer = trainer_for(folder, max_steps=2, save_total_limit=1)
    trainer.train()
    trainer.state.global_step = 4
    moments.report_outcomes(folder, folder, lambda: trainer._save_checkpoint(trainer.model, None))


def best(folder):
    options = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "score"}
    trainer = trainer_for(
        folder, scores=[1, 3, 2, 2], save_total_limit=2, load_best_model_at_end=True, **options
    )
    finish(trainer)
    stored = {}
    for name in sorted(os.listdir(folder)):
        with open(f"{folder}/{name}/trainer_state.json") as file:
            stored[name] = json.load(file)["best_model_checkpoint"]
    scenes.report(best=trainer.state.best_model_checkpoint, stored=stored)


def best_without_a_limit(folder):
    options = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "score"}
    finish(trainer_for(folder, scores=[1, 3, 2, 2], load_best_model_at_end=True, **options))


def in_the_background(folder):
    """What is on the disk a step after each save, and when each is pushed."""
    look, seen, pushed = scenes.slow_down_the_disk(), [], []

    class Watcher(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step % 2:
                seen.append(look(folder))

    class Pushing(Acting):
        def _push_from_checkpoint(self, path):
            names = ThreadPoolExecutor().submit(os.listdir, path).result()  # as an uploader would
            pushed.append([self.state.global_step, path, "optimizer.pt" in names])

    options = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "score"}
    trainer = trainer_for(
        folder, scores=[1, 3, 2, 2], save_total_limit=2, load_best_model_at_end=True, **options
    )
    trainer.__class__, trainer.args.push_to_hub = Pushing, True
    trainer.add_callback(Watcher())
    finish(trainer)
    scenes.report(seen=seen, pushed=pushed, left=look(folder))


def full_disk_in_the_background(folder):
    """The disk fills once the Trainer has left its save of step 4 behind."""
    scenes.slow_down_the_disk()
    from tests import slow_disk

    class Filler(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 5 and scenes.is_rank_0():
                slow_disk.held.wait()
                with slow_disk.unseen():
                    scenes.fill_disk(folder)

    trainer = trainer_for(folder, save_total_limit=1)
    trainer.add_callback(Filler())
    try:
        trainer.train()
    finally:
        scenes.say(f"RANK {trainer.args.process_index} ENDS AT {trainer.state.global_step}")


def metric_that_is_not_json(folder):
    trainer = trainer_for(folder, max_steps=2)

    class Logger(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            trainer.log({"score": numpy.float32(0.5)})

    trainer.add_callback(Logger())
    trainer.train()


def late_rank_1(folder):
    """It comes to the save of step 4 only once rank 0 has written all of its part."""

    class Late(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 4 and os.environ["RANK"] == "1":
                while not glob.glob(f"{folder}/.suresave-*/checkpoint-4/trainer_state.json"):
                    time.sleep(0.01)
                time.sleep(11)  # longer than rank 0 waits for a rank without suresave
                scenes.say(f"MEANWHILE {glob.glob('checkpoint-*', root_dir=folder)}")

    trainer = trainer_for(folder, max_steps=4, save_total_limit=1)
    trainer.add_callback(Late())
    trainer.store_flos = lambda: None  # the save's one collective, which a search also leaves out
    trainer.train()
    if os.environ["RANK"] == "0":
        trainer.state.global_step = 5
        trainer._save_checkpoint(trainer.model, None)  # alone, as a signal handler might
    trainer.accelerator.wait_for_everyone()


def reused_folder(folder):
    """An earlier run got further, on a machine whose clock was ahead."""
    trainer_for(folder, save_steps=8).train()
    os.utime(f"{folder}/checkpoint-8", (4e9, 4e9))
    trainer_for(folder, max_steps=2, save_total_limit=1).train()
    scenes.report(left=os.listdir(folder))


def saved_twice(folder):
    trainer = trainer_for(folder, max_steps=2)
    trainer.train()
    with open(f"{folder}/checkpoint-2/notes.txt", "w") as file:
        file.write("mine")
    trainer.state.best_metric = 7
    trainer._save_checkpoint(trainer.model, None)
    with open(f"{folder}/checkpoint-2/trainer_state.json") as file:
        metric = json.load(file)["best_metric"]
    scenes.report(
        metric=metric, left=os.listdir(folder), files=sorted(os.listdir(f"{folder}/checkpoint-2"))
    )


def adapter(folder):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(language_model(), LoraConfig(r=64, fan_in_fan_out=True))
    trainer_for(folder, model, max_steps=2).train()
    scenes.report(size=size_of(f"{folder}/checkpoint-2"))


def tied_by_hand(folder):
    class Tied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = torch.nn.Embedding(64, 8), torch.nn.Linear(8, 64)
            self.head.weight = self.embedding.weight

        def forward(self, input_ids, labels):
            return {"loss": self.head(self.embedding(input_ids)).mean()}

    trainer_for(folder, Tied(), max_steps=2).train()


def contradictory_generation(folder):
    model = language_model()
    model.generation_config.temperature = 0.5  # without sampling
    model.generation_config.do_sample = False
    trainer_for(folder, model, max_steps=2).train()


if __name__ == "__main__":
    scenes.play(globals())
