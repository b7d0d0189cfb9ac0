"""A Lightning script that is stopped, killed and started again. LIGHTNING names the package.

Each attempt is a forked child with `suresave.install`. With `script` as the first argument it is
one plain run, for `suresave run`. A batch depends only on its index, so that a resume can be exact.
"""

import gc
import importlib
import json
import multiprocessing
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

pl = importlib.import_module(os.environ["LIGHTNING"])

import scenes  # noqa: E402
import torch  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

IS_OLD = pl.__version__.startswith("1.")
ModelCheckpoint = pl.callbacks.ModelCheckpoint
BATCHES, EPOCHS = 6, 3  # two batches make a step
ALWAYS = timedelta(microseconds=1)


def note(*what):
    if scenes.is_rank_0():
        with open("trace", "a") as file:
            file.write(" ".join(map(str, what)) + "\n")


class Model(pl.LightningModule):
    """`at` says where it gets which signal, by a line of the trace."""

    def __init__(self, at=None, width=4, name="", rank=0, nan_from=None):
        super().__init__()
        self.layer, self.rate = scenes.network(width), 0.01
        self.at, self.name, self.rank, self.nan_from = at or {}, name, rank, nan_from

    def reach(self, *place):
        line = self.name + " ".join(map(str, place))
        if self.trainer.checkpoint_callbacks and not self.trainer.sanity_checking:
            note(line)
            if line in self.at and self.global_rank == self.rank:
                os.kill(os.getpid(), getattr(signal, self.at[line]))

    def on_train_epoch_start(self):
        self.losses = []

    def training_step(self, batch, index):
        self.reach("batch", self.current_epoch, index)
        self.losses.append(loss := self.layer(batch + index).square().mean())
        return loss * (float("nan") if self.global_step == self.nan_from else 1)

    def validation_step(self, batch, index):
        self.reach("validation", self.current_epoch, index)
        self.log("score", float(self.current_epoch))  # the first epoch is the best

    def on_train_epoch_end(self):
        torch.stack(self.losses)  # which needs a batch
        self.reach("end", self.current_epoch)

    def configure_optimizers(self):
        optimizer, kinds = torch.optim.Adam(self.parameters(), self.rate), torch.optim.lr_scheduler
        plateau = kinds.ReduceLROnPlateau(optimizer, factor=0.7, patience=0)
        return [optimizer], [
            {"scheduler": kinds.ExponentialLR(optimizer, 0.9), "interval": "step"},
            {"scheduler": kinds.ExponentialLR(optimizer, 0.8), "interval": "epoch"},
            {"scheduler": plateau, "monitor": "score"},
        ]


def new_trainer(saver=None, callbacks=(), **options):
    usual = {"accelerator": "cpu", "max_epochs": EPOCHS, "accumulate_grad_batches": 2}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    callbacks = [*callbacks, *([] if saver is None else [ModelCheckpoint(**saver)])]
    return pl.Trainer(callbacks=callbacks, **usual | quiet | options)


def loaders(model, ranks=1):
    sample = torch.ones(model.layer.in_features)
    return DataLoader([sample] * BATCHES * ranks), DataLoader([sample] * 2 * ranks)


def fit(at=None, *, model=None, trainer=None, ckpt_path=None, **options):
    model, trainer = Model(at, **model or {}), trainer or new_trainer(**options)
    trainer.fit(model, *loaders(model, trainer.num_devices), ckpt_path=ckpt_path)
    best = os.path.basename(getattr(trainer.checkpoint_callback, "best_model_path", ""))
    score = float(trainer.callback_metrics.get("score", -1))
    note("after", model.name, scenes.digest(model.state_dict().values()), score, best)
    return trainer


def attempt(folder, job, *arguments, suresave=None, **options):
    """Returns its exit code, what it did, and the checkpoints that it left."""

    def main():
        os.chdir(folder)
        if suresave is not False:
            importlib.import_module("suresave").install(**{"resume": True} | (suresave or {}))
        job(*arguments, **options)

    Path(folder).mkdir(exist_ok=True)
    (trace := Path(folder, "trace")).write_text("")
    (child := multiprocessing.get_context("fork").Process(target=main)).start()
    child.join()
    files = sorted(str(p.relative_to(folder)) for p in Path(folder).rglob("*.ckpt"))
    files = [name.replace("lightning_logs/", "").replace("checkpoints/", "") for name in files]
    return {"code": child.exitcode, "trace": trace.read_text().splitlines(), "files": files}


