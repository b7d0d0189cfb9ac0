"""Ordinary programs that know nothing of suresave. Each public function is one.

`python programs.py` runs them all, each in a process and a folder of its own, and writes what each
printed and how it ended to `NAME.json`.
"""

import argparse
import collections
import contextlib
import copy
import copyreg
import fcntl
import gc
import gzip
import inspect
import io
import json
import mmap
import multiprocessing
import os
import pathlib
import pickle
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import traceback
import warnings
import weakref
import zipfile

import numpy
import safetensors
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

if __package__:
    from tests.differential import file_programs
else:
    import file_programs


def _state(value=1.0, count=300_000):
    return {"weight": torch.full((count,), value), "step": 3}


def _value(f):
    return torch.load(f)["weight"][0].item()


def _local_model():
    class Net(nn.Linear):
        pass

    return Net(2, 2)


def _save_or_fall_back(thing, weights):
    try:
        torch.save(thing, "whole.pt")
    except Exception as error:
        print(type(error).__name__, str(error).partition(" at 0x")[0])
        pathlib.Path("whole.pt").unlink(missing_ok=True)
        torch.save(weights, "weights.pt")


class _Signals:
    """Has a signal arrive at the first time that it is pickled."""

    has_fired = False

    def __reduce__(self):
        if not self.has_fired:
            self.has_fired = True
            signal.raise_signal(signal.SIGALRM)
        return dict, ()


def _raising(kind):
    def handler(*_):
        raise kind("the handler's own")

    return handler


# Targets


def overwrites_and_loads():
    for value in (1.0, 2.0):
        print(torch.save(_state(value), "a.pt"), _value("a.pt"))


def saves_to_odd_names():
    os.mkdir("a b")
    for name in ("a b/é 1.pt", pathlib.Path("p.pt"), "./a b/../c.pt", "no-suffix", "-x", "n" * 250):
        torch.save(_state(), name)


def saves_through_a_symlink():
    torch.save(_state(), "real.pt")
    os.symlink("real.pt", "link.pt")
    os.symlink("later.pt", "dangling.pt")
    torch.save(_state(2.0), "link.pt")
    torch.save(_state(3.0), "dangling.pt")


def saves_to_open_files():
    with open("a.pt", "wb") as file:
        torch.save(_state(), file)
        print(file.tell() == os.path.getsize("a.pt"))
    with gzip.GzipFile("b.gz", "wb", mtime=0) as file:
        torch.save(_state(), file)
    with zipfile.ZipFile("c.zip", "w") as archive, archive.open("a.pt", "w") as file:
        torch.save(_state(), file)
    os.unlink("c.zip")  # which holds the time


def saves_through_a_buffer():
    torch.save(_state(), buffer := io.BytesIO())
    print(pathlib.Path("a.pt").write_bytes(buffer.getvalue()) == buffer.tell())


def saves_to_a_pipe():
    with subprocess.Popen(["sh", "-c", "cat >a.pt"], stdin=subprocess.PIPE) as cat:
        torch.save(_state(), cat.stdin)


def renames_its_own_temporary_file():
    fd, name = tempfile.mkstemp(dir=".")
    os.close(fd)
    torch.save(_state(), name)
    os.replace(name, "a.pt")


def copies_and_packs_it_at_once():
    torch.save(_state(), "a.pt")
    shutil.copy2("a.pt", "b.pt")
    with tarfile.open(fileobj=io.BytesIO(), mode="w") as archive:
        archive.add(".")
        print(sorted(archive.getnames()))


def renames_in_a_pool():
    torch.save(_state(), "a.pt")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.starmap(os.rename, [("a.pt", "b.pt")])
    print(os.rename in os.supports_dir_fd, os.replace.__name__)


