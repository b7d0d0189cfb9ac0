"""Ordinary programs that open, delete and rename their checkpoints themselves. They know nothing
of suresave, and run on any system.

`python file_programs.py` runs them all in one process, each in a folder of its own.
"""

import builtins
import contextlib
import copy
import gc
import glob
import inspect
import io
import os
import pathlib
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import warnings
import zipfile

import numpy
import torch


def _state(value=1.0):
    return {"weight": torch.full((300_000,), value), "step": 3}


def _value(f, **options):
    return torch.load(f, **options)["weight"][0].item()


def _old(name="a.pt"):
    torch.save(_state(), name)
    return name


def _raised(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return type(error).__name__, getattr(error, "errno", 0), getattr(error, "filename", 0)
    return None


def _size_in_a_child(name):
    code = f"import os; print(os.path.exists({name!r}) and os.path.getsize({name!r}))"
    return subprocess.check_output([sys.executable, "-SE", "-c", code], text=True).strip()


# The handle


def looks_at_the_handle():
    for name in ("a.pt", pathlib.Path("b.pt"), b"c.pt"):
        for mode, buffering in (("wb", -1), ("w+b", -1), ("wb", 0), ("wb", 64)):
            with open(name, mode, buffering) as file:
                print(type(file), repr(file), file.name, file.mode, isinstance(file, io.IOBase))
                print(file.readable(), file.seekable(), file.isatty(), file.write(b"x" * 99))
                print(type(file) is io.BufferedWriter, os.get_inheritable(file.fileno()))
            file.close()
            print(file.closed, _raised(file.write, b"x"), os.path.getsize(name))
        os.remove(name)


def looks_at_open_itself():
    class Holder:
        opener, remover = open, os.remove

    print(open, os.remove, open.__name__, inspect.signature(open), open is io.open)
    print(pickle.loads(pickle.dumps(open)) is builtins.open, copy.deepcopy(os.stat) is os.stat)
    Holder().opener("a.pt", "wb").close()
    Holder().remover("a.pt")
    print(os.stat in os.supports_fd, os.unlink in os.supports_dir_fd)


def gives_open_bad_arguments():
    os.mkdir("folder.pt")
    for name in ("missing/a.pt", "folder.pt", "a\0.pt", None, "n" * 300 + ".pt"):
        print(_raised(open, name, "wb"))
    print(_raised(lambda: open("a.pt", "wb", encoding="utf-8")))  # noqa: SIM115
    print(_raised(lambda: open("a.pt", "wb", colour=1)), _raised(open))  # noqa: SIM115


def seeks_truncates_and_reads_back():
    with open(_old(), "w+b") as file:
        file.write(b"junk" * 9000)
        file.seek(0)
        file.truncate()
        torch.save(_state(2.0), file)
        file.seek(0)
        print(_value(file))


def writes_through_the_descriptor():
    torch.save(_state(2.0), buffer := io.BytesIO())
    with open(_old(), "wb") as file:
        os.write(file.fileno(), buffer.getvalue())
        os.fsync(file.fileno())
        print(os.fstat(file.fileno()).st_size == buffer.tell())


def saves_two_states_into_one_file():
    with open("model.pkl", "wb") as file:
        pickle.dump(1, file)
        torch.save(_state(2.0), file, _use_new_zipfile_serialization=False)
    with open("model.pkl", "rb") as file:
        print(pickle.load(file), _value(file, weights_only=False))
    os.remove("model.pkl")


def empties_its_checkpoint():
    open(_old(), "wb").close()
    open("touched.pt", "wb")  # noqa: SIM115


def retries_on_the_same_handle():
    with open(_old(), "wb") as file:
        try:
            torch.save(lambda: 0, file)
        except Exception:
            file.seek(0)
            file.truncate()
            torch.save(_state(2.0), file)


def saves_in_an_exception_handler():
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with open(_old(), "wb") as file:
            torch.save(_state(2.0), file)


def closes_in_an_exception_handler():
    file = open(_old(), "wb")  # noqa: SIM115
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        torch.save(_state(2.0), file)
        file.close()


def exits_in_the_block():
    with open(_old(), "wb") as file:
        torch.save(_state(2.0), file)
        sys.exit()


def reopens_what_it_never_closed():
    for value in (1.0, 2.0, 3.0):
        file = open("a.pt", "wb")  # noqa: SIM115
        torch.save(_state(value), file)
        print(_value("a.pt"))
    del file
    gc.collect()


def closes_on_another_thread():
    torch.save(_state(2.0), file := open(_old(), "wb"))  # noqa: SIM115
    (thread := threading.Thread(target=file.close)).start()
    thread.join()


def changes_its_folder_before_the_close():
    os.mkdir("other")
    with open(_old(), "wb") as file:
        os.chdir("other")
        torch.save(_state(2.0), file)
    os.chdir("..")


# The path, before the close


def reads_the_path_before_the_close():
    for name in (_old(), "new.pt"):
        with open(name, "wb") as file:
            print(os.path.exists(name), pathlib.Path(name).stat().st_size, os.path.isfile(name))
            torch.save(_state(2.0), file)
            file.flush()
            print(_value(name), os.path.getsize(name) == file.tell(), zipfile.is_zipfile(name))
            shutil.copy2(name, f"copy-of-{name}")


def maps_the_path_before_the_close():
    with open(_old(), "wb") as file:
        torch.save(_state(2.0), file)
        file.flush()
        print(_value("a.pt", mmap=True))


def lists_the_folder_before_the_close():
    _old()
    with open("new.pt", "wb") as file:
        print(sorted(os.listdir()), sorted(glob.glob("*")), len(list(pathlib.Path().iterdir())))
        torch.save(_state(2.0), file)


def links_the_path_before_the_close():
    with open(_old(), "wb") as file:
        os.link("a.pt", "early.pt")
        torch.save(_state(2.0), file)
    print(os.path.samefile("a.pt", "early.pt"))


def renames_the_path_before_the_close():
    with open(_old(), "wb") as file:
        torch.save(_state(2.0), file)
        file.flush()
        print(_raised(os.replace, "a.pt", "b.pt"))  # which Windows refuses


def deletes_the_path_before_the_close():
    if os.name == "posix":
        for name in (_old(), "new.pt"):
            with open(name, "wb") as file:
                torch.save(_state(2.0), file)
                os.remove(name)
        print(os.listdir())


def changes_the_mode_before_the_close():
    with open(_old(), "wb") as file:
        os.chmod("a.pt", 0o600)
        torch.save(_state(2.0), file)


def saves_by_name_while_it_is_open():
    with open(_old(), "wb") as file:
        torch.save(_state(2.0), file.name)


def has_a_child_read_it_before_the_close():
    with open("a.pt", "wb") as file:
        torch.save(_state(2.0), file)
        file.flush()
        print(_size_in_a_child("a.pt") == str(file.tell()))


def has_a_child_write_it():
    code = "import sys; sys.stdout.buffer.write(open('a.pt', 'rb').read())"
    with open("b.pt", "wb") as file:
        subprocess.run([sys.executable, "-SE", "-c", code], stdout=file, check=bool(_old()))


def reads_through_an_earlier_handle():
    with open(_old(), "rb") as reader:
        with open("a.pt", "wb") as file:
            torch.save(_state(2.0), file)
        print(_value(reader))


# What is no checkpoint


def writes_logs_and_data():
    for name, mode in (("train.log", "wb"), ("train.bin", "wb"), ("a.pt", "ab"), ("a.pt", "r+b")):
        with open(name, mode, buffering=0) as file:
            file.write(b"half")
            print(type(file) is io.FileIO, _size_in_a_child(name))


def saves_with_numpy_and_pickle():
    numpy.savez("ckpt", weight=numpy.ones(9))
    numpy.save("weights", numpy.arange(4))
    numpy.save("model.npy", [1, 2])
    pickle.dump({"step": 1}, open("state.pkl", "wb"))  # noqa: SIM115
    with numpy.load("ckpt.npz") as arrays:
        print(arrays["weight"], numpy.load("weights.npy"), numpy.load("model.npy"))
    print(pickle.loads(pathlib.Path("state.pkl").read_bytes()))


# Deletions


def deletes_and_looks():
    os.remove(_old())
    print(os.path.exists("a.pt"), os.listdir(), glob.glob("*"), list(pathlib.Path().glob("*")))
    print(list(os.walk(".")), os.access("a.pt", os.R_OK), pathlib.Path("a.pt").is_file())
    for function in (os.remove, os.stat, os.path.getsize, open, torch.load):
        print(_raised(function, "a.pt"))
    print(_raised(os.rename, "a.pt", "b.pt")[:2])


def deletes_and_has_a_child_look():
    os.remove(_old())
    print(_size_in_a_child("a.pt"))


def deletes_and_removes_the_folder():
    for remove in (pathlib.Path.rmdir, shutil.rmtree, lambda path: path.rename("renamed")):
        os.mkdir("out")
        pathlib.Path(_old("out/a.pt")).unlink()
        remove(pathlib.Path("out"))
    print(os.listdir("renamed"))


def deletes_and_reuses_the_name():
    os.chmod(_old(), 0o600)
    os.remove("a.pt")
    torch.save(_state(2.0), "a.pt")
    os.remove(_old("b.pt"))
    with open("b.pt", "xb") as file:
        torch.save(_state(3.0), file)
    os.remove(_old("c.pt"))
    os.link("a.pt", "c.pt")
    os.remove(_old("d.pt"))
    os.mkdir("d.pt")
    os.remove(_old("e.pt"))
    os.rename(_old("e.pt.tmp"), "e.pt")


def deletes_the_oldest_until_there_is_none():
    for step in range(3):
        while names := sorted(os.listdir()):
            os.remove(names[0])
        torch.save(_state(step), f"step_{step}.pt")


def cleans_up_after_a_failed_save():
    with contextlib.suppress(ZeroDivisionError), open("a.pt", "wb") as file:
        file.write(b"half" * (1 // 0))
    os.remove("a.pt")


def moves_its_temporary_file():
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
        torch.save(_state(2.0), file)
    shutil.move(file.name, _old())


# torch's other writers


def saves_torchscript():
    def double(x: torch.Tensor):
        return 2 * x

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        module = torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2))
        print(module.save("a.pt", _extra_files={"note": "mine"}), torch.jit.save(module, "b.pt"))
        torch.jit.save(torch.jit.script(double), "c.pt")
        torch.jit.save(module, buffer := io.BytesIO())
        with open("d.pt", "wb") as file:
            torch.jit.save(module, file)
        print(buffer.tell() > 0, _raised(torch.jit.save, torch.nn.Linear(2, 2), "e.pt"))
        try:
            module.save("missing/a.pt")
        except RuntimeError:
            print("no folder")
        notes = {"note": ""}
        for name in ("a.pt", "b.pt", "c.pt", "d.pt"):
            print(torch.jit.load(name, _extra_files=notes)(torch.ones(2)), notes)
            os.remove(name)


PROGRAMS = {
    name: value
    for name, value in list(globals().items())
    if inspect.isfunction(value) and not name.startswith("_")
}

if __name__ == "__main__":
    home = os.getcwd()
    for name, program in PROGRAMS.items():
        os.mkdir(folder := os.path.join(home, name))
        os.chdir(folder)
        print(f"=== {name}")
        with contextlib.suppress(SystemExit):
            program()
