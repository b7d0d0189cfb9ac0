"""The ways in which programs write a checkpoint. It knows no suresave.

Each idiom saves a state of `weight` into a folder, over what it saved there before. `value_in`
gives the value in what a resume would find, or None if that is missing or broken.
"""

import contextlib
import gzip
import io
import os
import pickle
import shutil
import tempfile
import warnings
import zipfile

import numpy
import torch

IDIOMS = {}


def idiom(pattern, load=lambda path: torch.load(path, weights_only=False)["weight"]):
    def register(save):
        IDIOMS[save.__name__] = save
        save.pattern, save.load = pattern, load
        return save

    return register


def value_in(folder, name):
    values = []
    for path in folder.glob(IDIOMS[name].pattern):
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            weight = IDIOMS[name].load(path)
            assert weight.min() == weight.max()
            values.append(int(weight[0]))
    return max(values, default=None)


def _unpickled(path):
    return pickle.loads(path.read_bytes())["weight"]


def _unzipped(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.read("version") == b"1"
        return torch.load(io.BytesIO(archive.read("policy.pth")), weights_only=False)["weight"]


def _from_npz(path):
    with numpy.load(path) as arrays:
        assert arrays["step"] == 1
        return arrays["weight"]


class Net(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(weight)

    def forward(self, x):
        return x * self.weight[0]


@idiom("last.pt")
def torch_to_a_path(folder, state):
    torch.save(state, folder / "last.pt")


@idiom("last.pt")
def torch_into_open(folder, state):
    with open(folder / "last.pt", "wb") as file:
        torch.save(state, file)


@idiom("last.pt")
def torch_into_a_handle_that_is_never_closed(folder, state):
    torch.save(state, (folder / "last.pt").open("wb"))


@idiom("last.pt")
def buffer_into_open(folder, state):
    torch.save(state, buffer := io.BytesIO())
    with open(folder / "last.pt", "wb", buffering=0) as file:
        view = buffer.getbuffer()
        while view:
            view = view[file.write(view) :]


@idiom("model.pkl", _unpickled)
def pickle_into_open(folder, state):
    with open(folder / "model.pkl", "wb") as file:
        pickle.dump(state, file)


@idiom("model.pkl", _unpickled)
def pickle_into_a_handle_that_is_never_closed(folder, state):
    pickle.dump(state, open(folder / "model.pkl", "wb"))  # noqa: SIM115


@idiom(
    "last.pt.gz",
    lambda path: torch.load(io.BytesIO(gzip.decompress(path.read_bytes())), weights_only=False)[
        "weight"
    ],
)
def torch_into_gzip(folder, state):
    with gzip.open(folder / "last.pt.gz", "wb", compresslevel=0) as file:
        torch.save(state, file)


@idiom("agent.zip", _unzipped)
def torch_into_zipfile(folder, state):
    with zipfile.ZipFile(folder / "agent.zip", "w") as archive:
        with archive.open("policy.pth", "w") as member:
            torch.save(state, member)
        archive.writestr("version", "1")


@idiom("ckpt.npz", _from_npz)
def numpy_savez(folder, state):
    numpy.savez(folder / "ckpt.npz", weight=state["weight"].numpy(), step=1)


@idiom("weights.npy", numpy.load)
def numpy_save(folder, state):
    numpy.save(folder / "weights.npy", state["weight"].numpy())


@idiom("best.pt")
def shutil_copy(folder, state):
    shutil.copyfile(state["file"], folder / "best.pt")


@idiom("last.pt")
def legacy_format(folder, state):
    torch.save(state, folder / "last.pt", _use_new_zipfile_serialization=False)


@idiom("last.pt")
def legacy_format_into_open(folder, state):
    with open(folder / "last.pt", "wb") as file:
        torch.save(state, file, _use_new_zipfile_serialization=False)


@idiom("last.pt")
def another_protocol(folder, state):
    torch.save(state, folder / "last.pt", pickle_protocol=4)


@idiom("net.pt", lambda path: torch.jit.load(path).weight.detach())
def torchscript(folder, state):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.save(torch.jit.script(Net(state["weight"])), folder / "net.pt")


@idiom("net.pt2", lambda path: torch.export.load(path).state_dict["weight"].detach())
def export(folder, state):
    program = torch.export.export(Net(state["weight"]), (torch.ones(1),))
    torch.export.save(program, folder / "net.pt2")


@idiom("step_*.pt")
def delete_then_save(folder, state):
    for old in folder.glob("step_*.pt"):
        old.unlink()
    torch.save(state, folder / f"step_{int(state['weight'][0])}.pt")


@idiom("last.pt")
def delete_then_save_to_the_same_name(folder, state):
    if os.path.exists(folder / "last.pt"):
        os.remove(folder / "last.pt")
    with open(folder / "last.pt", "wb") as file:
        torch.save(state, file)


@idiom("step_*.pt")
def delete_then_rename_a_temporary_file(folder, state):
    for old in folder.glob("step_*.pt"):
        os.remove(old)
    file = tempfile.NamedTemporaryFile(dir=folder, delete=False)  # noqa: SIM115
    try:
        with file:
            torch.save(state, file.file)
    except BaseException:
        os.remove(file.name)
        raise
    os.replace(file.name, folder / f"step_{int(state['weight'][0])}.pt")


@idiom("last.pt")
def clean_up_after_a_failure(folder, state):
    try:
        with open(folder / "last.pt", "wb") as file:
            torch.save(state, file)
    except Exception:
        os.remove(folder / "last.pt")
        raise
