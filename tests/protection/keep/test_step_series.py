import os
import random

import pytest

from suresave.formats.names import Pattern
from suresave.protection.keep.step_series import Rule, series_of, surplus
from suresave.protection.keep.tracking import SavedFile
from suresave.protection.keep.traits import Traits, pack

HOME = os.path.abspath("/project")


def series_in(names, rules, writers=None, traits=None):
    """Of files that were written in this order."""
    paths = [os.path.join(HOME, *name.split("/")) for name in names.split()]
    files = [
        SavedFile(
            p, p, at, 1, 0, writers[at] if writers else "", traits[at] if traits else Traits()
        )
        for at, p in enumerate(paths)
    ]
    return series_of(files, [Rule(Pattern(glob, HOME), count) for glob, count in rules.items()])


def doomed(names, rules, writers=None, traits=None, wanted=()):
    """Those that the rules let go."""
    series = series_in(names, rules, writers, traits)
    gone = surplus(series, lambda each: os.path.basename(each.path) in wanted)
    orders = {file.order for each in gone for file in each.files}
    return " ".join(name for at, name in enumerate(names.split()) if at in orders)


def noise(seed, **more):
    generator = random.Random(seed)
    return Traits(
        samples=tuple(pack([generator.random() for _ in range(48)]) for _ in "ab"), **more
    )


@pytest.mark.parametrize(
    ("names", "rules", "expected"),
    [
        ("e1.pt e2.pt e3.pt e4.pt", {"*.pt": 2}, "e1.pt e2.pt"),
        ("e900.pt e1000.pt e5.pt", {"*.pt": 1}, "e900.pt"),  # e5 begins another run
        ("e1.pt e2.pt e1.bin e2.bin", {"*.pt": 1}, "e1.pt"),
        ("best.pt e1.pt last.pt e2.pt", {"*.pt": 1}, "e1.pt"),
        ("e1-loss0.93.pt e2-loss0.5.pt e3-loss1.25e-3.pt", {"e*": 2}, "e1-loss0.93.pt"),
        ("epoch1_reward-2.5.pt epoch2_reward3.0.pt", {"*.pt": 1}, "epoch1_reward-2.5.pt"),
        ("epoch1_dice0.91.pt epoch2_dice0.85.pt", {"*.pt": 1}, "epoch1_dice0.91.pt"),
        ("epoch=0-step=9.ckpt epoch=1-step=4.ckpt", {"*.ckpt": 1}, "epoch=0-step=9.ckpt"),
        ("e1_s500.pt e2_s100.pt e2_s200.pt", {"*.pt": 1}, "e1_s500.pt e2_s100.pt"),
        ("c_3f9a1c22.pt c_77b0e4d1.pt", {"c_*": 1}, "c_3f9a1c22.pt"),
        ("c_20260105_235959.pt c_20260106_000001.pt", {"c_*": 1}, "c_20260105_235959.pt"),
        ("20260105_epoch1.pt 20260106_epoch2.pt", {"*.pt": 1}, "20260105_epoch1.pt"),
        ("5_net_G.pth 10_net_G.pth", {"*.pth": 1}, "5_net_G.pth"),
        ("model_9k.pt model_10k.pt", {"*.pt": 1}, "model_9k.pt"),
        ("unet9.pt unet10.pt", {"unet*.pt": 1}, "unet9.pt"),
        ("batch_100.pt batch_200.pt", {"batch_*.pt": 1}, "batch_100.pt"),
        ("a/e1.pt b/e1.pt a/e2.pt", {"e*.pt": 1}, "a/e1.pt"),
        ("a/e1.pt a/e2.pt b/e1.pt b/e2.pt", {"./b/*.pt": 1}, "b/e1.pt"),
        ("x/a/e1.pt x/a/e2.pt", {f"{HOME}/**/*.pt": 1}, "x/a/e1.pt"),
        ("a/b/e1.pt a/b/e2.pt", {"a/*.pt": 1}, ""),
        ("c-1/m.pt c-1/o.pt c-2/m.pt c-2/o.pt", {"c-*/*.pt": 1}, "c-1/m.pt c-1/o.pt"),
        ("c-1/m.pt c-1/o.pt c-2/m.pt c-2/o.pt", {"c-*": 1}, "c-1/m.pt c-1/o.pt"),
        ("fold1/e9.pt fold2/e1.pt fold2/e2.pt", {"*/e*.pt": 1}, "fold2/e1.pt"),
        ("e1.pt e2.pt e3.pt", {"*.pt": 1, "e*": 2}, "e1.pt"),
    ],
)
def test_keeps_the_newest_of_each_series(names, rules, expected):
    assert doomed(names, rules) == expected


@pytest.mark.parametrize(
    "name",
    [
        "resnet50_epoch_{}.pt", "gpt2-step{}.pt", "resnet50_{}.pt", "llama-7b-{}.pt",
        "vit_384_epoch{}.pt", "t5_{}.pt", "gpt3.5_epoch{}.pt", "yolov8n_e{}.pt", "lr1e-4_{}.pt",
    ],
)  # fmt: skip
def test_digits_in_a_models_name_are_no_step(name):
    best = name.partition("epoch")[0].partition("step")[0].replace("e{}", "{}").partition("{}")[0]
    names = [each for step in (1, 2, 3) for each in (name.format(step), f"{best}best.pt")]
    assert doomed(" ".join([*names[::2], names[1]]), {"*.pt": 1}) == " ".join(names[:4:2])