def series(folder, *moments, job=fit, **options):
    """One attempt for each moment, and one to the end. `stock` is an unbroken run."""
    stock = attempt(f"{folder}-stock", job, suresave=False, **options)
    attempts = [attempt(folder, job, at, **options) for at in (*moments, None)]
    scenes.report(stock=stock, attempts=attempts)


def term(*places):
    return [{place: "SIGTERM"} for place in places]


def stops(folder):
    places = "batch 0 0", "batch 0 5", "batch 1 3", "validation 1 0", "batch 2 5"
    series(folder, *term(*places), {}, saver={"monitor": "score", "filename": "best"})


def validations_in_mid_epoch(folder):
    moments = {"batch 0 1": "SIGUSR1"}, {"validation 1 0": "SIGTERM"}
    series(folder, *moments, val_check_interval=2, max_epochs=-1, max_steps=8)


def kills(folder):
    series(folder, {"batch 1 3": "SIGKILL"}, {"batch 2 0": "SIGKILL"}, {}, logger=False)


def kills_after_step_saves(folder):
    series(folder, {"batch 1 2": "SIGKILL"}, saver={"every_n_train_steps": 1})


def two_savers(folder):
    """The second has not yet noted its best when the first saves."""
    savers = [ModelCheckpoint(), ModelCheckpoint(monitor="score", filename="best")]
    series(folder, {"batch 1 0": "SIGKILL"}, callbacks=savers, max_epochs=2)
    [best] = Path(folder).rglob("best*.ckpt")
    scenes.report(best_epoch=torch.load(best)["epoch"])


def two_ranks(folder):
    """Only the second is told, and it has more to validate."""

    def job(at=None):
        trainer = new_trainer({"monitor": "score"}, devices=2, strategy="ddp_fork", **own_sampler)
        model = Model(at, rank=1)
        model.val_dataloader = lambda: DataLoader([torch.ones(4)] * (2 + model.global_rank))
        trainer.fit(model, loaders(model)[0])
        best = os.path.basename(trainer.checkpoint_callback.best_model_path)
        note("after", scenes.digest(model.state_dict().values()), best)

    own_sampler = {"replace_sampler_ddp" if IS_OLD else "use_distributed_sampler": False}
    os.environ.pop("MASTER_PORT", None)  # Lightning takes a free one
    series(folder, *term("validation 0 1"), job=job)


def killed_in_validation(folder):
    at = {"validation 0 0": "SIGTERM", "validation 0 1": "SIGKILL"}
    scenes.report(attempts=[attempt(folder, fit, at), attempt(folder, fit)])


class Swaps(pl.Callback):
    """Validates with other weights, as one that averages them does."""

    def on_validation_start(self, trainer, model):
        model.layer.weight.data.neg_()

    on_validation_end = on_validation_start

    def on_train_end(self, trainer, model):
        model.layer.bias.data.zero_()


def swapped_weights(folder):
    at = {"validation 1 0": "SIGTERM", "validation 1 1": "SIGKILL"}
    series(folder, at, {}, callbacks=[Swaps()])


def clock(folder):
    options = {"saver": {"monitor": "score", "save_top_k": 2}, "suresave": {"every": ALWAYS}}
    moments = {"batch 1 4": "SIGKILL"}, {"batch 2 3": "SIGKILL"}, None
    scenes.report(attempts=[attempt(folder, fit, at, **options) for at in moments])


def diverges(folder):
    options = {"model": {"nan_from": 1}, "suresave": {"every": ALWAYS}}
    first = attempt(folder, fit, {"batch 1 3": "SIGKILL"}, **options)
    scenes.report(attempts=[first, attempt(folder, fit)])


def early_stopping(folder):
    stopper = pl.callbacks.EarlyStopping("score", patience=1)
    series(folder, {}, callbacks=[stopper], saver={"monitor": "score"})
    stock = f"{folder}-2"
    attempt(stock, fit, callbacks=[stopper], suresave=False)
    scenes.report(after_stock=attempt(stock, fit, callbacks=[stopper]))


def older_experiments(folder):
    attempt(folder, fit, suresave=False)
    attempt(folder, fit, {"batch 1 0": "SIGKILL"}, suresave=False)
    attempt(folder, fit, {"batch 0 0": "SIGKILL"}, suresave=False)
    scenes.report(resumed=attempt(folder, fit), longer=attempt(folder, fit, max_epochs=4))
    scenes.report(fixed=attempt(folder, fit, logger=pl.loggers.CSVLogger(".", version=9)))


