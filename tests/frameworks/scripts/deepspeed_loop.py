"""A small training loop on DeepSpeed, for the tests' scripts to put together."""

import logging
import warnings
from contextlib import suppress

import deepspeed
import torch
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from forked_ranks import digest, rank

# Gloo does without this extension, which takes a minute to compile.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# Slow imports, once for all ranks.
torch.optim.Adam([torch.zeros(1)])
with suppress(ImportError):
    import deepspeed.module_inject.auto_ep_layer
deepspeed.utils.logger.setLevel(logging.WARNING)
warnings.simplefilter("ignore", FutureWarning)

WIDTH = 301  # odd, so that ZeRO pads the last shard


class CountingSGD(torch.optim.SGD):
    """Counts its steps in the parameter groups, as the elastic layout expects."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, lr, momentum=0.9)

    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
        super().step()


def make_model(frozen=False, width=WIDTH):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(width, width).requires_grad_(not frozen) for _ in range(3)]
    layers[0].bias.requires_grad_()
    return torch.nn.Sequential(layers[0], torch.nn.Dropout(0.1), *layers[1:])


def make_config(stage, elastic, **more):
    return {
        "train_micro_batch_size_per_gpu": 4,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "elastic_checkpoint": elastic,
            "reduce_bucket_size": 1_000_000,
            "allgather_bucket_size": 1_000_000,
            "stage3_param_persistence_threshold": 0,
            "stage3_gather_16bit_weights_on_model_save": True,
        },
        **more,
    }


def make_engine(stage=2, *, model=None, optimizer=torch.optim.Adam, elastic=False, **more):
    deepspeed.init_distributed("gloo")
    model = make_model() if model is None else model
    inner = optimizer([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=inner,
        lr_scheduler=torch.optim.lr_scheduler.ExponentialLR(inner, 0.9),
        config=make_config(stage, elastic, **more),
    )
    return engine


def train(engine, until):
    """Each step's batch and dropout follow from its number."""
    dtype = next(engine.parameters()).dtype
    while engine.global_steps < until:
        torch.manual_seed(2 * engine.global_steps + rank())
        output = engine(torch.randn(4, engine.module[0].in_features).to(dtype))
        engine.backward(output.float().square().mean())
        engine.step()


def make_experts():
    deepspeed.init_distributed("gloo")
    model = make_model()
    model.append(MoE(WIDTH, torch.nn.Linear(WIDTH, WIDTH), num_experts=2, ep_size=2))
    model.register_forward_hook(lambda _, __, outputs: outputs[0])

    def make_optimizer(parameters, lr):
        group = {"params": parameters, "name": "all"}
        return torch.optim.Adam(split_params_into_different_moe_groups_for_optimizer(group), lr)

    return make_engine(model=model, optimizer=make_optimizer)


def make_pipeline():
    deepspeed.init_distributed("gloo")
    stages = deepspeed.PipelineModule(list(make_model()), 2, loss_fn=torch.nn.functional.mse_loss)
    return make_engine(0, model=stages)


def train_pipeline(engine, until):
    while engine.global_steps < until:
        torch.manual_seed(engine.global_steps)
        engine.train_batch(iter([(torch.randn(4, WIDTH), torch.zeros(4, WIDTH))]))


def state_of(engine):
    """The step, a digest of this rank's weights and optimizer state, and the rate."""
    optimizer = getattr(engine.optimizer, "optimizer", engine.optimizer)
    tensors = [_own_part(parameter) for parameter in engine.parameters()]
    for state in optimizer.state.values():
        tensors += [torch.as_tensor(state[key]) for key in sorted(state)]
    return [engine.global_steps, digest(tensors), engine.get_lr()]


def _own_part(parameter):
    """Without ZeRO-3's padding, which 0.16 leaves uninitialized."""
    if not hasattr(parameter, "ds_tensor"):
        return parameter
    return parameter.ds_tensor[: parameter.ds_numel - rank() * parameter.ds_tensor.numel()]