@pytest.mark.parametrize(
    "names",
    [
        "lr0.1/final.pt lr0.3/final.pt", "1/final.pt 2/final.pt", "bs16/m.pt bs32/m.pt",
        "lr0.1_epoch5.pt lr0.01_epoch6.pt", "1/epoch_5.pt 2/epoch_6.pt", "seed1.pt seed2.pt",
        "resnet18.pt resnet34.pt", "resnet18_epoch1.pt resnet34_epoch2.pt", "m_v1.pt m_v2.pt",
        "features_0.pt features_1.pt", "shard_0.pt shard_1.pt", "best_1.pt best_2.pt",
        "loss0.5.pt loss0.7.pt", "3f9a1c22/m.pt 77b0e4d1/m.pt", "client_1.pt client_2.pt",
        "20260105_1200/epoch1.pt 20260105_1300/epoch2.pt",
    ],
)  # fmt: skip
def test_other_runs_models_and_data_are_no_steps(names):
    assert doomed(names, {"**/*.pt" if "/" not in names else "*/*.pt": 1}) == ""


@pytest.mark.parametrize(
    ("names", "glob", "traits", "expected"),
    [
        ("0.pt 1.pt", "*.pt", [noise(0), noise(1)], ""),
        ("m_0.pt m_1.pt", "m_*.pt", [noise(0, model="a"), noise(1, model="a")], ""),
        ("m_0.pt m_1.pt", "m_*.pt", [Traits(live=n, is_live=True) for n in "ab"], ""),
        ("epoch1.pt epoch2.pt", "*.pt", [Traits(model=n) for n in "ab"], ""),
        ("m_0.pt m_1.pt", "*.pt", [Traits(model=n, live="x") for n in "ab"], "m_0.pt"),
        ("o_0.pt o_1.pt", "*.pt", [noise(n, has_optimizer=True) for n in (0, 1)], "o_0.pt"),
        ("epoch1.pt epoch2.pt", "*.pt", [noise(n, layout=str(n)) for n in (0, 1)], "epoch1.pt"),
    ],
)
def test_where_the_names_do_not_tell_the_contents_do(names, glob, traits, expected):
    assert doomed(names, {glob: 1}, traits=traits) == expected


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("G_{}.pth", "D_{}.pth"),
        ("resnet50_{}.pth", "optimizer_{}.pth"),
        ("rank0_step{}.pth", "rank1_step{}.pth"),
        ("ckpt_{}_0.pth", "ckpt_{}_1.pth"),
        ("s{}-00001-of-00002.pth", "s{}-00002-of-00002.pth"),
        ("ckpt-{}/model.pth", "ckpt-{}/optimizer.pth"),
    ],
)
def test_the_files_of_one_step_go_together(first, second):
    names = [name.format(step) for step in (200, 400) for name in (first, second)]
    rules = {"*/*.pth" if "/" in first else "*.pth": 1}
    for written in (2, 3):
        assert doomed(" ".join(names[:written]), rules) == ""
    assert doomed(" ".join(names), rules) == " ".join(names[:2])


def test_steps_go_together_across_rules_and_ranks():
    assert doomed("G_1.pth D_1.pth G_2.pth", {"G_*": 1, "D_*": 1}) == ""
    assert doomed("m10_7.5.pt m11_7.5.pt", {"m*": 1}, writers=["10", "11"]) == ""


def test_unfinished_folders_never_push_out_a_whole_one():
    assert doomed("c-1/m.pt c-1/o.pt c-2/m.pt c-3/m.pt", {"c-*": 1}) == "c-2/m.pt"


def test_a_file_in_a_steps_folder_is_no_step_of_its_own():
    old, new = (f"step_{n}/model.pt step_{n}/custom_checkpoint_0.pkl" for n in (2, 3))
    assert doomed(f"{old} {new}", {"step_*": 1}) == old
    parts = ["model.pt", "custom_checkpoint_0.pkl"] * 2
    for writers, glob in ((None, "step_*"), (parts, "step_*/*.pkl")):
        [series] = series_in(f"{old} {new}", {glob: 1}, writers)
        assert [len(each.files) for each in series.checkpoints] == [2, 2]
    run = " ".join(f"20250102-1200/{name}.pt" for name in ("config", "epoch_1", "epoch_2"))
    assert doomed(run, {"*/*.pt": 1}) == "20250102-1200/epoch_1.pt"


def test_a_counter_may_follow_any_word_without_a_gap():
    old, new = (f"model{n:06}.pt opt{n:06}.pt" for n in (50_000, 100_000))
    assert doomed(f"{old} {new}", {"model*.pt": 1, "*.pt": 1}) == old


def test_the_best_stays_with_its_step_mates():
    names = "G_1.pt D_1.pt G_2.pt D_2.pt G_3.pt D_3.pt"
    assert doomed(names, {"*.pt": 1}, wanted=["G_1.pt"]) == "G_2.pt D_2.pt"


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ((0, 0, 9, 9), "e1.pt e3.pt"),
        ((1, 1, 1, 1), "e1.pt e2.pt e3.pt"),
        ((1, 1, 9, 9), "e1.pt e3.pt"),
    ],
)
def test_the_last_finite_one_stays_also_beside_a_mask_that_never_is(counts, expected):
    traits = [Traits(non_finite=count) for count in counts]
    assert doomed("e1.pt e2.pt e3.pt e4.pt", {"*.pt": 1}, traits=traits) == expected