def refusals(folder):
    saver = {"dirpath": "out", "save_weights_only": True}
    attempt(folder, fit, {"batch 1 0": "SIGKILL"}, saver=saver)
    scenes.report(weights_only=attempt(folder, fit, saver=saver))
    attempt(folder, fit, {"batch 1 0": "SIGKILL"})
    scenes.report(other_model=attempt(folder, fit, model={"width": 5}))
    [path] = Path(folder).glob("lightning_logs/*/checkpoints/*.ckpt")
    os.truncate(path, 1000)
    scenes.report(damaged=attempt(folder, fit))


def own_resume(folder):
    saver = {"dirpath": "out", "save_last": True} | ({} if IS_OLD else {"save_on_exception": True})
    plain = {"saver": saver, "suresave": {"resume": False}, "ckpt_path": "last"}
    moments = *term("batch 0 2", "batch 1 2"), None
    scenes.report(attempts=[attempt(folder, fit, at, **plain) for at in moments])
    named = f"{folder}-named"
    attempt(named, fit, *term("batch 1 2"), saver={"dirpath": "out"})
    path = "out/epoch=0-step=3.ckpt"
    scenes.report(named=attempt(named, fit, saver={"dirpath": "out"}, ckpt_path=path))


def own_handler(folder):
    def job(at=None):
        trainer = new_trainer()
        signal.signal(signal.SIGTERM, lambda *_: (note("handler"), vars(trainer).update(stop)))
        fit(at, trainer=trainer)

    stop = {"should_stop": True}
    series(folder, *term("batch 1 0"), job=job)


def folds(folder, **options):
    def job(at=None):
        for fold in "abc":
            fit(at, model={"name": fold, "width": ord(fold) - 95}, max_epochs=1, **options)

    series(folder, *term("bbatch 0 2"), job=job)


def folds_in_one_folder(folder):
    folds(folder, saver={"dirpath": "out"})


def stages(folder):
    def job(at=None):
        trainer, model = new_trainer(max_epochs=1), Model(at)
        trainer.validate(model, loaders(model)[1], verbose=False)  # which settles the folder
        trainer.fit(model, *loaders(model))
        trainer.fit_loop.max_epochs = 3
        trainer.fit(model, *loaders(model))
        note("after", scenes.digest(model.state_dict().values()))

    series(folder, *term("batch 2 1"), job=job)


def tuned(folder):
    def job(at=None):
        finder = pl.callbacks.LearningRateFinder(num_training_steps=2, update_attr=False)
        trainer, model = new_trainer(), Model()
        new_trainer(fast_dev_run=True).fit(quiet := Model(name="after "), *loaders(quiet))
        tuner = trainer.tuner if IS_OLD else pl.tuner.Tuner(trainer)
        tuner.lr_find(model, *loaders(model), num_training=2, update_attr=False)
        fit(at, callbacks=[finder])

    series(folder, *term("batch 1 2"), job=job)


def slurm(folder):
    def job(at=None):
        Path("scontrol").write_text('#!/bin/sh\necho "scontrol $*" >> trace\n')
        os.chmod("scontrol", 0o755)
        os.environ["PATH"] = os.getcwd() + os.pathsep + os.environ["PATH"]
        os.environ.update(SLURM_NTASKS="1", SLURM_JOB_NAME="job", SLURM_JOB_ID="77")
        os.environ.update(SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NODEID="0")
        Model.losses = []  # Lightning's own resume skips on_train_epoch_start
        note("from", os.path.basename(fit(at).ckpt_path or ""))

    requeue = {"batch 1 2": "SIGUSR1"}
    for name, then in (("killed", "SIGKILL"), ("stopped", "SIGTERM")):
        first = attempt(f"{folder}-{name}", job, requeue | {"batch 1 3": then})
        scenes.report(**{name: [first, attempt(f"{folder}-{name}", job)]})


if __name__ == "__main__":
    if sys.argv[1] == "script":
        fit(**json.loads(sys.argv[2]))
    else:
        torch.set_num_threads(1)
        torch.optim.Adam([torch.ones(1)])  # whose first call imports much
        for name in ("integrations.installation", "frameworks.lightning", "frameworks.torch"):
            importlib.import_module(f"suresave.{name}")  # which hooks nothing yet
        gc.freeze()
        scenes.play(globals())
