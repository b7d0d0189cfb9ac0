"""A Lightning script. LIGHTNING names the package."""

import importlib
import os
import tempfile

pl = importlib.import_module(os.environ["LIGHTNING"])  # before torch, as many scripts have it

import scenes  # noqa: E402
import torch  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

IS_OLD = pl.__version__.startswith("1.")
ModelCheckpoint = pl.callbacks.ModelCheckpoint


class Model(pl.LightningModule):
    def __init__(self, rate=0.01, width=scenes.WIDTH):
        super().__init__()
        self.save_hyperparameters()
        self.layer = scenes.network(width)

    def training_step(self, batch, index):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


class AtSave(pl.Callback):
    """Acts when the checkpoint of an epoch is put together."""

    def __init__(self, epoch, action):
        self.epoch, self.action = epoch, action

    def on_save_checkpoint(self, trainer, model, checkpoint):
        if trainer.current_epoch == self.epoch:
            self.action(checkpoint)


def fit(model, *callbacks, epochs=4, resume=None, **options):
    options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, **options}
    trainer = pl.Trainer(
        max_epochs=epochs, callbacks=list(callbacks), enable_model_summary=False, **options
    )
    trainer.fit(model, DataLoader(scenes.samples(width=model.hparams.width)), ckpt_path=resume)
    return trainer


def saver(folder, **options):
    return ModelCheckpoint(folder, filename="{epoch}", **options)


def with_closure(model):
    def schedule(step):
        return step

    # Lightning itself clears out what cannot be pickled, but only before training begins.
    model.on_train_start = lambda: model.hparams.update(schedule=schedule)
    return model


def report_hyperparameters(path):
    saved = torch.load(path, weights_only=False).get("hyper_parameters")
    scenes.report(hyperparameters=saved and dict(saved))


def whole(folder):
    calls = []
    fit(model := Model(), saver(folder, save_top_k=-1), AtSave(0, calls.append))
    scenes.report_outcome(model)
    scenes.report(hook_calls=len(calls), size=os.path.getsize(f"{folder}/epoch=3.ckpt"))


def interrupted(folder):
    trap = AtSave(2, lambda checkpoint: checkpoint.update(trap=scenes.Trap(scenes.hold)))
    fit(Model(), saver(folder, save_last=True), trap)


def resumed(folder):
    fit(model := Model(), saver(folder), resume=f"{folder}/last.ckpt")
    scenes.report_outcome(model)


def closure(folder):
    fit(with_closure(Model()), saver(folder), epochs=1)
    report_hyperparameters(f"{folder}/epoch=0.ckpt")


def incident_a(folder):
    model = Model(width=6300)  # 160 MB
    limit = AtSave(0, lambda _: scenes.limit_memory(60_000_000))
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.01)
    fit(with_closure(model), saver(folder), limit, epochs=1)


def full_disk(folder):
    def fill(checkpoint):
        os.listdir(folder)  # by then a rotation in the background has freed its room
        scenes.fill_disk(folder)

    fit(Model(), saver(folder), AtSave(2, fill))


def monitored(folder):
    model = Model()
    model.on_train_epoch_end = lambda: model.log("score", abs(model.current_epoch - 1.0))
    fit(model, saver(folder, monitor="score", save_top_k=-1))


def in_the_background(folder):
    """What is on the disk as each epoch begins."""
    look, seen, model = scenes.slow_down_the_disk(), [], Model()
    os.makedirs(folder, exist_ok=True)
    model.on_train_epoch_start = lambda: seen.append(look(folder))
    ranks = {"devices": 2, "strategy": "ddp"} if "RANK" in os.environ else {}
    trainer = fit(model, saver(folder, save_last=True if IS_OLD else "link"), **ranks)
    scenes.report_outcome(model)
    left = look(folder)
    trainer.save_checkpoint(path := f"{folder}/final.ckpt")
    if trainer.global_rank == trainer.world_size - 1:
        scenes.say(f"LOADED {torch.load(path, weights_only=False)['global_step']}")
    scenes.report(seen=seen, left=left)


def unwritable(folder):
    trainer = fit(Model(), enable_checkpointing=False, epochs=1)
    os.mkdir(folder, 0o555)
    inside = os.open(folder, os.O_RDONLY)  # the folders above it are closed to other users too
    os.seteuid(65534)
    try:
        trainer.save_checkpoint(f"/proc/self/fd/{inside}/a.ckpt")
    finally:
        os.seteuid(0)
    scenes.report(saved=os.listdir(folder))


def small_temp_folder(folder):
    usual, tempfile.tempdir = tempfile.tempdir, folder
    try:
        fit(Model(), saver("small_temp_folder"), epochs=1)
    finally:
        tempfile.tempdir = usual


def linked(folder):
    fit(Model(), saver(folder, save_last="link"), epochs=2)


def link_then_file(folder):
    trainer = fit(Model(), saver(folder, save_last="link"), epochs=1)
    trainer.save_checkpoint(f"{folder}/last.ckpt", weights_only=True)


def remote(folder):
    import fsspec

    fit(Model(), saver(f"memory://{folder}"), epochs=1)
    scenes.report(saved=fsspec.filesystem("memory").ls(folder, detail=False))


def file_url(folder):
    trainer = fit(with_closure(Model()), enable_checkpointing=False, epochs=1)
    trainer.save_checkpoint(f"file://{os.path.abspath(folder)}/a.ckpt")
    report_hyperparameters(f"{folder}/a.ckpt")


def too_large(folder):
    fit(Model(), saver(folder, every_n_epochs=100), epochs=1)
    scenes.report(files=os.listdir(os.path.dirname(folder)))


def plugin(folder):
    from suresave.integrations.lightning import SureSaveIO

    fit(with_closure(Model()), saver(folder), epochs=2, plugins=[SureSaveIO()])
    report_hyperparameters(f"{folder}/epoch=1.ckpt")
    scenes.report(files=os.listdir(folder))
    fit(model := Model(), saver(folder), resume=f"{folder}/epoch=1.ckpt", plugins=[SureSaveIO()])
    scenes.report_outcome(model)


def plugin_on_full_disk(folder):
    from suresave.integrations.lightning import SureSaveIO

    fill = AtSave(2, lambda _: scenes.fill_disk(folder))
    fit(Model(), saver(folder), fill, plugins=[SureSaveIO(wait_for_space=0)])


def fabric(folder):
    package = "lightning.fabric" if pl.__name__ == "lightning.pytorch" else "lightning_fabric"
    fabric = importlib.import_module(package).Fabric(accelerator="cpu")
    network = scenes.network()
    model, optimizer = fabric.setup(network, torch.optim.Adam(network.parameters()))
    for sample in scenes.samples():
        fabric.backward(model(sample).square().mean())
        optimizer.step()
    state = {"model": network.state_dict(), "closure": lambda: 0}
    fabric.save(*((state, f"{folder}/a.ckpt") if IS_OLD else (f"{folder}/a.ckpt", state)))
    scenes.report(keys=sorted(torch.load(f"{folder}/a.ckpt")["model"]))


def two_ranks(folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = Model()
    model.configure_optimizers = lambda: ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.Adam
    )
    fit(model, saver(folder, save_last="link"), epochs=2, devices=2, strategy="ddp")


if __name__ == "__main__":
    scenes.play(globals())
