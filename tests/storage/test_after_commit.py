import os
import shutil

import pytest

from suresave.storage.after_commit import AfterCommit, put_off, put_off_deletion


def test_a_deletion_waits_for_the_save_and_is_dropped_if_that_fails(tmp_path):
    (old := tmp_path / "old").write_text("weights")
    with pytest.raises(OSError, match="full"), AfterCommit():
        put_off_deletion(old, old.unlink)
        raise OSError("full")
    with AfterCommit():
        put_off_deletion(old, old.unlink)
        assert old.exists()
    assert not old.exists()


@pytest.mark.parametrize("name", ["last", "last/shard"])
def test_a_name_that_the_save_uses_again_is_not_deleted(tmp_path, name):
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_text("old")
    delete = shutil.rmtree if "/" in name else os.unlink
    with AfterCommit():
        put_off_deletion(tmp_path / "last", lambda: delete(tmp_path / "last"))
        file.write_text("the new one")
    assert file.read_text() == "the new one"


def test_sparing_all_drops_the_deletions_and_not_the_rest():
    done = []
    with AfterCommit() as pending:
        put_off(lambda: done.append("rotate"), deletes=True)
        put_off(lambda: done.append("upload"))
        pending.spare_all()
        assert done == []
    put_off(lambda: done.append("at once"), deletes=True)
    assert done == ["upload", "at once"]
