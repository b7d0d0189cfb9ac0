import io
import pickle
import zipfile

import numpy
import pytest
import safetensors.torch
import torch

from suresave.formats import recognition

STATE = {"weight": torch.ones(40_000), "step": 1}


def saved(**options):
    torch.save(STATE, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, saved())
    return buffer.getvalue()


CHECKPOINTS = {
    "archive": saved(),
    "legacy": saved(_use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save({"weight": STATE["weight"]}),
    "zip": zipped("policy.pth"),
    **{f"pickle {n}": pickle.dumps([STATE, b"." * 99_999], n) for n in (2, 3, 4, 5)},
}


def test_names():
    checkpoints = """
        a.pt out/G_200.pth model_best.pth.tar epoch=1-step=5.CKPT net.keras w.safetensors last.pt.gz
        model.pkl rl_model_1000_steps.zip ckpt.npz best.joblib pytorch_model.bin checkpoint
        checkpoints/100.pkl last.pt.tmp ckpt.pkl.tmp-123 data/resnet.pt model_features.pt
    """
    others = """
        train.log model.log model.json model.png train.bin val.npy results.pkl data.zip out.dat
        model_predictions.npy best_metrics.pkl data/0001.pt sample_7.pt features.pt a.pt.lock
        events.out.tfevents.1 __0_0.distcp .metadata.tmp checkpoints/notes a.pt.incomplete
        checkpoints/history.pkl model/mel_1.npy
    """
    names = [*checkpoints.split(), *others.split()]
    assert list(filter(recognition.is_named_as_checkpoint, names)) == checkpoints.split()


def test_the_function_that_writes_it_decides_a_mute_name():
    names = ["ppo_cartpole.zip", "results.zip", "mel_1.npy"]
    assert [recognition.is_named_as_checkpoint(n, ["save"]) for n in names] == [True, False, False]
    assert recognition.is_named_as_checkpoint("run7.pkl", ["open", "save_checkpoint"])
    assert not recognition.is_named_as_checkpoint(names[0], ["main", "savez"])


def test_temporary_names():
    temporary = "a.pt.tmp a.pt.tmp-1f a.tmp.pt tmp.pth.tar .tmp_a.pt tmpab_d1234 a.pt.part a.pt~"
    names = [
        *temporary.split(),
        "last.pt",
        "temperature.pt",
        "attempt.pt",
        "a_part_1.pt",
        "tmp/a.pt",
    ]
    assert list(filter(recognition.is_temporary, names)) == temporary.split()


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_is_known_by_its_contents_and_whole_only_with_its_end(tmp_path, kind):
    (path := tmp_path / "anything").write_bytes(data := CHECKPOINTS[kind])
    assert recognition.holds_a_checkpoint(str(path)) and recognition.is_whole(str(path))
    for nbytes in (0, 100, len(data) // 2, len(data) - 5000, len(data) - 1):
        path.write_bytes(data[:nbytes])
        assert recognition.is_whole(str(path)) is False, nbytes


def test_other_contents(tmp_path):
    path = str(tmp_path / "anything")
    for data in (b"text", pickle.dumps(numpy.ones(3)), zipped("image.png"), b"PK\x03\x04"):
        (tmp_path / "anything").write_bytes(data)
        assert not recognition.holds_a_checkpoint(path)
    (tmp_path / "anything").write_bytes(b"text")
    assert recognition.is_whole(path) is None
