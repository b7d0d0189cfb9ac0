"""Repeats one save in forked children, each of which meets a fault at a later file operation."""

import itertools
import os
import shutil
import signal
import sys
import tempfile
import zipfile

import scenes
from safetensors.torch import load_file

CHANGES = {"os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir"}
NOT_MET = 3


def kill(folder):
    os.kill(os.getpid(), signal.SIGKILL)


def report_outcomes(folder, checkpoints, save):
    """For each fault: every state in which the newest of the `checkpoints` was left."""
    with tempfile.TemporaryDirectory() as backup:
        shutil.copytree(folder, backup, dirs_exist_ok=True)
        for fault in (kill, scenes.fill_disk):
            outcomes = []
            for number in itertools.count(1):
                code = _in_child(save, number, lambda fault=fault: fault(folder))
                outcomes.append([code == 0, *_newest(checkpoints)])
                shutil.rmtree(os.path.dirname(folder), ignore_errors=True)  # with the filler
                shutil.copytree(backup, folder)
                if code == NOT_MET:
                    break
            scenes.report(**{fault.__name__: outcomes[:-1]})


def _in_child(save, number, fault):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    count = 0

    def count_and_act(event, arguments):
        nonlocal count
        if event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            count += 1
            if count == number:
                fault()

    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        sys.dont_write_bytecode = True
        sys.addaudithook(count_and_act)
        save()
        os._exit(0 if count >= number else NOT_MET)
    finally:
        os._exit(1)


def _newest(checkpoints):
    """Its name, and its sound files."""
    name = max(name for name in os.listdir(checkpoints) if name.startswith("checkpoint"))
    return name, sorted(e.name for e in os.scandir(f"{checkpoints}/{name}") if _is_sound(e.path))


def _is_sound(path):
    if path.endswith(".safetensors"):
        return bool(load_file(path))
    if path.endswith(".json"):
        with open(path) as file:
            return file.read().endswith("}\n")
    return zipfile.is_zipfile(path) and zipfile.ZipFile(path).testzip() is None
