"""Runs of mmengine or mmcv that are stopped and resumed. Each is forked, under `install()`.

The framework's script gives `train(folder, at_step, **options)`, which returns the model.
"""

import json
import os
import signal
import sys
from pathlib import Path

import forked_ranks
import scenes
import torch

import suresave
from suresave.frameworks import mmcv, mmengine  # noqa: F401  (once, for all forks)

BATCHES, EPOCHS = 4, 3


def loader(rank=0, ranks=1):
    """It shuffles by the epoch, as both frameworks' own samplers do."""
    samples = scenes.samples(BATCHES * ranks, width=4)
    sampler = torch.utils.data.DistributedSampler(samples, ranks, rank)
    return torch.utils.data.DataLoader(samples, sampler=sampler)


def play(train, runs):
    """`runs` has the options for each, by a name whose first word is its folder."""
    for name in sys.argv[1:] or runs:
        options = runs[name]
        scenes.say(f"=== {name}")
        folder = Path(name.partition("_")[0]).absolute()
        options.pop("before", str)(folder)
        codes = _in_child(train, str(folder), **options)
        files = sorted(path.name for path in folder.glob("*.pth"))
        pointers = [path.read_text() for path in folder.glob("last_checkpoint")]
        pointers += map(os.readlink, folder.glob("latest.pth"))
        scenes.report(codes=codes, files=files, pointer=[*map(os.path.basename, pointers)])


def _in_child(train, folder, ranks=1, install=(), **options):
    def launch():
        if install is not None:
            suresave.install(**{"resume": True, **dict(install)})
        codes = forked_ranks.on_ranks(lambda: _rank(train, folder, ranks, **options), count=ranks)
        Path("codes").write_text(json.dumps(codes))

    forked_ranks.run(launch, count=1)
    return json.loads(Path("codes").read_text())


def _rank(train, folder, ranks, term_at=0, kill_at=0, nan_at=0, **options):
    steps = []

    def at_step(step, model):
        scenes.report(steps=[*steps, step])
        steps.append(step)
        if step == term_at and forked_ranks.rank() == ranks - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        if step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if step == nan_at:
            next(model.parameters()).data.fill_(float("nan"))

    scenes.report(steps=steps)
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
    try:
        model = train(folder, at_step, loader(forked_ranks.rank(), ranks), **options)
    except Exception as error:
        scenes.report(error=f"{type(error).__name__}: {error}")
        sys.excepthook(*sys.exc_info())
        sys.exit(1)
    scenes.report_outcome(model)


def cut(name):
    return lambda folder: os.truncate(folder / name, 100)


def _write_base(folder):
    folder.mkdir()
    torch.save({"layer.weight": torch.ones(4, 4), "layer.bias": torch.ones(4)}, folder / "base.pth")


def common_runs():
    stock, always = {"install": None}, {"install": {"every": "0.000001s"}}
    by_iter, pairs = {"by_epoch": False}, {"accumulation": 2}
    return {
        "epochs": {**stock, **pairs},
        "stop_first": {"term_at": 5, **pairs},
        "stop_at_the_last_batch": {"term_at": 8, **pairs},
        "stop_resumed": pairs,
        "stop_finished": pairs,
        "stop_another_model": {"width": 5},
        "iters": {**stock, **by_iter},
        "iter_first": {"term_at": 5, **by_iter},
        "iter_with_a_regular_save": {"term_at": 6, **by_iter},
        "iter_resumed": by_iter,
        "iter_finished": by_iter,
        "clock_killed": {**always, "kill_at": 7, **pairs},
        "clock_resumed": {**always, **pairs, "before": cut("iter_6.pth"), "kill_at": 11},
        "clock_last": {**always, **pairs},
        "nan_first": {**always, "nan_at": 7, "kill_at": 10},
        "nan_resumed": {"kill_at": 7},
        "own_first": {"term_at": 5},
        "own_asks": {**always, "resume_from": "epoch_1.pth", "kill_at": 5},
        "own_names_ours": {**always, "resume_from": "iter_5.pth"},
        "start_weights": {"load_from": "base.pth", "before": _write_base, "kill_at": 6},
        "start_resumed": {"load_from": "base.pth", "kill_at": 5},
        "start_none_usable": {"before": cut("epoch_1.pth")},
        "averaged": {**stock, "ema": True},
        "ema_first": {"term_at": 6, "ema": True},
        "ema_resumed": {"ema": True},
        "ranks": {**stock, "ranks": 2},
        "pair_first": {"term_at": 5, "ranks": 2},
        "pair_resumed": {"ranks": 2},
    }
