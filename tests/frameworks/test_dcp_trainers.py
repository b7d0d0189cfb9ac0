"""Sharded checkpoints of Lightning, Accelerate and the HF Trainer, which DCP writes."""

import os
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests import scenes, sharded

pytestmark = pytest.mark.trainers
each_job = pytest.mark.parametrize(
    "job", ["lightning_trainer", "fabric", "fabric_fsdp", "accelerate", "hf_trainer"]
)

FAULTS = """
import deepspeed  # once, as Accelerate would in each rank
for job in JOBS:
    name = job.__name__
    run(job, f"{name} whole", f"whole/{name}", 3)
    assert any(on_ranks(killed, job, f"killed/{name}"))
    run(on_a_full_disk, job, f"{sys.argv[1]}/{name}")
    record(f"{name} left", sorted(glob(f"{sys.argv[1]}/{name}/[lc]*")))
    shutil.rmtree(f"{sys.argv[1]}/{name}")
    for whose in sys.argv[2:]:
        folder = f"../{whose}/killed/{name}"
        on_ranks(job, f"{name} after {whose}", folder, 3, folder)
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The run without suresave also resumes from what each kill has left."""
    home = tmp_path_factory.mktemp("dcp")
    imports = "import shutil\nfrom glob import glob\nfrom dcp_trainers import *"

    def run(name, *arguments, **options):
        (home / name).mkdir()
        return sharded.run("current", home / name, imports, FAULTS, disk, *arguments, **options)

    with ExitStack() as stack:
        disk = scenes.disk(stack, home / "disk", 0.5)
        output, protected = run("ours", protected=True, options=("--strict", *scenes.NO_WAIT))
        _, stock = run("stock", "stock", "ours", protected=False)
    return SimpleNamespace(home=home, output=output, protected=protected, stock=stock)


@each_job
def test_it_leaves_stocks_files_and_weights(runs, job):
    assert runs.protected[f"{job} whole"] == runs.stock[f"{job} whole"]
    names = sharded.names_in(runs.home / "ours/whole" / job)
    assert names == sharded.names_in(runs.home / "stock/whole" / job)
    assert "__1_0.distcp" in map(os.path.basename, names)


def test_each_checkpoint_is_one_protected_save_of_its_whole_size(runs):
    # Each job makes three of 2 MB, and one before the kill.
    assert "20 saves protected (39." in sharded.notices(runs.output)[-1]
    assert "not protected" not in runs.output and "passed through" not in runs.output


@each_job
def test_after_a_kill_between_its_parts_only_stocks_checkpoint_is_wrong(runs, job):
    assert runs.stock[f"{job} after ours"] == runs.stock[f"{job} whole"]
    assert runs.stock.get(f"{job} after stock") != runs.stock[f"{job} whole"]


@each_job
def test_a_full_disk_is_dcps_exception_on_all_ranks_and_leaves_no_half_checkpoint(runs, job):
    assert runs.protected[f"{job} causes"] == [["disk-full"]] * 2
    assert runs.protected[f"{job} left"] == [[]]
    assert runs.stock[f"{job} left"] != [[]]
