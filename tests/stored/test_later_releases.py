"""What a later release may write is read, or refused with a request to upgrade."""

import json
import zipfile

import pytest

import suresave
from suresave.formats import labels, manifest
from tests.checkpointer import needs_checkpointer
from tests.repair.samples import run, run_json
from tests.states import assert_same
from tests.stored.programs import LAST_STEP, Loop, single_state
from tests.stored.releases import copy_of, held_by

NEWEST = {"run": "run/step-00000004.pt", "sharded": "sharded/step-00000004"}
each_kind = pytest.mark.parametrize("kind", NEWEST)


@pytest.fixture
def stored(tmp_path):
    return copy_of(suresave.__version__, tmp_path)


def amend(path, record, **fields):
    """Sets fields in one of an archive's JSON records, and adds a record that nobody knows."""
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    name = f"archive/{record}"
    records[name] = json.dumps({**json.loads(records[name]), **fields})
    records["archive/suresave/unknown.bin"] = b"\xff" * 9
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in records.items():
            archive.writestr(name, data)


def amend_label(path, **fields):
    if path.is_file():
        return amend(path, labels.LABEL_RECORD, **fields)
    label = path / labels.LABEL_FILE
    return label.write_text(json.dumps({**json.loads(label.read_text()), **fields}))


def test_unknown_fields_in_a_manifest_are_ignored(stored):
    amend(path := stored / "single.pt", manifest.RECORD_NAME, signature={"by": "someone"})
    assert_same(suresave.load(path), single_state())
    [verdict] = run_json("verify", path)[1]
    assert (verdict["status"], verdict["problems"]) == ("ok", [])
    assert [value["key"] for value in run_json("inspect", path)[1]["dropped"]] == ["notes.schedule"]


def test_a_file_with_a_later_manifest_loads_and_the_commands_say_so(stored):
    later = {"version": manifest.VERSION + 1, "dropped": {"notes.schedule": 3}}
    amend(path := stored / "single.pt", manifest.RECORD_NAME, **later)
    assert_same(suresave.load(path), single_state())
    for command in ("verify", "inspect"):
        result = run(command, path)
        assert (result.exit_code, "A later release of suresave" in result.stdout) == (0, True)
    for command in ("salvage", "export"):
        assert run(command, path, "-o", stored / f"{command}.pt").exit_code == 0
        assert_same(suresave.load(stored / f"{command}.pt"), single_state())


@needs_checkpointer
@each_kind
def test_unknown_fields_in_a_label_are_ignored(stored, kind):
    amend_label(stored / NEWEST[kind], hosts=["a", "b"])
    loop = Loop(seed=9)
    with loop.checkpointer(stored / kind) as checkpoints:
        assert checkpoints.resume() == LAST_STEP
    assert loop.describe()["shared"] == held_by(suresave.__version__, kind)[0]["shared"]


@needs_checkpointer
@each_kind
def test_a_later_label_stops_a_resume_and_nothing_is_changed(stored, kind):
    def contents():
        return {path: path.read_bytes() for path in stored.rglob("[!.]*") if path.is_file()}

    amend_label(stored / NEWEST[kind], version=labels.VERSION + 1, step="four")
    before = contents()
    with (
        pytest.raises(suresave.CheckpointError, match=r"later release.*Upgrade suresave"),
        Loop(seed=9).checkpointer(stored / kind) as checkpoints,
    ):
        checkpoints.resume()
    assert contents() == before


@each_kind
def test_export_does_not_fall_back_past_a_later_label(stored, kind):
    amend_label(stored / NEWEST[kind], version=labels.VERSION + 1)
    result = run("export", stored / kind, "-o", stored / "out.pt")
    assert (result.exit_code, "Upgrade suresave" in result.stderr) == (1, True)
    assert not (stored / "out.pt").exists()