def saves_from_threads():
    threads = [threading.Thread(target=torch.save, args=(_state(), f"{n}.pt")) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


# Handles on the target


def reads_a_named_temporary_file():
    with tempfile.NamedTemporaryFile(dir=".") as file:
        torch.save(_state(5.0), file.name)
        print(_value(file))


def reads_the_descriptor_of_mkstemp():
    fd, name = tempfile.mkstemp(dir=".")
    torch.save(_state(5.0), name)
    os.unlink(name)
    print(_value(os.fdopen(fd, "rb")))


def reads_a_handle_from_before_the_overwrite():
    torch.save(_state(), "a.pt")
    with open("a.pt", "rb") as file:
        torch.save(_state(2.0), "a.pt")
        print(_value(file))


def reads_a_handle_after_write_bytes():
    torch.save(_state(2.0), buffer := io.BytesIO())
    with tempfile.NamedTemporaryFile(dir=".") as file:
        pathlib.Path(file.name).write_bytes(buffer.getvalue())
        print(_value(file))


def reads_a_handle_after_a_legacy_save():
    with tempfile.NamedTemporaryFile(dir=".") as file:
        torch.save(_state(2.0), file.name, _use_new_zipfile_serialization=False)
        print(_value(file))


def has_a_child_fill_its_temporary_file():
    def child(name):
        os.close(file.fileno())
        torch.save(_state(4.0), name)

    with tempfile.NamedTemporaryFile(dir=".") as file:
        (
            process := multiprocessing.get_context("fork").Process(target=child, args=[file.name])
        ).start()
        process.join()
        print(_value(file))


def locks_the_target():
    with open("a.pt", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        torch.save(_state(), "a.pt")
        with open("a.pt", "rb") as other:
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


def holds_a_safetensors_file_while_it_saves():
    safetensors.torch.save_file({"weight": torch.ones(9)}, "a.safetensors")
    with open("a.safetensors", "rb") as file:
        safetensors.torch.save_file({"weight": torch.zeros(9)}, "a.safetensors")
        print(safetensors.torch.load(file.read()))


def saves_safetensors_over_a_link():
    safetensors.torch.save_file({"weight": torch.ones(9)}, "blob.safetensors")
    os.symlink("blob.safetensors", "model.safetensors")
    safetensors.torch.save_file({"weight": torch.zeros(9)}, "model.safetensors")


def maps_what_it_has_saved():
    torch.save(_state(), "a.pt")
    with open("a.pt", "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as view:
        print(view[:2], torch.load("a.pt", mmap=True)["weight"].sum())


# What the old file had


def keeps_the_mode_and_the_attributes():
    for name, options in (("a.pt", {}), ("b.pt", {"pickle_protocol": 3})):
        torch.save(_state(), name)
        os.chmod(name, 0o640)
        with contextlib.suppress(OSError):
            os.setxattr(name, "user.origin", b"run 7")
        torch.save(_state(2.0), name, **options)


def heeds_the_umask():
    os.umask(0o027)
    torch.save(_state(), "a.pt")


# Errors


def saves_into_a_missing_folder():
    torch.save(torch.ones(3), "missing/a.pt")


def saves_onto_a_folder():
    os.mkdir("a.pt")
    torch.save(torch.ones(3), "a.pt")


def makes_the_folder_after_the_error():
    try:
        torch.save(_state(), "out/a.pt")
    except RuntimeError:
        os.mkdir("out")
        torch.save(_state(), "out/a.pt")


def catches_the_errors_of_write_bytes():
    torch.save(_state(), buffer := io.BytesIO())
    pathlib.Path("file").touch()
    os.mkdir("folder")
    kinds = FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError
    for name, kind in zip(("no/a.pt", "file/a.pt", "folder", "a\0"), kinds, strict=True):
        with contextlib.suppress(kind):
            pathlib.Path(name).write_bytes(buffer.getvalue())


def catches_the_error_of_safetensors():
    os.mkdir("folder")
    for name in ("missing/a.safetensors", "folder"):
        with contextlib.suppress(safetensors.SafetensorError):
            safetensors.torch.save_file({"w": torch.ones(3)}, name)


def gives_safetensors_shared_tensors():
    safetensors.torch.save_file(dict.fromkeys("ab", torch.ones(3)), "a.safetensors")


def gives_safetensors_an_open_file():
    with tempfile.TemporaryFile() as file:
        safetensors.torch.save_file({"w": torch.ones(3)}, file)


def swaps_the_arguments():
    torch.save("a.pt", _state())


def opens_the_file_as_text():
    with tempfile.TemporaryFile("w") as file:
        try:
            torch.save(_state(), file)
        except Exception as error:
            print(type(error))


def views_one_storage_as_two_dtypes():
    torch.save([data := torch.ones(4), data.view(torch.int32)], "a.pt")


def sends_its_error_to_another_process():
    try:
        torch.save(_state(), "missing/a.pt")
    except RuntimeError as error:
        print(isinstance(pickle.loads(pickle.dumps(error)), RuntimeError))


def frees_the_state_after_a_handled_error():
    gc.disable()
    for name, more in (("missing/a.pt", None), ("a.pt", _local_model())):
        state = {**_state(), "more": more}
        alive = weakref.ref(state["weight"])
        with contextlib.suppress(Exception):
            torch.save(state, name)
        del state
        print(alive() is None)


def frees_the_state_after_a_save():
    gc.disable()
    alive = weakref.ref((state := _state())["weight"])
    torch.save(state, "a.pt")
    del state
    print(alive() is None)


# Pickling


def falls_back_from_a_local_class():
    _save_or_fall_back(_local_model(), _state())


def falls_back_from_a_model_in_a_dict():
    _save_or_fall_back({"model": nn.Sequential(_local_model()), "epoch": 1}, _state())


def falls_back_from_a_model_with_a_lambda():
    (model := nn.Linear(2, 2)).activation = lambda x: x
    _save_or_fall_back(model, _state())


def falls_back_from_a_model_with_a_lock():
    (model := nn.Linear(2, 2)).lock = threading.Lock()
    _save_or_fall_back([model], _state())


def falls_back_from_an_agent():
    class Agent:
        def state_dict(self):
            return _state()

    _save_or_fall_back(Agent(), _state())


def falls_back_from_an_optimizer_with_a_closure():
    optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters(), 0.1)
    optimizer.defaults["closure"] = lambda: 0
    _save_or_fall_back(optimizer, _state())


def dies_of_a_bare_lambda():
    torch.save(lambda: 0, "a.pt")


def dies_of_its_own_getstate():
    class Refuses:
        def __getstate__(self):
            raise NotImplementedError

    torch.save(Refuses(), "a.pt")


def has_a_getstate_that_fails_once():
    class Once:
        errors = [OSError("not now")]  # noqa: RUF012

        def __reduce__(self):
            while self.errors:
                raise self.errors.pop()
            return dict, ()

    torch.save({"once": Once()}, "a.pt")


def registers_a_reducer():
    copyreg.pickle(torch.Tensor, lambda tensor: tensor.half().__reduce_ex__(2))
    torch.save(_state(), "a.pt")


def replaces_reduce_ex():
    stock = torch.Tensor.__reduce_ex__
    torch.Tensor.__reduce_ex__ = lambda tensor, protocol: stock(tensor.double(), protocol)
    torch.save(_state(), "a.pt")


def saves_all_kinds_of_values():
    torch.manual_seed(0)
    data = torch.randn(4, 6)
    (tagged := torch.ones(2)).note = "mine"
    tensors = [data, data.t(), data[1], data.to_sparse(), nn.Parameter(data), tagged, data * 1j]
    plain = [numpy.arange(3), {1}, collections.Counter("aab"), argparse.Namespace(a=1), b"x", None]
    torch.save([tensors, plain, nn.Linear(2, 2)], "a.pt")
    loaded = torch.load("a.pt", weights_only=False)[0]
    print(loaded[0].data_ptr() == loaded[1].data_ptr(), loaded[5].note, torch.rand(1))


def uses_other_formats():
    torch.save(_state(), "a.pt", _use_new_zipfile_serialization=False)
    torch.save(_state(), "b.pt", pickle_protocol=4)
    torch.save(_state(), "c.pt", pickle_module=pickle)
    print(zipfile.is_zipfile("a.pt"), zipfile.ZipFile("b.pt").namelist())


def copies_and_pickles_tensors():
    print(copy.deepcopy(_state(count=2)), pickle.loads(pickle.dumps(_state(count=2))))


# Signals


def has_a_time_limit_in_mid_pickle():
    signal.signal(signal.SIGALRM, _raising(TimeoutError))
    torch.save({"config": _Signals(), **_state()}, "a.pt")


def has_a_handler_that_raises_what_pickle_does():
    signal.signal(signal.SIGALRM, _raising(TypeError))
    try:
        torch.save({"config": _Signals(), "hook": lambda: 0}, "a.pt")
    except TypeError as error:
        print(type(error), error)


def has_a_handler_that_exits():
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(7))
    torch.save({"config": _Signals()}, "a.pt")


def has_a_handler_that_saves():
    signal.signal(signal.SIGALRM, lambda *_: torch.save(_state(2.0), "b.pt"))
    torch.save({"config": _Signals(), **_state()}, "a.pt")


def keeps_its_handlers():
    signal.signal(signal.SIGTERM, handler := _raising(KeyError))
    signal.signal(signal.SIGALRM, lambda *_: signal.signal(signal.SIGALRM, signal.SIG_IGN))
    torch.save({"config": _Signals()}, "a.pt")
    print(signal.getsignal(signal.SIGTERM) is handler, signal.getsignal(signal.SIGALRM))


# Loads


def loads_from_an_open_file_and_reads_on():
    torch.save({"large": torch.ones(9_000_000), "small": torch.arange(3)}, "a.pt")
    with open("a.pt", "rb") as file:
        state = torch.load(file)
        print(state["large"].sum(), state["small"], len(file.read()) > 0, file.closed)
    os.remove("a.pt")
    print(state["large"].share_memory_().is_shared())


def loads_a_file_with_a_flipped_bit():
    torch.save(_state(), "a.pt")
    with open("a.pt", "r+b") as file:
        file.seek(600_000)
        file.write(b"\x01")
    print((torch.load("a.pt")["weight"] != 1).sum())
    os.remove("a.pt")


def is_warned_by_a_load_at_its_own_line():
    torch.save(_state(), "a.pt")
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.load("a.pt")
    print([(os.path.basename(each.filename), each.lineno) for each in seen])


def falls_back_from_weights_only():
    torch.save({"model": _state(), "args": argparse.Namespace(lr=1)}, "ckpt.pt")
    try:
        torch.load("ckpt.pt", weights_only=True)
    except pickle.UnpicklingError as error:
        print(error, torch.load("ckpt.pt", weights_only=False)["args"])


def loads_a_data_set_in_workers():
    names = [f"{index}.pt" for index in range(4)]
    for index, name in enumerate(names):
        torch.save(_state(float(index), 9), name)
    print(list(torch.utils.data.DataLoader(names, None, num_workers=1, collate_fn=_value)))


def loads_legacy_objects_until_the_end():
    with open("stream.bin", "w+b") as file:
        for step in range(2):
            torch.save(step, file, _use_new_zipfile_serialization=False)
        file.seek(0)
        with contextlib.suppress(EOFError):
            while True:
                print(torch.load(file))


# DCP


def _dcp_value(folder):
    dcp.load(loaded := _state(0.0), checkpoint_id=folder)
    return loaded["weight"][0].item(), sorted(os.listdir(folder))


def saves_with_dcp_among_other_files_and_through_a_link():
    os.makedirs("out/logs")
    os.symlink("out", "latest")
    with open("out/logs/log.txt", "w") as log:
        for value, folder in enumerate(("out", "latest", pathlib.Path("out/logs/.."))):
            metadata = dcp.save(_state(float(value)), checkpoint_id=folder)
            print(_dcp_value("out"), metadata.storage_meta.checkpoint_id, file=log, flush=True)
    print(pathlib.Path("out/logs/log.txt").read_text(), os.readlink("latest"))
    shutil.rmtree("out")  # the items lie in another order in each writer's files


def uses_one_dcp_writer_for_many_saves():
    writer = dcp.FileSystemWriter("a", thread_count=2)
    dcp.async_save(_state(1.0), storage_writer=writer).result()
    dcp.async_save(_state(2.0), storage_writer=writer, checkpoint_id="b").result()
    print(_dcp_value("a"), _dcp_value("b"), writer.path)
    for folder in "ab":
        shutil.rmtree(folder)


def catches_the_exception_of_dcp():
    dcp.save(_state(1.0), checkpoint_id="a")
    for writer in (
        dcp.FileSystemWriter("a", overwrite=False),
        dcp.FileSystemWriter("a/.metadata/b"),
    ):
        try:
            dcp.save(_state(2.0), storage_writer=writer)
        except dcp.CheckpointException as error:
            print(list(error.failures), isinstance(error.failures[0][0], OSError))
    print(_dcp_value("a"))
    shutil.rmtree("a")


def converts_between_dcp_and_a_file():
    from torch.distributed.checkpoint import format_utils

    torch.save(_state(4.0), "a.pt")
    format_utils.torch_save_to_dcp("a.pt", "folder")
    format_utils.dcp_to_torch_save("folder", "b.pt")
    print(_value("b.pt"))
    shutil.rmtree("folder")


# torch.save as an object


def scripts_a_function_that_saves():
    def forward(x: torch.Tensor, dump: bool):
        if dump:
            torch.save(x, "debug.pt")
        return x + 1

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        print(torch.jit.script(forward)(torch.ones(1), True))


def looks_at_the_function():
    print(
        inspect.signature(torch.save), torch.save.__name__, torch.save is torch.serialization.save
    )
    print(pickle.loads(pickle.dumps(torch.save)) is torch.save)


def turns_warnings_into_errors():
    warnings.simplefilter("error")
    torch.save({"view": torch.ones(1_000_000)[:1], "nan": torch.full((9,), torch.nan)}, "a.pt")


PROGRAMS = {
    name: value
    for name, value in list(globals().items())
    if inspect.isfunction(value) and not name.startswith("_")
} | file_programs.PROGRAMS


def _run(name):
    os.mkdir(name)
    os.chdir(name)
    printed, code, kinds = io.StringIO(), 0, []
    with contextlib.redirect_stdout(printed):
        try:
            PROGRAMS[name]()
        except BaseException as error:
            traceback.print_exc()
            code = error.code if isinstance(error, SystemExit) else 1
            kinds = [kind.__qualname__ for kind in type(error).__mro__]
    pathlib.Path(f"../{name}.json").write_text(json.dumps([code, printed.getvalue(), kinds]))


if __name__ == "__main__":
    torch.save(torch.ones(1), os.devnull)  # so that what a save imports is imported once
    for program in PROGRAMS:
        (
            process := multiprocessing.get_context("fork").Process(target=_run, args=[program])
        ).start()
        process.join()
