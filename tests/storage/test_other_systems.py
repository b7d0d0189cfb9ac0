"""Systems that are not at hand, each on a stand-in that does what its documentation says."""

import errno
import os

import pytest
import torch

import suresave
from suresave import CheckpointError
from suresave.integrations import installation
from suresave.policy import rehearsal
from suresave.protection import trainer_rehearsal
from suresave.storage import faults, memory
from tests import mounts, rigs
from tests.checkpointer.loops import Tiny, resume
from tests.states import value_in, weights
from tests.storage.protected import protected


class TestMountpointForS3:
    @pytest.fixture
    def bucket(self, tmp_path):
        with mounts.mountpoint_s3(tmp_path) as point:
            yield point

    def test_the_stand_in_takes_a_stock_save_and_nothing_else(self, bucket):
        for value in (1, 2):
            torch.save(weights(2, value), bucket / "a.pt")
        with pytest.raises(PermissionError):
            os.open(bucket / "a.pt", os.O_WRONLY)
        with pytest.raises(OSError, match="not implemented"):
            os.rename(bucket / "a.pt", bucket / "b.pt")
        assert value_in(bucket / "a.pt") == 2

    @pytest.mark.parametrize("options", [{}, {"pickle_protocol": 3}])
    def test_run_saves_again_and_again_and_uploads_each_file_once(self, bucket, options):
        def save():
            for value in (1, 2, 3):
                torch.save(weights(2, value), bucket / "a.pt", **options)

        error, said = protected(save)
        assert (error, value_in(bucket / "a.pt")) == (None, 3)
        assert "is not protected" in said and "will be overwritten" not in said.splitlines()[0]
        assert sum(path.stat().st_size for path in bucket.glob(".*")) <= 1

    def test_the_rehearsals_find_that_it_has_no_rename(self, bucket):
        with pytest.raises(CheckpointError) as raised:
            Tiny().run(bucket / "run", 1, every=100)
        assert raised.value.cause == "rename-refused"
        files, schedule = (
            rehearsal.Files([weights(1)]),
            trainer_rehearsal.Schedule(str(bucket)),
        )
        _, said = protected(
            lambda: trainer_rehearsal.rehearse(installation._run, lambda: files, lambda: schedule)
        )
        assert "refuses renames, so the saves will not be atomic" in said


@rigs.linux_only
def test_lustre_without_flock_lets_a_killed_run_start_again_on_another_node(
    tmp_path, monkeypatch, caplog
):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    def on_the_first_node():
        monkeypatch.setattr("socket.gethostname", lambda: "another-node")
        checkpoints = suresave.Checkpointer(tmp_path, Tiny().state, every=1, background=False)
        checkpoints.step(1)
        os._exit(9)

    monkeypatch.setattr("fcntl.flock", no_flock)
    rigs.forked(on_the_first_node).join()
    assert resume(tmp_path, Tiny().state) == 1
    assert "has no locks" in caplog.text


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ("", 1),
        ("LOCAL_WORLD_SIZE=4 WORLD_SIZE=16", 4),  # torchrun
        ("LOCAL_SIZE=8 WORLD_SIZE=16", 8),  # DeepSpeed
        ("WORLD_SIZE=4 LOCAL_RANK=1", 4),  # Lightning
        ("SLURM_STEP_TASKS_PER_NODE=3(x2),4 SLURM_NTASKS=10 WORLD_SIZE=10", 4),
        ("SLURM_TASKS_PER_NODE=1(x2) SLURM_NTASKS=2 WORLD_SIZE=16", 8),  # a launcher on each node
        ("OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_COMM_WORLD_SIZE=6", 2),
    ],
)
def test_the_ranks_of_one_machine_are_counted_under_each_launcher(monkeypatch, variables, count):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert memory.local_rank_count() == count


def test_and_where_only_the_process_group_knows_them():
    from tests.distributed.jobs import run_ranks

    assert run_ranks(2, lambda rank: memory.local_rank_count()) == [2, 2]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("EMFILE", "unclassified"), ("EINVAL", "unclassified"), ("EIO", "storage-lost")],
)
def test_an_unknown_errno_is_not_blamed_on_the_storage(name, cause):
    assert faults.cause_of(OSError(getattr(errno, name), "words")) == cause
