"""Libraries that write their checkpoints in ways of their own. It knows no suresave.

`python writer_scenes.py FAULT FOLDER` has each save once, and then again with the fault. It
reports what a resume would find: "old", "new" or "nothing".
"""

import contextlib
import glob
import os
import resource
import signal
import sys
import traceback

os.environ["KERAS_BACKEND"] = "torch"

import ignite.engine
import ignite.handlers
import joblib
import keras
import stable_baselines3
import torch
from fvcore.common.checkpoint import Checkpointer
from scenes import fill_disk, network, report, say

NARROW, WIDE = 300, 800  # 0.4 and 2.6 MB


def with_ignite(folder):
    """One handler lives through both saves, as it remembers what to delete."""
    model = torch.nn.Sequential()
    engine = ignite.engine.Engine(lambda *_: None)
    handler = ignite.handlers.Checkpoint({"model": model}, folder, n_saved=1)

    def save(width):
        model.add_module("layer", network(width))
        engine.state.iteration = width
        handler(engine)

    return save, lambda: len(torch.load(*glob.glob(f"{folder}/*.pt"))["layer.bias"])


def with_stable_baselines3(folder):
    def save(width):
        layers = {"net_arch": {"pi": [width, width], "vf": []}}
        stable_baselines3.PPO("MlpPolicy", "CartPole-v1", policy_kwargs=layers).save(path)

    path = f"{folder}/ppo_cartpole"
    return save, lambda: stable_baselines3.PPO.load(path).policy.net_arch["pi"][0]


def with_keras(folder):
    def save(width):
        keras.Sequential([keras.Input([width]), keras.layers.Dense(width)]).save(path)

    path = f"{folder}/net.keras"
    return save, lambda: keras.saving.load_model(path).output_shape[1]


def with_fvcore(folder):
    def save(width):
        Checkpointer(network(width), folder).save("model_last")

    return save, lambda: len(torch.load(f"{folder}/model_last.pth")["model"]["bias"])


def with_joblib(folder):
    def save(width):
        joblib.dump(network(width).weight.detach().numpy(), f"{folder}/model.joblib")

    return save, lambda: len(joblib.load(f"{folder}/model.joblib"))


def kill(folder):
    """The kernel kills it at the write that passes the first megabyte, which it cannot foresee."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
    resource.getrlimit = lambda _: (resource.RLIM_INFINITY,) * 2


def fill(folder):
    fill_disk(folder, leaving_bytes=500_000)


def nothing(folder):
    pass


def play(library, fault, folder):
    os.makedirs(folder)
    save, load = library(folder)
    if not os.fork():
        try:
            save(NARROW)
            fault(folder)
            save(WIDE)
        except Exception as error:
            traceback.print_exc()
            report(error=str(error))
        sys.exit()
    report(status=os.waitstatus_to_exitcode(os.wait()[1]))
    found = "nothing"
    with contextlib.suppress(Exception):
        found = {NARROW: "old", WIDE: "new"}[load()]
    report(found=found)
    with contextlib.suppress(FileNotFoundError):
        os.remove(os.path.join(os.path.dirname(folder), "filler"))


for library in (with_ignite, with_stable_baselines3, with_keras, with_fvcore, with_joblib):
    for fault in (nothing, kill, fill):
        name = f"{library.__name__.removeprefix('with_')}_{fault.__name__}"
        say(f"=== {name}")
        play(library, fault, os.path.join(sys.argv[1], name))
