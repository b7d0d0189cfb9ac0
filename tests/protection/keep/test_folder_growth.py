import os

import pytest

from suresave.protection.keep.folder_growth import find_growth, proven_series
from suresave.protection.keep.tracking import SavedFile
from suresave.protection.keep.traits import Traits, pack

HOME = os.path.abspath("/project/out")
GB = 10**9


def growth_of(names, origin=None):
    """One file of 1.6 GB each ten minutes."""
    paths = [os.path.join(HOME, *name.split("/")) for name in names.split()]
    files = []
    for order, path in enumerate(paths):
        trained = Traits(live="model", samples=(pack([n + order / 10 for n in range(48)]),))
        origin_path = os.path.join(HOME, origin or path)
        files.append(SavedFile(path, origin_path, order, 16 * GB // 10, order * 600, "", trained))
    return find_growth(files)


def test_gives_the_size_the_rate_and_the_time_left():
    growth = growth_of("epoch_5.pth epoch_10.pth epoch_15.pth")
    assert growth.describe("out", 100 * GB) == (
        "out grows by 1.6 GB every 10 minutes (9.6 GB an hour). If nothing is deleted, the disk "
        "(100 GB free) will be full in about 10 hours, after 62 more checkpoints."
    )
    assert (growth.count_to_keep(100 * GB), growth.count_to_keep(0)) == (3, 2)


@pytest.mark.parametrize(
    ("names", "origin", "globs", "files_a_step"),
    [
        ("e0_s10.pt e0_s20.pt e0_s30.pt", None, ["e*_s*.pt"], 1),
        ("G_1.pth D_1.pth G_2.pth D_2.pth G_3.pth", None, ["D_*.pth", "G_*.pth"], 2),
        ("m1.pt o1.bin m2.pt o2.bin m3.pt", None, ["m*.pt", "o*.bin"], 2),
        ("ckpt-1/model.pt ckpt-2/model.pt ckpt-3/model.pt", None, ["ckpt-*"], 1),
        ("e1.pt e2.pt tmp.pt", "tmp.pt", ["e*.pt"], 1),
        ("[a]1.pt [a]2.pt [a]3.pt", None, ["[[]a]*.pt"], 1),
        ("lr0.1/final.pt lr0.2/final.pt lr0.3/final.pt", None, [], 1),
        ("seed1.pt seed2.pt seed3.pt", None, [], 1),
        ("e3.pt e2.pt e1.pt", None, [], 1),
        ("e1_loss0.5.pt e2_loss0.4.pt e3_loss0.6.pt", None, [], 1),
    ],
)
def test_names_the_glob_at_the_third_checkpoint(names, origin, globs, files_a_step):
    growth = growth_of(names, origin)
    assert (growth.folder, list(proven_series(growth, growth.files))) == (HOME, globs)
    assert growth.checkpoint_bytes == files_a_step * 1.6 * GB
    assert growth_of(names.rpartition(" ")[0], origin) is None


@pytest.mark.parametrize(
    "names", ["last.pt best.pt final.pt", "rank0.pt rank1.pt rank2.pt", "e1.pt e2.pt best.pt"]
)
def test_these_are_no_growth(names):
    assert growth_of(names) is None
