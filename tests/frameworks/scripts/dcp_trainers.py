"""Trainers that save through DCP, on two CPU ranks. It knows no suresave.

Each job trains until `until`, from the checkpoint `resumed` if there is one, and saves into
`folder`. Only Lightning's model-parallel strategy runs on a CPU as it is.
"""

import functools

import forked_ranks
import lightning
import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from lightning.fabric import Fabric
from lightning.fabric.accelerators import CPUAccelerator
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.checkpoint import CheckpointException, state_dict_saver
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import Trainer, TrainerCallback, TrainingArguments

WIDTH = 400  # with Adam's state a checkpoint takes 1.9 MB


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH))


def batch(step):
    return torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(step))


def record_weights(name, model):
    own = [p.to_local() if hasattr(p, "to_local") else p for p in model.parameters()]
    forked_ranks.record(name, forked_ranks.digest(own))


def lightning_trainer(name, folder, until, resumed=None):

    class Model(lightning.LightningModule):
        def configure_model(self):
            self.network = fully_shard(network(), mesh=self.device_mesh["data_parallel"])

        def training_step(self, _):
            return self.network(batch(self.global_step)).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    strategy = lightning.pytorch.strategies.ModelParallelStrategy(2, 1)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=until, logger=False,
        callbacks=ModelCheckpoint(folder, "last", enable_version_counter=False),
        enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(model := Model(), [0], ckpt_path=resumed and f"{resumed}/last.ckpt")
    record_weights(name, model)


def _fabric_loop(name, folder, until, resumed, model, save, load):
    optimizer = torch.optim.Adam(model.parameters())
    state = {"model": model, "optimizer": optimizer, "step": 0}
    if resumed:
        load(f"{resumed}/last.ckpt", state)
    while state["step"] < until:
        model(batch(state["step"])).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        state["step"] += 1
        save(f"{folder}/last.ckpt", state)
    record_weights(name, model)


def fabric(name, folder, until, resumed=None):

    def parallelize(model, mesh):
        return fully_shard(model, mesh=mesh["data_parallel"])

    strategy = ModelParallelStrategy(parallelize, 2, 1)
    (each := Fabric(accelerator="cpu", devices=2, strategy=strategy)).launch()
    _fabric_loop(name, folder, until, resumed, each.setup(network()), each.save, each.load)


def fabric_fsdp(name, folder, until, resumed=None):
    """Fabric refuses this strategy without a GPU, so the script uses the strategy itself."""

    cpu = torch.device("cpu")
    strategy = FSDPStrategy(CPUAccelerator(), [cpu] * 2, LightningEnvironment())
    strategy.setup_environment()
    model = FullyShardedDataParallel(network(), device_id=cpu, use_orig_params=True)
    save, load = strategy.save_checkpoint, strategy.load_checkpoint
    _fabric_loop(name, folder, until, resumed, model, save, load)


def _let_accelerate_shard_on_a_cpu():
    """It turns to FSDP only where it finds a GPU, though all of it works on a CPU."""
    stock = AcceleratorState.__init__

    @functools.wraps(stock)
    def __init__(self, *args, fsdp_plugin=None, **options):
        stock(self, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = __init__


def accelerate(name, folder, until, resumed=None):

    _let_accelerate_shard_on_a_cpu()
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    accelerator, model = Accelerator(cpu=True, fsdp_plugin=plugin), network()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    if resumed:
        accelerator.load_state(f"{resumed}/last")
    for step in range(int(next(iter(optimizer.state.values()), {"step": 0})["step"]), until):
        accelerator.backward(model(batch(step)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        accelerator.save_state(f"{folder}/last")
    record_weights(name, model)


def hf_trainer(name, folder, until, resumed=None):

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network()

        def forward(self, x):
            return {"loss": self.network(x).square().mean()}

    class Stop(TrainerCallback):
        def on_save(self, args, state, control, **_):
            control.should_training_stop = state.global_step >= until

    _let_accelerate_shard_on_a_cpu()
    config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT", "auto_wrap_policy": "NO_WRAP"}
    arguments = TrainingArguments(
        folder, use_cpu=True, ddp_backend="gloo", fsdp=True, fsdp_config=config, max_steps=4,
        save_steps=1, save_total_limit=1, per_device_train_batch_size=1, disable_tqdm=True,
        optim="adamw_torch", report_to=[],
    )  # fmt: skip
    samples = [{"x": batch(step)} for step in range(8)]
    trainer = Trainer(Model(), arguments, train_dataset=samples, callbacks=[Stop()])
    trainer.train(resume_from_checkpoint=bool(resumed))
    record_weights(name, trainer.model)


JOBS = [lightning_trainer, fabric, fabric_fsdp, accelerate, hf_trainer]


def killed(job, folder):
    """In the second checkpoint, once DCP has written its first part."""
    steps, stock = [], state_dict_saver._save_state_dict
    register_optimizer_step_post_hook(lambda *_: steps.append(1))

    def save_and_die(*args, **options):
        metadata = stock(*args, **options)
        if len(steps) == 2:
            torch.distributed.barrier()
            forked_ranks.kill_all()
        return metadata

    state_dict_saver._save_state_dict = save_and_die
    job("", folder, 3)


def on_a_full_disk(job, folder):
    try:
        job("", folder, 1)
    except CheckpointException as error:
        causes = [getattr(each, "cause", "") for each, _ in error.failures.values()]
        forked_ranks.record(f"{job.__name__} causes", sorted(set(causes)))
